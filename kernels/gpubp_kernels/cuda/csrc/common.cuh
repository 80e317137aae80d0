// Types and helpers for every kernel. The host writes two of the includes. "types" has `real`, the type of parameters
// and sums, and `operand`, in which activations and deltas are stored. "formulas" has the kernel's constants, and the
// activations, row operation, head and update rule that it is compiled for.

#define DEVICE __device__ __forceinline__
#define UNROLL _Pragma("unroll")

using Index = long long;

struct bf16 {
    unsigned short bits;
};

// Neighbouring values that move in one instruction.
template <class T, int N = 4>
struct alignas(sizeof(T) * N < 16 ? sizeof(T) * N : 16) Pack {
    T at[N];
};

enum Mode { STORE, MEASURE, UPDATE };  // of a gradient: see epilogue.cuh

#include "types"
#include "intrinsics.cuh"
#include "records.cuh"

constexpr int WIDE = sizeof(operand) == 2 ? 8 : 4;  // operands that fill an access of 16 bytes, or two in float64
using Values = Pack<real, WIDE>;

DEVICE real infinity() { return __uint_as_float(0x7f800000u); }
DEVICE real not_a_number() { return __uint_as_float(0x7fc00000u); }
template <class T> DEVICE bool is_finite(T x) { return fabs(x) < T(infinity()); }
template <class T> DEVICE T maximum(T x, T y) { return x < y || y != y ? y : x; }
template <class T> DEVICE T minimum(T x, T y) { return y < x || y != y ? y : x; }

// A product that is never fused with a sum, so that a formula has the same bits wherever it is computed.
DEVICE float rounded_product(float x, float y) { return __fmul_rn(x, y); }
DEVICE double rounded_product(double x, double y) { return __dmul_rn(x, y); }

DEVICE float low_half(unsigned pair) { return __uint_as_float(pair << 16); }
DEVICE float high_half(unsigned pair) { return __uint_as_float(pair & 0xffff0000u); }

template <int N = 4, class T>
DEVICE Pack<T, N> load(const T* from) { return *reinterpret_cast<const Pack<T, N>*>(from); }

template <int N, class T>
DEVICE void store(T* to, const Pack<T, N>& values) { *reinterpret_cast<Pack<T, N>*>(to) = values; }

template <int N = 4>
DEVICE Pack<float, N> load(const bf16* from) {
    const Pack<unsigned, N / 2> pairs = load<N / 2>(reinterpret_cast<const unsigned*>(from));
    Pack<float, N> values;
    UNROLL for (int i = 0; i < N; ++i) values.at[i] = i % 2 ? high_half(pairs.at[i / 2]) : low_half(pairs.at[i / 2]);
    return values;
}

template <int N>
DEVICE void store(bf16* to, const Pack<float, N>& values) {
    Pack<unsigned, N / 2> pairs;
    UNROLL for (int i = 0; i < N / 2; ++i) pairs.at[i] = round_pair(values.at[2 * i], values.at[2 * i + 1]);
    store(reinterpret_cast<unsigned*>(to), pairs);
}

DEVICE void put(real* to, real value) { *to = value; }
DEVICE void put(bf16* to, float value) { to->bits = (unsigned short)round_pair(value, 0); }

template <int N>
DEVICE void operator+=(Pack<real, N>& sum, const Pack<real, N>& term) {
    UNROLL for (int i = 0; i < N; ++i) sum.at[i] += term.at[i];
}

// Over each aligned group of `lanes` lanes, a power of two. The whole warp must call these.
template <class T>
DEVICE T lane_sum(T x, int lanes) {
    UNROLL for (int gap = 16; gap; gap /= 2)
        if (gap < lanes) x += __shfl_xor_sync(~0u, x, gap);
    return x;
}

DEVICE real lane_max(real x, int lanes) {
    UNROLL for (int gap = 16; gap; gap /= 2)
        if (gap < lanes) x = maximum(x, __shfl_xor_sync(~0u, x, gap));
    return x;
}

// Over the block, in a fixed order. Every thread calls it, and thread 0 gets the sum.
template <class T>
DEVICE T block_sum(T x) {
    __shared__ T of_warp[32];
    x = lane_sum(x, 32);
    __syncthreads();  // an earlier call may still be reading
    if (threadIdx.x % 32 == 0) of_warp[threadIdx.x / 32] = x;
    __syncthreads();
    if (threadIdx.x == 0)
        _Pragma("unroll 1") for (int warp = 1; warp < int(blockDim.x / 32); ++warp) x += of_warp[warp];
    return x;
}

// One row's dropout settings in one layer.
struct Mask {
    unsigned row_key, threshold;
    real dropout_scale;
};

#include "formulas"

template <class Unit>
DEVICE Mask mask_of(const Batch& batch, const Layer& layer, int row) {
    if constexpr (!Unit::DROPS) return {};
    const unsigned key = dropout_row_key(batch.step->key, batch.step->count, layer.index, batch.route->first + row);
    return {key, layer.threshold, layer.dropout_scale};
}

// a = f(z) for N units of a row, with what the way back needs, into the layer's buffers. Padding stays 0.
template <class Unit, int N>
DEVICE void activate_pack(const Batch& batch, const Layer& layer, int row, int column, Pack<real, N>& z_then_a,
                          Pack<real, N>& kept) {
    const Mask mask = mask_of<Unit>(batch, layer, row);
    UNROLL for (int i = 0; i < N; ++i) {
        const real a = Unit::forward(z_then_a.at[i], mask, column + i, kept.at[i]);
        z_then_a.at[i] = column + i < layer.n ? a : 0;
    }
    const Index at = Index(row) * layer.ld + column;
    store(layer.a + at, z_then_a);
    if (!Unit::FROM_VALUE && layer.kept) store(layer.kept + at, kept);
}

// delta = product * f'(z) for N units of a row. Padding stays 0.
template <class Unit, int N>
DEVICE Pack<real, N> times_slope(const Layer& layer, int column, Pack<real, N> product, const Pack<real, N>& kept) {
    UNROLL for (int i = 0; i < N; ++i)
        product.at[i] = column + i < layer.n ? product.at[i] * Unit::slope(kept.at[i], layer.dropout_scale) : 0;
    return product;
}
