// input_gradient: hand the caller the gradient by the inputs, without padding.
//
// Equation  by_input = delta * factor, in float64, if the inputs were scaled; else by_input = delta.
// Shapes    delta (rows, ld), route.by_input (rows, n).
// Bound     Memory: one read and one write.
#include "common.cuh"
#include "strips.cuh"

extern "C" __global__ void __launch_bounds__(256) input_gradient(Batch batch, Layer layer, int across) {
    const Strip strip(across);
    if (strip.column >= layer.n) return;
    const double* const factors = batch.route->factors;
    real* const by_input = batch.route->by_input;
    for (int first = strip.row; first < batch.rows; first += AHEAD * strip.down) {
        Values delta[AHEAD] = {};
        UNROLL for (int i = 0; i < AHEAD; ++i)
            if (const int row = first + i * strip.down; row < batch.rows)
                delta[i] = load<WIDE>(layer.delta + Index(row) * layer.ld + strip.column);
        if (factors) {
            const Pack<double, WIDE> factor = load<WIDE>(factors + strip.column);
            UNROLL for (int i = 0; i < AHEAD; ++i)
                UNROLL for (int j = 0; j < WIDE; ++j) delta[i].at[j] *= factor.at[j];
        }
        UNROLL for (int i = 0; i < AHEAD; ++i)
            if (const int row = first + i * strip.down; row < batch.rows) {
                real* const to = by_input + Index(row) * layer.n + strip.column;
                if (layer.n % WIDE == 0) {
                    store(to, delta[i]);
                } else {
                    UNROLL for (int j = 0; j < WIDE; ++j)
                        if (strip.column + j < layer.n) to[j] = delta[i].at[j];
                }
            }
    }
}
