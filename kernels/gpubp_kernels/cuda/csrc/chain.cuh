// One warp's rows on their way through a narrow network, in registers: all but the matmuls, whose operands each form of
// the narrow plan fetches in its own way. A block takes TILE_ROWS rows at a time, STACK * 16 to each of its WARPS.
//
// Shape<l> gives layer l's width N, its padding LD, its Unit, and B, the word of shared memory where its biases begin.
#include "fragments.cuh"
#include "targets.cuh"

constexpr int TILE_ROWS = WARPS * STACK * 16;
constexpr unsigned ONES = 0x3f803f80u;

template <int l> constexpr int BLOCKS = Shape<l>::LD / 16;

// A warp's rows of layer l.
template <int l, class Block>
struct Band {
    Block at[STACK][BLOCKS<l>];
};

// Whether value i of a lane's block j lies past layer l's width. For a whole block, that is known when compiling.
template <int l>
DEVICE bool is_padding(int j, int i) {
    return 16 * j + 16 > Shape<l>::N && 16 * j + quarter_column(i / 2) + i % 2 >= Shape<l>::N;
}

// One row of z, in the registers of four lanes. Its values go by their place in `Sums`, eight to a block.
struct QuadRow {
    static constexpr int lanes = 4;
    const Sums (&z)[BLOCKS<LAYERS>];
    const Target& target;
    int half;

    static DEVICE int unit(int place) { return place / 8 * 16 + quarter_column(place % 8 / 2) + place % 2; }

    template <class Visit>
    DEVICE void each(Visit visit) const {
        UNROLL for (int i = 0; i < 4 * BLOCKS<LAYERS>; ++i) {
            const int place = i / 2 * 4 + 2 * half + i % 2;
            if (Shape<LAYERS>::N % 16 == 0 || unit(place) < Shape<LAYERS>::N)
                visit(z[place / 8].at[place % 8], target[unit(place)], place);
        }
    }
};

struct Chain {
    const Batch& batch;
    unsigned* shared;
    int first;  // this warp's first row in the current tile
    double cost;
    Row rows[STACK][2];  // the current tile's

    // Rows past the batch's end repeat its last one, with a delta of 0.
    DEVICE int position(int start, int s, int half) const { return start + 16 * s + quarter_row(half); }
    DEVICE int row(int start, int s, int half) const { return min(position(start, s, half), batch.rows - 1); }

    DEVICE void begin_tile(int start) {
        first = start;
        UNROLL for (int s = 0; s < STACK; ++s)
            UNROLL for (int half = 0; half < 2; ++half) rows[s][half] = Row::of(batch, row(first, s, half));
    }

    // Dense targets would take too many registers, so they wait in the cache.
    DEVICE void request_targets() const {
        constexpr int N = Shape<LAYERS>::N;
        if (const float* y = batch.route->y)
            UNROLL for (int s = 0; s < STACK; ++s)
                UNROLL for (int half = 0; half < 2; ++half)
                    prefetch(y + Index(rows[s][half].source) * N + lane_index() % 4 * (N - 1) / 3);
    }

    // z before any product is added.
    template <int l>
    DEVICE Band<l, Sums> biased() const {
        const float* const biases = reinterpret_cast<const float*>(shared + Shape<l>::B);
        Band<l, Sums> z;
        UNROLL for (int j = 0; j < BLOCKS<l>; ++j)
            UNROLL for (int q = 0; q < 4; q += 2) {
                const auto bias = load<2>(biases + 16 * j + quarter_column(q));
                UNROLL for (int s = 0; s < STACK; ++s)
                    UNROLL for (int i = 0; i < 4; ++i) z.at[s][j].at[2 * q + i] = bias.at[i % 2];
            }
        return z;
    }

    // In training, a slope that does not follow from the value goes to `keep_slope(s, j, block)`.
    template <int l, class Keep>
    DEVICE Band<l, Fragment> activate(const Layer& layer, const Band<l, Sums>& z, Keep keep_slope) const {
        using Unit = typename Shape<l>::Unit;
        Band<l, Fragment> a;
        UNROLL for (int s = 0; s < STACK; ++s) {
            const Mask masks[2] = {mask_of<Unit>(batch, layer, position(first, s, 0)),
                                   mask_of<Unit>(batch, layer, position(first, s, 1))};
            UNROLL for (int j = 0; j < BLOCKS<l>; ++j) {
                Sums values, kept;
                UNROLL for (int i = 0; i < 8; ++i) {
                    const int unit = 16 * j + quarter_column(i / 2) + i % 2;
                    values.at[i] = Unit::forward(z.at[s][j].at[i], masks[i / 2 % 2], unit, kept.at[i]);
                    if (is_padding<l>(j, i)) values.at[i] = 0;
                }
                a.at[s][j] = values.rounded();
                if constexpr (TRAIN && !Unit::FROM_VALUE) keep_slope(s, j, kept.rounded());
            }
        }
        return a;
    }

    // Adds to `cost`, and returns the delta. Without TRAIN it writes the outputs.
    DEVICE Band<LAYERS, Fragment> head(const Band<LAYERS, Sums>& z) {
        Band<LAYERS, Fragment> delta;
        UNROLL for (int s = 0; s < STACK; ++s) {
            Sums by_z[BLOCKS<LAYERS>] = {};
            UNROLL for (int half = 0; half < 2; ++half) {
                const Target target(batch, rows[s][half], Shape<LAYERS>::N);
                const Index at = position(first, s, half);
                const bool live = at < batch.rows;
                const real row_cost = run_head(QuadRow{z.at[s], target, half}, [&](int place, real output, real slope) {
                    by_z[place / 8].at[place % 8] = live ? slope * target.share : 0;
                    if (!TRAIN && live) batch.route->outputs[at * Shape<LAYERS>::N + QuadRow::unit(place)] = output;
                });
                if (live && lane_index() % 4 == 0) cost += target.weigh(batch, row_cost);
            }
            UNROLL for (int j = 0; j < BLOCKS<LAYERS>; ++j) delta.at[s][j] = by_z[j].rounded();
        }
        return delta;
    }

    // delta = product * f'(z), for block j of layer l.
    template <int l>
    static DEVICE Fragment hadamard(const Layer& layer, int j, Sums product, const Fragment& kept) {
        UNROLL for (int i = 0; i < 8; ++i) {
            const float value = i % 2 ? high_half(kept.pairs[i / 2]) : low_half(kept.pairs[i / 2]);
            product.at[i] *= Shape<l>::Unit::slope(value, layer.dropout_scale);
            if (is_padding<l>(j, i)) product.at[i] = 0;
        }
        return product.rounded();
    }
};
