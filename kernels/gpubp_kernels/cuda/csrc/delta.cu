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
    const real* products = multiply(Panel<true>{above.delta, above.ld, corner.row, batch.rows},
                                    Panel<false>{above.w, layer.ld, corner.column, layer.ld}, above.ld);
    for (int p = 0; p < PIECES; ++p) {
        const Piece piece(p);
        if (!piece.within(batch.rows - corner.row, layer.ld - corner.column)) continue;
        const int column = corner.column + piece.column;
        const Index at = Index(corner.row + piece.row) * layer.ld + column;
        store(layer.delta + at, Hadamard<4>::fetch(layer, at).delta(layer, column, piece.sum(products)));
    }
}
