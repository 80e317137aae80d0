// delta: carry the deltas of the layer above back through its weights.
//
// Equation  delta = (delta_above W_above + skip) * f'(z). The matmul stays on chip.
// Shapes    delta_above (rows, above.ld), W_above (above.ld, ld), delta (rows, ld).
// Tile      TILE x TILE outputs per block; see tile.cuh.
#include "common.cuh"
#include "hadamard.cuh"
#include "tile.cuh"

extern "C" __global__ void __launch_bounds__(THREADS, BLOCKS_PER_SM) delta(Batch batch, Layer layer, Layer above) {
    const Corner corner(blockIdx.x, layer.ld);
    Product product(InnerLast(above.delta, above.ld, corner.row, batch.rows, above.ld),
                    InnerFirst(above.w, layer.ld, corner.column, layer.ld, above.ld), above.ld);
    product.each_pack(batch.rows - corner.row, layer.ld - corner.column, [&](int row, int column, Pack<real> carried) {
        const Index at = Index(corner.row + row) * layer.ld + corner.column + column;
        store(layer.delta + at, Hadamard<4>::fetch(layer, at).delta(layer, corner.column + column, carried));
    });
}
