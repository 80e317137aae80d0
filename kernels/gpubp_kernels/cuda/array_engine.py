"""The array engine on one particular GPU."""

from gpubp_kernels.architecture import Architecture
from gpubp_kernels.array_engine import ArrayEngine
from gpubp_kernels.backend import Array, HostArray
from gpubp_kernels.contract import Data, ProcessGroup, Steps
from gpubp_kernels.cuda.gpu import Gpu


class GpuArrayEngine(ArrayEngine):
    """CuPy computes on the current device, so each call selects this engine's."""

    def __init__(self, architecture: Architecture, gpu: Gpu) -> None:
        self._selected = gpu.selected
        with self._selected():
            super().__init__(architecture, gpu.xp)

    def write(self, slot: int, flat: HostArray) -> None:
        with self._selected():
            super().write(slot, flat)

    def reset_moments(self, count: int) -> None:
        with self._selected():
            super().reset_moments(count)

    def place(self, data: Data, group: ProcessGroup | None = None) -> Data:
        with self._selected():
            return super().place(data, group)

    def train(self, data: Data, steps: Steps) -> HostArray:
        with self._selected():
            return super().train(data, steps)

    def forward(self, data: Data) -> tuple[float, Array]:
        with self._selected():
            return super().forward(data)

    def gradient(self, data: Data, scale: float) -> tuple[float, HostArray]:
        with self._selected():
            return super().gradient(data, scale)

    def backward(self, data: Data, inputs: bool) -> tuple[Array, Array | None]:
        with self._selected():
            return super().backward(data, inputs)
