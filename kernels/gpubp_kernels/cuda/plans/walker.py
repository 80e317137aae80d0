"""The lowered stages, launched one after another. The general and library plans provide the matmuls."""

from abc import abstractmethod
from collections.abc import Iterator, Sequence
from itertools import groupby
from typing import Any

import numpy as np

from gpubp_kernels import formulas
from gpubp_kernels.backend import Array, HostArray
from gpubp_kernels.cuda import choice, translate
from gpubp_kernels.cuda.gpu import Command
from gpubp_kernels.cuda.layout import ceil_div, padded, power_of_two
from gpubp_kernels.cuda.plans.base import BLOCKS_PER_MULTIPROCESSOR, Batch, Epilogue, Plan, Settings, Stored, unmarked
from gpubp_kernels.cuda.records import address
from gpubp_kernels.cuda.state import DeviceState
from gpubp_kernels.cuda.work import Work
from gpubp_kernels.lowering import (
    DenseBackward,
    DenseForward,
    Hadamard,
    Hidden,
    InputGradient,
    OuterProduct,
    OutputAndCost,
    RowBackward,
    RowForward,
    Stage,
    assign_buffers,
)

_IDENTITY = formulas.unit(formulas.Z)


class Walker(Plan):
    """Each stage is a launch or two, except that neighbouring outer products are handed over together."""

    def __init__(
        self,
        state: DeviceState,
        work: Work,
        settings: Settings,
        operand: np.dtype[Any],
        interleaved: bool,
        n_costs: int = 0,
        recycle: bool = True,
    ) -> None:
        n_costs = n_costs or BLOCKS_PER_MULTIPROCESSOR * state.gpu.limits.multiprocessors
        super().__init__(state, work, settings, operand, n_costs, interleaved=interleaved)
        runs = groupby(self.stages, lambda stage: isinstance(stage, OuterProduct))
        self._runs = [list(stages) for _, stages in runs]
        self._allocate(recycle)

    @abstractmethod
    def _dense_forward(self, batch: Batch, stage: DenseForward) -> Iterator[Command]: ...

    @abstractmethod
    def _dense_backward(self, batch: Batch, stage: DenseBackward) -> Iterator[Command]: ...

    @abstractmethod
    def _gradients(
        self, batch: Batch, products: Sequence[OuterProduct], epilogue: Epilogue
    ) -> Iterator[Command | Stored]: ...

    def _last_bias(self) -> Array:
        """What the head still has to add to z, if anything."""
        return None

    def _as_launched(self) -> Sequence[Stage]:
        """The stages in the order in which their tensors are touched, and without those whose results stay on chip."""
        return self.stages

    def forward(self, batch: Batch) -> Iterator[Command]:
        for stage in self.stages:
            yield from self._commands(batch, stage)

    def backward(self, batch: Batch, epilogue: Epilogue) -> Iterator[Command | Stored]:
        for run in self._runs:
            if products := outer_products(run):
                yield from self._gradients(batch, products, epilogue)
            else:
                for stage in run:
                    yield from self._commands(batch, stage)

    def isolated(self, batch: Batch, stage: Stage, epilogue: Epilogue) -> Iterator[Command]:
        if isinstance(stage, OuterProduct):
            return unmarked(self._gradients(batch, [stage], epilogue))
        return self._commands(batch, stage)

    def _commands(self, batch: Batch, stage: Stage) -> Iterator[Command]:
        match stage:
            case DenseForward():
                yield from self._dense_forward(batch, stage)
            case DenseBackward():
                yield from self._dense_backward(batch, stage)
            case RowForward() | RowBackward():
                yield self._rowwise(batch, stage)
            case OutputAndCost(head, z, delta):
                lanes, layer = min(power_of_two(z.width), 32), self._layer(batch, z, a=z, delta=delta)
                blocks = min(ceil_div(batch.rows * lanes, 256), self._n_costs)
                kernel = self._kernel("head", translate.head(head, self.real))
                yield self.launch(kernel, blocks, batch.record, layer, self._last_bias(), lanes)
            case InputGradient(delta):
                yield self._input_gradient(batch, delta)

    def _allocate(self, recycle: bool) -> None:
        """a[0] is staged, z[L] is `real` whatever the operands are, and the padding of delta[L] is never written."""
        xp, capacity, (_, z, delta) = self.state.gpu.xp, self.work.capacity, self.output
        for sharing in assign_buffers(self._as_launched(), recycle, apart={self._x, z, delta or z}):
            if self._x not in sharing:
                size = capacity * max(padded(each.width) for each in sharing)
                memory = (xp.zeros if delta in sharing else xp.empty)(size, self.real if z in sharing else self.operand)
                for tensor in sharing:
                    self._buffers[tensor] = memory[: capacity * padded(tensor.width)].reshape(capacity, -1)

    def _rowwise(self, batch: Batch, stage: RowForward | RowBackward) -> Command:
        formula, width, layout = stage.formula, stage.a_in.width, self.state.layout
        fields = {"a_in": self._array(batch, stage.a_in), "stride": 0}
        if stage.blocks:
            first = stage.blocks[0]
            fields |= {"parameters": layout.bias(self.state.slots[0], first), "stride": layout.length(first)}
        if isinstance(stage, RowForward):
            name, layer = "row_forward", self._layer(batch, stage.a, a=stage.a)
            code = [translate.row_forward(formula, width, self.real)]
        else:
            terms = [address(self._buffers[term]) for term in stage.terms if term]
            if len(terms) > (most := self.state.records.length("RowOperation", "terms")):
                raise ValueError(f"on a GPU a row operation may have {most} parameters; this one has {len(terms)}")
            fields |= {"above": self._buffers[stage.above], "terms": terms}
            name, layer = "row_backward", self._hadamard_layer(batch, stage.then)
            stored = tuple(term is not None for term in stage.terms)
            code = [translate.row_backward(formula, stored, width, self.real), self._hadamard_code(stage.then)]
        lanes, held = choice.row_tiling(padded(width) // self._wide, self._wide * self.real.itemsize)
        kernel = self._kernel(
            name, translate.constants(WIDTH=width, PADDED=padded(width), LANES=lanes, HELD=held), *code
        )
        operation = self.make("RowOperation", **fields)
        return self.launch(kernel, ceil_div(batch.rows * lanes, 256), batch.record, operation, layer)

    # What the kernels after a matmul are compiled for, and their records

    def _forward_code(self, stage: DenseForward) -> str:
        return self._unit_code(stage.hidden, SKIP=stage.skip is not None)

    def _hadamard_code(self, then: Hadamard) -> str:
        return self._unit_code(then.hidden, SKIP=then.skip is not None, SLOPE=then.kept is not None)

    def _unit_code(self, hidden: Hidden | None, **flags: bool) -> str:
        return f"{translate.constants(**flags)}\n{translate.unit(hidden.unit if hidden else _IDENTITY, self.real)}"

    def _hadamard_layer(self, batch: Batch, then: Hadamard) -> HostArray:
        return self._layer(batch, then.delta, then.hidden, delta=then.delta, skip=then.skip, kept=then.kept)


def outer_products(stages: Sequence[Stage]) -> list[OuterProduct]:
    return [stage for stage in stages if isinstance(stage, OuterProduct)]
