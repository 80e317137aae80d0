"""The small plan: at most three launches a step, for work whose time would otherwise go on launching."""

from collections.abc import Iterator

from gpubp_kernels.cuda import choice, translate
from gpubp_kernels.cuda.gpu import Command
from gpubp_kernels.cuda.layout import ceil_div
from gpubp_kernels.cuda.plans.base import Batch, Settings
from gpubp_kernels.cuda.plans.general import GeneralPlan
from gpubp_kernels.cuda.state import DeviceState
from gpubp_kernels.cuda.work import Work
from gpubp_kernels.lowering import DenseBackward, DenseForward, OutputAndCost, Stage


class SmallPlan(GeneralPlan):
    """A wide first layer; then the other layers, the cost and all deltas; then every gradient with its epilogue.

    It is the general plan, with the `rows` kernel in place of most stages. That stops above the gradient by the inputs.
    """

    def __init__(self, state: DeviceState, work: Work, settings: Settings) -> None:
        architecture = state.architecture
        tiling = choice.small_tiling(architecture, work, state.gpu.limits)
        if tiling is None:
            raise ValueError("this work does not suit the small plan")
        tilings = {each.rows: each for each in choice.small_tilings(architecture, state.gpu.limits)}
        tiling = tilings[settings.pick("rows", tiling.rows, tilings)]
        super().__init__(state, work, settings, work.capacity, recycle=False)  # blocks are in different layers at once
        shapes = [{"N": n, "LD": ld} for n, ld in zip(architecture.sizes, state.layout.widths, strict=True)]
        shapes[0]["N"] = shapes[0]["LD"]  # never read; networks that differ only in it share a kernel
        self._tiling = tiling
        self._rows = self._kernel(
            "rows",
            translate.constants(FIRST=tiling.first, ROWS=tiling.rows, THREADS=tiling.threads),
            translate.shapes(work.units(architecture), self.real, shapes),
            translate.head(self.output.head, self.real),
            threads=tiling.threads,
            shared=tiling.shared,
        )

    @property
    def _precision(self) -> str:
        """Tensor cores would save no time here."""
        return self.real.name

    def _commands(self, batch: Batch, stage: Stage) -> Iterator[Command]:
        match stage:
            case OutputAndCost():  # `rows` goes on to the deltas, if there are buffers for them
                blocks = ceil_div(batch.rows, self._tiling.rows)
                yield self.launch(self._rows, blocks, batch.record, self._all_layers(batch))
            case DenseForward(a=a) if a.layer > self._tiling.first:
                pass
            case DenseBackward(then=then) if then.delta.layer > 0:
                pass
            case _:
                yield from super()._commands(batch, stage)
