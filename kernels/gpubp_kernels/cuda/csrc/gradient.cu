// gradient: the outer products of up to 16 matrices, each with its epilogue.
//
// Equation  dW = delta^T a_in, and db = 1^T delta. With the UPDATE epilogue, no gradient reaches memory.
// Shapes    left (rows, stride), right (rows, ld), the result (matrix.rows, ld).
// Tile      TILE x TILE parameters per block, summed over all rows of the batch; see tile.cuh.
#include "common.cuh"
#include "epilogue.cuh"
#include "tile.cuh"

constexpr int PREFETCHED = TILE <= 64 ? TILE : 32;  // rows. With more, the blocks would overfill a small card's L2.
// With a second block, one multiplies while the other updates. As both operands are read a row at a time, 8 x 8 FMAs
// leave the registers for that.
constexpr int GRADIENT_BLOCKS = LIGHT && !TENSOR && TILE >= 64 ? 2 : BLOCKS_PER_SM;

extern "C" __global__ void __launch_bounds__(THREADS, GRADIENT_BLOCKS) gradient(
    const __grid_constant__ Batch batch, const __grid_constant__ DeviceState state,
    const __grid_constant__ Matrices matrices) {
    const int which = matrix_of_block(matrices), block = blockIdx.x - matrices.starts[which];
    const ParameterArray& matrix = matrices.at[which];
    const Corner corner(block, matrix.ld);
    const int rows = matrix.rows - corner.row, columns = matrix.ld - corner.column;
    const auto place = [&](int row, int column) {
        return matrix.offset + Index(corner.row + row) * matrix.ld + corner.column + column;
    };
    if (MODE != STORE) {  // what the epilogue reads comes into the cache meanwhile: there are no registers to spare
        if (threadIdx.x == 0) prefetch(batch.step), prefetch(&batch.step->penalty), prefetch(batch.status);
        for (int p = 0; p < Piece::count(PREFETCHED); ++p)
            for (int slot = 0; slot <= MOMENTS && Piece(p).within(min(PREFETCHED, rows), columns); ++slot)
                prefetch(state.slots + slot * state.size + place(Piece(p).row, Piece(p).column));
    }
    Product product(InnerFirst(matrix.left, matrix.stride, corner.row, matrix.rows, batch.rows),
                    InnerFirst(matrix.right, matrix.ld, corner.column, matrix.ld, batch.rows), batch.rows);
    Epilogue epilogue(batch, state, matrix);
    product.each_pack(rows, columns, [&](int row, int column, Pack<real> g) {
        epilogue.apply(place(row, column), corner.column + column, Old::fetch(state, place(row, column)), g);
    });
    epilogue.close(block);
}
