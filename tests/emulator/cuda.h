// The part of CUDA C++ that gpubp's kernels use, for g++. It goes in front of a kernel's text.
#include "ptx.h"
#include "runtime.h"

#define __device__
#define __forceinline__ inline
#define __global__
#define __grid_constant__
#define __launch_bounds__(...)
#define __shared__ static  // so a module's zero-initialised data is its static shared memory
#define __syncthreads emulator_barrier
#define __syncwarp emulator_warp_barrier
#define threadIdx emulator_thread_index()
#define blockIdx emulator_block_index()
#define blockDim emulator_block_size()
#define gridDim emulator_grid_size()

#define UNARY(name)                                              \
    inline float name(float x) { return __builtin_##name##f(x); } \
    inline double name(double x) { return __builtin_##name(x); }
UNARY(fabs) UNARY(sqrt) UNARY(exp) UNARY(expm1) UNARY(log) UNARY(log1p) UNARY(tanh) UNARY(sin) UNARY(cos)
inline float fma(float x, float y, float z) { return __builtin_fmaf(x, y, z); }
inline double fma(double x, double y, double z) { return __builtin_fma(x, y, z); }
inline float __fmul_rn(float x, float y) { return x * y; }
inline double __dmul_rn(double x, double y) { return x * y; }
inline int min(int x, int y) { return x < y ? x : y; }
inline unsigned __float_as_uint(float x) { return __builtin_bit_cast(unsigned, x); }
inline float __uint_as_float(unsigned bits) { return __builtin_bit_cast(float, bits); }

inline void atomicMin(int* at, int value) { emulator_atomic(at, sizeof *at, value, false); }
inline void atomicMin(long long* at, long long value) { emulator_atomic(at, sizeof *at, value, false); }
inline void atomicMax(int* at, int value) { emulator_atomic(at, sizeof *at, value, true); }

inline double __shfl_xor_sync(unsigned mask, double x, int gap) {
    return __builtin_bit_cast(double, emulator_shuffle(mask, __builtin_bit_cast(unsigned long long, x), gap));
}

inline float __shfl_xor_sync(unsigned mask, float x, int gap) {
    return __uint_as_float(emulator_shuffle(mask, __builtin_bit_cast(unsigned, x), gap));
}

inline Size __cvta_generic_to_global(const void* at) { return Size(at); }
inline Size __cvta_generic_to_shared(const void* at) { return emulator_shared_address(at); }

// What the host learns of a kernel, and how it calls one with arguments as bytes.
namespace emulator {

template <class T> constexpr char KIND = __is_class(T) ? 'V' : 'i';
template <class T> constexpr char KIND<T*> = 'p';
template <> constexpr char KIND<float> = 'f';
template <> constexpr char KIND<double> = 'f';

template <class... Parameters>
struct Signature {
    static constexpr char kinds[] = {KIND<Parameters>..., 0};
    static constexpr int sizes[] = {int(sizeof(Parameters))...};

    template <auto kernel, int... i>
    __attribute__((no_sanitize_thread)) static void call(void** arguments) {
        if constexpr (sizeof...(i) < sizeof...(Parameters)) call<kernel, i..., sizeof...(i)>(arguments);
        else kernel(*static_cast<Parameters*>(arguments[i])...);
    }
};

template <class... Parameters>
Signature<Parameters...> signature_of(void (*)(Parameters...));

}  // namespace emulator

extern "C" __attribute__((visibility("hidden"))) char __ehdr_start[], __bss_start[], _end[];

#define EXPORT(kernel)                                                              \
    using Signature = decltype(emulator::signature_of(kernel));                     \
    extern "C" __attribute__((visibility("default"))) const Module module = { \
        Signature::call<kernel>, Signature::kinds, Signature::sizes, __ehdr_start, __bss_start, _end};
