"""All-reduce across the GPUs of a process group, by NCCL, and graphs that hold such calls.

NCCL needs all ranks to capture a call or none, and then to launch the graphs of that same capture. But a rank can lose
a program by itself, as when a callback predicts on it alone. So the ranks compare their programs before each run.
"""

import atexit
import importlib
from collections.abc import Iterable, Sequence
from itertools import compress, count
from typing import Any
from weakref import WeakSet

import numpy as np

from gpubp_kernels.backend import Array, DeviceError, HostArray
from gpubp_kernels.contract import ProcessGroup
from gpubp_kernels.cuda.gpu import Command, Gpu
from gpubp_kernels.cuda.program import Program, Streams
from gpubp_kernels.cuda.records import address

_connected: dict[tuple[Gpu, ProcessGroup], "Collective"] = {}


class Collective:
    """A communicator. Every rank makes its own at the same point, with its GPU selected."""

    def __init__(self, gpu: Gpu, group: ProcessGroup) -> None:
        self._nccl = nccl = importlib.import_module("cupy.cuda.nccl")
        if not nccl.available:
            major = gpu.xp.cuda.runtime.runtimeGetVersion() // 1000
            raise DeviceError(f"training on several GPUs needs NCCL: pip install nvidia-nccl-cu{major}")
        identity = group.broadcast(nccl.get_unique_id() if group.rank == 0 else b"")
        try:
            self._communicator = nccl.NcclCommunicator(group.size, identity, group.rank)
        except RuntimeError as error:
            raise DeviceError(
                f"NCCL cannot connect the ranks ({error}). Each needs a GPU of its own; NCCL_DEBUG=WARN tells more"
            ) from error
        self._group, self.captures, self.programs = group, count(1), WeakSet[SharedProgram]()
        atexit.register(self._drop_graphs)

    def least(self, value: int) -> int:
        """Among the ranks, which all call this."""
        return int(self._gathered([value]).min())

    def align(self, programs: Sequence["SharedProgram"]) -> None:
        """Each rank lists its programs for the same steps. Those that are not in the same state on all start afresh."""
        states = self._gathered([value for program in programs for value in program.state])
        alike = (states == states[0]).reshape(len(states), len(programs), -1).all(axis=(0, 2))
        for program in compress(programs, ~alike):
            program.start_afresh()

    def _gathered(self, values: Sequence[int]) -> HostArray:
        """A row for each rank, on the host."""
        table = np.zeros((self._group.size, len(values)))
        table[self._group.rank] = values
        self._group.start_all_reduce(table.reshape(-1))()
        return table

    def _drop_graphs(self) -> None:
        """Destroying a communicator waits until all graphs with its calls are gone, which at exit may be never."""
        for program in self.programs:
            program.start_afresh()

    def sum(self, values: Array) -> Command:
        kind = self._nccl.NCCL_FLOAT64 if values.dtype == np.float64 else self._nccl.NCCL_FLOAT32
        return self._all_reduce(values, values.size, kind, self._nccl.NCCL_SUM)

    def earliest_stop(self, status: Array) -> Command:
        """Give every rank the least `Status.stop`, so that a cost that is not finite on one stops them all."""
        return self._all_reduce(status, 1, self._nccl.NCCL_INT64, self._nccl.NCCL_MIN)

    def _all_reduce(self, array: Array, size: int, kind: int, operation: int) -> Command:
        all_reduce, start = self._communicator.allReduce, address(array)
        return lambda stream: all_reduce(start, start, size, kind, operation, stream.ptr)


class SharedProgram(Program):
    """A program with all-reduces. It becomes a graph on all ranks at once, or on none."""

    def __init__(self, commands: Iterable[Command], streams: Streams, collective: Collective) -> None:
        super().__init__(commands, streams)
        self._collective, self._capture_number = collective, 0
        collective.programs.add(self)

    @property
    def state(self) -> tuple[int, int, int]:
        """All that decides what its next runs do."""
        return self._has_run, self._capture, 0 if self._graph is None else self._capture_number

    def _captured(self) -> Any:
        self._capture_number = next(self._collective.captures)
        try:
            graph = super()._captured()
        except RuntimeError:
            self._collective.least(0)
            raise
        if not self._collective.least(1):
            del graph  # which a traceback would keep alive
            raise RuntimeError("another rank could not")
        return graph


def connect(gpu: Gpu, group: ProcessGroup) -> Collective:
    """That takes seconds, so all of a process group's networks share one communicator."""
    if (gpu, group) not in _connected:
        _connected[gpu, group] = Collective(gpu, group)
    return _connected[gpu, group]
