"""The narrow plan for a network that does not fit on chip: one kernel as far as the deltas, and cuBLASLt for dW."""

from collections.abc import Iterator

from gpubp_kernels.backend import Array
from gpubp_kernels.cuda import translate
from gpubp_kernels.cuda.gpu import Command
from gpubp_kernels.cuda.layout import ceil_div, padded
from gpubp_kernels.cuda.off_chip_tiling import MOST_UNITS, TILE_ROWS, WARPS, off_chip_tilings, rows_per_launch
from gpubp_kernels.cuda.plans.base import Batch, Epilogue, Settings, Stored
from gpubp_kernels.cuda.plans.library_user import LibraryUser
from gpubp_kernels.cuda.plans.narrow import ChainPlan
from gpubp_kernels.cuda.plans.walker import outer_products
from gpubp_kernels.cuda.state import DeviceState
from gpubp_kernels.cuda.work import Work
from gpubp_kernels.lowering import DenseForward


class OffChipPlan(ChainPlan, LibraryUser):
    """A tall batch goes in a few slices of rows, which take turns in the buffers and add up their gradients."""

    keeps_rounded = True

    def __init__(self, state: DeviceState, work: Work, settings: Settings) -> None:
        architecture, limits = state.architecture, state.gpu.limits
        if not (tilings := {int(each.resident): each for each in off_chip_tilings(architecture, limits)}):
            raise ValueError("this work does not suit the narrow plan")
        tiling = tilings[settings.pick("resident", max(tilings), tilings)]
        super().__init__(state, work, settings, TILE_ROWS, staged=True)
        self._slice_rows = rows_per_launch(architecture, work, limits)
        constants = translate.constants(
            WARPS=WARPS, STACK=1, INPUTS=work.goal.inputs, RESIDENT=tiling.resident, SIDE_WORDS=tiling.side_words
        )
        self._chain = self._chain_kernel("narrow_off_chip", constants, tiling.shapes, WARPS, tiling.shared)
        self._by_input = self._x._replace(role="delta")
        self._bias_parts: Array = None
        if work.goal.backward:
            self._allocate()

    def forward(self, batch: Batch) -> Iterator[Command]:
        yield self._launch_chain(batch, 0, None)

    def backward(self, batch: Batch, epilogue: Epilogue) -> Iterator[Command | Stored]:
        state, parts = self.state, 0
        for begin in range(0, batch.rows, self._slice_rows):
            end, record = min(begin + self._slice_rows, batch.rows), batch.record.copy()
            record["rows"] = end
            rows = Batch(record, end - begin, batch.x[begin:end])
            yield self._launch_chain(rows, begin, self._bias_parts[parts:])
            yield from self._weight_gradients(rows, epilogue.accumulate or begin > 0)
            parts += self._blocks(rows.rows)
        matrices, stride = [], self._bias_parts[0].size
        for block, (weights, bias) in self._block_matrices.items():
            matrices.append(bias._replace(right=self._bias_parts[0, block.number], parts=parts, stride=stride))
            if epilogue.mode != "STORE":  # the matmuls have stored it
                matrices.append(weights._replace(right=state.gradient[weights.offset :]))
        yield from self._finish(batch, matrices, epilogue)
        yield from map(Stored, reversed(state.architecture.blocks))
        if self.work.goal.inputs:
            yield self._input_gradient(batch, self._by_input)

    @property
    def _matmul_rows(self) -> int:
        return self._slice_rows

    def _launch_chain(self, rows: Batch, begin: int, bias_parts: Array) -> Command:
        by_input = self._buffers[self._by_input][begin:] if self.work.goal.inputs else None
        arguments = rows.record, self._all_layers(rows, "ManyLayers"), self.state.rounded, by_input, bias_parts, begin
        return self.launch(self._chain, self._blocks(rows.rows), *arguments)

    def _weight_gradients(self, rows: Batch, accumulate: bool) -> Iterator[Command]:
        """From the first layer up, as its delta was written last, and so is the likeliest to be in L2."""
        for block, delta, a_in in reversed(outer_products(self.stages)):
            operands = self._array(rows, delta), self._array(rows, a_in)
            gradient = self.state.layout.weights(self.state.gradient, block)
            yield self._matmul("gradient", block, *operands, gradient, transpose_left=True, accumulate=accumulate)

    def _allocate(self) -> None:
        """A delta replaces its layer's slope, which nothing reads again."""
        empty, capacity = self.state.gpu.xp.empty, self.work.capacity
        dense = [stage for stage in self.stages if isinstance(stage, DenseForward)]
        for stage in dense:
            shape = self._slice_rows, padded(stage.a.width)
            self._buffers[stage.a._replace(role="delta")] = delta = empty(shape, self.operand)
            if stage.hidden:
                self._buffers[stage.a] = empty(shape, self.operand)
            if stage.slope:
                self._buffers[stage.slope] = delta
        if self.work.goal.inputs:
            self._buffers[self._by_input] = empty((capacity, padded(self._x.width)), self.operand)
        parts = ceil_div(capacity, self._slice_rows) * self._blocks(self._slice_rows)
        self._bias_parts = empty((parts, len(dense), MOST_UNITS), self.real)
