"""What every engine does. Epochs, schedules, validation and input checks are written once, above this."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, Protocol

import numpy as np

from gpubp_kernels.architecture import Architecture
from gpubp_kernels.backend import Array, HostArray, to_host
from gpubp_kernels.counters import row_order
from gpubp_kernels.formulas import UpdateRule

INPUT_DTYPES = frozenset(map(np.dtype, (np.float16, np.float32, np.float64, np.uint8)))
CLIP_EPSILON = 1e-6  # as in PyTorch: the gradient is multiplied by min(1, clip / (norm + CLIP_EPSILON))


class NonFiniteInputError(ValueError):
    """Some element of `Data.x`, once scaled and converted, is NaN or infinite. The caller finds out which."""


class Data(NamedTuple):
    """Rows, on the host or on the engine's GPU. Engines never write to them. All but `x` is already checked.

    The network's input is `(x - centre) * factor`, computed in float64 and then narrowed. Its target is
    `y * y_scale + y_shift`, where a class index stands for its one-hot row.
    """

    x: Array  # (rows, n_in): aligned, C-contiguous and of INPUT_DTYPES, or canonical SciPy CSR of the engine's dtype
    y: Array = None  # (rows,) int64 class indices, or C-contiguous (rows, n_out) of the engine's dtype
    weight: Array = None  # (rows,) of the engine's dtype; None means 1
    y_scale: float = 1.0
    y_shift: float = 0.0
    scaling: Array = None  # (2, n_in) float64 on the host: centre and factor. Never given with sparse x.

    def rows(self, index: Any) -> Data:
        x, y, weight = (None if array is None else array[index] for array in self[:3])
        return self._replace(x=x, y=y, weight=weight)


class ProcessGroup(Protocol):
    """The ranks that train one network. All make the same calls in the same order."""

    rank: int
    size: int

    def start_all_reduce(self, values: HostArray) -> Callable[[], None]:
        """Begin to replace C-contiguous `values` by their sum over the ranks, which gives each the same bits.

        That may go on while the caller computes. The function returned waits for it.
        """

    def broadcast(self, message: bytes) -> bytes:
        """Rank 0's `message`."""


def share(count: int, group: ProcessGroup | None) -> range:
    """This rank's part of `count` consecutive rows. It may be empty."""
    if group is None:
        return range(count)
    return range(count * group.rank // group.size, count * (group.rank + 1) // group.size)


class Steps(NamedTuple):
    """Consecutive steps, the first at position `start` of an epoch's order.

    A step takes `batch` rows, or as many as remain; the one after that begins the next epoch. It descends
    `scale * sum(weight * C_x) + penalty / 2 * sum(W^2)`, with that step's scale and penalty.

    In a `group`, each rank reads only its `share` of each step's rows, and the ranks sum their costs and gradients
    before the penalty, the clipping and the update. Dropout goes by a row's position in the whole batch.
    """

    rule: UpdateRule
    coefficients: HostArray  # (steps, len(rule.coefficients)), C-contiguous float64
    factors: HostArray  # (steps, 2), C-contiguous float64: scale and penalty
    start: int  # a multiple of `batch`
    batch: int  # at most the number of rows
    key: int  # the word that keys `counters`
    epoch: int | None  # shuffle by `counters.row_order` from this epoch on; None keeps the rows' own order
    dropout: tuple[float, ...] = ()  # a rate for each hidden layer, or none at all; masks use `Engine.steps`
    clip: float = 0.0  # the largest norm of the objective's gradient; 0 means no limit
    group: ProcessGroup | None = None

    def places(self, rows: int) -> tuple[HostArray, HostArray, HostArray]:
        """Among so many `rows`, each step's epoch (from 0 if unshuffled), its position there, and its row count."""
        laps, index = np.divmod(self.start // self.batch + np.arange(len(self.factors)), -(-rows // self.batch))
        positions = index * self.batch
        return (self.epoch or 0) + laps, positions, np.minimum(self.batch, rows - positions)

    def batches(self, rows: int) -> Iterator[HostArray]:
        """Each step's row numbers."""
        epoch, start, left = self.epoch, self.start, len(self.factors)
        while left > 0:
            order = np.arange(start, min(start + left * self.batch, rows))
            if epoch is not None:
                order, epoch = row_order(order, rows, self.key, epoch), epoch + 1
            firsts = range(0, len(order), self.batch)
            yield from (order[first : first + self.batch] for first in firsts)
            start, left = 0, left - len(firsts)


Wait = Callable[[], HostArray]  # for the result of `Engine.train`


class Pipeline(Protocol):
    """Calls of `Engine.train` that all have the same update rule, batch, dropout, clipping and process group."""

    def start(self, steps: Steps) -> Wait:
        """One more may be started before this is waited for. No other call is made while a result is due."""

    def close(self) -> None:
        """Steps that nobody has waited for may have been taken or not: `Engine.steps` now tells."""


class Engine(ABC):
    """One network's parameters and optimizer moments on one device. One thread at a time may call it.

    State is a few flat vectors, called slots: 0 holds the parameters, and the rule's moments follow.
    """

    plan: str | None = None  # where an engine has several, the one that last trained, or else that last ran

    def __init__(self, architecture: Architecture) -> None:
        self.architecture = architecture
        self.precision = architecture.dtype.name  # the one really in use
        self.steps = 0  # taken in the network's life. `train` keeps this in step with the weights, Ctrl-C or not.

    @abstractmethod
    def read(self, slot: int) -> HostArray:
        """A copy of a slot."""

    @abstractmethod
    def write(self, slot: int, flat: HostArray) -> None:
        """Replace a slot by a copy of `flat`, which is finite and of the engine's dtype."""

    @abstractmethod
    def reset_moments(self, count: int) -> None:
        """Keep `count` moments, all zero."""

    @abstractmethod
    def place(self, data: Data, group: ProcessGroup | None = None) -> Data:
        """Ready `data` for repeated use, on the device if there is one and it fits. Raises NonFiniteInputError.

        In a `group`, only this rank's `share` of the rows is checked.
        """

    @abstractmethod
    def train(self, data: Data, steps: Steps) -> HostArray:
        """Take the steps on placed data. Return each one's row count times its objective before it, in float64.

        A step whose cost is not finite changes nothing, and an update that is not finite is not made. Either way
        later steps change nothing, and the result is NaN from that step on. So the state is always finite.
        """

    def pipeline(self, data: Data) -> Pipeline | None:
        """For many calls of `train` on the same data, if the device can work while the host goes on."""
        return None

    @abstractmethod
    def forward(self, data: Data) -> tuple[float, Array]:
        """sum(weight * C_x), or 0 without targets, and the outputs (rows, n_out), which lie where `data.x` does.

        `data` has at least one row and need not be placed. Raises NonFiniteInputError.
        """

    def predictor(self, data: Data) -> Callable[[HostArray], HostArray]:
        """For a stream of small requests: what gives `forward`'s outputs for any host rows of the shape of `data.x`,
        converted to its dtype. It follows the parameters as they change."""
        return lambda x: self.forward(data._replace(x=np.array(x, data.x.dtype, order="C")))[1]

    def classify(self, data: Data) -> tuple[float, float]:
        """sum(weight * C_x), and the weight of the rows whose first largest output is their class index in `data.y`."""
        cost, a = self.forward(data)
        right = to_host(a.argmax(axis=1)) == to_host(data.y)
        return cost, float((right if data.weight is None else right * to_host(data.weight)).sum(dtype=np.float64))

    @abstractmethod
    def gradient(self, data: Data, scale: float) -> tuple[float, HostArray]:
        """`scale * sum(weight * C_x)` and its flat gradient. `data` is as for `forward`."""

    @abstractmethod
    def backward(self, data: Data, inputs: bool) -> tuple[Array, Array | None]:
        """With d as `data.y`, the flat gradient of sum(weight * d * a[L]), and if asked its gradient by each row of x.

        Both lie where `data.x` does. `data` is as for `forward`.
        """
