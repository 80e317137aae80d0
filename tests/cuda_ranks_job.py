"""What each rank of test_cuda_streams.py runs: ranks_job.py's cases, with an emulated GPU for each rank."""

import emulator
import pytest
import ranks_job
from mpi4py import MPI
from ranks_job import SETTINGS, X, Y, assert_all_ranks_alike
from support import assert_close

import gpubp
from gpubp_kernels.cuda import choice, narrow_tiling
from gpubp_kernels.cuda.engine import CudaEngine

comm, on_cpu = MPI.COMM_WORLD, ranks_job.small
emulator.install(*[emulator.Card()] * comm.size)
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

net, targets = gpubp.Network([5, 9, 1], cost="quadratic", device="cuda"), Y.astype(float)
targets[9] = 1e30  # the cost overflows on one rank, in the second step, while every gradient is finite
with pytest.raises(gpubp.DivergenceError):
    net.fit(X, targets, 1, 7, gpubp.SGD(0.1), shuffle=False, comm=comm)
assert (net.steps, net.device) == (1, f"cuda:{comm.rank}")
assert_all_ranks_alike(comm, net)
