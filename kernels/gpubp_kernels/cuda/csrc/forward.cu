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
    if (column < layer.ld) prefetch(layer.b + column);  // there are no registers to spare for it
    Product product(InnerLast(layer.a_in, layer.ld_in, corner.row, batch.rows, layer.ld_in),
                    InnerLast(layer.w, layer.ld_in, corner.column, layer.n, layer.ld_in), layer.ld_in);
    const Pack<real> bias = column < layer.ld ? load(layer.b + column) : Pack<real>{};
    product.each_pack(batch.rows - corner.row, layer.ld - corner.column, [&](int row, int, Pack<real> z) {
        Pack<real> kept;
        z += bias;
        if constexpr (SKIP) z += load(layer.skip + Index(corner.row + row) * layer.ld + column);
        activate_pack<Unit>(batch, layer, corner.row + row, column, z, kept);
    });
}
