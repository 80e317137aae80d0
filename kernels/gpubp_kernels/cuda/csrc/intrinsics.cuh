// All that plain C++ cannot say.

// Stores to global memory that stay one instruction. The compiler splits a plain store of values that it has selected
// one by one, as an update's are, into four.
DEVICE void store_whole(float* to, const Pack<float>& v) {
    asm volatile("st.global.v4.f32 [%0], {%1, %2, %3, %4};"
                 :: "l"(__cvta_generic_to_global(to)), "f"(v.at[0]), "f"(v.at[1]), "f"(v.at[2]), "f"(v.at[3])
                 : "memory");
}

DEVICE void store_whole(double* to, const Pack<double>& v) {
    asm volatile("st.global.v2.f64 [%0], {%1, %2}; st.global.v2.f64 [%0 + 16], {%3, %4};"
                 :: "l"(__cvta_generic_to_global(to)), "d"(v.at[0]), "d"(v.at[1]), "d"(v.at[2]), "d"(v.at[3])
                 : "memory");
}

DEVICE void store_whole(bf16* to, unsigned first_pair, unsigned second_pair) {
    asm volatile("st.global.v2.b32 [%0], {%1, %2};"
                 :: "l"(__cvta_generic_to_global(to)), "r"(first_pair), "r"(second_pair) : "memory");
}

// x, as a value that the compiler cannot know. What follows from it is then computed here, and not kept in registers
// from an earlier use or from before a loop.
DEVICE unsigned afresh(unsigned x) {
    asm volatile("" : "+r"(x));
    return x;
}

DEVICE char* dynamic_shared() {
    extern __shared__ __align__(128) char memory[];
    return memory;
}

DEVICE void prefetch(const void* global) {
    asm volatile("prefetch.global.L1 [%0];" ::"l"(__cvta_generic_to_global(global)));
}

// Begin to copy 16 bytes from global to shared memory, past L1 and the registers. Unless the source `exists`, nothing
// is read and the bytes are 0.
DEVICE void copy_async(void* shared, const void* global, bool exists) {
    asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;"
                 :: "r"((unsigned)__cvta_generic_to_shared(shared)), "l"(__cvta_generic_to_global(global)),
                    "r"(exists ? 16 : 0) : "memory");
}

// The copies that this thread has begun since the last call become a group.
DEVICE void commit_copies() { asm volatile("cp.async.commit_group;" ::: "memory"); }

// Wait for all of this thread's groups but the latest PENDING. Other threads see the bytes after a barrier.
template <int PENDING>
DEVICE void wait_for_copies() { asm volatile("cp.async.wait_group %0;" ::"n"(PENDING) : "memory"); }

// Two floats rounded to nearest-even bf16, `low` in the low half.
DEVICE unsigned round_pair(float low, float high) {
    unsigned pair;
    asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
    return pair;
}

// Four 8 x 8 matrices of 16-bit values from shared memory. Lane i names row i % 8 of matrix i / 8, and receives from
// each matrix the two values at row i / 4, columns 2 (i % 4) and the next; if TRANSPOSED, those of the transpose.
template <bool TRANSPOSED>
DEVICE void load_matrices(unsigned (&r)[4], const void* row) {
    const unsigned address = (unsigned)__cvta_generic_to_shared(row);
    if constexpr (TRANSPOSED)
        asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
                     : "=r"(r[0]), "=r"(r[1]), "=r"(r[2]), "=r"(r[3]) : "r"(address) : "memory");
    else
        asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                     : "=r"(r[0]), "=r"(r[1]), "=r"(r[2]), "=r"(r[3]) : "r"(address) : "memory");
}

// c (16 x 8, float32) += a (16 x 16, bf16) b (16 x 8, bf16), across a warp.
DEVICE void mma(float* c, const unsigned (&a)[4], unsigned b0, unsigned b1) {
    asm volatile("mma.sync.aligned.m16n8k16.row.col.f32.bf16.bf16.f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, "
                 "{%0, %1, %2, %3};"
                 : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3])
                 : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1));
}

// c (16 x 8, float32) += a (16 x 8, tf32) b (8 x 8, tf32), across a warp.
DEVICE void mma_tf32(float* c, const unsigned (&a)[4], unsigned b0, unsigned b1) {
    asm volatile("mma.sync.aligned.m16n8k8.row.col.f32.tf32.tf32.f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, "
                 "{%8, %9}, {%0, %1, %2, %3};"
                 : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3])
                 : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1));
}

#if __CUDA_ARCH__ >= 800
// The general `maximum` in one instruction, as ReLU runs on every activation.
DEVICE float maximum(float x, float y) {
    float result;
    asm("max.NaN.f32 %0, %1, %2;" : "=f"(result) : "f"(x), "f"(y));
    return result;
}
#endif
