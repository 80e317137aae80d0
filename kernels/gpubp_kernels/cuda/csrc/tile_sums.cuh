// A thread's share of a tile's sums: by fused multiply-adds, or with TF32 or BF16 on tensor cores.
//
// A small tile has too few outputs for 256 threads, so they form SLICES groups that share out the inner dimension,
// STEP values at a time. In each of the tile's HALVES, a thread has GROUP neighbouring rows with PACKS packs each.
// `Along` swizzles a panel whose rows run along the inner dimension, `Across` the other kind, and `Summed` the sums.

template <bool ON_TENSOR_CORES>
struct SumsOn;

// SPAN x SPAN outputs a thread. 8 x 8 take 16 reads of shared memory for 256 FMAs, and 4 x 4 take 8 for 64.
template <>
struct SumsOn<false> {
    static constexpr int GROUP = 4, STEP = 4, HALVES = SPAN / 4, PACKS = HALVES;
    static constexpr int SIDE = TILE / SPAN, SLICES = THREADS / (SIDE * SIDE);
    using Along = Swizzle<DEPTH, 4, SIDE < 8 ? SIDE : 8, 4>;
    using Across = Swizzle<TILE, 4, 1, 4>;
    using Summed = Swizzle<TILE, 4, 2, 16>;
    Pack<real> at[HALVES][GROUP][PACKS];

    static DEVICE unsigned slice() { return threadIdx.x / (SIDE * SIDE); }
    static DEVICE unsigned row_group() { return threadIdx.x / SIDE % SIDE; }
    static DEVICE unsigned column_group(int p) { return p * SIDE + threadIdx.x % SIDE; }
    DEVICE Pack<real> pack(int half, int i, int p) const { return at[half][i][p]; }

    // The right operand's packs are used up one by one, so that few are in registers at once.
    template <class Left, class Right>
    DEVICE void add(const real* left, const real* right, unsigned step) {
        Patch<Left::INNER_LAST, 4> a[HALVES];
        UNROLL for (int half = 0; half < HALVES; ++half)
            a[half] = Left::template read<4>(left, row_group(), half * 4 * SIDE, step);
        UNROLL for (int p = 0; p < PACKS; ++p) {
            const auto b = Right::template read<4>(right, column_group(0), p * 4 * SIDE, step);
            UNROLL for (int n = 0; n < 16; ++n) {
                const int j = Right::INNER_LAST ? n / 4 : n % 4, k = Right::INNER_LAST ? n % 4 : n / 4;
                const real factor = b.at(j, k);
                UNROLL for (int half = 0; half < HALVES; ++half)
                    UNROLL for (int i = 0; i < 4; ++i) at[half][i][p].at[j] += a[half].at(i, k) * factor;
            }
        }
    }
};

// Tensor cores cut the last 13 bits off, which would shrink every product. With half a unit added they round instead.
// This takes two instructions, where `cvt.rna.tf32` compiles to a comparison, an addition and moves.
DEVICE unsigned round_to_tf32(float x) {
    return __float_as_uint(fma(__uint_as_float(__float_as_uint(x) & 0xff800000u), 0x1p-11f, x));
}

// 32 x 32 outputs a warp, twice that in the largest tile, and 16 x 16 in the smallest.
//
// `mma` does not care which rows, columns and inner values it is given, as long as both operands agree on the last.
// So lane 4 g + t reads the patch at group g and quad t of each, in whole packs whichever way the panel lies, and
// rounds it in registers. That leaves it with the sums of row group g and column groups 2 t and 2 t + 1.
template <>
struct SumsOn<true> {
    static constexpr int GROUP = TILE > 16 ? 4 : 2, STEP = 16, HALVES = TILE > 64 ? 2 : 1, PACKS = GROUP / 2;
    static constexpr int ACROSS = TILE / (8 * GROUP), DOWN = ACROSS / HALVES, SLICES = THREADS / 32 / (ACROSS * DOWN);
    static constexpr int WORDS = BF16 ? 2 : 4;  // that hold 4 rounded values
    using Along = Swizzle<DEPTH, GROUP, 2, 16>;
    using Across = Swizzle<TILE, 4, 4, 8>;
    using Summed = Swizzle<TILE, GROUP, 2, GROUP == 4 ? 4 : 16>;
    float at[HALVES][GROUP / 2][GROUP][4];  // for each pair of a group's rows, and each of a group's columns

    static DEVICE unsigned slice() { return threadIdx.x / 32 / (ACROSS * DOWN); }
    static DEVICE unsigned row_group() { return threadIdx.x / 32 / ACROSS % DOWN * 8 + threadIdx.x / 4 % 8; }
    static DEVICE unsigned column_group(int p) { return (threadIdx.x / 32 % ACROSS * 4 + threadIdx.x % 4) * PACKS + p; }

    DEVICE Pack<real> pack(int half, int i, int p) const {
        Pack<real> values;
        UNROLL for (int j = 0; j < 4; ++j) values.at[j] = at[half][i / 2][j % GROUP][i % 2 * 2 + p + j / GROUP];
        return values;
    }

    template <class Read>
    static DEVICE void round(unsigned (&words)[GROUP][WORDS], const Read& patch) {
        UNROLL for (int i = 0; i < GROUP; ++i)
            UNROLL for (int w = 0; w < WORDS; ++w) {
                if constexpr (BF16) words[i][w] = round_pair(patch.at(i, 2 * w), patch.at(i, 2 * w + 1));
                else words[i][w] = round_to_tf32(patch.at(i, w));
            }
    }

    template <class Left, class Right>
    DEVICE void add(const real* left, const real* right, unsigned step) {
        unsigned a[GROUP][WORDS], b[GROUP][WORDS];
        const unsigned quad = 4 * step + threadIdx.x % 4;
        round(b, Right::template read<GROUP>(right, threadIdx.x / 32 % ACROSS * 8 + threadIdx.x / 4 % 8, 0, quad));
        UNROLL for (int half = 0; half < HALVES; ++half) {
            round(a, Left::template read<GROUP>(left, row_group(), half * TILE / 2, quad));
            UNROLL for (int w = 0; w < WORDS; w += 2)
                UNROLL for (int i = 0; i < GROUP; i += 2) {
                    const unsigned two_rows[4] = {a[i][w], a[i + 1][w], a[i][w + 1], a[i + 1][w + 1]};
                    UNROLL for (int j = 0; j < GROUP; ++j) {
                        if constexpr (BF16) mma(at[half][i / 2][j], two_rows, b[j][w], b[j][w + 1]);
                        else mma_tf32(at[half][i / 2][j], two_rows, b[j][w], b[j][w + 1]);
                    }
                }
        }
    }
};

constexpr bool TENSOR = TF32 || BF16;
using TileSums = SumsOn<TENSOR>;
