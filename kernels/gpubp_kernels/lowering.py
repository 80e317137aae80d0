"""A list of operations, lowered to the stages of one forward and backward pass. Every engine runs these stages.

A stage names the tensors that it reads and writes. Each has a row for each example:

    a[l]       what the l-th operation gives; the last is z[L]
    slope[l]   f'(z[l]), stored only where it does not follow from a[l]
    delta[l]   dC/dz[l]; for an operation with no activation, and for the input, that is dC/da[l]
    terms[l]   for each parameter of a row operation, the rows whose sum is its gradient
"""

from __future__ import annotations

from collections.abc import Container, Iterator, Sequence
from functools import lru_cache
from typing import NamedTuple

from gpubp_kernels.architecture import Architecture, Block, Dense, Rowwise
from gpubp_kernels.formulas import DELTA, Head, RowFormula, Unit


class Goal(NamedTuple):
    """What a pass is for."""

    backward: bool = False  # whether it goes on from the cost to the parameters' gradients
    dropout: tuple[float, ...] = ()  # a rate for each of `Architecture.hidden`, or none at all
    given: bool = False  # whether y holds d, and the cost is sum(d * a[L])
    inputs: bool = False  # whether the way back goes on to dC/dx


class Tensor(NamedTuple):
    role: str  # "a", "slope", "delta", or for terms the parameter's name
    layer: int
    width: int


class Hidden(NamedTuple):
    """An activation as this pass runs it."""

    unit: Unit  # with dropout, if `rate` is not 0
    number: int  # in `Architecture.hidden`, which keys its dropout masks
    rate: float


class Hadamard(NamedTuple):
    """How each backward stage ends: `delta = (what it carried back + skip) * f'(z)`."""

    delta: Tensor
    skip: Tensor | None  # the delta of an operation that adds this value to its own
    hidden: Hidden | None  # None stands for a slope of 1
    kept: Tensor | None  # a[l] if the unit has a `slope_from_value`, and else slope[l]


class DenseForward(NamedTuple):
    """`a = f(W a_in + b)`, or `a = W a_in + b + skip`."""

    block: Block
    a_in: Tensor
    a: Tensor
    hidden: Hidden | None
    slope: Tensor | None
    skip: Tensor | None


class RowForward(NamedTuple):
    formula: RowFormula
    blocks: tuple[Block, ...]
    a_in: Tensor
    a: Tensor


class OutputAndCost(NamedTuple):
    """a[L] and C_x, and going backward delta[L]."""

    head: Head
    z: Tensor
    delta: Tensor | None


class DenseBackward(NamedTuple):
    """Carries `W^T above` back."""

    block: Block
    above: Tensor
    then: Hadamard


class RowBackward(NamedTuple):
    """Carries `formula.by_input` back, and writes the terms of `formula.by_parameters`."""

    formula: RowFormula
    blocks: tuple[Block, ...]
    a_in: Tensor
    above: Tensor
    terms: tuple[Tensor | None, ...]  # None where the terms are `above` itself
    then: Hadamard


class OuterProduct(NamedTuple):
    """A block's gradient: `dW = sum delta a_in^T` if it has a matrix, and `db = sum delta`."""

    block: Block
    delta: Tensor
    a_in: Tensor | None


class InputGradient(NamedTuple):
    """Hands the caller dC/dx: delta[0], times the factors of any input scaling."""

    delta: Tensor


Stage = DenseForward | RowForward | OutputAndCost | DenseBackward | RowBackward | OuterProduct | InputGradient


@lru_cache(maxsize=256)
def lower(architecture: Architecture, goal: Goal, interleaved: bool = False) -> tuple[Stage, ...]:
    """The stages in order. Gradients go from the last block to the first.

    They come after all deltas, and so after the last use of any weight, unless they are `interleaved`: then each comes
    as soon as it can, and a matrix's comes just before the stage that carries the deltas back through it.
    """
    forward = list(_forward(architecture, goal))
    z, head = forward[-1].a, architecture.head.given if goal.given else architecture.head
    if not goal.backward:
        return *forward, OutputAndCost(head, z, None)
    backward = list(_backward(forward, goal.inputs))
    if not interleaved:
        backward.sort(key=lambda stage: isinstance(stage, OuterProduct))
    return *forward, OutputAndCost(head, z, _delta(z)), *backward


def _forward(architecture: Architecture, goal: Goal) -> Iterator[DenseForward | RowForward]:
    a = [Tensor("a", layer, width) for layer, width in enumerate(architecture.sizes)]
    rates = enumerate(goal.dropout or [0.0] * len(architecture.hidden))
    for layer, operation in enumerate(architecture.operations, 1):
        blocks = architecture.operation_blocks[layer - 1]
        match operation:
            case Rowwise(formula):
                yield RowForward(formula, blocks, a[layer - 1], a[layer])
            case Dense(unit=None, skip=skip):
                yield DenseForward(blocks[0], a[layer - 1], a[layer], None, None, None if skip is None else a[skip])
            case Dense(unit=Unit() as unit):
                number, rate = next(rates)
                hidden = Hidden(unit.dropped if rate else unit, number, rate)
                stores_slope = goal.backward and hidden.unit.slope_from_value is None
                slope = a[layer]._replace(role="slope") if stores_slope else None
                yield DenseForward(blocks[0], a[layer - 1], a[layer], hidden, slope, None)


def _backward(forward: Sequence[DenseForward | RowForward], to_inputs: bool) -> Iterator[Stage]:
    dense = {stage.a: stage for stage in forward if isinstance(stage, DenseForward)}
    skips = {stage.skip: _delta(stage.a) for stage in dense.values() if stage.skip}

    def hadamard(a: Tensor) -> Hadamard:
        hidden, slope = (dense[a].hidden, dense[a].slope) if a in dense else (None, None)
        return Hadamard(_delta(a), skips.get(a), hidden, (slope or a) if hidden else None)

    for stage in reversed(forward):
        above, needed = _delta(stage.a), to_inputs or stage.a_in.layer > 0
        if isinstance(stage, DenseForward):
            yield OuterProduct(stage.block, above, stage.a_in)
            if needed:
                yield DenseBackward(stage.block, above, hadamard(stage.a_in))
        else:
            formula = stage.formula
            terms = tuple(
                None if term is DELTA else above._replace(role=block.bias.name)
                for term, block in zip(formula.by_parameters, stage.blocks, strict=True)
            )
            if needed or any(terms):
                yield RowBackward(formula, stage.blocks, stage.a_in, above, terms, hadamard(stage.a_in))
            for block, term in zip(stage.blocks[::-1], terms[::-1], strict=True):
                yield OuterProduct(block, term or above, None)
    if to_inputs:
        yield InputGradient(_delta(forward[0].a_in))


def _delta(a: Tensor) -> Tensor:
    return a._replace(role="delta")


def result_of(stage: Stage) -> Tensor:
    """The tensor whose shape a stage works on. For an outer product, that is the delta."""
    if isinstance(stage, DenseBackward | RowBackward):
        return stage.then.delta
    if isinstance(stage, DenseForward | RowForward):
        return stage.a
    return stage.z if isinstance(stage, OutputAndCost) else stage.delta


def tensors(record: tuple[object, ...]) -> Iterator[Tensor]:
    """All that a stage reads or writes."""
    for field in record:
        if isinstance(field, Tensor):
            yield field
        elif isinstance(field, tuple):
            yield from tensors(field)


def assign_buffers(stages: Sequence[Stage], recycle: bool, apart: Container[Tensor] = ()) -> list[list[Tensor]]:
    """The tensors that take turns in each buffer. Each has its own without `recycle`, and so have those `apart`.

    A tensor lives from the first stage that names it to the last. It takes the narrowest free buffer that holds it, or
    else widens the widest.
    """
    last = {tensor: position for position, stage in enumerate(stages) for tensor in tensors(stage)}
    buffers: list[list[Tensor]] = []
    free: list[list[Tensor]] = []
    holding: dict[Tensor, list[Tensor]] = {}
    for position, stage in enumerate(stages):
        named = dict.fromkeys(tensors(stage))
        for tensor in named:
            if tensor not in holding:
                if free and tensor not in apart:
                    spare = [max(earlier.width for earlier in buffer) - tensor.width for buffer in free]
                    holding[tensor] = free.pop(spare.index(min(spare, key=lambda room: (room < 0, abs(room)))))
                else:
                    buffers.append(holding.setdefault(tensor, []))
                holding[tensor].append(tensor)
        free += [holding[tensor] for tensor in named if recycle and last[tensor] == position and tensor not in apart]
    return buffers
