"""A stand-in for `cupy.cuda.nccl`, between ranks that are threads of one process."""

import os
import threading
from types import SimpleNamespace

import numpy as np

from .machine import EmulatorError, view
from .streams import lane_of, machine

available = True
NCCL_INT32, NCCL_FLOAT32, NCCL_FLOAT64 = 2, 7, 8
NCCL_SUM, NCCL_MIN = 0, 3

_DTYPES = {NCCL_INT32: np.int32, NCCL_FLOAT32: np.float32, NCCL_FLOAT64: np.float64}
_OPERATIONS = {NCCL_SUM: np.add, NCCL_MIN: np.minimum}
_PATIENCE = 120  # seconds; another rank may be compiling
_groups = {}


def get_unique_id():
    return os.urandom(128)


class NcclCommunicator:
    def __init__(self, ndev, commId, rank):
        if not isinstance(commId, bytes) or len(commId) != 128:
            raise ValueError("commId must be 128 bytes")
        group = SimpleNamespace(barrier=threading.Barrier(ndev, timeout=_PATIENCE), offers=[None] * ndev)
        self._group, self._rank, self._device = _groups.setdefault(commId, group), rank, machine().device
        if len(set(self._exchange(self._device))) < ndev:
            raise EmulatorError("NCCL: two ranks are on one GPU")

    def _exchange(self, offer):
        group = self._group
        try:
            group.offers[self._rank] = offer
            group.barrier.wait()
            offers = list(group.offers)
            group.barrier.wait()
        except threading.BrokenBarrierError:
            raise EmulatorError("NCCL: a rank never made this call, so the others would hang") from None
        return offers

    def allReduce(self, sendbuf, recvbuf, count, datatype, op, stream):
        lane, dtype = lane_of(stream), np.dtype(_DTYPES[datatype])
        if lane.device != self._device:
            raise EmulatorError("NCCL: the stream is of another device than the communicator")
        call = count, datatype, op, bool(lane.capture)

        def reduce():
            spans = [machine().span(at, count * dtype.itemsize, at == recvbuf) for at in (sendbuf, recvbuf)]
            calls, values = zip(*self._exchange((call, view(sendbuf, dtype, count).copy())), strict=True)
            if len(set(calls)) > 1:
                raise EmulatorError(f"NCCL: the ranks make different calls: {calls}")
            with np.errstate(all="ignore"):
                view(recvbuf, dtype, count)[...] = _OPERATIONS[op].reduce(values)
            return spans

        machine().submit(lane, "allReduce", reduce)
