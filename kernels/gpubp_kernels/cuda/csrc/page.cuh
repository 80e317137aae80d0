// Up to 64 columns of a row-major bf16 matrix, in shared memory. Each row is padded by 16 bytes, so that neither a line
// of 8 rows nor the 8 lines of one row meet a bank twice. A warp moves 16 rows at a time, 128 bytes to 8 lanes.

constexpr int PAGE_BLOCKS = 4, PAGE_COLUMNS = 16 * PAGE_BLOCKS, PITCH = PAGE_COLUMNS / 2 + 4;  // the pitch is in words

struct Page {
    unsigned* words;

    DEVICE Page block(int down, int across) const { return {words + 16 * down * PITCH + 8 * across}; }
    DEVICE unsigned* line(int q, int row) const { return words + (q % 2 * 8 + row) * PITCH + q / 2 * 4; }

    // For this lane's lines of page `number` of a matrix LD wide, from row `top` on: whether each lies before row
    // `end`, its place in the matrix, and its place here.
    template <int LD, class T, class Visit>
    DEVICE void each_line(T* matrix, int top, int end, int number, Visit visit) const {
        const unsigned lane = afresh(lane_index());
        const int row = lane / 8, column = lane % 8 * 8;
        T* const there = matrix + (Index(top + row) * LD + column) + PAGE_COLUMNS * number;
        unsigned* const here = words + row * PITCH + column / 2;
        if (LD % PAGE_COLUMNS == 0 || column < LD - PAGE_COLUMNS * number)
            UNROLL for (int i = 0; i < 16; i += 4) visit(i < end - top - row, there + i * LD, here + i * PITCH);
    }

    // Begin to copy 16 rows here. Those from `end` on become 0.
    template <int LD>
    DEVICE void fetch(const bf16* matrix, int top, int end, int number) const {
        each_line<LD>(matrix, top, end, number, [](bool exists, const bf16* there, unsigned* here) {
            copy_async(here, there, exists);
        });
    }

    template <int LD>
    DEVICE void store_to(bf16* matrix, int top, int end, int number) const {
        each_line<LD>(matrix, top, end, number, [](bool exists, bf16* there, unsigned* here) {
            if (exists) store(reinterpret_cast<unsigned*>(there), load(here));
        });
    }
};
