"""A stand-in for `cupy.cuda.nccl`, between the processes of an MPI job that each have an emulator.

All ranks must make the same calls in the same order. As NCCL's guide demands, a call is captured on all ranks or on
none, and each rank launches the graph of that same capture.
"""

import os
import sys
from types import SimpleNamespace
from weakref import WeakKeyDictionary

import numpy as np

from .machine import EmulatorError, view
from .streams import lane_of, machine

available = True
NCCL_INT64, NCCL_FLOAT32, NCCL_FLOAT64 = 4, 7, 8
NCCL_SUM, NCCL_MIN = 0, 3

_DTYPES = {NCCL_INT64: np.int64, NCCL_FLOAT32: np.float32, NCCL_FLOAT64: np.float64}
_OPERATIONS = {NCCL_SUM: np.add, NCCL_MIN: np.minimum}


def get_unique_id():
    return os.urandom(128)


class NcclCommunicator:
    def __init__(self, ndev, commId, rank):
        if not isinstance(commId, bytes) or len(commId) != 128:
            raise ValueError("commId must be 128 bytes")
        self._device, self._calls_made, self._captures = machine().device, 0, WeakKeyDictionary()
        self._exchange = sys.modules["mpi4py.MPI"].COMM_WORLD.Dup().allgather if ndev > 1 else lambda offer: [offer]
        identities, ranks, devices = zip(*self._exchange((commId, rank, self._device)), strict=True)
        if len(set(identities)) > 1 or sorted(ranks) != list(range(ndev)):
            raise EmulatorError("NCCL: the ranks do not agree on their communicator")
        if len(set(devices)) < ndev:
            raise RuntimeError("NCCL_ERROR_INVALID_USAGE: two ranks are on one GPU")

    def allReduce(self, sendbuf, recvbuf, count, datatype, op, stream):
        lane, dtype = lane_of(stream), np.dtype(_DTYPES[datatype])
        if lane.device != self._device:
            raise EmulatorError("NCCL: the stream is of another device than the communicator")
        origin = place = None
        if lane.capture:  # it is known by the calls that had run before it, and by the number that it holds
            origin = self._captures.setdefault(lane.capture, SimpleNamespace(after=self._calls_made, calls=0))
            place, origin.calls = origin.calls, origin.calls + 1

        def reduce():
            call = count, datatype, op, origin and f"call {place} of {origin.calls}, captured after {origin.after}"
            self._calls_made += 1
            spans = [machine().span(at, count * dtype.itemsize, at == recvbuf) for at in (sendbuf, recvbuf)]
            calls, values = zip(*self._exchange((call, view(sendbuf, dtype, count).copy())), strict=True)
            if len(set(calls)) > 1:
                raise EmulatorError(f"NCCL: the ranks make different calls: {calls}")
            with np.errstate(all="ignore"):
                view(recvbuf, dtype, count)[...] = _OPERATIONS[op].reduce(values)
            return spans

        machine().submit(lane, "allReduce", reduce)
