"""The narrow plan: a whole network on chip in one tensor-core kernel, and a second kernel for the update."""

from collections.abc import Iterator

from gpubp_kernels.backend import Array
from gpubp_kernels.cuda import translate
from gpubp_kernels.cuda.gpu import Command
from gpubp_kernels.cuda.layout import ceil_div
from gpubp_kernels.cuda.narrow_tiling import NarrowTiling, narrow_tilings
from gpubp_kernels.cuda.plans.base import Batch, Epilogue, Plan, Settings, Stored
from gpubp_kernels.cuda.source import BF16, Kernel
from gpubp_kernels.cuda.state import DeviceState
from gpubp_kernels.cuda.work import Work


class ChainPlan(Plan):
    """What both forms of the narrow plan share: a kernel made of chain.cuh, whose blocks loop over tiles of rows."""

    def __init__(self, state: DeviceState, work: Work, settings: Settings, tile_rows: int, staged: bool) -> None:
        self._tile_rows = tile_rows
        self._most = state.gpu.limits.multiprocessors  # a block takes all of one's registers
        super().__init__(state, work, settings, BF16, n_costs=self._most, staged=staged)

    def _blocks(self, rows: int) -> int:
        return min(ceil_div(rows, self._tile_rows), self._most)

    def _chain_kernel(self, name: str, constants: str, shapes: list[dict[str, int]], warps: int, shared: int) -> Kernel:
        return self._kernel(
            name,
            constants,
            translate.constants(TRAIN=self.work.goal.backward),
            translate.shapes(self.work.units(self.state.architecture), self.real, shapes),
            translate.head(self.output.head, self.real),
            threads=32 * warps,
            shared=shared,
            options=("--prec-div=false",),  # two units in float32's last place, which bf16 will not show
        )


class OnChipPlan(ChainPlan):
    def __init__(self, state: DeviceState, work: Work, settings: Settings, tiling: NarrowTiling) -> None:
        tilings = {each.rows: each for each in narrow_tilings(state.architecture, work, state.gpu.limits)}
        tiling = tilings[settings.pick("rows", tiling.rows, tilings)]
        super().__init__(state, work, settings, tiling.rows, staged=not work.plain_input)
        shape = self._blocks(work.capacity), state.layout.size
        self._parts: Array = state.gpu.xp.empty(shape, self.real) if work.goal.backward else None
        constants = translate.constants(WARPS=tiling.warps, STACK=tiling.stack, DIRECT=work.plain_input)
        self._narrow = self._chain_kernel("narrow", constants, tiling.shapes, tiling.warps, tiling.shared)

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
