// The head of one row, for the kernels that write its results to memory.

// Write the row's outputs and delta[L], where those are wanted, and call `keep(j, delta)` for each of this lane's.
// Returns weight * C_x in the row's first lane, and 0 in the others. A row that is not `live` writes nothing and costs
// nothing, but takes part in the shuffles: the whole warp must call this.
template <class Swept, class Keep>
DEVICE real head_of_row(const Batch& batch, const Layer& layer, Index row, bool live, const Swept& z, real* outputs,
                        Keep keep) {
    const real cost = run_head(z, [&](int j, real output, real by_z) {
        if (!live) return;
        const real delta = by_z * z.target.share;
        if (outputs) outputs[row * layer.n + j] = output;
        if (layer.delta) put(layer.delta + row * layer.ld + j, delta);
        keep(j, delta);
    });
    return live && (threadIdx.x & (z.lanes - 1)) == 0 ? z.target.weigh(batch, cost) : 0;
}

// Each block's sum of its threads' costs. Every thread must call it.
DEVICE void store_cost(const Batch& batch, double total) {
    total = block_sum(total);
    if (threadIdx.x == 0) batch.costs[blockIdx.x] = total;
}
