// forward: a dense layer with its bias and activation.
//
// Equation  a = f(a_in W^T + b), or with SKIP a_in W^T + b + skip. z stays on chip.
// Shapes    a_in (rows, ld_in), W (ld, ld_in), a (rows, ld).
// Tile      TILE x TILE outputs per block; see tile.cuh.
#include "common.cuh"
#include "tile.cuh"

extern "C" __global__ void __launch_bounds__(THREADS, BLOCKS_PER_SM) forward(Batch batch, Layer layer) {
    const Corner corner(blockIdx.x, layer.ld);
    const int column = corner.column + Piece(0).column;
    const Pack<real> bias = column < layer.ld ? load(layer.b + column) : Pack<real>{};
    const real* products = multiply(Panel<true>{layer.a_in, layer.ld_in, corner.row, batch.rows},
                                    Panel<true>{layer.w, layer.ld_in, corner.column, layer.n}, layer.ld_in);
    for (int p = 0; p < PIECES; ++p) {
        const Piece piece(p);
        if (!piece.within(batch.rows - corner.row, layer.ld - corner.column)) continue;
        Pack<real> z = piece.sum(products), kept;
        z += bias;
        if constexpr (SKIP) z += load(layer.skip + Index(corner.row + piece.row) * layer.ld + column);
        activate_pack<Unit>(batch, layer, corner.row + piece.row, column, z, kept);
    }
}
