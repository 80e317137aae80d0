// narrow: forward, cost and backward for a whole narrow network, on tensor cores, with nothing but the inputs read
// from memory and one partial gradient per block written.
//
// Shapes    Shape<l> is as in chain.cuh, with the layer's OFFSET in the flat parameters, and its places in shared
//           memory, in words: W, A, KEPT and DELTA. Without TRAIN it stops at the head.
// Tile      A block keeps the weights in shared memory as bf16, and takes WARPS * STACK * 16 rows at a time. Each warp
//           carries its own STACK * 16 rows through all layers in registers. For dW the warps instead share out the
//           matrix, as a grid DOWN warps high, and each sums its part over all the block's rows, tile after tile.
// Bound     Shared memory: every warp reads all weights twice per tile, and a strip of each a and delta.
#include "common.cuh"
#include "chain.cuh"

// Where a lane's pair of quarter q lies among a block's 16 units. The inputs are dealt out so that a lane's two pairs
// are neighbours in memory; a matmul does not mind, as the first layer's weights are dealt out alike.
template <int l>
DEVICE int unit_of(int q) { return l == 0 ? lane_index() % 4 * 4 + q / 2 * 2 : quarter_column(q); }

// This warp's share of the gradients of layers 1 to l.
template <int l>
struct Gradients : Gradients<l - 1> {
    static constexpr int DOWN = Shape<l>::DOWN, ACROSS = WARPS / DOWN;
    static constexpr int HIGH = (BLOCKS<l> + DOWN - 1) / DOWN, WIDE = (BLOCKS<l - 1> + ACROSS - 1) / ACROSS;
    Sums w[HIGH][WIDE];
    float b[HIGH][4];

    // A warp whose share reaches past the matrix repeats the last block, and does not store it.
    static DEVICE int top() { return threadIdx.x / 32 % DOWN * HIGH; }
    static DEVICE int side() { return threadIdx.x / 32 / DOWN * WIDE; }

    DEVICE void add(unsigned* shared) {
        if (top() >= BLOCKS<l> || side() >= BLOCKS<l - 1>) return;
        _Pragma("unroll 4") for (int k = 0; k < WARPS * STACK; ++k) {
            Fragment a[WIDE];
            UNROLL for (int j = 0; j < WIDE; ++j) {
                const int block = k * BLOCKS<l - 1> + min(side() + j, BLOCKS<l - 1> - 1);
                a[j] = Fragment::right(shared + Shape<l - 1>::A + block * BLOCK_WORDS);
            }
            UNROLL for (int i = 0; i < HIGH; ++i) {
                const int block = k * BLOCKS<l> + min(top() + i, BLOCKS<l> - 1);
                const Fragment delta = Fragment::left_transposed(shared + Shape<l>::DELTA + block * BLOCK_WORDS);
                UNROLL for (int j = 0; j < WIDE; ++j) w[i][j].add_product(delta, a[j]);
                if (side() == 0) mma(b[i], delta.pairs, ONES, ONES);
            }
        }
    }

    DEVICE void write(float* flat) const {
        constexpr int IN = Shape<l - 1>::LD;
        UNROLL for (int i = 0; i < HIGH; ++i)
            UNROLL for (int q = 0; q < 4; ++q) {
                const int unit = 16 * (top() + i) + quarter_row(q);
                if (unit >= Shape<l>::LD) continue;
                UNROLL for (int j = 0; j < WIDE; ++j)
                    if (side() + j < BLOCKS<l - 1>)
                        store(flat + Shape<l>::OFFSET + unit * IN + 16 * (side() + j) + unit_of<l - 1>(q),
                              Pack<float, 2>{{w[i][j].at[2 * q], w[i][j].at[2 * q + 1]}});
                if (q < 2 && side() == 0 && lane_index() % 4 == 0)
                    flat[Shape<l>::OFFSET + Shape<l>::LD * IN + unit] = b[i][2 * q];
            }
        Gradients<l - 1>::write(flat);
    }
};

template <>
struct Gradients<0> {
    DEVICE void write(float*) const {}
};

struct Warp : Chain {
    const Layers& layers;
    int sources[STACK][2];                    // the next tile's rows in the data set
    Pack<float> inputs[STACK][2][BLOCKS<0>];  // and their inputs, on their way from memory
    Gradients<TRAIN ? LAYERS : 0> gradients;

    template <int l>
    DEVICE unsigned* own(int buffer, int s, int j) const {
        return shared + buffer + ((threadIdx.x / 32 * STACK + s) * BLOCKS<l> + j) * BLOCK_WORDS;
    }

    template <int l>
    DEVICE void keep(int buffer, const Band<l, Fragment>& values) const {
        UNROLL for (int s = 0; s < STACK; ++s)
            UNROLL for (int j = 0; j < BLOCKS<l>; ++j) values.at[s][j].write(own<l>(buffer, s, j));
    }

    template <int l>
    DEVICE void load_parameters() const {
        constexpr int IN = BLOCKS<l - 1>, COUNT = BLOCKS<l> * IN, TRIPS = (COUNT + WARPS - 1) / WARPS;
        const Layer& layer = layers.at[l - 1];
        Pack<float, 2> w[TRIPS][4];
        UNROLL for (int t = 0; t < TRIPS; ++t)
            UNROLL for (int q = 0; q < 4; ++q) {
                const int block = min(t * WARPS + int(threadIdx.x / 32), COUNT - 1);
                const int unit = block / IN * 16 + quarter_row(q), input = block % IN * 16 + unit_of<l - 1>(q);
                w[t][q] = load<2>(layer.w + unit * Shape<l - 1>::LD + input);
            }
        const float bias = layer.b[min(int(threadIdx.x), Shape<l>::LD - 1)];
        if constexpr (l < LAYERS) load_parameters<l + 1>();  // all layers' loads are in flight before the first store
        UNROLL for (int t = 0; t < TRIPS; ++t)
            UNROLL for (int q = 0; q < 4; ++q)
                if (const int block = t * WARPS + threadIdx.x / 32; block < COUNT)
                    shared[Shape<l>::W + block * BLOCK_WORDS + 32 * q + lane_index()] =
                        round_pair(w[t][q].at[0], w[t][q].at[1]);
        if (threadIdx.x < Shape<l>::LD) reinterpret_cast<float*>(shared + Shape<l>::B)[threadIdx.x] = bias;
    }

    DEVICE void find_rows(int start) {
        UNROLL for (int s = 0; s < STACK; ++s)
            UNROLL for (int half = 0; half < 2; ++half)
                sources[s][half] = DIRECT ? batch.staged.sources[row(start, s, half)] : row(start, s, half);
    }

    // DIRECT reads float32 rows from the data set itself. Otherwise `stage` has converted them.
    DEVICE void fetch_inputs() {
        const float* x = static_cast<const float*>(batch.route->x);
        UNROLL for (int s = 0; s < STACK; ++s)
            UNROLL for (int half = 0; half < 2; ++half)
                UNROLL for (int j = 0; j < BLOCKS<0>; ++j) {
                    const Index source = sources[s][half];
                    const int column = 16 * j + unit_of<0>(0);
                    Pack<float>& to = inputs[s][half][j];
                    if (!DIRECT) to = load(layers.at[0].a_in + source * Shape<0>::LD + column);
                    else to = column < Shape<0>::N ? load(x + source * Shape<0>::N + column) : Pack<float>{};
                }
    }

    DEVICE void run_tile() {
        Band<0, Fragment> x;
        bool finite = true;
        UNROLL for (int s = 0; s < STACK; ++s)
            UNROLL for (int q = 0; q < 4; ++q)
                UNROLL for (int j = 0; j < BLOCKS<0>; ++j) {
                    const float* pair = inputs[s][q % 2][j].at + q / 2 * 2;
                    finite &= is_finite(pair[0]) & is_finite(pair[1]);
                    x.at[s][j].pairs[q] = round_pair(pair[0], pair[1]);
                }
        if (!finite) atomicMax(&batch.status->bad_input, 1);
        find_rows(first + gridDim.x * TILE_ROWS);
        forward<1>(x);
    }

    template <int l>
    DEVICE void forward(const Band<l - 1, Fragment>& a_in) {
        if constexpr (TRAIN) keep<l - 1>(Shape<l - 1>::A, a_in);
        if constexpr (!TRAIN && l == (LAYERS < 2 ? 1 : 2)) fetch_inputs();
        Band<l, Sums> z = biased<l>();
        UNROLL for (int k = 0; k < BLOCKS<l - 1>; ++k)
            UNROLL for (int j = 0; j < BLOCKS<l>; ++j) {
                const int block = j * BLOCKS<l - 1> + k;
                const Fragment w = Fragment::right_transposed(shared + Shape<l>::W + block * BLOCK_WORDS);
                UNROLL for (int s = 0; s < STACK; ++s) z.at[s][j].add_product(a_in.at[s][k], w);
            }
        if constexpr (l == 1 && LAYERS > 1) request_targets();
        if constexpr (l < LAYERS) {
            const auto keep_slope = [&](int s, int j, Fragment slope) { slope.write(own<l>(Shape<l>::KEPT, s, j)); };
            forward<l + 1>(activate<l>(layers.at[l - 1], z, keep_slope));
        } else if constexpr (TRAIN) {
            backward<l>(head(z));
        } else {
            head(z);
        }
    }

    template <int l>
    DEVICE void backward(const Band<l, Fragment>& delta) {
        keep<l>(Shape<l>::DELTA, delta);
        __syncthreads();  // every warp's deltas are there; and a[l+1] is done with, so the next ones may replace it
        if constexpr (l == (LAYERS < 2 ? 1 : 2)) fetch_inputs();
        static_cast<Gradients<l>&>(gradients).add(shared);
        if constexpr (l > 1) backward<l - 1>(carry_back<l - 1>(delta));
    }

    template <int l>
    DEVICE Band<l, Fragment> carry_back(const Band<l + 1, Fragment>& above) const {
        Band<l, Sums> product = {};
        UNROLL for (int k = 0; k < BLOCKS<l + 1>; ++k)
            UNROLL for (int j = 0; j < BLOCKS<l>; ++j) {
                const Fragment w = Fragment::right(shared + Shape<l + 1>::W + (k * BLOCKS<l> + j) * BLOCK_WORDS);
                UNROLL for (int s = 0; s < STACK; ++s) product.at[s][j].add_product(above.at[s][k], w);
            }
        Band<l, Fragment> delta;
        UNROLL for (int s = 0; s < STACK; ++s)
            UNROLL for (int j = 0; j < BLOCKS<l>; ++j) {
                const Fragment kept = Fragment::left(own<l>(Shape<l>::KEPT, s, j));
                delta.at[s][j] = hadamard<l>(layers.at[l - 1], j, product.at[s][j], kept);
            }
        return delta;
    }
};

extern "C" __global__ void __launch_bounds__(32 * WARPS, 1) narrow(
    const __grid_constant__ Batch batch, const __grid_constant__ Layers layers, real* parts, Index stride) {
    const int offset = threadIdx.x / 32 * STACK * 16;
    Warp warp{{batch, reinterpret_cast<unsigned*>(dynamic_shared())}, layers};
    warp.find_rows(blockIdx.x * TILE_ROWS + offset);
    warp.load_parameters<1>();
    warp.fetch_inputs();
    __syncthreads();  // the parameters are there
    for (int start = blockIdx.x * TILE_ROWS; start < batch.rows; start += gridDim.x * TILE_ROWS) {
        warp.begin_tile(start + offset);
        warp.run_tile();
        if (TRAIN) __syncthreads();  // every warp is done with this tile's activations and deltas
    }
    warp.gradients.write(parts + blockIdx.x * stride);
    const double cost = block_sum(warp.cost);
    if (threadIdx.x == 0) batch.costs[blockIdx.x] = cost;
}
