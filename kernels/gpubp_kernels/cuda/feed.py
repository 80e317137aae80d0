"""Bringing a call's rows to the `stage` kernel, from the device's memory or a piece at a time from the host's."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from itertools import accumulate
from typing import Any, NamedTuple

import numpy as np

from gpubp_kernels import counters
from gpubp_kernels.backend import Array, HostArray, is_sparse, on_gpu, to_host
from gpubp_kernels.contract import Data
from gpubp_kernels.cuda.gpu import Gpu
from gpubp_kernels.cuda.layout import round_up
from gpubp_kernels.cuda.state import DeviceState

PIECE_BYTES = 32 << 20  # host data up to this size goes over in one copy, and more in pieces of about this size
_ALIGNMENT = 256


class Brought(NamedTuple):
    """The record that `stage` finds rows by, and the arrays that later kernels read in place."""

    source: HostArray
    x: Array
    dense_y: Array
    factors: Array  # of the scaling


def _on_device(state: DeviceState, array: Array) -> Array:
    return array if array is None or on_gpu(array) else state.send(array)


def resident(state: DeviceState, data: Data) -> Data:
    x, y, weight = (_on_device(state, array) for array in data[:3])
    return data._replace(x=x, y=y, weight=weight)


def n_bytes(data: Data) -> int:
    x = data.x.data.nbytes + 4 * data.x.nnz if is_sparse(data.x) else data.x.nbytes
    return int(x + sum(array.nbytes for array in (data.y, data.weight) if array is not None))


class Feed(ABC):
    """One call's data."""

    most_rows = 2**31 - 1  # worth bringing at once

    def __init__(self, state: DeviceState, data: Data) -> None:
        self._state, self.data = state, data
        self.sparse = is_sparse(data.x)
        self._scaling = self._factors = None
        if data.scaling is not None:
            padded = np.zeros((2, state.layout.widths[0]))
            padded[:, : data.x.shape[1]] = data.scaling
            self._scaling = state.send(padded)
            self._factors = self._scaling[1]

    @property
    def plain(self) -> bool:
        """Whether a kernel can read the rows where they lie, 16 bytes at a time."""
        x = self.data.x
        aligned = x.shape[1] % 4 == 0 and not (on_gpu(x) and x.data.ptr % 16)
        return not self.sparse and aligned and x.dtype == np.float32 and self._scaling is None

    @abstractmethod
    def bring(self, steps: HostArray, first: int, rows: int) -> Brought:
        """For each Step record, have `rows` rows of its batch, from the `first` on, where `stage` can read them.

        They stay for the work that is put on the current stream before the next call.
        """

    def _brought(self, gathered: bool, x: Array, y: Array = None, weight: Array = None, **csr: Array) -> Brought:
        (rows, n_in), dense = self.data.x.shape, y is not None and y.ndim == 2
        source = self._state.records.make(
            "Source", x=x, scaling=self._scaling, labels=None if dense else y, weights=weight,
            item_size=x.itemsize, rows=rows, n_in=n_in, gathered=gathered, **csr,
        )  # fmt: skip
        return Brought(source, x, y if dense else None, self._factors)


def feed_for(state: DeviceState, data: Data, whole: bool | None = None) -> Feed:
    """`whole` says whether data on the host goes over in one copy. By default it does if it is small."""
    if on_gpu(data.x) or (n_bytes(data) <= PIECE_BYTES if whole is None else whole):
        return Resident(state, data)
    return Streamed(state, data._replace(y=to_host(data.y), weight=to_host(data.weight)))


def _compressed(x: Any) -> dict[str, HostArray]:
    """A CSR matrix as the fields of Source."""
    arrays = {"x": (x.data, x.dtype), "starts": (x.indptr, np.int64), "columns": (x.indices, np.int32)}
    return {name: np.ascontiguousarray(*pair) for name, pair in arrays.items()}


class Resident(Feed):
    """Data on the device. `stage` works out the order itself."""

    def __init__(self, state: DeviceState, data: Data) -> None:
        super().__init__(state, data)
        arrays = _compressed(data.x) if self.sparse else {"x": data.x}
        arrays |= {"y": data.y, "weight": data.weight}
        self._arrays = {name: _on_device(state, array) for name, array in arrays.items()}
        self._whole = self._brought(False, **self._arrays)

    def bring(self, steps: HostArray, first: int, rows: int) -> Brought:
        return self._whole


class _Buffer:
    """Pinned memory and its twin on the device."""

    def __init__(self, gpu: Gpu) -> None:
        self._gpu = gpu
        self.host, self.device = np.empty(0, np.uint8), None
        self.sent, self.free = gpu.new_event(), gpu.new_event()

    def reserve(self, size: int) -> None:
        """Wait until the host side may be written, and have `size` bytes on each side."""
        self.sent.synchronize()
        if size > len(self.host):
            size += size // 8  # pieces of a sparse matrix vary
            self.host, self.device = self._gpu.pinned(size), self._gpu.xp.empty(size, np.uint8)
            self._gpu.stream.record(self.free)  # earlier work may still use what the pool has just handed out


class _Part(NamedTuple):
    """An array of a piece."""

    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    fill: Callable[[HostArray], object]

    @property
    def nbytes(self) -> int:
        return int(np.prod(self.shape)) * self.dtype.itemsize

    def within(self, memory: Array, start: int) -> Array:
        return memory[start : start + self.nbytes].view(self.dtype).reshape(self.shape)


def _rows_of(array: HostArray, index: slice | HostArray) -> _Part:
    if isinstance(index, slice):
        return _whole(array[index])
    # With the default mode, `take` would go through a buffer of its own.
    return _Part((len(index), *array.shape[1:]), array.dtype, lambda out: np.take(array, index, 0, out, "clip"))


def _whole(array: HostArray) -> _Part:
    return _Part(array.shape, array.dtype, lambda out: np.copyto(out, array))


class Streamed(Feed):
    """Data on the host. While the GPU works on one buffer, the host fills the other, and a second stream sends it."""

    def __init__(self, state: DeviceState, data: Data) -> None:
        super().__init__(state, data)
        self.most_rows = max(1, PIECE_BYTES * data.x.shape[0] // max(PIECE_BYTES, n_bytes(data)))  # an epoch's at most
        self._buffers = [_Buffer(state.gpu), _Buffer(state.gpu)]

    def bring(self, steps: HostArray, first: int, rows: int) -> Brought:
        return self._brought(True, **self._send(self._parts(self._index(steps, first, rows))))

    def _index(self, steps: HostArray, first: int, rows: int) -> slice | HostArray:
        """A short batch is filled up with its last row, which `stage` leaves out."""
        starts, ends = (steps["position"].astype(np.int64) + offset for offset in (first, steps["rows"]))
        if not steps["mask"][0] and (np.diff(starts) == rows).all() and (starts + rows <= ends).all():
            return slice(starts[0], starts[-1] + rows)
        positions: HostArray = np.minimum(starts[:, None] + np.arange(rows), ends[:, None] - 1).ravel()
        key, epoch, shuffled = (int(steps[field][0]) for field in ("key", "epoch", "mask"))
        return counters.row_order(positions, self.data.x.shape[0], key, epoch) if shuffled else positions

    def _parts(self, index: slice | HostArray) -> dict[str, _Part]:
        x, y, weight = self.data[:3]
        parts = {name: _rows_of(array, index) for name, array in (("y", y), ("weight", weight)) if array is not None}
        if not self.sparse:
            return parts | {"x": _rows_of(x, index)}
        return parts | {name: _whole(array) for name, array in _compressed(x[index]).items()}

    def _send(self, parts: dict[str, _Part]) -> dict[str, Array]:
        main, copy = self._state.gpu.stream, self._state.streams.named("copy")
        main.record(self._buffers[0].free)  # all work on the last piece is on the stream by now
        self._buffers.reverse()
        buffer: Any = self._buffers[0]
        *starts, size = accumulate((round_up(part.nbytes + 1, _ALIGNMENT) for part in parts.values()), initial=0)
        buffer.reserve(size)
        for part, start in zip(parts.values(), starts, strict=True):
            part.fill(part.within(buffer.host, start))
        copy.wait_event(buffer.free)
        buffer.device[:size].set(buffer.host[:size], copy)
        main.wait_event(copy.record(buffer.sent))
        return {
            name: part.within(buffer.device, start) for (name, part), start in zip(parts.items(), starts, strict=True)
        }
