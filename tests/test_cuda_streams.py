"""Work on more than one stream or GPU: data that stays on the host, updates beside products, and several ranks."""

import sys
from pathlib import Path

import numpy as np
import pytest
import scipy.sparse
from gpus import emulated, on_plan, real_gpu
from processes import mpiexec, run_python
from support import assert_close, assert_same_bits, make_data

import gpubp
from gpubp_kernels.backend import on_gpu
from gpubp_kernels.contract import Data, Steps
from gpubp_kernels.cuda import collective, engine, feed, program


def keep_on_the_host(monkeypatch, piece_bytes=1000):
    monkeypatch.setattr(feed, "PIECE_BYTES", piece_bytes)
    monkeypatch.setattr(engine.CudaEngine, "_has_room", lambda *arguments: False)


@pytest.mark.parametrize(
    ("form", "cost", "shuffle"),
    [(np.float32, "quadratic", True), (np.float16, "log_likelihood", False), ("sparse", "log_likelihood", True)],
)
@pytest.mark.parametrize(("plan", "precision"), [("small", "float32"), ("narrow", "bf16")])
def test_streamed_data_gives_the_resident_bits(cuda, monkeypatch, plan, precision, form, cost, shuffle):
    resident, streamed = (on_plan(plan, [20, 33, 3], cost=cost, precision=precision, capacity=16) for _ in range(2))
    if resident.precision != precision:
        pytest.skip(f"this GPU has no {precision}")
    x, y = make_data(resident, 100, density=0.3)
    x = x if form == "sparse" else x.astype(form)
    settings = {"shuffle": shuffle, "sample_weight": np.linspace(1, 2, 100), "validation": (x, y)}
    expected, outputs = resident.fit(x, y, 2, 12, **settings), resident.predict(x)
    keep_on_the_host(monkeypatch, 3000)
    monkeypatch.setattr(engine, "_HELD_OUTPUTS", 3 * 64)
    x = scipy.sparse.csr_array(x) if form == "sparse" else x
    found = streamed.fit(x, y, 2, 12, **settings)
    assert_same_bits(streamed, resident)
    assert found.cost + found.validation_cost == pytest.approx(expected.cost + expected.validation_cost, rel=1e-12)
    np.testing.assert_array_equal(streamed.predict(x), outputs)


def test_a_streamed_backward_pass_comes_back_in_parts(cuda, monkeypatch):
    net = on_plan("general", [20, 33, 3], cost="quadratic", precision="float64", capacity=16)
    data = Data(*make_data(net, 50), scaling=np.full((2, 20), 0.5))
    expected = net._engine.backward(data, True)
    keep_on_the_host(monkeypatch)
    monkeypatch.setattr(engine, "_HELD_OUTPUTS", 20 * 24)
    assert_close(list(net._engine.backward(data, True)), list(expected), 1e-12)


def test_data_larger_than_the_card_streams_with_no_flag(monkeypatch):
    monkeypatch.setattr(feed, "PIECE_BYTES", 1 << 15)
    with emulated(memory=1 << 20) as machine:
        net, twin = (gpubp.Network([64, 2], device=device, precision="float64") for device in ("cuda", "cpu"))
        x, y = make_data(net, 2100)
        x = x.astype(np.float64)
        assert on_gpu(net._engine.place(Data(x[:500], y[:500])).x)
        assert x.nbytes > machine.cards[0].memory
        assert net.fit(x, y, 1, 64).cost == pytest.approx(twin.fit(x, y, 1, 64).cost, rel=1e-12)
        x[2000, 5] = np.nan
        with pytest.raises(ValueError, match="row 2000, column 5"):
            net.fit(x, y, 1, 64)


@pytest.mark.parametrize(
    ("skipped", "complaint"),
    [
        ("the kernels' wait", "stage may run beside"),
        ("the copy's wait", "a copy to the device may"),
        ("the host's", "pinned"),
    ],
)
def test_a_missing_wait_for_a_buffer_is_caught(machine, monkeypatch, skipped, complaint):
    keep_on_the_host(monkeypatch)
    cuda = sys.modules["cupy"].cuda
    wait = cuda.Stream.wait_event

    def forgetful(stream, event):
        if skipped != ("the kernels' wait" if stream is cuda.Stream.null else "the copy's wait"):
            wait(stream, event)

    monkeypatch.setattr(cuda.Stream, "wait_event", forgetful)
    if skipped == "the host's":
        monkeypatch.setattr(cuda.Event, "synchronize", lambda event: None)
    net = gpubp.Network([20, 33, 3], device="cuda")
    with pytest.raises(AssertionError, match=f"{complaint}.*a wait is missing"):
        net._engine.place(Data(*make_data(net, 100)))


def test_a_missing_join_of_the_updates_is_caught(machine, monkeypatch):
    monkeypatch.setattr(program.Streams, "join", lambda streams: lambda stream: None)
    net = on_plan("library", [20, 33, 33, 3])
    with pytest.raises(AssertionError, match="cublasLtMatmul may run beside finish, on another stream"):
        net.fit(*make_data(net, 16), 1, 8)


def test_work_follows_the_callers_stream_and_results_stay_on_the_device(cuda):
    net, twin, cupy = on_plan("small", [20, 33, 3]), on_plan("small", [20, 33, 3]), sys.modules["cupy"]
    x, y = make_data(net, 30)
    expected = twin.fit(2 * x, y, 2, 8, validation=(2 * x, y))
    with cupy.cuda.Stream(non_blocking=True):
        on_device = 2 * cupy.asarray(np.asfortranarray(x).T).T  # still being computed, and not contiguous
        assert net.fit(on_device, cupy.asarray(y), 2, 8, validation=(on_device, y)) == expected
        outputs = net.predict(on_device)
    assert isinstance(outputs, cupy.ndarray)
    np.testing.assert_array_equal(outputs.get(), twin.predict(2 * x))
    assert net.evaluate(on_device, cupy.asarray(y)) == twin.evaluate(2 * x, y)
    rows = [each.gradients(form, y, per_row=True).inputs for each, form in ((net, on_device), (twin, 2 * x))]
    assert_close(rows[0].get(), rows[1], 1e-5)


@pytest.mark.gpu
@pytest.mark.parametrize("library", ["torch", "jax"])
def test_other_libraries_arrays_stay_on_the_gpu(library):
    with real_gpu(), pytest.MonkeyPatch.context() as patch:
        patch.setenv("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
        module, net = pytest.importorskip(library), gpubp.Network([20, 33, 3], device="cuda")
        if not (module.cuda.is_available() if library == "torch" else module.default_backend() == "gpu"):
            pytest.skip(f"{library} has no GPU")
        x, _ = make_data(net, 30)
        theirs = 2 * (module.tensor(x, device="cuda") if library == "torch" else module.numpy.asarray(x))
        np.testing.assert_array_equal(net.predict(theirs).get(), net.predict(2 * x))


@pytest.mark.parametrize("kind", ["fused", "array"])
def test_a_second_gpu(kind):
    with emulated({}, {}) as machine:
        net, twin = (gpubp.Network([20, 33, 3], device=device, engine=kind) for device in ("cuda:1", "cuda:0"))
        (x, y), cupy = make_data(net, 30), sys.modules["cupy"]
        assert net.fit(x, y, 2, 8, validation=(x, y)) == twin.fit(x, y, 2, 8, validation=(x, y))
        for device in (0, 1):
            with cupy.cuda.Device(device):
                rows, labels = cupy.asarray(x), cupy.asarray(y)
            assert net.evaluate(rows, labels) == twin.evaluate(x, y)
            np.testing.assert_array_equal(net.predict(rows).get(), twin.predict(x))
        del rows, labels
        assert net.to("cuda:0").fit(x, y, 1, 8) == twin.fit(x, y, 1, 8)
        assert (machine.device, machine.used[1]) == (0, 0)


class Alone:
    """A process group of one, which is all that NCCL allows on one GPU."""

    rank, size = 0, 1

    def start_all_reduce(self, values):
        return lambda: None

    def broadcast(self, message):
        return message


def one_step(net, group):
    rule, (x, y) = gpubp.SGD().rule, make_data(net, 40)
    steps = Steps(rule, rule.table(np.ones(1), np.array(0.1)), np.array([[1 / 40, 0.1]]), 0, 40, 0, None, group=group)
    return net._engine.train(net._engine.place(Data(x, y.astype(np.float32) if y.ndim == 2 else y), group), steps)


@pytest.mark.parametrize(("plan", "precision"), [("general", "float32"), ("library", "bf16"), ("narrow", "bf16")])
def test_each_layer_is_all_reduced_beside_the_rest_of_the_backward_pass(cuda, plan, precision):
    net, twin = (on_plan(plan, [19, 70, 33, 17], cost="quadratic", precision=precision) for _ in range(2))
    if net.precision != precision:
        pytest.skip(f"this GPU has no {precision}")
    expected = one_step(twin, None)
    if cuda:
        cuda.log = []
    assert one_step(net, Alone()) == pytest.approx(expected, rel=1e-6)
    assert_close(net.weights + net.biases, twin.weights + twin.biases, 1e-6)
    if cuda and plan != "narrow":
        names = [name for name, _ in cuda.log if name in ("allReduce", "delta", "hadamard")]
        between = "delta" if plan == "general" else "hadamard"
        assert names[-6:] == ["allReduce", "allReduce", between, "allReduce", between, "allReduce"]
        assert dict(cuda.log)["allReduce"] != dict(cuda.log)[between]  # their streams


def test_a_rank_keeps_its_rows_on_its_gpu_and_replays_a_graph_that_is_dropped_at_exit(cuda, monkeypatch):
    monkeypatch.setattr(collective.atexit, "register", (at_exit := []).append)
    group, (net, twin) = Alone(), (on_plan("library", [20, 33, 3]) for _ in range(2))
    assert on_gpu(net._engine.place(Data(*make_data(net, 40)), group).x)
    for _ in range(3):
        assert one_step(net, group) == pytest.approx(one_step(twin, None), rel=1e-6)
    assert_close(net.weights + net.biases, twin.weights + twin.biases, 1e-6)
    (shared,) = collective.connect(gpubp.devices.gpu("cuda"), group).programs
    assert shared._graph is not None
    at_exit.pop()()
    assert shared._graph is None


def test_without_nccl_the_remedy_is_named(machine, monkeypatch):
    monkeypatch.setattr(sys.modules["cupy.cuda.nccl"], "available", False)
    with pytest.raises(gpubp.DeviceError, match="pip install nvidia-nccl-cu13"):
        one_step(gpubp.Network([20, 33, 3], device="cuda"), Alone())


def test_three_ranks_on_three_gpus_train_as_one(machine):
    job = run_python("-m", "mpi4py", Path(__file__).with_name("cuda_ranks_job.py"), launcher=mpiexec(3))
    assert job.returncode == 0, job.stderr
