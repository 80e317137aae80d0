// hadamard: the Hadamard step, in place, after a library's matmul, together with the bias gradient.
//
// Equation  delta = (delta + skip) * f'(z), and parts[blockIdx.y] = the sum of this block's rows of delta.
//           With neither SKIP nor SLOPE it only sums: rows that another kernel has finished, or a parameter's terms.
// Bound     Memory: two reads and one write, and one more read for both a skip and a slope.
#include "common.cuh"
#include "column_sums.cuh"
#include "hadamard.cuh"
#include "strips.cuh"

extern "C" __global__ void __launch_bounds__(256) hadamard(Batch batch, Layer layer, int across, real* parts) {
    const Strip strip(across);
    Values sum = {};
    for (int first = strip.row; first < batch.rows && strip.column < layer.ld; first += AHEAD * strip.down) {
        Values delta[AHEAD] = {};
        Hadamard<WIDE> then[AHEAD] = {};
        const auto place = [&](int i) { return Index(first + i * strip.down) * layer.ld + strip.column; };
        UNROLL for (int i = 0; i < AHEAD; ++i)
            if (first + i * strip.down < batch.rows) {
                delta[i] = load<WIDE>(layer.delta + place(i));
                then[i] = Hadamard<WIDE>::fetch(layer, place(i));
            }
        UNROLL for (int i = 0; i < AHEAD; ++i) {
            if ((SKIP || SLOPE) && first + i * strip.down < batch.rows) {
                delta[i] = then[i].delta(layer, strip.column, delta[i]);
                store(layer.delta + place(i), delta[i]);
            }
            sum += delta[i];
        }
    }
    sum = column_sums(sum, across);
    if (int(threadIdx.x) >= across || strip.column >= layer.ld) return;
    store(parts + Index(blockIdx.y) * layer.ld + strip.column, sum);
}
