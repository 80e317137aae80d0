// row_forward: a row operation, such as LayerNorm.
//
// Equation  a = formula(a_in, parameters), with a sweep along the row for each level of the formula's reductions.
// Shapes    a_in and a (rows, ld).
// Tile      LANES threads per row; see rowwise.cuh.
// Bound     Memory: one read and one write.
#include "common.cuh"
#include "rowwise.cuh"

struct ForwardPiece {
    Values inputs[1];

    static DEVICE ForwardPiece fetch(const RowOperation& operation, const Layer&, Index at) {
        return {{load<WIDE>(operation.a_in + at)}};
    }
};

extern "C" __global__ void __launch_bounds__(256) row_forward(Batch batch, RowOperation operation, Layer layer) {
    const HeldRow<ForwardPiece> row(batch, operation, layer);
    run_row(row, [&](const ForwardPiece&, int column, const Values* results) {
        store(layer.a + row.start + column, results[0]);
    });
}
