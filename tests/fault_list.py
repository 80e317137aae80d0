"""Faults that the tests must catch. `python tests/planted_faults.py` tries them."""

from typing import NamedTuple


class Fault(NamedTuple):
    file: str  # under kernels/gpubp_kernels/cuda/
    name: str
    right: str  # text that occurs once in the file
    wrong: str
    test: str  # under tests/. It forces its plan, so that gpubp's own first-use check plays no part.


def case(name):
    return f"test_cuda_coverage.py::test_a_case_on_the_emulator[{name}]"


def tile(name):
    return f"test_cuda_tiles.py::test_the_three_matmuls_are_those_of_the_rounded_operands[emulator-{name}]"


def off_chip(name):
    return case(f"narrow off chip, {name}")


def far(launch):
    return f"test_cuda_offsets.py::test_a_few_blocks_reach_far[emulator-{launch}]"


EXTRAS = "test_cuda_extras.py::test_a_step_is_exact_but_for_one_rounding_of_what_cublaslt_gives_in_bf16"
RANKS = "test_cuda_streams.py::test_three_ranks_on_three_gpus_train_as_one"

_BY_FILE = {
    "csrc/activate.cu": [
        ("the stride skips rows", "first += AHEAD * strip.down", "first += (AHEAD + 1) * strip.down", case("library")),
        ("the skip is the first row's", "z[i] += skip[i]", "z[i] += skip[0]", case("library, blocks")),
        ("a 32-bit offset", "Index(row) * layer.ld", "unsigned(row) * layer.ld", far("skips_forward")),
    ],
    "csrc/column_sums.cuh": [
        ("a barrier is dropped", "__syncthreads();  // every thread's sums are there", "", case("library, tall tail")),
    ],
    "csrc/common.cuh": [
        ("activate_pack: a 32-bit offset", "Index(row) * layer.ld", "unsigned(row) * layer.ld", far("forward")),
        ("dropout ignores a chunk's place in its batch", "batch.route->first + row", "row",
         case("general, deep and clipped")),
        ("activate_pack: the padding is activated", "column + i < layer.n ? a : 0", "a", case("general, padding")),
        ("block_sum: the first barrier is dropped", "__syncthreads();  // an earlier call may still be reading", "",
         case("general, large tiles")),
        ("minimum loses a NaN", "y < x || y != y ? y : x", "y < x ? y : x", case("NaN in float64")),
    ],
    "csrc/epilogue.cuh": [
        ("the norm has only the first 256 sums", "i < state.n_norms; i += blockDim.x",
         "i < min(state.n_norms, 256); i += blockDim.x", case("general, large and clipped")),
        ("the update reaches the padding", "if (column + i >= matrix.columns) continue;", "", case("general, padding")),
        ("the norm leaves out the penalty", "MODE == MEASURE ? whole : values[0]",
         "MODE == MEASURE ? g.at[i] : values[0]", case("general, deep and clipped")),
        ("a step whose cost overflowed still updates", "stop <= 2 * step.count", "stop < 2 * step.count",
         case("a cost overflows")),
        ("clipping: the barrier is dropped", "__syncthreads();  // the factor is there", "",
         case("general, deep and clipped")),
        ("the bf16 copy's pairs are the same", "round_pair(w.at[2], w.at[3])", "round_pair(w.at[0], w.at[1])",
         case("library, bf16")),
    ],
    "csrc/finish.cu": [
        ("our own bias sums are read as bf16 too", "ROUNDED && matrix.rounded ?", "ROUNDED ?",
         case("library, dW in bf16")),
        ("the last barrier is dropped", "__syncthreads();  // and has been read", "", case("narrow, four warps")),
        ("a 32-bit size", "Index(matrix.rows) * matrix.ld", "unsigned(matrix.rows) * matrix.ld",
         far("finish_a_huge_matrix")),
    ],
    "csrc/forward.cu": [
        ("a 32-bit offset of the skip", "Index(corner.row + row)", "unsigned(corner.row + row)",
         far("skips_forward")),
    ],
    "csrc/hadamard.cuh": [
        ("the skip is not added", "carried += skip;", "{}", case("general, blocks")),
    ],
    "csrc/hadamard.cu": [
        ("a skip without a slope is left out", "(SKIP || SLOPE) &&", "SLOPE &&",
         case("library, row operations in bf16")),
        ("a 32-bit offset of the parts", "Index(blockIdx.y) * layer.ld", "blockIdx.y * layer.ld", far("hadamard")),
    ],
    "csrc/head.cu": [
        ("only a block's last cost counts", "total += head_of_row", "total = head_of_row", case("library")),
    ],
    "csrc/head.cuh": [
        ("every lane counts the row's cost", " && (threadIdx.x & (z.lanes - 1)) == 0", "", case("library, wide tail")),
        ("a 32-bit offset", "Index row, bool live", "unsigned row, bool live", far("tail")),
    ],
    "csrc/input_gradient.cu": [
        ("every column has the first one's factor", "factor.at[j]", "factor.at[0]", case("general, to the inputs")),
        ("the padding is handed over", "if (strip.column + j < layer.n) ", "", case("general, to the inputs")),
        ("a 32-bit offset", "Index(row) * layer.n", "unsigned(row) * layer.n", far("input_gradient")),
    ],
    "csrc/intrinsics.cuh": [
        ("cvt: the operands are swapped", '"f"(high), "f"(low)', '"f"(low), "f"(high)', case("library, bf16")),
        ("ldmatrix: .trans is dropped", ".x4.trans.shared", ".x4.shared", case("narrow, stacked")),
        ("max: .NaN is dropped", "max.NaN.f32", "max.f32", case("NaN in float32")),
        ("mma: b's halves are swapped", "%7}, {%8, %9}", "%7}, {%9, %8}", case("narrow, stacked")),
        ("tile's mma: b's halves are swapped in tf32", '"{%8, %9}', '"{%9, %8}', case("general, tf32")),
        ("tile's cp.async: the edge is not masked", "exists ? 16 : 0", "16", tile("float32-32")),
        ("st: two values are swapped", "[%0], {%1, %2, %3, %4}", "[%0], {%1, %3, %2, %4}",
         case("general, deep and clipped")),
        ("st: the second half has no offset", "[%0 + 16]", "[%0]", case("general, large tiles")),
    ],
    "csrc/chain.cuh": [
        ("a stacked narrow block has the first one's dropout", "position(first, s, 1))}", "position(first, 0, 1))}",
         case("narrow, stacked")),
        ("narrow's rows past the end have deltas", "live ? slope * target.share : 0", "slope * target.share",
         case("narrow, stacked")),
    ],
    "csrc/narrow_off_chip.cu": [
        ("a turn does not wait for its copies", "wait_for_copies<0>();\n        if", "if", off_chip("paged")),
        ("only a warp waits for shared weights", "else __syncthreads();", "else __syncwarp();", off_chip("paged")),
        ("a warp's lanes do not wait for each other's copies", "(RESIDENT) __syncwarp();", "(RESIDENT) {}",
         off_chip("resident")),
        ("a page is overwritten as it is read", "__syncwarp();  // what was", "//", off_chip("resident")),
        ("a page is stored before it is whole", "__syncwarp();  // every lane's", "//", off_chip("resident")),
        ("the next tile has this one's inputs", "first + gridDim.x * TILE_ROWS", "first", off_chip("paged")),
        ("resident pages lie on each other", "page * Shape<l>::LD * PITCH", "0", off_chip("resident")),
        ("a last page of slopes is left out", " || j + 1 == BLOCKS<l>", "", off_chip("resident")),
        ("both pages' biases share their sums", "== PAGE_BLOCKS * page + j ?", "== j ?", off_chip("paged")),
        ("a later slice reads the first rows", "top = start - begin", "top = start", off_chip("in slices")),
        ("only the last slice's cost counts", "+= cost", "= cost", off_chip("in slices")),
        ("rows past the end have slopes", "< batch.rows ? delta.pairs[q] : 0", ">= 0 ? delta.pairs[q] : 0",
         "test_cuda_off_chip.py::test_a_slope_that_is_infinite_at_0_does_not_reach_the_biases[emulator]"),
    ],
    "csrc/page.cuh": [
        ("narrow's pages have a 32-bit offset", "Index(top + row) * LD", "unsigned(top + row) * LD",
         "test_cuda_offsets.py::test_the_last_blocks_of_a_huge_grid[narrow_off_chip_on_a_huge_batch]"),
        ("narrow's pages pass the last row", "i < end - top - row", "i <= end - top - row", off_chip("paged")),
        ("narrow's pages pass the last column", "column < LD - PAGE_COLUMNS", "column <= LD - PAGE_COLUMNS",
         off_chip("paged")),
    ],
    "plans/narrow_off_chip.py": [
        ("a slice replaces the gradient", " or begin > 0", "", off_chip("in slices")),
        ("a chunk replaces the gradient", "epilogue.accumulate or ", "", off_chip("to the inputs")),
        ("a slice replaces the biases' sums", "self._bias_parts[parts:]", "self._bias_parts", off_chip("in slices")),
        ("a slice replaces the inputs' gradient", "[self._by_input][begin:]", "[self._by_input]",
         off_chip("to the inputs")),
    ],
    "csrc/narrow.cu": [
        ("a pair's second input is not checked", "is_finite(pair[0]) & is_finite(pair[1])", "is_finite(pair[1])",
         case("infinite in place")),
        ("a slope has the next layer's dropout scale", "hadamard<l>(layers.at[l - 1]", "hadamard<l>(layers.at[l]",
         case("narrow, stacked")),
        ("no barrier between tiles", "if (TRAIN) __syncthreads();", "", case("narrow, stacked")),
        ("a 32-bit row of the data set", "const Index source =", "const unsigned source =", far("narrow_in_place")),
    ],
    "csrc/row_backward.cu": [
        ("all terms are the first parameter's", "+ at, results[k])", "+ at, results[1])", case("general, blocks")),
    ],
    "csrc/rowwise.cuh": [
        ("the padding counts in a reduction", "if (i < count) ", "", case("general, blocks")),
        ("the first barrier is dropped", "__syncthreads();  // an earlier reduction may still be reading", "",
         case("general, long rows")),
        ("a block's rows share the first one's sums", " + threadIdx.x / LANES * (LANES / 32)", "",
         case("general, long rows")),
        ("a long row's first span is left out", "int first = 0; first != REREAD", "int first = SPAN; first < REREAD",
         case("general, long rows")),
        ("rows past the end store", "if (!live) return;", "", case("general, blocks")),
        ("a 32-bit offset", "Index(min(row", "unsigned(min(row", far("rowwise")),
    ],
    "csrc/rows.cu": [
        ("trip is dropped", "(trip + t) * LANES", "t * LANES", case("small, tall blocks")),
        ("the last deltas' padding is not cleared", "if (N + lane < LD) delta[r * LD + N + lane] = 0;", "",
         case("small, tall blocks")),
        ("a wide first layer's slope is its value", "load(layer.kept + at)", "load(layer.a + at)",
         case("small, wide input")),
    ],
    "csrc/stage.cu": [
        ("blockIdx.y is dropped", "lane = blockIdx.y * lanes + ", "lane = ", case("small, wide input")),
        ("a misaligned source is read in packs", " && Index(source.x) % 16 == 0", "", case("narrow, misaligned")),
        ("scaling is in the network's precision", "(widen(raw.at[i]) - centre.at[i])",
         "(real(widen(raw.at[i])) - real(centre.at[i]))",
         "test_mathematics.py::test_scaling_happens_before_narrowing[emulator-general-float64]"),
        ("a sparse row is not checked", "finite &= is_finite(value);", "",
         "test_training.py::test_a_value_that_is_not_finite_is_named_before_any_change[emulator-general-nan]"),
        ("a 32-bit sparse entry", "for (Index entry", "for (unsigned entry", far("stage_late_sparse_rows")),
    ],
    "csrc/reduce_costs.cu": [
        ("the sums are not cleared", ", costs[i] = 0;", ";", case("general, large tiles")),
        ("a 32-bit offset", "Index(blockIdx.x) * n_squares", "blockIdx.x * n_squares",
         "test_cuda_offsets.py::test_the_last_blocks_of_a_huge_grid[tally_a_late_step]"),
        ("the squares are not cleared", "parts[i] = {};", "", case("general, deep and clipped")),
    ],
    "csrc/tail.cu": [
        ("two rows change places", "sums[1][j], sums[3][j]", "sums[3][j], sums[1][j]", case("library, tail in bf16")),
        ("the last warp's sums are left out", "warp < WARPS_ACROSS", "warp < min(WARPS_ACROSS, 7)",
         case("library, wide tail")),
        ("rows past the end keep the last tile's deltas", "deltas[own].at[j] = 0;", "{}", case("library, tall tail")),
        ("the last row is stored for those past the end", "if (first + top + r < batch.rows) {", "{",
         case("library, wide tail")),
        ("only a tile's first 16 rows have a bias gradient", "r < TILE; r += 256 / 16", "r < 16; r += 256 / 16",
         case("library, tall tail")),
        ("every span has the first one's bias gradient", "column_sums(sums_in[span]", "column_sums(sums_in[0]",
         case("library, wide tail")),
        ("the second barrier is dropped", "__syncthreads();  // the deltas are whole, and the sums have been read", "",
         case("library, tall tail")),
        ("a 32-bit offset", "Index(row(r))", "unsigned(row(r))", far("tail")),
        ("a 32-bit offset of the parts", "Index(blockIdx.x) * below.ld", "blockIdx.x * below.ld", far("tail")),
    ],
    "csrc/targets.cuh": [
        ("a 32-bit offset", "Index(row.source) * n_out", "unsigned(row.source) * n_out", far("head")),
        ("a row's weight is not in its check", "!is_finite(cost * weight)", "!is_finite(cost)",
         case("a weighted cost overflows")),
    ],
    "csrc/panel.cuh": [
        ("the tile has a 32-bit offset", "    Index ld;", "    unsigned ld;", far("gradient")),
        ("the tile reads past a row's end", " && k < columns", "", tile("float32-32")),
        ("the tile sums rows past the batch", "k + copy * DOWN < rows", "k < rows", tile("float32-16")),
        ("the tile is not swizzled", "run % KEYS * STRIDE;", "0;", tile("bf16-64")),
    ],
    "csrc/tile.cuh": [
        ("the last slice is left out", "slice < TileSums::SLICES; ++slice",
         "slice < min(TileSums::SLICES, 15); ++slice", tile("float32-16")),
        ("a stage is not waited for", "<STAGES - 2>", "<STAGES - 1>", tile("float32-64")),
        ("an empty group is not committed", "if constexpr (ASYNC) commit_copies();",
         "if (ASYNC && k < inner) commit_copies();", tile("float32-64")),
        ("a stage has no barrier", "__syncthreads();  // this stage is whole", "//",
         case("general, 8 x 8 by plain loads")),
        ("the stage in use is fetched into", "fetch(spent,", "fetch(stage,", tile("tf32-128")),
        ("the sums overwrite the panels", "__syncthreads();  // the panels, or", "//", tile("float32-32")),
        ("the second half repeats the first", "put_down(TileSums::HALVES - 1)", "put_down(0)", case("general, bf16")),
    ],
    "csrc/tile_sums.cuh": [
        ("tf32 is cut off and not rounded", "0x1p-11f", "0.0f", tile("tf32-32")),
        ("8 x 8: both halves have the first one's rows", "half * 4 * SIDE", "0", tile("float32-128")),
        ("a fragment's words are in the wrong order", "a[i + 1][w], a[i][w + 1]", "a[i][w + 1], a[i + 1][w]",
         case("general, bf16")),
    ],
    "narrow_tiling.py": [
        ("narrow's deltas have too little room", "max(widths[layer], widths[layer - 1] if layer > 1 else 0)",
         "widths[layer]", "test_cuda_plans.py::test_every_option_of_a_step_at_once[emulator-narrow-bf16]"),
    ],
    "collective.py": [
        ("a rank keeps a graph that another has lost", "compress(programs, ~alike)", "()", RANKS),
        ("a rank keeps a graph that another could not capture", "if not self._collective.least(1):",
         "if self._collective.least(1) < 0:", RANKS),
    ],
    "cublaslt.py": [
        ("a mask's rows are counted in bytes", "8 * fusion.mask.shape[1]", "fusion.mask.shape[1]", EXTRAS),
        ("float32 products use tf32", '"float32": 68', '"float32": 77',
         "test_mathematics.py::test_mazurs_worked_example[emulator-library-float32-1e-07]"),
    ],
    "feed.py": [
        ("a misaligned array is read in place", " and not (on_gpu(x) and x.data.ptr % 16)", "",
         case("narrow, misaligned")),
        ("scaled rows are read in place", " and self._scaling is None", "", case("narrow, scaled")),
        ("streamed rows are not shuffled", 'if not steps["mask"][0] and (np.diff', "if (np.diff",
         case("general, streamed")),
        ("streamed rows keep the first epoch's order", "key, epoch) if shuffled", "key, 0) if shuffled",
         "test_runs.py::test_streamed_rows_cross_epochs_too[emulator-True-asarray]"),
        ("a piece is sent while the last is in use", "copy.wait_event(buffer.free)", "pass", case("general, streamed")),
    ],
    "plans/base.py": [
        ("every layer has the first one's dropout key", '["index"] = hidden.number', '["index"] = 0',
         case("general, deep and clipped")),
        ("only 16 matrices are ended", "range(0, len(matrices), at_once)", "range(1)",
         case("general, deep and clipped")),
    ],
    "plans/library.py": [
        ("cuBLASLt's bf16 bias gradient is read as float32", "rounded=self.keeps_rounded", "rounded=False", EXTRAS),
        ("a delta with a skip gets the library's slope", " and not t.skip", "",
         "test_cuda_extras.py::test_only_the_layers_that_suit_an_epilogue_get_it"),
        ("the way back reads a mask that was not written", "if mask is not None:  # which", "if False:  # which",
         "test_cuda_extras.py::test_a_batch_without_an_algorithm_for_an_extra_does_without_them"),
        ("the library's chunks do not accumulate", "accumulate=epilogue.accumulate", "accumulate=False",
         "test_cuda_plans.py::test_every_option_of_a_step_at_once[emulator-library-float32]"),
        ("a short batch sums a full one's bias parts", "self._parts(batch.rows, delta)",
         "self._parts(self.work.capacity, delta)", case("library")),
        ("the tail's delta takes the buffer of dW's operand", "if not (self._tail and self._tail.backward):",
         "if True:", case("library, tall tail")),
        ("a side update is not joined", "if updates and turn > 1:", "if False:", case("library, bf16")),
        ("a delta with only a skip is not finished", "if then.skip or then.kept", "if then.kept",
         case("library, row operations in bf16")),
    ],
    "plans/walker.py": [
        ("z shares a buffer with bf16 tensors", "{self._x, z, delta or z}", "{self._x, delta}", case("library, bf16")),
        ("parameters lie a padded row apart", "layout.length(first)", "padded(width)", case("library, blocks")),
    ],
    "plans/narrow.py": [
        ("a short batch sums a full one's gradients", "parts, stride = self._blocks(batch.rows)",
         "parts, stride = self._blocks(self.work.capacity)",
         "test_cuda_plans.py::test_every_formula_in_bf16_on_random_shapes[emulator-narrow-hinge-None]"),
    ],
    "plans/small.py": [
        ("the inputs get no delta", "then.delta.layer > 0", "then.delta.layer >= 0", case("small, to the inputs")),
    ],
    "staging.py": [
        ("the scaling is left out of dC/dx", 'route["factors"] = address(brought.factors)', "pass",
         case("general, to the inputs")),
        ("only the first sparse batch is cleared", "clear(self._inputs[:count])", "clear(self._inputs[:1])",
         case("small, sparse")),
    ],
    "state.py": [
        ("the two step tables do not take turns", "self._tables.reverse()", "pass", case("general, large tiles")),
        ("a step whose update failed is not counted", "(stop + 1) // 2", "stop // 2", case("an update overflows")),
    ],
    "sweeps.py": [
        ("a sweep's chunks write the first one's outputs", "array[first]", "array[0]",
         case("general, deep and clipped")),
    ],
    "translate.py": [
        ("a mean counts one value too many", "node.args[0] * width", "node.args[0] * (width + 1)",
         case("general, blocks")),
    ],
    "trainer.py": [
        ("ranks join different numbers of steps", "collective.least(self._together) if", "self._together if", RANKS),
        ("ranks join steps beside one that has chunks", "self._together = 1  #", "pass  #", RANKS),
        ("a rank has one graph for a full and a short batch", "whole=whole if steps.group else ()", "whole=()", RANKS),
        ("a run's later epochs have the first one's order", 'records["epoch"] += ', 'records["epoch"][:] = ',
         "test_runs.py::test_crossing_epochs_changes_no_bit[emulator-general-a short batch]"),
        ("a run's dropout starts again from step 0", 'records["count"] += self._state.launched', "pass",
         case("general, large tiles")),
        ("a run of another start reuses the last layout", "(steps.start, len(steps.factors),",
         "(0, len(steps.factors),", case("general, large tiles")),
        ("another plan leaves the bf16 weights stale", "state.rounded_is_current &= executor.plan.keeps_rounded",
         "pass", "test_cuda_plans.py::test_the_rounded_weights_follow_every_change[emulator]"),
    ],
}  # fmt: skip
FAULTS = [Fault(file, *fault) for file, faults in _BY_FILE.items() for fault in faults]
