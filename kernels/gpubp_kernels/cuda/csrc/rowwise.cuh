// One row of a row operation, as the generated `run_row` function needs it.
//
// Shapes    A row has WIDTH values, padded to PADDED. The formula has PARAMETERS vectors, and gives RESULTS rows.
// Tile      LANES threads share a row, WIDE values at a time, and a block has 256 / LANES rows. Each thread keeps its
//           last HELD packs in registers. Only what comes before those, in a long row, is read again in each sweep.

constexpr int SPAN = LANES * WIDE;  // the columns that a row's threads take at once
constexpr int REREAD = ((PADDED + SPAN - 1) / SPAN - HELD) * SPAN;
static_assert(256 % LANES == 0 && 0 <= REREAD && REREAD <= WIDTH, "rows must fill a block, and padding be held");

// Reductions over a row's threads, which may be several warps. The whole block must call these.
struct Lanes {};

template <class Combine>
DEVICE real across_warps(real x, Combine combine) {
    if constexpr (LANES > 32) {
        __shared__ real of_warp[8];
        __syncthreads();  // an earlier reduction may still be reading
        if (threadIdx.x % 32 == 0) of_warp[threadIdx.x / 32] = x;
        __syncthreads();  // every warp's part is there
        const real* const own = of_warp + threadIdx.x / LANES * (LANES / 32);
        x = own[0];
        UNROLL for (int warp = 1; warp < LANES / 32; ++warp) x = combine(x, own[warp]);
    }
    return x;
}

DEVICE real lane_sum(real x, Lanes) {
    return across_warps(lane_sum(x, LANES), [](real sum, real part) { return sum + part; });
}

DEVICE real lane_max(real x, Lanes) {
    return across_warps(lane_max(x, LANES), [](real most, real part) { return maximum(most, part); });
}

// `Piece::fetch` reads all that a kernel needs of WIDE columns. Its `inputs` come before the parameters in the formula.
template <class Piece>
struct HeldRow {
    static constexpr int INPUTS = sizeof(Piece::inputs) / sizeof(Values);
    const RowOperation& operation;
    const Layer& layer;
    Lanes lanes;
    bool live;    // rows past the batch's end repeat its last one for the reductions' sake, and store nothing
    Index start;  // of the row in each array
    Piece held[HELD];

    DEVICE HeldRow(const Batch& batch, const RowOperation& operation, const Layer& layer)
        : operation(operation), layer(layer) {
        const int row = blockIdx.x * (256 / LANES) + threadIdx.x / LANES;
        live = row < batch.rows, start = Index(min(row, batch.rows - 1)) * layer.ld;
        UNROLL for (int p = 0; p < HELD; ++p) held[p] = column_of(p) < PADDED ? fetch(column_of(p)) : Piece{};
    }

    static DEVICE int column_of(int p) { return REREAD + p * SPAN + threadIdx.x % LANES * WIDE; }
    DEVICE Piece fetch(int column) const { return Piece::fetch(operation, layer, start + column); }

    // Calls visit(piece, column, how many of its values are not padding).
    template <class Visit>
    DEVICE void each_piece(Visit visit) const {
        _Pragma("unroll 2") for (int first = 0; first != REREAD; first += SPAN) {
            const int column = first + threadIdx.x % LANES * WIDE;
            visit(fetch(column), column, WIDE);
        }
        UNROLL for (int p = 0; p < HELD; ++p)
            if (column_of(p) < PADDED) visit(held[p], column_of(p), WIDTH == PADDED ? WIDE : WIDTH - column_of(p));
    }

    // Calls visit(the formula's variables, i) for each of a piece's first `count` values.
    template <class Visit>
    DEVICE void each_value(const Piece& piece, int column, int count, Visit visit) const {
        Values packs[INPUTS + PARAMETERS];
        UNROLL for (int k = 0; k < INPUTS; ++k) packs[k] = piece.inputs[k];
        UNROLL for (int k = 0; k != PARAMETERS; ++k)
            packs[INPUTS + k] = load<WIDE>(operation.parameters + k * operation.stride + column);
        UNROLL for (int i = 0; i < WIDE; ++i) {
            real variables[INPUTS + PARAMETERS];
            UNROLL for (int k = 0; k < INPUTS + PARAMETERS; ++k) variables[k] = packs[k].at[i];
            if (i < count) visit(variables, i);
        }
    }

    // A sweep for reductions, which has no results.
    template <class Visit>
    DEVICE void each(Visit visit) const {
        each_piece([&](const Piece& piece, int column, int count) {
            each_value(piece, column, count, [&](const real* variables, int) { visit(variables, nullptr); });
        });
    }

    // The last sweep. It calls emit(piece, column, results) with whole packs, whose padding is 0.
    template <class Compute, class Emit>
    DEVICE void map(Compute compute, Emit emit) const {
        if (!live) return;
        each_piece([&](const Piece& piece, int column, int count) {
            Values packs[RESULTS] = {};
            each_value(piece, column, count, [&](const real* variables, int i) {
                real results[RESULTS];
                compute(variables, results);
                UNROLL for (int k = 0; k < RESULTS; ++k) packs[k].at[i] = results[k];
            });
            emit(piece, column, packs);
        });
    }
};
