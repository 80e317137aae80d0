// narrow_off_chip: the forward pass, the cost and all deltas of a narrow network that does not fit on chip. It stores
// every a and delta in bf16, for a library to make dW of, and sums the biases' gradients itself.
//
// Shapes    Shape<l> is as in chain.cuh, with the layer's OFFSET in `rounded` and its first word W in shared memory.
//           The input may have any width, and other layers up to 128. The launch takes the batch's rows from `begin` to
//           `batch.rows`, and the layers' arrays and `by_input`, which is delta[0] if INPUTS, start with row `begin`.
//           `parts` is (blocks, LAYERS, 128). Without TRAIN it stops at the head, and stores only the outputs.
// Tile      8 warps, which each carry 16 rows through all layers in registers. A pass is one layer's matmul, forward or
//           back, and takes the weights a page of 64 inputs at a turn. Each turn begins to copy what the next needs: a
//           warp's own rows of x or of what was kept, and the weights, unless they are all RESIDENT. So there are two
//           SIDEs, of SIDE_WORDS each. A warp's results leave through its page on the current side.
// Bound     Memory: an activation costs 4 bytes written and 2 read, and 2 more written if its slope is kept. Each tile
//           reads weights that are not RESIDENT twice, from L2.
#include "common.cuh"
#include "chain.cuh"
#include "page.cuh"

static_assert(WARPS == 8 && STACK == 1, "a page of weights has 16 rows for each warp, and a warp's own page 16 in all");

constexpr int MOST_UNITS = 16 * WARPS;
constexpr int PASSES = TRAIN ? 2 * LAYERS - 1 + INPUTS : LAYERS;

template <int l> constexpr int PAGES = (BLOCKS<l> + PAGE_BLOCKS - 1) / PAGE_BLOCKS;

struct Warp : Chain {
    const ManyLayers& layers;
    const bf16* rounded;
    bf16* by_input;
    int begin;
    int side;                    // the first word of the current one
    float bias_sums[LAYERS][4];  // a 16 x 8 matrix for each layer, whose column j is for the units of block j

    static DEVICE int number() { return threadIdx.x / 32; }

    template <int l>
    static DEVICE bool has_block(int page, int j) {
        return BLOCKS<l> % PAGE_BLOCKS == 0 || PAGE_BLOCKS * page + j < BLOCKS<l>;
    }

    DEVICE Page own(int on_side) const { return Page{shared + on_side}.block(number(), 0); }

    template <int l>
    DEVICE Page weights(int on_side, int page) const {
        return {shared + Shape<l>::W + (RESIDENT ? page * Shape<l>::LD * PITCH : on_side)};
    }

    template <int l>
    DEVICE void fetch_weights(int on_side, int page) const {
        const Page band = weights<l>(on_side, page).block(number(), 0);
        if (BLOCKS<l> == WARPS || number() < BLOCKS<l>)
            band.fetch<Shape<l - 1>::LD>(rounded + Shape<l>::OFFSET, 16 * number(), MOST_UNITS, page);
    }

    template <int l>
    DEVICE void load_parameters() const {
        static_assert(Shape<l>::LD <= MOST_UNITS);
        if constexpr (RESIDENT)
            for (int page = 0; page < PAGES<l - 1>; ++page) fetch_weights<l>(0, page);
        const float bias = layers.at[l - 1].b[min(int(threadIdx.x), Shape<l>::LD - 1)];
        if constexpr (l < LAYERS) load_parameters<l + 1>();  // all layers' loads are in flight before the first store
        if (threadIdx.x < Shape<l>::LD) reinterpret_cast<float*>(shared + Shape<l>::B)[threadIdx.x] = bias;
    }

    static __device__ constexpr int layer_of(int pass) { return pass < LAYERS ? pass + 1 : 2 * LAYERS - pass; }

    // Begin to fill the other side, for a turn of the tile in which this warp's first row is `start`.
    template <int pass>
    DEVICE void request(int page, int start) const {
        constexpr int l = layer_of(pass), LD = Shape<l - 1>::LD;
        const int other = SIDE_WORDS - side, top = start - begin, end = batch.rows - begin;
        if constexpr (!RESIDENT) fetch_weights<l>(other, page);
        if constexpr (pass == 0) own(other).fetch<LD>(layers.at[0].a_in, top, end, page);
        if constexpr (pass >= LAYERS && l > 1) own(other).fetch<LD>(layers.at[l - 2].kept, top, end, page);
        commit_copies();
    }

    // Returns the turn's weights.
    template <int pass>
    DEVICE Page take_turn(int page) {
        constexpr int l = layer_of(pass);
        wait_for_copies<0>();
        if constexpr (RESIDENT) __syncwarp();  // this turn's side is full, and the last turn's is done with
        else __syncthreads();                  // likewise, for the weights that all warps share
        side = SIDE_WORDS - side;
        if (page + 1 < PAGES<l - 1>) request<pass>(page + 1, first);
        else if constexpr (pass + 1 < PASSES) request<pass + 1>(0, first);
        else request<0>(0, first + gridDim.x * TILE_ROWS);
        return weights<l>(side, page);
    }

    // Store one page of this warp's rows of layer l. It stays in the warp's own page too.
    template <int l>
    DEVICE void put(bf16* to, int page, const Fragment* blocks) const {
        __syncwarp();  // what was in the page has been read
        UNROLL for (int j = 0; j < PAGE_BLOCKS; ++j)
            if (has_block<l>(page, j)) blocks[j].write(own(side).block(0, j));
        __syncwarp();  // every lane's values are there
        own(side).store_to<Shape<l>::LD>(to, first - begin, batch.rows - begin, page);
    }

    // The transposed block, times a matrix with ones in a single column, adds the rows' sums to that column.
    template <int l>
    DEVICE void put_delta(int page, const Band<l, Fragment>& delta) {
        put<l>(layers.at[l - 1].delta, page, delta.at[0] + PAGE_BLOCKS * page);
        UNROLL for (int j = 0; j < PAGE_BLOCKS; ++j)
            if (has_block<l>(page, j)) {
                const unsigned ones = afresh(lane_index() / 4) == PAGE_BLOCKS * page + j ? ONES : 0;
                mma(bias_sums[l - 1], Fragment::left_transposed(own(side).block(0, j)).pairs, ones, ones);
            }
    }

    // `a_in(page, k)` gives a block of the layer's input.
    template <int l, class Input>
    DEVICE void forward(Input a_in) {
        Band<l, Sums> z = biased<l>();
        _Pragma("unroll 2") for (int page = 0; page < PAGES<l - 1>; ++page) {
            const Page w = take_turn<l - 1>(page);
            UNROLL for (int k = 0; k < PAGE_BLOCKS; ++k)
                if (has_block<l - 1>(page, k)) {
                    const Fragment left = a_in(page, k);
                    UNROLL for (int j = 0; j < BLOCKS<l>; ++j)
                        z.at[0][j].add_product(left, Fragment::right_transposed(w.block(j, k)));
                }
        }
        if constexpr (l == 1 && LAYERS > 1) request_targets();
        if constexpr (l < LAYERS) {
            const Layer& layer = layers.at[l - 1];
            Fragment slopes[PAGE_BLOCKS];
            const Band<l, Fragment> a = activate<l>(layer, z, [&](int, int j, Fragment slope) {
                slopes[j % PAGE_BLOCKS] = slope;
                if ((j + 1) % PAGE_BLOCKS == 0 || j + 1 == BLOCKS<l>) put<l>(layer.kept, j / PAGE_BLOCKS, slopes);
            });
            if constexpr (TRAIN)
                UNROLL for (int page = 0; page < PAGES<l>; ++page) put<l>(layer.a, page, a.at[0] + PAGE_BLOCKS * page);
            forward<l + 1>([&](int page, int k) { return a.at[0][PAGE_BLOCKS * page + k]; });
        } else if constexpr (TRAIN) {
            const Band<l, Fragment> delta = head(z);
            UNROLL for (int page = 0; page < PAGES<l>; ++page) put_delta<l>(page, delta);
            backward<l>(delta);
        } else {
            head(z);
        }
    }

    // A page of W^T delta, for layer l - 1.
    template <int l>
    DEVICE Pack<Sums, PAGE_BLOCKS> carry_back(int page, const Band<l, Fragment>& delta) {
        const Page w = take_turn<2 * LAYERS - l>(page);
        Pack<Sums, PAGE_BLOCKS> product = {};
        UNROLL for (int k = 0; k < BLOCKS<l>; ++k)
            UNROLL for (int j = 0; j < PAGE_BLOCKS; ++j)
                if (has_block<l - 1>(page, j))
                    product.at[j].add_product(delta.at[0][k], Fragment::right(w.block(k, j)));
        return product;
    }

    template <int l>
    DEVICE void backward(const Band<l, Fragment>& delta) {
        if constexpr (l > 1) {
            Band<l - 1, Fragment> below;
            UNROLL for (int page = 0; page < PAGES<l - 1>; ++page) {
                const auto product = carry_back<l>(page, delta);
                UNROLL for (int j = 0; j < PAGE_BLOCKS; ++j)
                    if (const int block = PAGE_BLOCKS * page + j; block < BLOCKS<l - 1>) {
                        const Fragment kept = Fragment::left(own(side).block(0, j));
                        below.at[0][block] = live(hadamard<l - 1>(layers.at[l - 2], block, product.at[j], kept));
                    }
                put_delta<l - 1>(page, below);
            }
            backward<l - 1>(below);
        } else if constexpr (INPUTS) {
            _Pragma("unroll 2") for (int page = 0; page < PAGES<0>; ++page) {
                const auto product = carry_back<1>(page, delta);
                Fragment blocks[PAGE_BLOCKS];
                UNROLL for (int j = 0; j < PAGE_BLOCKS; ++j) blocks[j] = product.at[j].rounded();
                put<0>(by_input, page, blocks);
            }
        }
    }

    // Rows past the end have kept 0, where a slope need not be finite.
    DEVICE Fragment live(Fragment delta) const {
        UNROLL for (int q = 0; q < 4; ++q) delta.pairs[q] = position(first, 0, q % 2) < batch.rows ? delta.pairs[q] : 0;
        return delta;
    }

    // Add up the warps' sums in their order. Eight neighbouring words hold neighbouring units.
    DEVICE void write_bias_sums(float* parts) const {
        float* const of_warp = reinterpret_cast<float*>(shared);
        const int word = threadIdx.x, unit = word % 32 / 8 * 32 + word / 32 % 2 * 16 + word / 64 * 8 + word % 8;
        UNROLL for (int l = 0; l < LAYERS; ++l) {
            __syncthreads();  // all copies have landed, and what was there has been read
            UNROLL for (int i = 0; i < 4; ++i)
                of_warp[number() * MOST_UNITS + 32 * i + lane_index() % 4 * 8 + lane_index() / 4] = bias_sums[l][i];
            __syncthreads();  // every warp's sums are there
            if (word < MOST_UNITS) {
                float sum = 0;
                UNROLL for (int warp = 0; warp < WARPS; ++warp) sum += of_warp[warp * MOST_UNITS + word];
                parts[l * MOST_UNITS + unit] = sum;
            }
        }
    }
};

extern "C" __global__ void __launch_bounds__(32 * WARPS, 1) narrow_off_chip(
    const __grid_constant__ Batch batch, const __grid_constant__ ManyLayers layers, const operand* rounded,
    operand* by_input, real* parts, int begin) {
    const int offset = Warp::number() * 16, first_tile = begin + blockIdx.x * TILE_ROWS;
    Warp warp{{batch, reinterpret_cast<unsigned*>(dynamic_shared())}, layers, rounded, by_input, begin};
    warp.request<0>(0, first_tile + offset);
    warp.load_parameters<1>();
    commit_copies(), wait_for_copies<0>();
    __syncthreads();  // the parameters are there
    for (int start = first_tile; start < batch.rows; start += gridDim.x * TILE_ROWS) {
        warp.begin_tile(start + offset);
        warp.forward<1>([&](int, int k) { return Fragment::left(warp.own(warp.side).block(0, k)); });
    }
    wait_for_copies<0>();
    if constexpr (TRAIN) warp.write_bias_sums(parts + Index(blockIdx.x) * LAYERS * MOST_UNITS);
    const double cost = block_sum(warp.cost);
    if (threadIdx.x == 0) batch.costs[blockIdx.x] += cost;  // to that of the batch's earlier launches
}
