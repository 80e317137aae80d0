"""What a network keeps on its GPU between calls."""

from functools import cached_property

import numpy as np

from gpubp_kernels.backend import Array, HostArray
from gpubp_kernels.contract import Architecture
from gpubp_kernels.cuda import cublaslt
from gpubp_kernels.cuda.gpu import Gpu
from gpubp_kernels.cuda.layout import Layout
from gpubp_kernels.cuda.program import Streams
from gpubp_kernels.cuda.records import records
from gpubp_kernels.cuda.source import BF16

_NEVER = 2**31 - 1


class State:
    """The slots, and the buffers that all plans share. Those that only some plans need are made on first use."""

    def __init__(self, gpu: Gpu, architecture: Architecture) -> None:
        self.gpu, self.architecture = gpu, architecture
        self.layout, self.records, self.streams = Layout(architecture), records(architecture.dtype), Streams(gpu)
        self.slots = gpu.xp.zeros((1, self.layout.size), architecture.dtype)
        self.status = self.allocate("Status", 1)
        self.rounded_is_current = False
        self._being_sent: list[HostArray] = []
        self._all_well = self.records.make("Status", stop=_NEVER).reshape(1, 1).view(np.uint8)

    @cached_property
    def gradient(self) -> Array:
        return self.gpu.xp.zeros(self.layout.size, self.architecture.dtype)

    @cached_property
    def rounded(self) -> Array:
        """The parameters in bf16."""
        return self.gpu.xp.empty(self.layout.size, BF16)

    @cached_property
    def library_workspace(self) -> Array:
        return self.gpu.xp.empty(cublaslt.workspace_bytes(self.gpu.limits.capability), np.uint8)

    def allocate(self, record: str, count: int) -> Array:
        """Zeroed records, each a row of bytes."""
        return self.gpu.xp.zeros((count, self.records[record].itemsize), np.uint8)

    def download(self, record: str, array: Array) -> HostArray:
        """Wait for records that `allocate` made."""
        values: HostArray = array.get().view(self.records[record])[:, 0]
        return values

    def send(self, host: HostArray, to: Array = None) -> Array:
        """Begin to copy an array to the device. It is kept alive until `settle`.

        `cupy.asarray` would pin a copy of the whole array, and keep that memory.
        """
        self._being_sent.append(host)
        to = self.gpu.xp.empty(host.shape, host.dtype) if to is None else to
        to.set(host)
        return to

    def settle(self) -> None:
        """Wait for the caller's stream."""
        self.gpu.stream.synchronize()
        self._being_sent.clear()

    def reset_status(self) -> None:
        self.status.set(self._all_well)
