// activate: the bias and the activation, in place, after a library's matmul.
//
// Equation  a = f(a + b), or with SKIP a + b + skip
// Bound     Memory: one read and one write; one more read for a skip, or write for a slope that does not follow from a.
#include "common.cuh"
#include "strips.cuh"

extern "C" __global__ void __launch_bounds__(256) activate(Batch batch, Layer layer, int across) {
    const Strip strip(across);
    if (strip.column >= layer.ld) return;
    const Values bias = load<WIDE>(layer.b + strip.column);
    for (int first = strip.row; first < batch.rows; first += AHEAD * strip.down) {
        Values z[AHEAD], skip[AHEAD], kept;
        UNROLL for (int i = 0; i < AHEAD; ++i)
            if (const int row = first + i * strip.down; row < batch.rows) {
                const Index at = Index(row) * layer.ld + strip.column;
                z[i] = load<WIDE>(layer.a + at);
                if constexpr (SKIP) skip[i] = load<WIDE>(layer.skip + at);
            }
        UNROLL for (int i = 0; i < AHEAD; ++i)
            if (const int row = first + i * strip.down; row < batch.rows) {
                z[i] += bias;
                if constexpr (SKIP) z[i] += skip[i];
                activate_pack<Unit>(batch, layer, row, strip.column, z[i], kept);
            }
    }
}
