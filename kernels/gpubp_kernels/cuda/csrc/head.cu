// head: the output activation, the cost and its delta, in one launch.
//
// Equation  delta = scale * weight * dC_x/dz, and each block's sum of weight * C_x.
// Shapes    z and delta (rows, ld), outputs (rows, n). `bias`, the outputs and `layer.delta` may each be null.
// Tile      `lanes` lanes per row, which sweep it once for each level of the formula's reductions.
#include "common.cuh"
#include "targets.cuh"
#include "head.cuh"

extern "C" __global__ void __launch_bounds__(256, 4) head(Batch batch, Layer layer, const real* bias, int lanes) {
    real* const outputs = batch.route->outputs;
    const int per_block = 256 / lanes;
    double total = 0;
    for (Index first = Index(blockIdx.x) * per_block; first < batch.rows; first += gridDim.x * per_block) {
        const bool live = first + threadIdx.x / lanes < batch.rows;
        const Index row = live ? first + threadIdx.x / lanes : first;
        const Target target(batch, Row::of(batch, row), layer.n);
        const StridedRow z{reinterpret_cast<const real*>(layer.a) + row * layer.ld, bias, target, layer.n, lanes};
        total += head_of_row(batch, layer, row, live, z, outputs, [](int, real) {});
    }
    store_cost(batch, total);
}
