// A matmul's operands on their way from global memory, through shared memory, into registers.
//
// A panel is 8 KiB of one operand: TILE values along the outer dimension by DEPTH along the inner. It has no padding,
// so that three stages of two blocks fit a multiprocessor with 100 KiB. Swizzling avoids bank conflicts instead.

constexpr int THREADS = 256;
constexpr int PANEL = 8192 / sizeof(real), DEPTH = PANEL / TILE;
constexpr bool ASYNC = STAGES > 2;  // with two stages, plain loads fetch the next panels into registers

// Rows come in runs of RUN. The packs of a run's rows change places within each 32 values, by an exclusive or with the
// next of KEYS multiples of STRIDE. That spreads lanes which read the same columns of different runs over the banks.
template <int WIDTH, int RUN, int KEYS, int STRIDE>
struct Swizzle {
    static constexpr int ROWS = WIDTH < 32 ? 32 / WIDTH : 1;     // that share 32 values
    static constexpr int PERIOD = KEYS > 1 ? RUN * KEYS : ROWS;  // rows, after which the pattern repeats
    static_assert(RUN % ROWS == 0 && KEYS * STRIDE <= 32, "a swizzle must stay within 32 values");

    // Row i of that run. Whole lines of 32 are added last, so that they become an instruction's constant offset.
    template <class T>
    static DEVICE T* at(T* array, unsigned run, int i, unsigned column) {
        const unsigned key = run % KEYS * STRIDE;
        return array + (run * RUN * WIDTH + ((i % ROWS * WIDTH + column) ^ key)) + i / ROWS * ROWS * WIDTH;
    }

    static DEVICE real* at(real* array, unsigned row, unsigned column) {
        return at(array, row / RUN, row % RUN, column);
    }
};

// N values along the outer dimension by 4 along the inner, in the packs in which a panel has them.
template <bool INNER_LAST, int N>
struct Patch {
    static constexpr int ROWS = INNER_LAST ? N : 4, COLUMNS = INNER_LAST ? 4 : N;
    Pack<real, COLUMNS> rows[ROWS];

    DEVICE real at(int outer, int k) const { return INNER_LAST ? rows[outer].at[k] : rows[k].at[outer]; }
};

// An operand, indexed [outer][inner] if INNER_LAST and else [inner][outer]. What lies beyond its extents reads as 0.
template <bool INNER_LAST_, class Swizzled>
struct Panel {
    static constexpr bool INNER_LAST = INNER_LAST_;
    static constexpr int CHUNK = 16 / sizeof(real), COPIES = PANEL / CHUNK / THREADS;
    static constexpr int WIDTH = INNER_LAST ? DEPTH : TILE, ACROSS = WIDTH / CHUNK, DOWN = THREADS / ACROSS;
    static constexpr int OUTER_STRIDE = INNER_LAST ? DEPTH : 1;
    const real* next;  // this thread's first chunk of the next panel
    Index ld;
    int rows, columns;  // that exist, from there on
    Pack<real, CHUNK> held[COPIES];

    // The tile starts at `first` of the `outer` values.
    DEVICE Panel(const real* data, Index ld, int first, int outer, int inner) : ld(ld) {
        const int row = (INNER_LAST ? first : 0) + threadIdx.x / ACROSS;
        const int column = (INNER_LAST ? 0 : first) + threadIdx.x % ACROSS * CHUNK;
        next = data + row * ld + column;
        rows = (INNER_LAST ? outer : inner) - row, columns = (INNER_LAST ? inner : outer) - column;
    }

    static DEVICE real* own(real* panel, int copy) {
        constexpr int SAME = DOWN % Swizzled::PERIOD == 0;  // whether all copies are swizzled alike, and share a base
        const unsigned row = threadIdx.x / ACROSS + !SAME * copy * DOWN;
        return Swizzled::at(panel, row, threadIdx.x % ACROSS * CHUNK) + SAME * copy * DOWN * WIDTH;
    }

    // Begin to bring in the next panel, which starts at k.
    DEVICE void fetch(real* panel, int k) {
        UNROLL for (int copy = 0; copy < COPIES; ++copy) {
            const bool exists = INNER_LAST ? copy * DOWN < rows && k < columns : k + copy * DOWN < rows && 0 < columns;
            const real* const from = next + copy * DOWN * ld;
            if constexpr (ASYNC) copy_async(own(panel, copy), from, exists);
            else held[copy] = exists ? load<CHUNK>(from) : Pack<real, CHUNK>{};
        }
        next += INNER_LAST ? DEPTH : DEPTH * ld;
    }

    DEVICE void stash(real* panel) const {
        UNROLL for (int copy = 0; copy < COPIES; ++copy) store(own(panel, copy), held[copy]);
    }

    // The patch that starts at N * group + further along the outer dimension, and at 4 * quad along the inner.
    // A run of the swizzle must be a patch's rows, and `further` must leave its pattern the same.
    template <int N>
    static DEVICE Patch<INNER_LAST, N> read(const real* panel, unsigned group, int further, unsigned quad) {
        using Read = Patch<INNER_LAST, N>;
        const unsigned run = INNER_LAST ? group : quad, column = INNER_LAST ? 4 * quad : N * group;
        Read patch;
        UNROLL for (int i = 0; i < Read::ROWS; ++i)
            patch.rows[i] = load<Read::COLUMNS>(Swizzled::at(panel, run, i, column) + further * OUTER_STRIDE);
        return patch;
    }
};
