"""What each rank of test_cuda_streams.py runs: ranks_job.py's cases, with an emulated GPU for each rank."""

import warnings

import emulator
import numpy as np
import pytest
import ranks_job
from mpi4py import MPI
from ranks_job import SETTINGS, X, Y, assert_all_ranks_alike
from support import assert_close

import gpubp
from gpubp_kernels.cuda import choice, feed, narrow_tiling
from gpubp_kernels.cuda.engine import CudaEngine

comm, on_cpu = MPI.COMM_WORLD, ranks_job.small
machine = emulator.install(*[emulator.Card()] * comm.size)
ranks_job.small = lambda engine: on_cpu(engine, device="cuda")

for name in ("plain", "weights", "dropout", "clipping", "one validation row", "sparse"):
    ranks_job.equals_one_process(SETTINGS[name] | {"epochs": 2}, "fused", comm, None)
ranks_job.a_rank_reads_only_its_rows("fused", comm, None)
ranks_job.equals_one_process({}, "array", comm, None)
with pytest.MonkeyPatch.context() as patch:
    patch.setattr(choice, "choose", lambda *arguments: "library")
    patch.setattr(choice, "capacity", lambda *arguments: 2)  # so that ranks differ in their number of chunks
    ranks_job.equals_one_process({"epochs": 1, "dropout": 0.2}, "fused", comm, None)
for plan in ("general", "library"):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(CudaEngine, "forced_plan", plan)
        net, alone = (on_cpu(layers=(5, gpubp.Residual(7), 9, gpubp.LayerNorm(), 3), device="cuda") for _ in range(2))
        net.fit(X[:15], Y[:15], 1, 7, gpubp.SGD(0.1), comm=comm)  # in the last step, two ranks have no row
        alone.fit(X[:15], Y[:15], 1, 7, gpubp.SGD(0.1))
        assert_close(list(net.parameters.values()), list(alone.parameters.values()), 1e-12)
with pytest.MonkeyPatch.context() as patch:
    patch.setattr(CudaEngine, "forced_plan", "narrow")
    patch.setattr(narrow_tiling, "_NARROW_WIDTH", 0)  # so that nothing fits on chip
    net, alone = (gpubp.Network([5, 9, 3], device="cuda", precision="bf16") for _ in range(2))
    net.fit(X[:8], Y[:8], 1, 7, gpubp.SGD(0.1), comm=comm)
    alone.fit(X[:8], Y[:8], 1, 7, gpubp.SGD(0.1))
    assert_close(net.weights + net.biases, alone.weights + alone.biases, 1e-5)


def captures(rows, batch, epochs=4, callback=None, on_rank_1=()):
    """Train with some attributes changed on one rank. Return the last epoch's numbers of graphs and of programs."""
    net, alone, counts = on_cpu(device="cuda"), on_cpu("array"), []

    def after_epoch(*_):
        counts.append(np.array([machine.graphs_launched, machine.launches["stage"]]))
        if callback:
            callback(net, len(counts))

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(CudaEngine, "forced_plan", "general")
        patch.setattr("gpubp.training.loop._RUN_SECONDS", 1e9)
        patch.setattr("gpubp.training.diagnosis.is_due", lambda *steps: False)  # which would predict
        for change in on_rank_1 if comm.rank == 1 else ():
            patch.setattr(*change)
        net.fit(X[:rows], Y[:rows], epochs, batch, gpubp.SGD(0.1), callbacks=after_epoch, comm=comm)
    alone.fit(X[:rows], Y[:rows], epochs, batch, gpubp.SGD(0.1))
    assert_close(list(net.parameters.values()), list(alone.parameters.values()), 1e-12)
    assert_all_ranks_alike(comm, net)
    return tuple(counts[-1] - counts[-2])


def lose_programs(net, epoch):
    if (comm.rank, epoch) == (2, 3):
        net._engine.selector.forget_executors()


def refuse(stream):
    raise RuntimeError("cudaErrorStreamCaptureInvalidated")


with pytest.MonkeyPatch.context() as patch:
    patch.setattr(feed, "Streamed", None)  # rows that fit are not streamed
    assert captures(34, 7) == (2, 2)  # four steps, and a short one that gives two ranks as many rows as a full one
assert captures(9, 2) == (2, 2)  # rank 0 never has a row
no_room = [(CudaEngine, "_has_room", lambda *_: False), (feed, "PIECE_BYTES", 300)]
assert captures(29, 7, on_rank_1=no_room) == (3, 3)  # it streams two steps at a time
assert captures(28, 9, on_rank_1=[(CudaEngine, "forced_capacity", 2)]) == ((7, 7) if comm.rank == 1 else (4, 4))
assert captures(15, 7, epochs=5, callback=lose_programs) == (2, 2)
with warnings.catch_warnings(record=True, action="always") as warned:
    assert captures(15, 7, on_rank_1=[(emulator.streams.Stream, "begin_capture", refuse)]) == (0, 2)
assert {each.category for each in warned} == {gpubp.FallbackWarning}

net, targets = gpubp.Network([5, 9, 1], cost="quadratic", device="cuda"), Y.astype(float)
targets[9] = 1e30  # the cost overflows on one rank, in the second step, while every gradient is finite
with pytest.raises(gpubp.DivergenceError):
    net.fit(X, targets, 1, 7, gpubp.SGD(0.1), shuffle=False, comm=comm)
assert (net.steps, net.device) == (1, f"cuda:{comm.rank}")
assert_all_ranks_alike(comm, net)
