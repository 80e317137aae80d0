"""What all plans share: the lowered stages, the staged batches, the records of layers and matrices, and the update."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from itertools import accumulate
from typing import Any, NamedTuple

import numpy as np

from gpubp_kernels import counters
from gpubp_kernels.architecture import Block
from gpubp_kernels.backend import Array, HostArray
from gpubp_kernels.cuda import translate
from gpubp_kernels.cuda.gpu import Command
from gpubp_kernels.cuda.layout import ceil_div, padded, power_of_two
from gpubp_kernels.cuda.source import Kernel
from gpubp_kernels.cuda.staging import Staging
from gpubp_kernels.cuda.state import DeviceState
from gpubp_kernels.cuda.work import Work
from gpubp_kernels.formulas import UpdateRule
from gpubp_kernels.lowering import DenseForward, Hidden, OutputAndCost, Stage, Tensor, lower

BLOCKS_PER_MULTIPROCESSOR = 8  # of 256 threads, in kernels that loop over their share
_STRIP_BLOCKS, _STRIP_ROWS = 4, 4  # blocks per multiprocessor, and rows that a thread loads at once


class Epilogue(NamedTuple):
    """What becomes of a gradient. See epilogue.cuh."""

    mode: str  # "STORE", "MEASURE" or "UPDATE"
    rule: UpdateRule | None = None
    accumulate: bool = False
    clip: bool = False


class Stored(NamedTuple):
    """Among a plan's commands: from here on, this block's part of `DeviceState.gradient` is whole."""

    block: Block


def unmarked(items: Iterator[Command | Stored]) -> Iterator[Command]:
    return (item for item in items if not isinstance(item, Stored))


class Batch(NamedTuple):
    record: HostArray
    rows: int
    x: Array  # (rows, ld), unless the plan reads the data set itself


class ParameterArray(NamedTuple):
    """A weight matrix, or a vector as a matrix of one row. The fields are those of the record."""

    offset: int
    rows: int
    columns: int
    ld: int
    penalised: bool
    slot: int = 0
    left: Array = None
    right: Array = None
    stride: int = 0
    parts: int = 1
    rounded: bool = False


def _measuring_blocks(matrix: ParameterArray) -> int:
    """The same on every plan and card, so that all ranks sum a gradient's norm in one order."""
    return min(ceil_div(matrix.rows * matrix.ld, 4 * 256), 1024)


class Settings:
    """A plan's tiles and algorithms. It picks each by name as it needs it, and so shows what else could be tried."""

    def __init__(self, chosen: Iterable[tuple[str, int]] = ()) -> None:
        self._chosen = dict(chosen)
        self.others: dict[str, list[int]] = {}

    def pick(self, name: str, default: int, options: Collection[int]) -> int:
        picked = self._chosen[name] if self._chosen.get(name) in options else default
        self.others[name] = [option for option in options if option != picked]
        return picked


class Plan(ABC):
    """`operand` is the type of activations and deltas."""

    keeps_rounded = False  # whether it reads `DeviceState.rounded`, and its updates write that

    def __init__(
        self,
        state: DeviceState,
        work: Work,
        settings: Settings,
        operand: np.dtype[Any],
        n_costs: int,
        staged: bool = True,
        interleaved: bool = False,
    ) -> None:
        architecture, xp = state.architecture, state.gpu.xp
        self.state, self.work, self.settings, self.limits = state, work, settings, state.gpu.limits
        self.real, self.operand, self.make, self.launch = (
            architecture.dtype,
            operand,
            state.records.make,
            state.gpu.launch,
        )
        self._wide = 8 if operand.itemsize == 2 else 4  # WIDE in common.cuh
        self.stages = lower(architecture, work.goal, interleaved)
        (self.output,) = (stage for stage in self.stages if isinstance(stage, OutputAndCost))
        self.staging = Staging(state, work.capacity, operand if staged else None, many=work.goal.backward)
        self._x = Tensor("a", 0, architecture.n_in)
        self._buffers: dict[Tensor, Array] = {}  # each (capacity, ld)
        self._block_matrices: dict[Block, list[ParameterArray]] = {block: [] for block in architecture.blocks}
        self._n_slots = 0
        for block, own in self._block_matrices.items():
            for matrix in self._describe(block):
                own.append(matrix._replace(slot=self._n_slots))
                self._n_slots += self._most_blocks(matrix)
        self._matrices = [matrix for own in self._block_matrices.values() for matrix in own]
        self._n_costs = n_costs
        self._costs = xp.zeros((self.staging.steps, n_costs), np.float64)
        self._squares = xp.zeros((self.staging.steps, self._n_slots, 2), self.real)
        self._norms = xp.zeros((sum(map(_measuring_blocks, self._matrices)), 2), self.real)

    @abstractmethod
    def forward(self, batch: Batch) -> Iterator[Command]:
        """The outputs and the cost."""

    @abstractmethod
    def backward(self, batch: Batch, epilogue: Epilogue) -> Iterator[Command | Stored]:
        """The cost, and every gradient with its epilogue. `Stored` goes from the last block down."""

    def isolated(self, batch: Batch, stage: Stage, epilogue: Epilogue) -> Iterator[Command]:
        """One stage, on the buffers that `backward` has filled. The epilogue is for an outer product."""
        raise NotImplementedError("this plan fuses all layers")

    def prepare(self) -> None:  # noqa: B027
        """Do what is needed before a call's first batch."""

    def batch(self, step: int, rows: int) -> Batch:
        sums = {"costs": self._costs[step], "squares": self._squares[step]}
        record = self.make("Batch", **self.staging.batch_fields(step), **sums, status=self.state.status, rows=rows)
        return Batch(record, rows, self.staging.x(step, rows))

    def reduce_costs(self, count: int) -> Command:
        kernel = Kernel("reduce_costs", self.real, self.real)
        return self.launch(kernel, count, self.batch(0, 0).record, self._n_costs, self._n_slots)

    def update(self, batch: Batch, rule: UpdateRule, clip: bool) -> Iterator[Command]:
        """Take a step along `DeviceState.gradient`."""
        matrices = [matrix._replace(right=self.state.gradient[matrix.offset :]) for matrix in self._matrices]
        if clip:
            slots = accumulate(map(_measuring_blocks, matrices), initial=0)
            measured = [matrix._replace(slot=slot) for matrix, slot in zip(matrices, slots, strict=False)]
            yield from self._finish(batch, measured, Epilogue("MEASURE"))
        yield from self._finish(batch, matrices, Epilogue("UPDATE", rule, clip=clip))

    # Layers

    def _array(self, batch: Batch, tensor: Tensor | None) -> Array:
        """The batch's rows of a tensor, or None if the plan does not store it."""
        if tensor == self._x:
            return batch.x
        return self._buffers[tensor][: batch.rows] if tensor in self._buffers else None

    def _layer(
        self,
        batch: Batch,
        like: Tensor,
        hidden: Hidden | None = None,
        block: Block | None = None,
        **tensors: Tensor | None,
    ) -> HostArray:
        """A Layer record that is as wide as `like`. What is not given is null."""
        fields = {name: self._array(batch, tensor) for name, tensor in tensors.items()}
        if block:
            layout, parameters = self.state.layout, self.state.slots[0]
            fields |= {"w": layout.weights(parameters, block), "b": layout.bias(parameters, block)}
            fields["ld_in"] = padded(block.n_in)
        if hidden:
            fields |= {"threshold": counters.dropout_threshold(hidden.rate), "dropout_scale": 1 / (1 - hidden.rate)}
            fields["index"] = hidden.number
        return self.make("Layer", n=like.width, ld=padded(like.width), **fields)

    def _dense_layer(self, batch: Batch, stage: DenseForward) -> HostArray:
        """With what a fused kernel needs for the way back too."""
        block, a_in, a, hidden, slope, skip = stage
        kept, delta = (slope or a, a._replace(role="delta")) if self.work.goal.backward else (None, None)
        return self._layer(batch, a, hidden, block, a_in=a_in, a=a, skip=skip, kept=kept, delta=delta)

    def _all_layers(self, batch: Batch, record: str = "Layers") -> HostArray:
        dense = [stage for stage in self.stages if isinstance(stage, DenseForward)]
        return self.make(record, at=[self._dense_layer(batch, stage) for stage in dense])

    def _kernel(self, name: str, *formulas: str, **settings: Any) -> Kernel:
        return Kernel(name, self.real, self.operand, formulas, **settings)

    def _strips(self, rows: int, tensor: Tensor) -> tuple[tuple[int, int], int]:
        """The grid and `across` of strips.cuh."""
        packs = padded(tensor.width) // self._wide
        across = min(power_of_two(packs), 32)
        wide = ceil_div(packs, across)
        enough = ceil_div(_STRIP_BLOCKS * self.limits.multiprocessors, wide)
        return (wide, min(ceil_div(rows, _STRIP_ROWS * 256 // across), enough)), across

    def _input_gradient(self, batch: Batch, delta: Tensor) -> Command:
        (grid, across), layer = self._strips(batch.rows, delta), self._layer(batch, delta, delta=delta)
        return self.launch(self._kernel("input_gradient"), grid, batch.record, layer, across)

    # Gradients

    def _describe(self, block: Block) -> Iterator[ParameterArray]:
        """Its weights, if it has any, and then its biases."""
        layout, (number, weight, bias), n_in, n = self.state.layout, block, block.n_in, block.n_out
        if weight:
            yield ParameterArray(layout.offsets[number], n, n_in, padded(n_in), weight.penalised)
        yield ParameterArray(layout.bias_offset(block), 1, n, padded(n), bias.penalised)

    def _most_blocks(self, matrix: ParameterArray) -> int:
        """In any launch that ends this matrix's gradient. Each block has a slot among the partial sums."""
        return self._finish_blocks(matrix._replace(parts=2))

    def _finish_blocks(self, matrix: ParameterArray) -> int:
        per_block = 4 * (256 if matrix.parts == 1 else 32)
        return min(
            ceil_div(matrix.rows * matrix.ld, per_block), BLOCKS_PER_MULTIPROCESSOR * self.limits.multiprocessors
        )

    def _finish(self, batch: Batch, matrices: Sequence[ParameterArray], epilogue: Epilogue) -> Iterator[Command]:
        """End gradients that are in memory."""
        constants = translate.constants(ROUNDED=any(matrix.rounded for matrix in matrices))
        blocks = _measuring_blocks if epilogue.mode == "MEASURE" else self._finish_blocks
        return self._end("finish", (constants,), blocks, batch, matrices, epilogue)

    def _end(
        self,
        name: str,
        constants: tuple[str, ...],
        blocks: Callable[[ParameterArray], int],
        batch: Batch,
        matrices: Sequence[ParameterArray],
        epilogue: Epilogue,
        shared: int = 0,
    ) -> Iterator[Command]:
        """Launch `gradient` or `finish`, on as many matrices at a time as it takes."""
        state, at_once = self.state, self.state.records.length("Matrices", "at")
        formulas = (*constants, translate.epilogue(epilogue.mode), translate.rule(epilogue.rule, self.real))
        kernel = Kernel(name, self.real, self.operand if self.keeps_rounded else self.real, formulas, shared=shared)
        record = self.make(
            "DeviceState", slots=state.slots, gradient=state.gradient if epilogue.mode == "STORE" else None,
            rounded=state.rounded if self.keeps_rounded else None, norms=self._norms, size=state.layout.size,
            n_norms=len(self._norms) * epilogue.clip, accumulate=epilogue.accumulate,
        )  # fmt: skip
        for first in range(0, len(matrices), at_once):
            some = matrices[first : first + at_once]
            starts = list(accumulate(map(blocks, some), initial=0))
            listed = self.make("Matrices", starts=starts, at=[self.make("ParameterArray", **m._asdict()) for m in some])
            yield self.launch(kernel, starts[-1], batch.record, record, listed)
