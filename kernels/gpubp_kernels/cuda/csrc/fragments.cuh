// 16 x 16 blocks of matrices, spread over a warp as tensor cores take them.
//
// A block is four 8 x 8 quarters: q = 0 top left, 1 bottom left, 2 top right, 3 bottom right. Of each quarter a lane
// holds the two values at row lane / 4, columns 2 (lane % 4) and the next. So a matmul's result, once rounded, is
// already the left operand of the next matmul. In shared memory a block lies at a Place, whose `line(place, q, row)`
// is the 16 bytes of one row of a quarter. A plain pointer is to the quarters one after the other, 128 bytes each:
// every access then covers all 32 banks once, with no padding.

constexpr int BLOCK_WORDS = 128;

DEVICE int lane_index() { return threadIdx.x % 32; }
DEVICE int quarter_row(int q) { return q % 2 * 8 + lane_index() / 4; }
DEVICE int quarter_column(int q) { return q / 2 * 8 + lane_index() % 4 * 2; }

template <class Place>
DEVICE unsigned* line(Place place, int q, int row) { return place.line(q, row); }
DEVICE unsigned* line(unsigned* block, int q, int row) { return block + 32 * q + 4 * row; }

struct Fragment {
    unsigned pairs[4];

    template <class Place>
    DEVICE void write(Place block) const {
        UNROLL for (int q = 0; q < 4; ++q) line(block, q, lane_index() / 4)[lane_index() % 4] = pairs[q];
    }

    // FLIPPED transposes each quarter, and CROSSED exchanges quarters 1 and 2. Both together transpose the block.
    template <bool FLIPPED, bool CROSSED, class Place>
    static DEVICE Fragment read(Place block) {
        const int q = lane_index() / 8;
        Fragment fragment;
        load_matrices<FLIPPED>(fragment.pairs, line(block, CROSSED ? q % 2 * 2 + q / 2 : q, lane_index() % 8));
        return fragment;
    }

    template <class Place> static DEVICE Fragment left(Place block) { return read<false, false>(block); }
    template <class Place> static DEVICE Fragment left_transposed(Place block) { return read<true, true>(block); }
    template <class Place> static DEVICE Fragment right(Place block) { return read<true, false>(block); }
    template <class Place> static DEVICE Fragment right_transposed(Place block) { return read<false, true>(block); }
};

// A block of float32 sums. Values 2 q and 2 q + 1 belong to quarter q.
struct Sums {
    float at[8];

    DEVICE void add_product(const Fragment& left, const Fragment& right) {
        mma(at, left.pairs, right.pairs[0], right.pairs[1]);
        mma(at + 4, left.pairs, right.pairs[2], right.pairs[3]);
    }

    DEVICE Fragment rounded() const {
        Fragment fragment;
        UNROLL for (int q = 0; q < 4; ++q) fragment.pairs[q] = round_pair(at[2 * q], at[2 * q + 1]);
        return fragment;
    }
};
