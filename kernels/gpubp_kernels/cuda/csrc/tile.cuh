// One TILE x TILE block of a matmul, for 256 threads.
//
// Operands  `real` in memory in every precision. With TF32 or BF16 they are rounded on the way to the tensor cores.
// Pipeline  STAGES pairs of panels in dynamic shared memory: one is multiplied while the others are on their way.
// Result    The sums pass through shared memory, where the slices' are added in a fixed order, and come out as packs
//           along the rows.
// Bound     A block reads 2 TILE values for TILE^2 multiply-adds, so small tiles and tensor cores wait for L2.
#include "panel.cuh"
#include "tile_sums.cuh"

// Two blocks leave a thread 128 registers: too few for float64, for plain loads, or for more than 32 sums.
constexpr bool LIGHT = sizeof(real) == 4 && ASYNC;
constexpr int BLOCKS_PER_SM = LIGHT && sizeof(TileSums) <= 32 * sizeof(real) ? 2 : 1;
constexpr int HALF = TILE / TileSums::HALVES;  // rows that pass through shared memory at once
constexpr int STEP = TileSums::STEP, TRIPS = (DEPTH / STEP + TileSums::SLICES - 1) / TileSums::SLICES;  // in a panel
static_assert(TILE >= 16 && TileSums::SLICES >= 1 && DEPTH >= 16, "TILE must be 16, 32, 64, or in float32 128");
static_assert(TileSums::SLICES * HALF * TILE <= STAGES * 2 * PANEL, "the sums must fit where the panels were");

using InnerLast = Panel<true, TileSums::Along>;
using InnerFirst = Panel<false, TileSums::Across>;

// A thread's pth pack of outputs, when the block goes along the rows of its tile.
struct Piece {
    int row, column;

    DEVICE Piece(int p) : row((threadIdx.x + p * THREADS) / (TILE / 4)), column(threadIdx.x % (TILE / 4) * 4) {}
    DEVICE bool within(int rows, int columns) const { return row < rows && column < columns; }
    static __device__ constexpr int count(int rows) { return (rows * TILE / 4 + THREADS - 1) / THREADS; }
};

struct Product {
    TileSums sums = {};

    static DEVICE real* panels(int stage) { return reinterpret_cast<real*>(dynamic_shared()) + stage * 2 * PANEL; }

    template <class Left, class Right>
    DEVICE Product(Left left, Right right, int inner) {
        const auto fetch = [&](int stage, int k) {
            if (k < inner) left.fetch(panels(stage), k), right.fetch(panels(stage) + PANEL, k);
            if constexpr (ASYNC) commit_copies();  // also none, so that the count of groups stays the same
        };
        UNROLL for (int stage = 0; stage < STAGES - 1; ++stage) fetch(stage, stage * DEPTH);
        int stage = 0, spent = STAGES - 1;
        _Pragma("unroll 1") for (int start = 0; start < inner; start += DEPTH) {
            if constexpr (ASYNC) wait_for_copies<STAGES - 2>();
            else left.stash(panels(stage)), right.stash(panels(stage) + PANEL);
            __syncthreads();  // this stage is whole, and the last one has been read
            fetch(spent, start + (STAGES - 1) * DEPTH);
            _Pragma("unroll 1") for (int trip = 0; trip < TRIPS; ++trip)
                if (const int step = trip * TileSums::SLICES + sums.slice(); step * STEP < min(DEPTH, inner - start))
                    sums.add<Left, Right>(panels(stage), panels(stage) + PANEL, step);
            spent = stage, stage = stage == STAGES - 1 ? 0 : stage + 1;
        }
    }

    // Call `finish(row, column, pack)` for each pack in the tile's first so many rows and columns. All threads must.
    template <class Finish>
    DEVICE void each_pack(int rows, int columns, Finish finish) {
        using Summed = TileSums::Summed;
        const auto put_down = [&](int half) {
            real* const own = panels(0) + sums.slice() * HALF * TILE;
            __syncthreads();  // the panels, or the first half's sums, have been read
            UNROLL for (int i = 0; i < TileSums::GROUP; ++i)
                UNROLL for (int p = 0; p < TileSums::PACKS; ++p)
                    store(Summed::at(own, sums.row_group(), i, 4 * sums.column_group(p)), sums.pack(half, i, p));
            __syncthreads();  // the sums are whole
        };
        put_down(0);
        _Pragma("unroll 1") for (int top = 0; top < min(TILE, rows); top += HALF) {
            if (HALF < TILE && top) put_down(TileSums::HALVES - 1);
            _Pragma("unroll 1") for (int p = 0; p < Piece::count(HALF); ++p) {
                const Piece piece(p);
                if (!piece.within(min(HALF, rows - top), columns)) continue;
                const real* const first = Summed::at(panels(0), piece.row, piece.column);
                Pack<real> total = load(first);
                UNROLL for (int slice = 1; slice < TileSums::SLICES; ++slice)
                    total += load(first + slice * HALF * TILE);
                finish(top + piece.row, piece.column, total);
            }
        }
    }
};

// The tile of this block, when blocks cover a result `columns` wide row by row.
struct Corner {
    int row, column;

    DEVICE Corner(int block, int columns) {
        const int across = (columns + TILE - 1) / TILE;
        row = block / across * TILE, column = block % across * TILE;
    }
};
