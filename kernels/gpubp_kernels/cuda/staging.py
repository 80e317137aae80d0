"""The fixed addresses at which a graph finds its batches, and the launch that fills them."""

from typing import Any

import numpy as np

from gpubp_kernels.backend import Array, HostArray
from gpubp_kernels.cuda import translate
from gpubp_kernels.cuda.feed import Brought, Feed
from gpubp_kernels.cuda.gpu import Command, Stream, clear
from gpubp_kernels.cuda.layout import ALIGNMENT, ceil_div, power_of_two, round_up
from gpubp_kernels.cuda.records import address
from gpubp_kernels.cuda.source import Kernel
from gpubp_kernels.cuda.state import DeviceState
from gpubp_kernels.cuda.step_table import StepTable

_BYTES = 16 << 20  # which a large card's L2 cache holds
_LAUNCHES = 1024  # in one graph, at about four a layer
_STEPS = 32


class Staging:
    """Room for the batches of `steps` steps. With no `operand`, kernels read the inputs in the data set itself."""

    def __init__(self, state: DeviceState, capacity: int, operand: np.dtype[Any] | None, many: bool) -> None:
        self._state, self._ld = state, state.layout.widths[0]
        kinds: dict[str, Any] = {"sources": np.int32, "labels": np.int32, "weights": state.architecture.dtype}
        stride = round_up(capacity * self._ld, ALIGNMENT)
        size = capacity * sum(np.dtype(kind).itemsize for kind in kinds.values()) + (
            0 if operand is None else stride * operand.itemsize
        )
        room = min(_BYTES, state.gpu.limits.memory // 64)
        most = min(room // size, _LAUNCHES // (4 * len(state.layout.widths)), _STEPS if many else 1)
        self.steps = 1 << max(most.bit_length() - 1, 0)
        self.inputs = None if operand is None else state.gpu.xp.empty((self.steps, stride), operand)
        self._rows = {name: state.gpu.xp.empty((self.steps, capacity), kind) for name, kind in kinds.items()}
        self._steps, self._route = state.allocate("Step", self.steps), state.allocate("Route", 1)
        self.record = state.records.make(
            "Staging", x=self.inputs, staged=state.records.make("Rows", **self._rows), steps=self._steps,
            route=self._route, stride=stride, capacity=capacity, ld=self._ld,
        )  # fmt: skip

    def x(self, step: int, rows: int) -> Array | None:
        return None if self.inputs is None else self.inputs[step, : rows * self._ld].reshape(rows, self._ld)

    def batch_fields(self, step: int) -> dict[str, Array]:
        staged = self._state.records.make("Rows", **{name: array[step] for name, array in self._rows.items()})
        return {"step": self._steps[step], "staged": staged, "route": self._route}


class Stager:
    """Launches `stage` from one feed: into a `staging`, or else only to set `Status.bad_input`."""

    def __init__(self, state: DeviceState, feed: Feed, staging: Staging | None = None) -> None:
        self._state, self._feed, self._inputs = state, feed, staging.inputs if staging else None
        self._to = staging.record if staging else state.records.make("Staging", ld=state.layout.widths[0])
        self._reads_inputs = not staging or staging.inputs is not None
        self._route = state.records.make("Route")
        self._brought: Brought | None = None
        self._launches: dict[tuple[int, int], Command] = {}

    def fill(self, stream: Stream, table: StepTable, steps: slice, first: int, rows: int, **results: Array) -> None:
        """For some of the table's `steps`, stage `rows` rows of each batch, from the `first` on.

        `results` are fields of the Route: where those rows' own results go.
        """
        brought, route, count = (
            self._feed.bring(table.records[steps], first, rows),
            self._route,
            steps.stop - steps.start,
        )
        if brought is not self._brought:
            self._brought, route["x"], route["y"] = brought, address(brought.x), address(brought.dense_y)
            route["factors"] = address(brought.factors)
            self._launches.clear()
        if (count, rows) not in self._launches:
            self._launches[count, rows] = self._bind(brought.source, count, rows)
        if self._feed.sparse and self._inputs is not None:
            clear(self._inputs[:count])(stream)
        route["table"], route["first"] = table.address(steps.start), first
        for name, array in results.items():
            route[name] = address(array)
        self._launches[count, rows](stream)

    def _bind(self, source: HostArray, steps: int, rows: int) -> Command:
        """Each launch copies the route as it is then."""
        state, real = self._state, self._state.architecture.dtype
        packs = state.layout.widths[0] // 4 if self._reads_inputs else 1
        lanes, across = min(power_of_two(packs), 32), min(ceil_div(packs, 256), 64)
        scaled = translate.constants(SCALED=self._feed.data.scaling is not None)
        kernel = Kernel("stage", real, real if self._inputs is None else self._inputs.dtype, (scaled,))
        grid = max(1, ceil_div(steps * rows * lanes, 256)), across
        return state.gpu.launch(kernel, grid, source, self._to, self._route, state.status, steps, rows, lanes)
