"""A network as engines and exporters see it: a list of operations, and the table of their parameters.

Values are numbered as in the textbook. a[0] is the input, and the l-th operation makes a[l] from a[l-1].
"""

from __future__ import annotations

import math
from collections import Counter
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from gpubp_kernels.backend import Array
from gpubp_kernels.formulas import Head, RowFormula, Unit


@dataclass(frozen=True)
class Dense:
    """`unit(W a + b)`. Without a unit it is linear, and may add the earlier value a[`skip`].

    Skips do not overlap: the next one starts at this operation's result, or later.
    """

    n_out: int
    unit: Unit | None = None
    skip: int | None = None


@dataclass(frozen=True)
class Rowwise:
    """A formula on each row. Its parameters are vectors as wide as the row, named `group.N.parameter`."""

    formula: RowFormula
    group: str
    vectors: tuple[tuple[str, float], ...] = ()  # for each of the formula's parameters, its name and its initial value


Operation = Dense | Rowwise


class Parameter(NamedTuple):
    """One tensor's place in a flat vector. Parameters, gradients and optimizer moments all have this layout."""

    name: str  # as in a model file
    shape: tuple[int, ...]
    offset: int
    penalised: bool

    @property
    def end(self) -> int:
        return self.offset + math.prod(self.shape)

    def view(self, flat: Array) -> Array:
        return flat[self.offset : self.end].reshape(self.shape)


class Block(NamedTuple):
    """Parameters that lie together, and whose gradient is made at once: a matrix with its biases, or a lone vector.

    A vector is treated as the biases of a matrix with no inputs, since its gradient too is a sum over the rows.
    """

    number: int  # in `Architecture.blocks`
    weight: Parameter | None  # (n_out, n_in)
    bias: Parameter

    @property
    def n_in(self) -> int:
        return self.weight.shape[1] if self.weight else 0

    @property
    def n_out(self) -> int:
        return self.bias.shape[0]


@dataclass(frozen=True)
class Architecture:
    n_in: int
    operations: tuple[Operation, ...]  # the last is a linear Dense with no skip, and gives the head its z
    head: Head
    precision: str  # "float32", "float64", "tf32" or "bf16"

    @cached_property
    def dtype(self) -> np.dtype[Any]:
        """The type of parameters, sums and results."""
        return np.dtype(np.float64 if self.precision == "float64" else np.float32)

    @cached_property
    def sizes(self) -> tuple[int, ...]:
        """The width of each value, from a[0]."""
        sizes = [self.n_in]
        for operation in self.operations:
            sizes.append(operation.n_out if isinstance(operation, Dense) else sizes[-1])
        return tuple(sizes)

    @cached_property
    def hidden(self) -> tuple[Unit, ...]:
        """The activations. Dropout rates are given for these, in this order."""
        return tuple(each.unit for each in self.operations if isinstance(each, Dense) and each.unit)

    @cached_property
    def is_plain(self) -> bool:
        """Whether this is a stack of hidden dense layers under the last one, and nothing else."""
        return len(self.hidden) == len(self.operations) - 1

    @cached_property
    def multiplies_input(self) -> bool:
        """Whether a[0] goes into a matmul and nowhere else, so that sparse rows need not be made dense."""
        skips = {each.skip for each in self.operations if isinstance(each, Dense)}
        return isinstance(self.operations[0], Dense) and 0 not in skips

    @cached_property
    def operation_blocks(self) -> tuple[tuple[Block, ...], ...]:
        """Each operation's parameters."""
        blocks, owned, seen = list[Block](), [], Counter[str]()

        def add(weight_name: str | None, bias_name: str, n_in: int, n_out: int) -> Block:
            offset = blocks[-1].bias.end if blocks else 0
            weight = Parameter(weight_name, (n_out, n_in), offset, penalised=True) if weight_name else None
            bias = Parameter(bias_name, (n_out,), weight.end if weight else offset, penalised=False)
            blocks.append(Block(len(blocks), weight, bias))
            return blocks[-1]

        for operation, width in zip(self.operations, self.sizes, strict=False):
            group = "layers" if isinstance(operation, Dense) else operation.group
            prefix = f"{group}.{seen[group]}"
            seen[group] += 1
            if isinstance(operation, Dense):
                own = [add(f"{prefix}.weight", f"{prefix}.bias", width, operation.n_out)]
            else:
                own = [add(None, f"{prefix}.{name}", 0, width) for name, _ in operation.vectors]
            owned.append(tuple(own))
        return tuple(owned)

    @cached_property
    def blocks(self) -> tuple[Block, ...]:
        return tuple(block for own in self.operation_blocks for block in own)

    @cached_property
    def parameters(self) -> tuple[Parameter, ...]:
        """The parameter table, in the order of the operations and with no gaps."""
        return tuple(parameter for block in self.blocks for parameter in (block.weight, block.bias) if parameter)

    @cached_property
    def n_parameters(self) -> int:
        return self.parameters[-1].end

    def named(self, flat: Array) -> dict[str, Array]:
        """A view of each tensor."""
        return {parameter.name: parameter.view(flat) for parameter in self.parameters}

    def split(self, flat: Array) -> tuple[list[Array], list[Array]]:
        """Views of each dense layer's weights, and of its biases."""
        pairs = [(block.weight.view(flat), block.bias.view(flat)) for block in self.blocks if block.weight]
        return [w for w, _ in pairs], [b for _, b in pairs]

    def penalised(self, flat: Array) -> list[Array]:
        """Views of the tensors that the L2 penalty counts."""
        return [parameter.view(flat) for parameter in self.parameters if parameter.penalised]
