"""A GPU that cannot be used, memory, forks, threads and Ctrl-C."""

import gc
import json
import os
import signal
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from gpus import emulated
from processes import run_python
from support import assert_same_bits, make_data
from systems import needs_fork

import gpubp
from gpubp import devices
from gpubp.cli import main
from gpubp_kernels.cuda import discovery, gpu, source

LAYERS = [20, 33, 3]
X, Y = make_data(gpubp.Network(LAYERS, device="cpu", engine="array"), 32)


def throw(error):
    raise error


def driver(**settings):
    return lambda patch: patch.setattr(
        discovery, "load_driver", lambda: sys.modules["emulator.package"].Driver(**settings)
    )


def no_cupy(patch):
    patch.setitem(sys.modules, "cupy", None)


def no_cupy_for_cuda_12(patch):
    no_cupy(patch)
    driver(version=12040)(patch)


def failing_kernels(error):
    return lambda patch: patch.setattr(sys.modules["cupy"], "RawKernel", lambda *_: throw(error))


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (no_cupy, r"CuPy is not installed.*pip install 'cupy-cuda13x\[ctk\]'"),
        (no_cupy_for_cuda_12, r"pip install 'cupy-cuda12x\[ctk\]'"),
        (driver(version=11080), "older than CUDA 12. Update"),
        (driver(status=803), "CUDA error 803.*nvidia-smi"),
        (driver(status=3), "fork.*spawn"),
        (failing_kernels(RuntimeError("Failure finding libnvrtc.so.13")), r"libnvrtc.*pip install.*cupy-cuda13x"),
        (failing_kernels(RuntimeError("cudaErrorMemoryAllocation: out of memory")), "full or taken"),
        (lambda patch: patch.setattr(gpu, "OLDEST", 100), "too old"),
    ],
)
def test_a_gpu_that_cannot_be_used_gets_a_remedy(machine, damage, message, capsys):
    with pytest.MonkeyPatch.context() as patch:
        damage(patch)
        with pytest.raises(gpubp.DeviceError, match=message):
            gpubp.Network(LAYERS, device="cuda")
        with pytest.warns(UserWarning, match=f"using the CPU.*{message}") as warned:
            assert [gpubp.Network(LAYERS, engine="array").device for _ in range(2)] == ["cpu", "cpu"]
        assert len(warned) == 1
        assert main(["check", "--device", "cuda"]) == 1
        assert "cannot use cuda: " in capsys.readouterr().out


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    ("load", "message"),
    [(lambda: throw(OSError("no libcuda")), "no NVIDIA driver"), (None, "shows no GPU.*CUDA_VISIBLE_DEVICES")],
)
def test_without_a_gpu_auto_is_silent(machine, monkeypatch, load, message):
    machine.cards = []
    monkeypatch.setattr(discovery, "load_driver", load or discovery.load_driver)
    assert devices.resolve("auto") == "cpu"
    with pytest.raises(gpubp.DeviceError, match=message):
        devices.resolve("cuda")


def test_without_a_driver_auto_imports_nothing():
    if devices.driver():
        pytest.skip("this machine has a driver")
    code = "import sys, gpubp; gpubp.Network([2, 2], engine='array'); print(*sys.modules)"
    loaded = run_python("-c", code).stdout.split()
    assert "gpubp.devices" in loaded
    assert not {"cupy", "gpubp_kernels.cuda.gpu"} & set(loaded)


def test_cupy_imports_with_no_writable_home():
    pytest.importorskip("cupy")
    code = "import os; os.environ['HOME'] = os.devnull; os.environ.pop('CUPY_CACHE_DIR', None)\n"
    code += "from gpubp_kernels.cuda import gpu; gpu.import_cupy(); print(os.environ['CUPY_CACHE_IN_MEMORY'])"
    job = run_python("-c", code)
    assert job.stdout == "1\n", job.stderr


def test_auto_takes_the_first_gpu_that_works():
    with emulated({"capability": 61}, {}):
        assert gpubp.Network(LAYERS).device == "cuda:1"
        with pytest.raises(gpubp.DeviceError, match="only cuda:0 to cuda:1"):
            devices.resolve("cuda:2")


def test_auto_starts_from_the_local_ranks_gpu(monkeypatch):
    monkeypatch.setenv("MPI_LOCALRANKID", "3")
    with emulated({}, {}):
        assert gpubp.Network([2, 2]).device == "cuda:1"


def test_check_passes_every_family(cuda, capsys):
    assert main(["check", "--device", "cuda:0", "--json"]) == 0
    (report,) = json.loads(capsys.readouterr().out)["devices"]
    assert {"array", "general", "small", "library"} <= {trial["family"] for trial in report["trials"]}


def test_check_names_the_family_that_is_wrong(machine, monkeypatch, capsys):
    read = source.read_source
    monkeypatch.setattr(source, "read_source", lambda name: read(name).replace("z += bias;", ""))
    monkeypatch.setattr("gpubp.cli.checkup._ON_GPU", {"general": ("float32",), "library": ("float32",)})
    assert main(["check"]) == 1
    printed = capsys.readouterr().out
    assert "Instead the small plan runs" in printed
    lines = [" ".join(line.split()[:3]) for line in printed.splitlines()]
    assert {"fused float32 ok", "general float32 FAILED:", "library float32 ok"} <= set(lines)


def test_a_thousand_fits_hold_no_more_than_the_first_few(machine):
    net, held = gpubp.Network([2, 2], device="cuda"), []
    for i in range(1000):
        net.fit(X[: 1 + i % 2, :2], Y[: 1 + i % 2] % 2, 1)
        held.append((machine.used[0], machine.graphs_made, len(machine.pinned)))
    assert held[-1] == held[4]


def test_calls_of_many_sizes_keep_few_buffers_and_a_dropped_network_keeps_none(cuda):
    pool = devices.gpu("cuda").xp.get_default_memory_pool()
    gc.collect()
    gc.disable()  # memory must go back at once, not when cycles are collected
    try:
        before, net = pool.used_bytes(), gpubp.Network(LAYERS, device="cuda")
        for batch in range(8, 16):
            net._engine.forced_plan = ["small", "library"][batch % 2]
            net.fit(X, Y, 2, batch, validation=(X, Y))
        assert len(net._engine.selector.executors) <= 4
        del net
        assert pool.used_bytes() == before
    finally:
        gc.enable()
    if cuda:
        assert [kept.kind for kept in cuda.cublaslt.objects.values()] == ["handle"]


def test_running_out_of_memory_names_the_sizes_and_changes_nothing():
    with emulated(memory=1 << 20):
        with pytest.raises(MemoryError, match=r"1 MB.*parameters take 4\.0 MB.*widths"):
            gpubp.Network([1000, 1000], device="cuda")
        net, twin = (gpubp.Network(LAYERS, device="cuda") for _ in range(2))
        hog = sys.modules["cupy"].empty(devices.gpu("cuda").available_memory() - 40_000, np.uint8)
        with pytest.raises(MemoryError, match=r"32 at a time. Lower batch_size"):
            net.fit(X, Y, 1)
        del hog
        assert net.fit(X, Y, 1) == twin.fit(X, Y, 1)


@needs_fork
@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_forked_child_is_told_what_to_do_and_the_parent_carries_on(cuda):
    net = gpubp.Network(LAYERS, device="cuda")
    expected = net.predict(X)
    if not (child := os.fork()):
        try:
            net.predict(X)
        except gpubp.DeviceError as error:
            os._exit(0 if "spawn" in str(error) else 2)
        finally:
            os._exit(1)
    assert os.waitpid(child, 0)[1] == 0
    np.testing.assert_array_equal(net.predict(X), expected)


def test_threads_get_the_serial_result(cuda):
    def trained(seed):
        net = gpubp.Network(LAYERS, device="cuda", seed=seed)
        net._engine.forced_plan = ["small", "library"][seed % 2]
        net.fit(X, Y, 4, 8)
        return net

    with ThreadPoolExecutor(4) as pool:
        nets = list(pool.map(trained, range(4)))
        outputs = list(pool.map(nets[0].predict, [X] * 8))
    for seed, net in enumerate(nets):
        assert_same_bits(net, trained(seed))
    np.testing.assert_array_equal(outputs, [nets[0].predict(X)] * 8)


@pytest.mark.parametrize("launch", [2, 6, 20, 27])
def test_ctrl_c_between_any_two_launches_leaves_a_whole_step(machine, monkeypatch, launch):
    net, twin, submit = *(gpubp.Network(LAYERS, device="cuda") for _ in range(2)), machine.submit
    net._engine.forced_plan = twin._engine.forced_plan = "library"

    def interrupting(*arguments):
        submit(*arguments)
        if machine.launches.total() == launch:
            machine.launches["interruptions"] += 1
            signal.raise_signal(signal.SIGINT)

    monkeypatch.setattr(machine, "submit", interrupting)
    handler = signal.signal(signal.SIGINT, signal.default_int_handler)  # a run in the background ignores it
    try:
        with pytest.raises(KeyboardInterrupt):
            net.fit(X[:24], Y[:24], 100, 8, shuffle=False)
        assert signal.getsignal(signal.SIGINT) is signal.default_int_handler
    finally:
        signal.signal(signal.SIGINT, handler)
    for step in range(net.steps):
        twin.fit(X[step % 3 * 8 :][:8], Y[step % 3 * 8 :][:8], 1)
    assert_same_bits(net, twin)
    assert net.steps <= 6


def test_an_interrupted_evaluation_does_not_spoil_the_next(machine, monkeypatch):
    net, submit = gpubp.Network(LAYERS, device="cuda"), machine.submit
    expected = gpubp.Network(LAYERS, device="cuda").evaluate(X[:17], Y[:17])
    with monkeypatch.context() as patch:
        patch.setattr(
            machine, "submit", lambda *work: throw(KeyboardInterrupt()) if "reduce_costs" in work else submit(*work)
        )
        with pytest.raises(KeyboardInterrupt):
            net.evaluate(X, Y)
    assert net.evaluate(X[:17], Y[:17]) == expected


def test_a_deep_network_holds_one_activation_a_layer_and_no_whole_gradient(machine):
    net = gpubp.Network([64] * 13, device="cuda")
    net._engine.forced_plan = "library"
    net.fit(*make_data(net, 256), 1, 256)
    parameters, activation = 4 * net._engine.architecture.n_parameters, 256 * 64 * 4
    staged, workspace = 16 * activation, 32 << 20
    assert machine.peak[0] - staged - workspace < 3.3 * parameters + (12 + 3) * activation + (1 << 18)


def test_a_failed_capture_only_costs_speed(machine, monkeypatch):
    net, twin, stream = *(gpubp.Network(LAYERS, device="cuda") for _ in range(2)), sys.modules["cupy"].cuda.Stream
    expected, end = twin.fit(X, Y, 3), stream.end_capture
    monkeypatch.setattr(stream, "end_capture", lambda self: end(self) and throw(RuntimeError("invalidated")))
    with pytest.warns(RuntimeWarning, match=r"could not capture.*invalidated") as warned:
        assert net.fit(X, Y, 3) == expected
    assert len(warned) == 1
