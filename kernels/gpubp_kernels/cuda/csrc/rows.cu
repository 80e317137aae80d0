// rows: every layer after FIRST, the cost and all deltas, for ROWS rows per block.
//
// Equation  a[l] = f(a[l-1] W^T + b) up to the head, then delta[l] = (delta[l+1] W) * f'(z[l]) down to layer 1.
//           Rows are independent, so blocks never wait for each other. Without delta buffers it stops at the head.
// Shapes    Shape<l> gives the width N, its padding LD, and the Unit. FIRST is 0, or 1 if `forward` has done layer 1.
// Bound     Latency: each block reads the weights once from L2, and once more from L1 on the way back.
#include "common.cuh"
#include "targets.cuh"

constexpr int SCRATCH = 4 * THREADS * ROWS;

// Lanes that share one output's sum: 8 read a whole cache line, and more keep the block busy when outputs are few.
__device__ constexpr int lanes_for(int ld_in, int ld) {
    int lanes = ld_in < 32 ? 4 : 8;
    while (lanes < 32 && 2 * lanes * ld <= THREADS && 8 * lanes <= ld_in) lanes *= 2;
    return lanes;
}

struct Block {
    const Batch& batch;
    const Layers& layers;
    real* outputs;
    real* scratch;
    int first;  // row
    Target target;  // of the row whose head this warp computes

    // Rows past the batch's end repeat its last one, and store nothing.
    DEVICE bool live(int r) const { return first + r < batch.rows; }
    DEVICE int row(int r) const { return min(first + r, batch.rows - 1); }

    template <int LD, class Visit>
    DEVICE void each_pack(Visit visit) const {
        for (int i = 4 * threadIdx.x; i < ROWS * LD; i += 4 * THREADS) visit(i, i / LD, i % LD);
    }

    // z = a_in W^T + b
    template <int IN, int LD>
    DEVICE void product(const Layer& layer, const real* a_in, real* z) const {
        constexpr int LANES = lanes_for(IN, LD), GROUPS = THREADS / LANES, AT_ONCE = LD > GROUPS ? 2 : 1;
        const int lane = threadIdx.x % LANES;
        for (int unit = threadIdx.x / LANES * AT_ONCE; unit < LD; unit += GROUPS * AT_ONCE) {
            real sums[AT_ONCE][ROWS] = {}, bias[AT_ONCE];
            UNROLL for (int u = 0; u < AT_ONCE; ++u) bias[u] = layer.b[unit + u];
            constexpr int TRIPS = (IN + 4 * LANES - 1) / (4 * LANES), AHEAD = 32 / sizeof(real);
            for (int trip = 0; trip < TRIPS; trip += AHEAD) {
                Pack<real> w[AHEAD][AT_ONCE];
                const auto column = [&](int t) { return 4 * (lane + (trip + t) * LANES); };
                UNROLL for (int t = 0; t < AHEAD && t < TRIPS; ++t)
                    UNROLL for (int u = 0; u < AT_ONCE; ++u)
                        w[t][u] = column(t) < IN ? load(layer.w + (unit + u) * IN + column(t)) : Pack<real>{};
                UNROLL for (int t = 0; t < AHEAD && t < TRIPS; ++t)
                    UNROLL for (int r = 0; r < ROWS; ++r) {
                        const Pack<real> a = column(t) < IN ? load(a_in + r * IN + column(t)) : Pack<real>{};
                        UNROLL for (int u = 0; u < AT_ONCE; ++u)
                            UNROLL for (int i = 0; i < 4; ++i) sums[u][r] += a.at[i] * w[t][u].at[i];
                    }
            }
            UNROLL for (int u = 0; u < AT_ONCE; ++u)
                UNROLL for (int r = 0; r < ROWS; ++r) {
                    const real sum = lane_sum(sums[u][r], LANES);
                    if (lane == 0) z[r * LD + unit + u] = sum + bias[u];
                }
        }
        __syncthreads();  // z is whole
    }

    // Layer l's deltas, which replace `kept`, from those of the layer above.
    template <int l>
    DEVICE void carry_back(const real* above, real* kept) const {
        constexpr int LD = Shape<l>::LD, ABOVE = Shape<l + 1>::LD, ACROSS = LD / 4;
        static_assert(ACROSS <= THREADS, "a row of W must fit the block");
        constexpr int SLICES = THREADS / ACROSS < ABOVE / 4 ? THREADS / ACROSS : ABOVE / 4;
        const int slice = threadIdx.x / ACROSS, column = threadIdx.x % ACROSS * 4;
        if (slice < SLICES) {
            Pack<real> sums[ROWS] = {};
            _Pragma("unroll 4") for (int start = 0; start < ABOVE; start += 4 * SLICES) {
                const int unit = start + 4 * slice;
                if (ABOVE % (4 * SLICES) && unit >= ABOVE) break;
                Pack<real> w[4];
                UNROLL for (int u = 0; u < 4; ++u) w[u] = load(layers.at[l].w + (unit + u) * LD + column);
                UNROLL for (int r = 0; r < ROWS; ++r) {
                    const Pack<real> delta = load(above + r * ABOVE + unit);
                    UNROLL for (int u = 0; u < 4; ++u)
                        UNROLL for (int i = 0; i < 4; ++i) sums[r].at[i] += delta.at[u] * w[u].at[i];
                }
            }
            UNROLL for (int r = 0; r < ROWS; ++r) store(scratch + (slice * ROWS + r) * LD + column, sums[r]);
        }
        __syncthreads();  // every slice's sums are there
        const Layer& layer = layers.at[l - 1];
        each_pack<LD>([&](int i, int r, int column) {
            Pack<real> sum = load(scratch + i);
            UNROLL for (int s = 1; s < SLICES; ++s) sum += load(scratch + s * ROWS * LD + i);
            sum = times_slope<typename Shape<l>::Unit>(layer, column, sum, load(kept + i));
            store(kept + i, sum);
            if (live(r)) store(layer.delta + Index(row(r)) * LD + column, sum);
        });
        __syncthreads();  // the deltas are whole, and the scratch is free
    }

    DEVICE void head(const real* z, real* delta) const {
        constexpr int N = Shape<LAYERS>::N, LD = Shape<LAYERS>::LD;
        const Layer& layer = layers.at[LAYERS - 1];
        const int r = threadIdx.x / 32, lane = threadIdx.x % 32;
        if (r < ROWS) {
            const StridedRow own{z + r * LD, nullptr, target, N, 32};
            const real cost = run_head(own, [&](int j, real output, real by_z) {
                delta[r * LD + j] = by_z * target.share;
                if (live(r) && outputs) outputs[Index(row(r)) * N + j] = output;
                if (live(r) && layer.delta) layer.delta[Index(row(r)) * LD + j] = by_z * target.share;
            });
            if (N + lane < LD) delta[r * LD + N + lane] = 0;
            if (live(r) && lane == 0) batch.costs[row(r)] = target.weigh(batch, cost);
        }
        __syncthreads();  // the deltas are whole
    }

    // Layer l and all above it, with shared memory from `a` on. Returns where its deltas are.
    template <int l>
    DEVICE const real* through(const real* a_in, real* a) const {
        constexpr int LD = Shape<l>::LD;
        real* const kept = a + ROWS * LD;
        if constexpr (l == FIRST) {
            const Layer& layer = layers.at[0];
            each_pack<LD>([&](int i, int r, int column) {
                const Index at = Index(row(r)) * LD + column;
                const Pack<real> values = load((l ? layer.a : layer.a_in) + at);
                if (l && layer.delta) store(kept + i, load(layer.kept + at));
                store(a + i, values);
            });
        } else {
            product<Shape<l - 1>::LD, LD>(layers.at[l - 1], a_in, a);
        }
        if constexpr (l == LAYERS) {
            head(a, kept);
        } else {
            if constexpr (l > FIRST)
                each_pack<LD>([&](int i, int r, int column) {
                    Pack<real> values = load(a + i), for_slope = {};
                    using Unit = typename Shape<l>::Unit;
                    if (live(r)) activate_pack<Unit>(batch, layers.at[l - 1], row(r), column, values, for_slope);
                    store(a + i, values), store(kept + i, for_slope);
                });
            __syncthreads();  // a is whole
            const real* above = through<l + 1>(a, kept + ROWS * LD);
            if constexpr (l > 0)
                if (layers.at[l - 1].delta) carry_back<l>(above, kept);
        }
        return kept;
    }
};

extern "C" __global__ void __launch_bounds__(THREADS, 1) rows(
    const __grid_constant__ Batch batch, const __grid_constant__ Layers layers) {
    real* const shared = reinterpret_cast<real*>(dynamic_shared());
    const int first = blockIdx.x * ROWS, own = min(first + int(threadIdx.x / 32) % ROWS, batch.rows - 1);
    const Target target(batch, Row::of(batch, own), Shape<LAYERS>::N);
    const Block block{batch, layers, batch.route->outputs, shared, first, target};
    block.through<FIRST>(nullptr, shared + SCRATCH);
}
