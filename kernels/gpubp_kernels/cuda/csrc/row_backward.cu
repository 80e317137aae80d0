// row_backward: carry the deltas back through a row operation, and write the terms of its parameters' gradients.
//
// Equation  delta = (by_input(a_in, above, parameters) + skip) * f'(z), and terms[k] = by_parameters[k](the same).
//           The forward pass's reductions are computed again. A parameter's gradient is the sum of its terms' rows.
// Shapes    a_in, above, delta and each of the terms (rows, ld).
// Tile      LANES threads per row; see rowwise.cuh.
// Bound     Memory: LayerNorm has two reads and two writes, and one more read for a skip or a stored slope.
#include "common.cuh"
#include "hadamard.cuh"
#include "rowwise.cuh"

struct BackwardPiece {
    Values inputs[2];
    Hadamard<WIDE> then;

    static DEVICE BackwardPiece fetch(const RowOperation& operation, const Layer& layer, Index at) {
        return {{load<WIDE>(operation.a_in + at), load<WIDE>(operation.above + at)}, Hadamard<WIDE>::fetch(layer, at)};
    }
};

extern "C" __global__ void __launch_bounds__(256) row_backward(Batch batch, RowOperation operation, Layer layer) {
    const HeldRow<BackwardPiece> row(batch, operation, layer);
    run_row(row, [&](const BackwardPiece& piece, int column, const Values* results) {
        const Index at = row.start + column;
        store(layer.delta + at, piece.then.delta(layer, column, results[0]));
        UNROLL for (int k = 1; k < RESULTS; ++k) store(operation.terms[k - 1] + at, results[k]);
    });
}
