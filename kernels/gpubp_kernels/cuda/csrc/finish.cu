// finish: the epilogue of gradients that are already in memory, whole or as parts to be summed.
//
// Shapes    up to 16 matrices, each `parts` arrays of (matrix.rows, ld). With ROUNDED, some may be in bf16.
// Tile      four parameters per thread. Several parts are shared out among the block's 8 warps.
// Bound     Memory: with Adam a parameter costs 28 bytes, and 2 more for its bf16 copy.
#include "common.cuh"
#include "epilogue.cuh"

extern "C" __global__ void __launch_bounds__(256) finish(
    const __grid_constant__ Batch batch, const __grid_constant__ DeviceState state,
    const __grid_constant__ Matrices matrices) {
    __shared__ Pack<real> of_thread[256];
    const int which = matrix_of_block(matrices), block = blockIdx.x - matrices.starts[which];
    const int blocks = matrices.starts[which + 1] - matrices.starts[which];
    const ParameterArray& matrix = matrices.at[which];
    const Index size = Index(matrix.rows) * matrix.ld;
    const auto column = [&](Index at) { return 4 * (unsigned(at / 4) % unsigned(matrix.ld / 4)); };
    Epilogue epilogue(batch, state, matrix);
    if (matrix.parts == 1) {
        for (Index at = 4 * (Index(block) * 256 + threadIdx.x); at < size; at += 4 * 256 * blocks) {
            const Old old = Old::fetch(state, matrix.offset + at);
            const auto rounded = reinterpret_cast<const operand*>(matrix.right);
            const Pack<real> g = ROUNDED && matrix.rounded ? load(rounded + at) : load(matrix.right + at);
            epilogue.apply(matrix.offset + at, column(at), old, g);
        }
    } else {
        for (Index first = 4 * 32 * Index(block); first < size; first += 4 * 32 * blocks) {
            const Index at = first + 4 * (threadIdx.x % 32);
            const bool finishes = threadIdx.x < 32 && at < size;
            const Old old = finishes ? Old::fetch(state, matrix.offset + at) : Old{};
            Pack<real> sum = {};
            if (at < size) {
                _Pragma("unroll 8") for (int part = threadIdx.x / 32; part < matrix.parts; part += 8)
                    sum += load(matrix.right + part * matrix.stride + at);
            }
            store(of_thread[threadIdx.x].at, sum);
            __syncthreads();  // every warp's sum is there
            if (finishes) {
                UNROLL for (int warp = 1; warp < 8; ++warp) sum += load(of_thread[32 * warp + threadIdx.x].at);
                epilogue.apply(matrix.offset + at, column(at), old, sum);
            }
            __syncthreads();  // and has been read
        }
    }
    epilogue.close(block);
}
