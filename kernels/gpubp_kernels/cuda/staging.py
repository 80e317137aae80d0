"""The fixed addresses at which a graph finds its batches, and the launch that fills them."""

from typing import Any

import numpy as np

from gpubp_kernels.backend import Array, HostArray
from gpubp_kernels.cuda.feed import Brought, Feed, Window
from gpubp_kernels.cuda.gpu import clear
from gpubp_kernels.cuda.layout import ALIGNMENT, ceil_div, power_of_two, round_up
from gpubp_kernels.cuda.source import Kernel
from gpubp_kernels.cuda.state import State

_BYTES = 16 << 20  # which a large card's L2 cache holds
_LAUNCHES = 1024  # in one graph, at about four a layer
_STEPS = 32


class Staging:
    """Room for the batches of `steps` steps. With no `operand`, kernels read the inputs in the data set itself."""

    def __init__(self, state: State, capacity: int, operand: np.dtype[Any] | None, many: bool) -> None:
        self._state, self._ld = state, state.layout.widths[0]
        kinds: dict[str, Any] = {"sources": np.int32, "labels": np.int32, "weights": state.architecture.dtype}
        stride = round_up(capacity * self._ld, ALIGNMENT)
        size = capacity * sum(np.dtype(kind).itemsize for kind in kinds.values()) + (
            0 if operand is None else stride * operand.itemsize
        )
        room = min(_BYTES, state.gpu.limits.memory // 64)
        most = min(room // size, _LAUNCHES // (4 * len(state.layout.widths)), _STEPS if many else 1)
        self.steps = 1 << max(most.bit_length() - 1, 0)
        self._x = None if operand is None else state.gpu.xp.empty((self.steps, stride), operand)
        self._rows = {name: state.gpu.xp.empty((self.steps, capacity), kind) for name, kind in kinds.items()}
        self._steps, self._route = state.allocate("Step", self.steps), state.allocate("Route", 1)
        self._record = state.records.make(
            "Staging", x=self._x, staged=state.records.make("Rows", **self._rows), steps=self._steps, route=self._route,
            stride=stride, capacity=capacity, ld=self._ld,
        )  # fmt: skip

    def x(self, step: int, rows: int) -> Array | None:
        return None if self._x is None else self._x[step, : rows * self._ld].reshape(rows, self._ld)

    def batch_fields(self, step: int) -> dict[str, Array]:
        staged = self._state.records.make("Rows", **{name: array[step] for name, array in self._rows.items()})
        return {"step": self._steps[step], "staged": staged, "route": self._route}

    def fill(self, feed: Feed, window: Window, table: Array, **route: Any) -> None:
        """Stage `window`, with the Step records that begin at `table`. `route` has the other fields of Route."""
        state, brought = self._state, feed.bring(window)
        if feed.sparse and self._x is not None:
            clear(self._x[: window.steps])(state.gpu.stream)
        record = state.records.make("Route", x=brought.x, y=brought.dense_y, **route)
        _stage(state, brought, self._record, None if self._x is None else self._x.dtype, record, table)


def scan(state: State, feed: Feed, rows: range) -> None:
    """Set `Status.bad_input` if any of these rows is not finite."""
    make = state.records.make
    nowhere = make("Staging", ld=state.layout.widths[0])
    for first in rows[:: feed.most_rows]:
        brought = feed.bring(Window(first, min(feed.most_rows, rows.stop - first)))
        _stage(state, brought, nowhere, state.architecture.dtype, make("Route"), None)


def _stage(
    state: State, brought: Brought, to: HostArray, operand: np.dtype[Any] | None, route: HostArray, table: Array
) -> None:
    real, window, packs = state.architecture.dtype, brought.window, state.layout.widths[0] // 4
    lanes, across = (1, 1) if operand is None else (min(power_of_two(packs), 32), min(ceil_div(packs, 256), 64))
    grid = max(1, ceil_div(window.steps * window.rows * lanes, 256)), across
    arguments = brought.source, brought.order, state.records.make("Window", **window._asdict()), to, route, table
    kernel = Kernel("stage", real, real if operand is None else operand)
    state.gpu.launch(kernel, grid, *arguments, state.status, lanes)(state.gpu.stream)
