// tail: a last layer with few outputs, the head, and the way back through both, in one launch.
//
// Equation  z = a_in W^T + b, which is never stored, and the head. If it CARRIES, delta_in = (delta W) * f'(z_in).
//           Row blockIdx.x of `parts` and of `parts_in` is the sum of this block's rows of delta and of delta_in.
// Shapes    W (16, ld_in) as operands, of which the first OUTPUTS rows count. a_in and delta_in (rows, ld_in). Without
//           `layer.delta` it stops at the head. `parts_in` is null if no bias needs it.
// Tile      ACROSS threads share 4 rows, and each has SPANS packs of their columns. LANES lanes take a row's head.
// Bound     Memory: one read of a_in and one write of delta_in. W, and a_in as the source of a slope, come from L1.
#include "common.cuh"
#include "column_sums.cuh"
#include "hadamard.cuh"
#include "targets.cuh"
#include "head.cuh"

constexpr int ROWS = 4, TILE = ROWS * 256 / ACROSS, WARPS_ACROSS = (ACROSS + 31) / 32;
static_assert(OUTPUTS <= 16 && ACROSS >= ROWS && TILE * LANES % 32 == 0 && TILE * LANES <= 256);

using Sums = real[TILE][OUTPUTS + 1];  // the odd length spreads the rows over the banks
using Deltas = Pack<real, 16>;

// One thread's part of a tile. Rows past the batch's end repeat its last one, and store nothing.
struct Share {
    const Batch& batch;
    const operand* w;
    int ld, first;  // of a_in, and the tile's first row
    int top = threadIdx.x / ACROSS * ROWS;  // this thread's first row, within the tile

    DEVICE int column(int span) const { return (span * ACROSS + threadIdx.x % ACROSS) * WIDE; }
    DEVICE int row(int r) const { return min(first + top + r, batch.rows - 1); }
    DEVICE Index place(int r, int span) const { return Index(row(r)) * ld + column(span); }

    // Each warp's share of a_in W^T.
    DEVICE void forward(const operand* a_in, Sums* of_warp) const {
        real sums[ROWS][OUTPUTS] = {};
        _Pragma("unroll 1") for (int span = 0; span < SPANS && column(span) < ld; ++span) {
            Values a[ROWS];
            UNROLL for (int r = 0; r < ROWS; ++r) a[r] = load<WIDE>(a_in + place(r, span));
            UNROLL for (int j = 0; j < OUTPUTS; ++j) {
                const Values weights = load<WIDE>(w + j * ld + column(span));
                UNROLL for (int r = 0; r < ROWS; ++r)
                    UNROLL for (int i = 0; i < WIDE; ++i) sums[r][j] += a[r].at[i] * weights.at[i];
            }
        }
        UNROLL for (int j = 0; j < OUTPUTS; ++j) {
            // Neighbours trade rows until each lane has one, so four rows take 6 shuffles and not 20.
            real sum = trade(trade(sums[0][j], sums[2][j], 2), trade(sums[1][j], sums[3][j], 2), 1);
            UNROLL for (int gap = ROWS; gap < ACROSS && gap < 32; gap *= 2) sum += __shfl_xor_sync(~0u, sum, gap);
            if (const int r = threadIdx.x % ACROSS % 32; r < ROWS) of_warp[threadIdx.x % ACROSS / 32][top + r][j] = sum;
        }
    }

    // Of two lanes that lie `gap` apart, the lower gets the sum of their `low`, and the upper that of their `high`.
    static DEVICE real trade(real low, real high, int gap) {
        const bool upper = threadIdx.x & gap;
        return (upper ? high : low) + __shfl_xor_sync(~0u, upper ? low : high, gap);
    }

    // One span of delta_in, which is stored and added to `sum`.
    DEVICE void backward(const Layer& below, const Deltas* deltas, int span, Values& sum) const {
        Hadamard<WIDE> then[ROWS];
        Values carried[ROWS] = {};
        UNROLL for (int r = 0; r < ROWS; ++r) then[r] = Hadamard<WIDE>::fetch(below, place(r, span));
        _Pragma("unroll 1") for (int j = 0; j < OUTPUTS; j += 4) {
            Pack<real> delta[ROWS];
            UNROLL for (int r = 0; r < ROWS; ++r) delta[r] = load(deltas[top + r].at + j);
            UNROLL for (int k = 0; k < 4; ++k) {
                const Values weights = load<WIDE>(w + (j + k) * ld + column(span));
                UNROLL for (int r = 0; r < ROWS; ++r)
                    UNROLL for (int i = 0; i < WIDE; ++i) carried[r].at[i] += delta[r].at[k] * weights.at[i];
            }
        }
        UNROLL for (int r = 0; r < ROWS; ++r)
            if (first + top + r < batch.rows) {
                const Values delta = then[r].delta(below, column(span), carried[r]);
                store(below.delta + place(r, span), delta);
                sum += delta;
            }
    }
};

// A row of z and its targets, in the registers of LANES lanes.
struct HeldRow {
    static constexpr int lanes = LANES, HELD = (OUTPUTS + LANES - 1) / LANES;
    const Target& target;
    int n;
    real z[HELD] = {}, y[HELD] = {};

    DEVICE HeldRow(const Target& target, const Layer& layer, const Sums* of_warp, int r) : target(target), n(layer.n) {
        UNROLL for (int k = 0; k < HELD; ++k)
            if (const int j = output(k); j < n) {
                z[k] = layer.b[j], y[k] = target[j];
                UNROLL for (int warp = 0; warp < WARPS_ACROSS; ++warp) z[k] += of_warp[warp][r][j];
            }
    }

    static DEVICE int output(int k) { return k * LANES + threadIdx.x % LANES; }

    template <class Visit>
    DEVICE void each(Visit visit) const {
        UNROLL for (int k = 0; k < HELD; ++k)
            if (output(k) < n) visit(z[k], y[k], output(k));
    }
};

extern "C" __global__ void __launch_bounds__(256, BLOCKS) tail(
    Batch batch, Layer layer, Layer below, const operand* w, real* parts, real* parts_in) {
    __shared__ Sums of_warp[WARPS_ACROSS];
    __shared__ Deltas deltas[TILE];
    double total = 0;
    Pack<real, 1> sum = {};
    Values sums_in[SPANS] = {};
    for (int first = blockIdx.x * TILE; first < batch.rows; first += gridDim.x * TILE) {
        const Share share{batch, w, layer.ld_in, first};
        const int own = threadIdx.x / LANES, row = min(first + own % TILE, batch.rows - 1);  // of this lane's head
        const Row staged = Row::of(batch, row);  // on its way during the matmul
        share.forward(layer.a_in, of_warp);
        __syncthreads();  // every warp's sums are there, and the last tile's deltas have been read
        if (own < TILE) {
            const Target target(batch, staged, layer.n);
            const HeldRow z(target, layer, of_warp, own);
            for (int j = threadIdx.x % LANES; j < 16; j += LANES) deltas[own].at[j] = 0;
            total += head_of_row(batch, layer, row, first + own < batch.rows, z, batch.route->outputs,
                                 [&](int j, real delta) { deltas[own].at[j] = delta; });
        }
        __syncthreads();  // the deltas are whole, and the sums have been read
        if (!layer.delta) continue;
        for (int r = threadIdx.x / 16; r < TILE; r += 256 / 16) sum.at[0] += deltas[r].at[threadIdx.x % 16];
        UNROLL for (int span = 0; span < SPANS; ++span)
            if (CARRIES && share.column(span) < share.ld) share.backward(below, deltas, span, sums_in[span]);
    }
    store_cost(batch, total);
    if (!layer.delta) return;
    sum = column_sums(sum, 16);
    if (threadIdx.x < 16) store(parts + blockIdx.x * 16 + threadIdx.x, sum);
    UNROLL for (int span = 0; span < SPANS && CARRIES && parts_in; ++span) {
        const int column = (span * ACROSS + threadIdx.x) * WIDE;
        const Values sum_in = column_sums(sums_in[span], ACROSS);
        if (threadIdx.x < ACROSS && column < below.ld) store(parts_in + Index(blockIdx.x) * below.ld + column, sum_in);
    }
}
