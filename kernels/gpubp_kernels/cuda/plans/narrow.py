"""The narrow plan: a whole network on chip in one tensor-core kernel, and a second kernel for the update."""

from collections.abc import Iterator

from gpubp_kernels.backend import Array
from gpubp_kernels.cuda import translate
from gpubp_kernels.cuda.gpu import Command
from gpubp_kernels.cuda.layout import ceil_div
from gpubp_kernels.cuda.narrow_tiling import narrow_tiling, narrow_tilings
from gpubp_kernels.cuda.plans.base import Batch, Epilogue, Plan, Settings, Stored
from gpubp_kernels.cuda.source import BF16
from gpubp_kernels.cuda.state import DeviceState
from gpubp_kernels.cuda.work import Work


class NarrowPlan(Plan):
    def __init__(self, state: DeviceState, work: Work, settings: Settings) -> None:
        architecture, limits, backward = state.architecture, state.gpu.limits, work.goal.backward
        tiling = narrow_tiling(architecture, work, limits)
        if tiling is None:
            raise ValueError("this work does not suit the narrow plan")
        tilings = {each.rows: each for each in narrow_tilings(architecture, work, limits)}
        tiling = tilings[settings.pick("rows", tiling.rows, tilings)]
        self._tile_rows = tiling.rows
        self._most = limits.multiprocessors  # a block takes all of one's registers
        super().__init__(state, work, settings, BF16, n_costs=self._most, staged=not work.plain_input)
        shape = self._blocks(work.capacity), state.layout.size
        self._parts: Array = state.gpu.xp.empty(shape, self.real) if backward else None
        self._narrow = self._kernel(
            "narrow",
            translate.constants(WARPS=tiling.warps, STACK=tiling.stack, TRAIN=backward, DIRECT=work.plain_input),
            translate.shapes(work.units(architecture), self.real, tiling.shapes),
            translate.head(self.output.head, self.real),
            threads=32 * tiling.warps,
            shared=tiling.shared,
            options=("--prec-div=false",),  # two units in float32's last place, which bf16 will not show
        )

    def _blocks(self, rows: int) -> int:
        return min(ceil_div(rows, self._tile_rows), self._most)

    def forward(self, batch: Batch) -> Iterator[Command]:
        arguments = batch.record, self._all_layers(batch), self._parts, self.state.layout.size
        yield self.launch(self._narrow, self._blocks(batch.rows), *arguments)

    def backward(self, batch: Batch, epilogue: Epilogue) -> Iterator[Command | Stored]:
        yield from self.forward(batch)  # the kernel was compiled to go on to the gradients
        parts, stride = self._blocks(batch.rows), self.state.layout.size
        matrices = [
            matrix._replace(right=self._parts[0, matrix.offset :], parts=parts, stride=stride)
            for matrix in self._matrices
        ]
        yield from self._finish(batch, matrices, epilogue)
        yield from map(Stored, reversed(self.state.architecture.blocks))
