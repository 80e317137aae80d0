"""What a network keeps on its GPU between calls."""

from functools import cached_property

import numpy as np

from gpubp_kernels.architecture import Architecture
from gpubp_kernels.backend import Array, HostArray
from gpubp_kernels.cuda import cublaslt
from gpubp_kernels.cuda.gpu import Gpu
from gpubp_kernels.cuda.interrupts import uninterrupted
from gpubp_kernels.cuda.layout import PaddedLayout
from gpubp_kernels.cuda.program import Streams
from gpubp_kernels.cuda.records import records
from gpubp_kernels.cuda.source import BF16
from gpubp_kernels.cuda.step_table import StepTable

NEVER = 1 << 61  # a step that no network reaches


class DeviceState:
    """The slots, and the buffers that all plans share. Those that only some plans need are made on first use."""

    def __init__(self, gpu: Gpu, architecture: Architecture) -> None:
        self.gpu, self.architecture = gpu, architecture
        self.layout, self.records, self.streams = PaddedLayout(architecture), records(architecture.dtype), Streams(gpu)
        self.slots = gpu.xp.zeros((1, self.layout.size), architecture.dtype)
        self.status = self.allocate("Status", 1)
        self.rounded_is_current = False
        self.rescued: list[HostArray] = []  # the slots, on the host, if a trial has crashed the GPU
        self.crashed = False
        self.steps_before_trial: int | None = None  # while one counts steps of its own
        self.steps = self.launched = 0  # of the network's life: those known to be taken, and those on the stream
        self._tables = [StepTable(gpu, self.records["Step"]) for _ in range(2)]
        self._being_sent: list[HostArray] = []
        self._all_well = self.records.make("Status", stop=2 * NEVER).reshape(1, 1).view(np.uint8)
        self.status.set(self._all_well)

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

    def read(self, slot: int) -> HostArray:
        flat: HostArray = self.layout.unpad(self.rescued[slot] if self.rescued else self.slots[slot].get())
        return flat

    def write(self, slot: int, flat: HostArray) -> None:
        self.rounded_is_current = False
        self.send(self.layout.pad(flat), self.slots[slot])
        self.settle()

    def next_table(self) -> StepTable:
        """Two take turns, so that the host can fill one while the GPU works from the other."""
        self._tables.reverse()
        return self._tables[0]

    def allocate(self, record: str, count: int) -> Array:
        """Zeroed records, each a row of bytes."""
        return self.gpu.xp.zeros((count, self.records[record].itemsize), np.uint8)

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

    def catch_up(self) -> bool:
        """Wait for all streams, count the steps that were taken, and clear the status. Return its `bad_input`."""
        with uninterrupted():
            self.streams.wait()  # an error may have left work there, whose buffers are about to go back to the pool
            stop, bad_input = self.status.get().view(self.records["Status"]).item()
            self.steps = self.launched = min(self.launched, (stop + 1) // 2)  # `stop` counts halves of steps
            if bad_input or stop < 2 * NEVER:
                self.status.set(self._all_well)
            self.settle()
        return bool(bad_input)
