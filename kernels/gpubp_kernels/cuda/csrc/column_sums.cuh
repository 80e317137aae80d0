// The sums of a block's columns, for a bias gradient. Its 256 threads lie `across` to a row, and each has N columns.

// In a fixed order. Every thread calls it, and those of the top row get the sums.
template <int N>
DEVICE Pack<real, N> column_sums(Pack<real, N> sum, int across) {
    __shared__ real of_thread[N][256];
    __syncthreads();  // an earlier call may still be reading
    UNROLL for (int i = 0; i < N; ++i) of_thread[i][threadIdx.x] = sum.at[i];
    __syncthreads();  // every thread's sums are there
    if (int(threadIdx.x) < across)
        _Pragma("unroll 2") for (int other = threadIdx.x + across; other < 256; other += across)
            UNROLL for (int i = 0; i < N; ++i) sum.at[i] += of_thread[i][other];
    return sum;
}
