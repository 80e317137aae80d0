// PTX's registers and instructions. ptx.py turns asm statements into calls of these.
#pragma once
#include "runtime.h"

// Each access is inlined, so that the runtime can tell it from others by its return address.
#define INSTRUCTION __attribute__((always_inline)) inline void

namespace ptx {

template <class T> constexpr bool IS_FLOAT = __is_same(T, float) || __is_same(T, double);

// A kind of register. Whatever the kind, a register holds bits.
template <class Bits, bool FLOAT>
struct Kind {
    static constexpr Bits UNSET = ~Bits(0);  // in an output that is read before it is written: NaN, as a float

    template <class T>
    static constexpr bool SUITS = sizeof(T) == sizeof(Bits) && IS_FLOAT<T> == FLOAT && !__is_class(T);

    template <class T>
    static Bits of(T value) {
        static_assert(SUITS<T>, "an asm operand's type does not match its constraint");
        return __builtin_bit_cast(Bits, value);
    }

    template <class T>
    static void to(T& value, Bits bits) {
        static_assert(SUITS<T>, "an asm operand's type does not match its constraint");
        value = __builtin_bit_cast(T, bits);
    }
};

using b16 = Kind<unsigned short, false>;
using b32 = Kind<unsigned, false>;
using b64 = Kind<unsigned long long, false>;
using f32 = Kind<unsigned, true>;
using f64 = Kind<unsigned long long, true>;

struct Address {
    StateSpace space;
    Size value;
};

template <class Bits, class... More>
INSTRUCTION st(Address to, Bits first, More... more) {
    const Bits values[] = {first, more...};
    emulator_store(to.space, to.value, values, sizeof values);
}

template <class Bits, class... More>
INSTRUCTION ld(Address from, Bits& first, More&... more) {
    Bits values[1 + sizeof...(More)];
    emulator_load(from.space, from.value, values, sizeof values);
    int i = 0;
    first = values[i], ((more = values[++i]), ...);
}

INSTRUCTION prefetch(Address at) { emulator_prefetch(at.value); }

INSTRUCTION cp_async(Address to, Address from, Size read) { emulator_copy(to.value, from.value, read); }

inline unsigned round_to_bf16(unsigned bits) {
    return (bits & 0x7fffffff) > 0x7f800000 ? 0x7fff : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
}

// The first source goes to the upper half.
INSTRUCTION cvt_bf16x2(unsigned& d, unsigned a, unsigned b) { d = round_to_bf16(a) << 16 | round_to_bf16(b); }

// max and min. With .NaN, one NaN gives NaN; without, it gives the other operand.
INSTRUCTION extreme(bool largest, bool keeps_nan, unsigned& d, unsigned a, unsigned b) {
    const float x = __builtin_bit_cast(float, a), y = __builtin_bit_cast(float, b);
    if (x != x || y != y) d = keeps_nan || (x != x && y != y) ? 0x7fffffff : x != x ? b : a;
    else if (x == y) d = largest ? a & b : a | b;  // +0 is more than -0
    else d = (x > y) == largest ? a : b;
}

INSTRUCTION ldmatrix(unsigned& d0, unsigned& d1, unsigned& d2, unsigned& d3, Address row, bool transposed) {
    const Quad d = emulator_load_matrices(row.value, transposed);
    d0 = d.words[0], d1 = d.words[1], d2 = d.words[2], d3 = d.words[3];
}

INSTRUCTION mma(unsigned& d0, unsigned& d1, unsigned& d2, unsigned& d3, MmaSources sources, bool bf16) {
    const Quad d = emulator_mma(sources, bf16);
    d0 = d.words[0], d1 = d.words[1], d2 = d.words[2], d3 = d.words[3];
}

}  // namespace ptx
