"""A network's shape and formulas: all that is fixed when it is made."""

from __future__ import annotations

import math
import secrets
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate, chain
from typing import Any

import numpy as np

from gpubp.activations import INITIALISERS, Activation, as_activation, restore_activation
from gpubp.arguments import one_of, whole
from gpubp.costs import Cost, as_cost, restore_cost
from gpubp.devices import PRECISIONS
from gpubp.layers import Layer, restore_layer
from gpubp_kernels import formulas
from gpubp_kernels.architecture import Architecture, Dense, Operation, Rowwise
from gpubp_kernels.backend import HostArray

MAX_LAYERS = 1000
MAX_ACTIVATIONS = 24  # different ones in a network; deriving a long formula takes a fraction of a second
MAX_WIDTH = 2**26
MAX_PARAMETERS = 2**35


@dataclass(frozen=True)
class Blueprint:
    layers: tuple[Any, ...]  # widths, and between the first and the last also `Layer`s
    activations: tuple[Activation, ...]
    cost: Cost
    output: Activation
    precision: str
    seed: int

    @staticmethod
    def checked(
        layers: Iterable[int | Layer],
        activation: str | Activation | Sequence[str | Activation],
        cost: str | Cost,
        output: str | Activation | None,
        precision: str,
        seed: int | None,
    ) -> Blueprint:
        if not isinstance(layers, Iterable):
            raise TypeError(f"layers must be a list of widths, such as [784, 100, 10], not {layers!r}")
        sizes: tuple[Any, ...] = tuple(map(_checked_entry, layers))
        if not 2 <= len(sizes) <= MAX_LAYERS + 1:
            raise ValueError(f"layers must give the input's width and 1 to {MAX_LAYERS} more, not {len(sizes)} in all")
        if isinstance(sizes[0], Layer) or isinstance(sizes[-1], Layer):
            raise ValueError("layers must begin with the input's width, and end with the output's")
        n_hidden = sum(entry.n_activations if isinstance(entry, Layer) else 1 for entry in sizes[1:-1])
        if isinstance(activation, list | tuple):
            hidden = tuple(map(as_activation, activation))
        else:
            hidden = (as_activation(activation),) * n_hidden  # type: ignore[arg-type]
        if len(hidden) != n_hidden:
            raise ValueError(f"there are {n_hidden} hidden layers, but {len(hidden)} activations")
        _check_variety(len({(f.name, f.init, f.expression) for f in hidden}))
        for f in hidden:
            if not f.element_wise:
                raise ValueError(f"{f!r} mixes the values of a row, so it can only be the output")
        cost = as_cost(cost)
        output = cost.output if output is None else as_activation(output)
        cost.check_output(output, sizes[-1])
        seed = secrets.randbits(63) if seed is None else whole("seed", seed, 0)
        blueprint = Blueprint(sizes, hidden, cost, output, one_of("precision", precision, PRECISIONS), seed)
        if max(blueprint.architecture.sizes) > MAX_WIDTH or blueprint.architecture.n_parameters > MAX_PARAMETERS:
            raise ValueError(f"a network may have layers {MAX_WIDTH:,} wide, and {MAX_PARAMETERS:,} parameters")
        return blueprint

    @cached_property
    def architecture(self) -> Architecture:
        head = formulas.head(self.output.expression, self.cost.expression)
        return Architecture(self.layers[0], tuple(chain(*self._operations)), head, self.precision)

    @cached_property
    def ends(self) -> list[int]:
        """For each entry of `layers`, the number of the architecture's value that it gives."""
        return list(accumulate(map(len, self._operations), initial=0))

    @cached_property
    def _operations(self) -> list[list[Operation]]:
        """Those of each entry after the input's."""
        units = (formulas.unit(f.expression) for f in self.activations)
        entries, position, width = list[list[Operation]](), 0, self.layers[0]
        for entry in self.layers[1:-1]:
            own: list[Operation]
            own = entry.operations(position, width, units) if isinstance(entry, Layer) else [Dense(entry, next(units))]
            entries.append(own)
            position, width = position + len(own), own[-1].n_out if isinstance(own[-1], Dense) else width
        return [*entries, [Dense(self.layers[-1])]]

    @cached_property
    def key(self) -> int:
        """The 32-bit key of the counter-based generator for the row order and the dropout masks."""
        return int(np.random.SeedSequence(self.seed).generate_state(1)[0])

    def initial_parameters(self) -> HostArray:
        """Weights that suit each layer's activation, and zero biases. They are drawn on the host, for every device.

        What a residual block adds starts so small that all the blocks together add about as much as one layer gives.
        """
        rng, architecture = np.random.default_rng(self.seed), self.architecture
        flat, activations = np.zeros(architecture.n_parameters, architecture.dtype), iter(self.activations)
        n_skips = sum(isinstance(each, Dense) and each.skip is not None for each in architecture.operations)
        for operation, blocks in zip(architecture.operations, architecture.operation_blocks, strict=True):
            if isinstance(operation, Rowwise):
                for block, (_, value) in zip(blocks, operation.vectors, strict=True):
                    block.bias.view(flat)[:] = value
            elif weight := blocks[0].weight:
                w, init = weight.view(flat), next(activations).init if operation.unit else "glorot"
                bound = INITIALISERS[init](w.shape[1], w.shape[0], weight.name == "layers.0.weight")
                bound /= 1 if operation.skip is None else math.sqrt(n_skips)
                for rows in np.array_split(w, 1 + w.size // 2**20):  # in pieces, as the draws are float64
                    rows[:] = rng.uniform(-bound, bound, rows.shape)
        return flat

    def describe(self) -> dict[str, Any]:
        return {
            "layers": [entry.describe() if isinstance(entry, Layer) else entry for entry in self.layers],
            "activations": [f.describe() for f in self.activations],
            "cost": self.cost.describe(),
            "output": self.output.describe(),
            "precision": self.precision,
            "seed": self.seed,
        }

    @staticmethod
    def restore(description: dict[str, Any]) -> Blueprint:
        layers, activations = description["layers"], description["activations"]
        if max(len(layers) - 1, len(activations)) > MAX_LAYERS:
            raise ValueError(f"a network may have {MAX_LAYERS} layers")
        different = dict(zip(map(repr, activations), activations, strict=True))
        _check_variety(len(different))
        restored = {text: restore_activation(f) for text, f in different.items()}
        return Blueprint.checked(
            map(restore_layer, layers),
            [restored[repr(f)] for f in activations],
            restore_cost(description["cost"]),
            restore_activation(description["output"]),
            description["precision"],
            whole("seed", description["seed"], 0),
        )


def _checked_entry(entry: object) -> int | Layer:
    if isinstance(entry, type) and issubclass(entry, Layer):
        raise TypeError(f"layers holds the class {entry.__name__}: call it, as in LayerNorm() or Residual(256)")
    return entry if isinstance(entry, Layer) else whole("a layer's width", entry)


def _check_variety(count: int) -> None:
    if count > MAX_ACTIVATIONS:
        raise ValueError(f"a network may have {MAX_ACTIVATIONS} different activations, not {count}")
