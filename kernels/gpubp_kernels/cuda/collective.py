"""All-reduce across the GPUs of a process group, by NCCL."""

import importlib

import numpy as np

from gpubp_kernels.backend import Array, DeviceError
from gpubp_kernels.contract import ProcessGroup
from gpubp_kernels.cuda.gpu import Command, Gpu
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

    def sum(self, values: Array) -> Command:
        kind = self._nccl.NCCL_FLOAT64 if values.dtype == np.float64 else self._nccl.NCCL_FLOAT32
        return self._all_reduce(values, values.size, kind, self._nccl.NCCL_SUM)

    def earliest_stop(self, status: Array) -> Command:
        """Give every rank the least `Status.stop`, so that a cost that is not finite on one stops them all."""
        return self._all_reduce(status, 1, self._nccl.NCCL_INT64, self._nccl.NCCL_MIN)

    def _all_reduce(self, array: Array, count: int, kind: int, operation: int) -> Command:
        all_reduce, start = self._communicator.allReduce, address(array)
        return lambda stream: all_reduce(start, start, count, kind, operation, stream.ptr)


def connect(gpu: Gpu, group: ProcessGroup) -> Collective:
    """That takes seconds, so all of a process group's networks share one communicator."""
    if (gpu, group) not in _connected:
        _connected[gpu, group] = Collective(gpu, group)
    return _connected[gpu, group]
