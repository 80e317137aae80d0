"""The check of a plan's first use, the steps down from one that fails, and the choice by timing."""

import os
import pickle
import signal
import sys
import warnings
from itertools import product
from pathlib import Path

import numpy as np
import pytest
import scipy.sparse
from gpus import emulated, on_plan
from reference import Reference
from support import assert_close, assert_same_bits, make_data, with_random_biases

import gpubp
from gpubp import devices
from gpubp_kernels.contract import Data
from gpubp_kernels.cuda import choice, cublaslt, self_check, source, tuning
from gpubp_kernels.cuda.executor import PlanChoice

LAYERS, OPTIMIZER = [20, 33, 3], gpubp.Adam(0.1, eps=0.1)  # a smaller eps would magnify a tiny gradient's rounding
# The batch and precision that get each plan on the emulator's four multiprocessors.
WORK = {"small": (16, "float32"), "general": (40, "float32"), "library": (64, "bf16"), "narrow": (1100, "bf16")}


@pytest.fixture(autouse=True)
def _eager_library(monkeypatch):
    monkeypatch.setattr(choice, "_LIBRARY_ROWS", 64)


def plant(monkeypatch, file, right, wrong):
    read = source.read_source
    assert right in read(file)
    monkeypatch.setattr(
        source, "read_source", lambda name: read(name).replace(right, wrong) if name == file else read(name)
    )


def network(precision="float32", **settings):
    return with_random_biases(gpubp.Network(LAYERS, "tanh", device="cuda", precision=precision, **settings))


def assert_trains_rightly(net, batch, rows=0, tolerance=1e-5, form=np.asarray):
    (x, y), reference = make_data(net, rows or batch), Reference(net)
    found = net.fit(form(x), y, 2, batch, OPTIMIZER, shuffle=False).cost
    assert_close(found, reference.fit(x, y, 2, batch, OPTIMIZER), tolerance)
    assert_close(net.weights + net.biases, reference.weights + reference.biases, tolerance)


def assert_carries_back_rightly(net):
    rng = np.random.default_rng(0)
    data = Data(*(rng.uniform(-1, 1, (12, n)).astype(np.float32) for n in (net.layers[0], net.layers[-1])))
    twin = gpubp.Network(net.layers, "tanh", device="cpu", engine="array")
    twin.set_parameters(net.parameters)
    assert_close(*(list(each._engine.backward(data, True)) for each in (net, twin)), 1e-5)


@pytest.fixture
def checks(monkeypatch):
    """The name of each plan that is checked."""
    checked, fault = [], self_check.fault
    monkeypatch.setattr(
        self_check, "fault", lambda executor, *rest: checked.append(executor.name) or fault(executor, *rest)
    )
    return checked


def new_process():
    devices.forget()


@pytest.mark.parametrize("plan", WORK)
def test_each_plan_is_checked_once_and_the_check_changes_no_bit(machine, checks, plan):
    batch, precision = WORK[plan]
    nets = []
    for _ in range(2):
        nets.append(network(precision))
        nets[-1].fit(*make_data(nets[0], batch + 5), 1, batch, dropout=0.1)
        new_process()
    assert checks == [plan]
    assert f"precision={precision!r}, engine='fused', plan={plan!r})" in repr(nets[0])
    assert_same_bits(*nets)
    assert nets[0].steps == 2


def test_a_pass_holds_only_for_its_card_driver_source_and_task(machine, checks, monkeypatch):
    def first_use(**settings):
        new_process()
        (net := network()).fit(*make_data(net, 16), 1, **settings)
        return len(checks)

    cuda = sys.modules["cupy"].cuda
    assert [first_use(), first_use(), first_use(clip_norm=1), first_use(optimizer=gpubp.SGD())] == [1, 1, 2, 3]
    assert [first_use(dropout=0.1), first_use(dropout=0.2)] == [4, 4]
    changes = [
        lambda: setattr(machine, "cards", [type(machine.cards[0])(name="another GPU")]),
        lambda: monkeypatch.setattr(cuda.runtime, "driverGetVersion", lambda: 13010),
        lambda: monkeypatch.setattr(cuda.nvrtc, "getVersion", lambda: (13, 1)),
        lambda: monkeypatch.setattr("gpubp_kernels.cuda.ledger._source_digest", lambda: "changed"),
        lambda: [path.write_text('"pas') for path in Path(os.environ["CUPY_CACHE_DIR"], "gpubp").iterdir()],
        lambda: monkeypatch.setenv("CUPY_CACHE_DIR", os.devnull),  # under which nothing can be written
    ]
    for count, change in enumerate(changes, 5):
        change()
        assert first_use() == count


@pytest.mark.parametrize(
    ("plan", "file", "right", "wrong", "instead"),
    [
        ("small", "rows.cu", "sum + bias[u]", "sum + 0.999f * bias[u]", "general"),
        ("small", "stage.cu", "to.x + batch * to.stride", "to.x + batch / 2 * to.stride", "array"),
        (
            "small",
            "epilogue.cuh",
            "load(state.slots + slot * state",
            "load(state.slots + (slot ? 1 : 0) * state",
            "array",
        ),
        ("general", "delta.cu", "fetch(layer, at)", "fetch(layer, at % (32 * layer.ld))", "small"),
        ("general in bf16", "tile_sums.cuh", "patch.at(i, 2 * w + 1)", "0.9f * patch.at(i, 2 * w + 1)", "small"),
        ("general in tf32", "tile_sums.cuh", "0x1p-11f", "0x1p-5f", "small"),
        ("library", "tail.cu", "sum += delta;", "if (r) sum += delta;", "general"),
        ("library", "epilogue.cuh", "round_pair(w.at[2], w.at[3])", "round_pair(w.at[3], w.at[2])", "general"),
        ("narrow", "narrow.cu", "find_rows(first + gridDim.x * TILE_ROWS)", "find_rows(first)", "library"),
    ],
    ids=[
        "a thousandth of a bias",
        "a program's second step",
        "another moment",
        "past the first tile",
        "half the terms in bf16",
        "the rounding to tf32",
        "a bias's gradient",
        "the bf16 copy",
        "a block's second tile",
    ],
)
def test_a_plan_with_wrong_results_steps_down(machine, monkeypatch, plan, file, right, wrong, instead):
    plant(monkeypatch, file, right, wrong)
    plan, _, precision = plan.partition(" in ")
    batch, precision = WORK[plan][0], precision or WORK[plan][1]
    net, used = network(precision), precision if instead in choice.TENSOR_PLANS else "float32"
    with pytest.warns(gpubp.FallbackWarning, match="plan failed its check") as warned:
        assert_trains_rightly(net, batch, tolerance=2e-2 if used == "bf16" else 1e-5)
    assert f"{plan} plan" in str(warned[0].message)
    assert len(warned) == (3 if instead == "array" else 1)
    assert f"precision={used!r}, engine='fused', plan={instead!r}" in repr(net)
    net.fit(*make_data(net, batch), 1, batch)  # with no second warning


@pytest.mark.parametrize(
    ("file", "right", "wrong"),
    [
        ("stage.cu", "source.weights[row] : 1;", "1 : 0.5;"),
        ("stage.cu", "bool finite", "boo"),
    ],
    ids=["wrong", "does not compile"],
)
def test_with_no_sound_plan_the_array_engine_does_everything(machine, monkeypatch, file, right, wrong):
    plant(monkeypatch, file, right, wrong)
    net = network("bf16")
    x, y = make_data(net, 12)
    with pytest.warns(gpubp.FallbackWarning):
        assert_trains_rightly(net, 8, 12)
    assert "precision='float32', engine='fused', plan='array'" in repr(net)
    assert (net.steps, net.epochs) == (4, 2)
    assert_close(net.predict(x), Reference(net).predict(x), 1e-5)
    assert_close(net.gradients(x, y).weights, Reference(net).gradients(x, y)[1], 1e-5)
    assert_carries_back_rightly(net)
    x[7, 3] = np.nan
    with pytest.raises(ValueError, match="row 7, column 3"):
        net.fit(x, y)


@pytest.mark.parametrize(
    ("file", "right", "wrong", "where"),
    [
        ("input_gradient.cu", "store(to, delta[i])", "store(to, Values{})", "the gradient by the inputs"),
        ("row_backward.cu", "+ at, results[k])", "+ at, results[0])", "norms.0.scale"),
    ],
)
def test_the_backward_pass_from_a_given_gradient_is_checked(machine, monkeypatch, file, right, wrong, where):
    plant(monkeypatch, file, right, wrong)
    net = gpubp.Network([20, 33, gpubp.LayerNorm(), 3], "tanh", device="cuda")
    with pytest.warns(gpubp.FallbackWarning, match=where):
        assert_carries_back_rightly(net)
    assert net.plan == "array"


def test_a_plan_that_crashes_the_gpu_is_left_out_of_the_next_run(machine, monkeypatch):
    cuda, net, twin = sys.modules["cupy"].cuda, network(), network().to("cpu")
    kept = net._engine  # noqa: F841  # the emulator goes on, and wants what its copies read

    def dead(*_):
        raise cuda.runtime.CUDARuntimeError("cudaErrorIllegalAddress")

    with monkeypatch.context() as patch:
        patch.setattr(self_check, "fault", lambda *_: patch.setattr(cuda.Stream, "synchronize", dead) or dead())
        with pytest.raises(gpubp.DeviceError, match=r"small plan crashed.*IllegalAddress.*Run the program again"):
            assert_trains_rightly(net, 16)
        assert_same_bits(net.to("cpu"), twin)
    machine.wait_for_all()
    new_process()
    monkeypatch.setattr(tuning, "_PATIENCE", 0)
    with pytest.warns(gpubp.FallbackWarning, match="crashed the GPU in an earlier run"):
        assert_trains_rightly(network(autotune=True), 16)


def test_a_crash_in_tuning_leaves_later_runs_with_the_default(machine, monkeypatch):
    cuda, net = sys.modules["cupy"].cuda, network(autotune=True)

    def dead(*_):
        raise cuda.runtime.CUDARuntimeError("cudaErrorIllegalAddress")

    with monkeypatch.context() as patch:
        patch.setattr(tuning, "seconds_each", lambda _: patch.setattr(cuda.Stream, "synchronize", dead) or dead())
        with pytest.raises(gpubp.DeviceError, match="timing of its kernels crashed"):
            assert_trains_rightly(net, 16)
    machine.wait_for_all()
    new_process()
    monkeypatch.setattr(tuning, "fastest", None)
    assert_trains_rightly(later := network(autotune=True), 16)
    assert later.plan == "small"


def test_sparse_rows_and_dropout_are_checked_as_such(machine, monkeypatch):
    plant(monkeypatch, "stage.cu", "source.columns[entry], value", "source.columns[entry], -value")
    plant(monkeypatch, "common.cuh", "batch.step->count, layer.index", "0, layer.index")
    assert_trains_rightly(network(), 16)
    with pytest.warns(gpubp.FallbackWarning):
        assert_trains_rightly(network(), 16, form=scipy.sparse.csr_array)
    with pytest.warns(gpubp.FallbackWarning):
        (net := network()).fit(*make_data(net, 16), 1, dropout=0.5)


@pytest.mark.parametrize(("activation", "depth", "precision"), [("relu", 4, "bf16"), ("sigmoid", 10, "float32")])
def test_a_tenth_of_a_gradient_shows_beside_kinks_and_in_a_deep_network(
    machine, monkeypatch, activation, depth, precision
):
    plant(
        monkeypatch,
        "hadamard.cu",
        "store(parts",
        "for (real& x : sum.at) x *= layer.index ? 1 : 0.9f; store(parts",
    )
    net = gpubp.Network([8] * (depth + 1) + [3], activation, precision=precision, device="cuda")
    with pytest.warns(gpubp.FallbackWarning, match="layers.0.bias"):
        net.fit(*make_data(net, 64), 1)


def test_results_that_are_wrong_only_now_and_then_fail(machine, monkeypatch):
    faults = iter(["it is off"])
    monkeypatch.setattr(self_check._Case, "fault", lambda case: next(faults, None))
    with pytest.warns(gpubp.FallbackWarning, match="differ from run to run"):
        assert_trains_rightly(network(), 16)


def test_a_warning_that_is_made_an_error_stays_one(machine, monkeypatch):
    monkeypatch.setattr(self_check, "fault", lambda *_: "it is off")
    net = network()
    for _ in range(2):
        with warnings.catch_warnings(action="error"), pytest.raises(gpubp.FallbackWarning):
            assert_trains_rightly(net, 16)


def test_every_plan_and_card_clips_a_stored_gradient_to_the_same_bits():
    found = set()
    for multiprocessors, plan in [(1, "general"), (40, "general"), (1, "library")]:
        with emulated(multiprocessors=multiprocessors):
            net = on_plan(plan, [300, 60, 3])
            state, rule = net._engine.state, gpubp.SGD().rule
            net.fit(*make_data(net, 1), 1, optimizer=gpubp.SGD(0), clip_norm=0.1)  # which stages a step
            (executor,) = net._engine.selector.executors.values()
            gradient = np.random.default_rng(0).normal(size=state.architecture.n_parameters).astype(np.float32)
            state.send(state.layout.pad(gradient), state.gradient)
            for launch in executor.plan.update(executor.plan.batch(0, 1), rule, clip=True):
                launch(state.gpu.stream)
            found.add(executor.plan._norms.get().tobytes())
    assert len(found) == 1


def test_ctrl_c_in_a_check_leaves_the_network_as_it_was(machine, monkeypatch):
    net, twin, submit = network(), network(), machine.submit
    x, y = make_data(net, 16)
    for each in (net, twin):
        each.fit(x, y, 1)
    with monkeypatch.context() as patch:
        handler = signal.signal(signal.SIGINT, signal.default_int_handler)
        patch.setattr(
            machine, "submit", lambda *work: submit(*work) or ("reduce_costs" in work and signal.raise_signal(2))
        )
        with pytest.raises(KeyboardInterrupt):
            net.fit(x, y, 1, 8)
        signal.signal(signal.SIGINT, handler)
    assert net.fit(x, y, 1) == twin.fit(x, y, 1)
    assert_same_bits(net, twin)


@pytest.mark.parametrize(("plan", "seed"), [*product(["library"], range(12)), *product(["general"], range(4))])
def test_sound_plans_pass_on_awkward_networks(cuda, plan, seed):
    """Layers of a few ReLUs, on few rows, where one rounding can move a whole gradient."""
    rng = np.random.default_rng(seed)
    layers = [int(2 ** rng.uniform(0, 5)) + (i > 0) for i in range(rng.integers(2, 9))]
    net = gpubp.Network(layers, precision=["bf16", "tf32"][seed % 2], device="cuda")
    net._engine.selector.doubted = plan
    net.fit(*make_data(net, int(2 ** rng.uniform(0, 6))), 1)
    assert net.plan == plan


@pytest.mark.parametrize("precision", ["bf16", "float32"])
def test_sound_plans_pass_on_awkward_blocks(cuda, precision):
    """Norms of one value and of two, whose gradients are 0 or mostly cancel."""
    layers = [2, gpubp.Residual(3), 1, gpubp.LayerNorm(), 2, gpubp.Residual(1), gpubp.LayerNorm(), 2]
    net = gpubp.Network(layers, precision=precision, device="cuda")
    net._engine.selector.doubted = "library"
    net.fit(*make_data(net, 9), 1)
    assert net.plan == "library"


def test_an_ill_conditioned_network_keeps_the_narrow_plan(cuda):
    net = gpubp.Network([8, 29, 5, 20, 9, 4, 17, 2], precision="bf16", device="cuda")
    net.gradients(*make_data(net, 1024))
    assert net.plan == ("narrow" if net.precision == "bf16" else "library")


def test_without_cublaslt_the_general_plan_runs(machine, monkeypatch):
    def load():
        raise OSError("libcublasLt.so.13 is nowhere")

    monkeypatch.setattr(cublaslt, "load", load)
    with pytest.warns(gpubp.FallbackWarning, match="library plan.*libcublasLt"):
        assert_trains_rightly(net := network(), 64)
    assert net.plan == "general"


@pytest.mark.parametrize("passed_before", [False, True])
def test_a_short_batch_that_cublaslt_refuses_moves_the_whole_call_and_says_so(machine, passed_before):
    machine.cublaslt.refuses = lambda problem: problem.k == 7  # the gradient of a batch of 7 rows
    if passed_before:
        assert_trains_rightly(network("bf16"), 64, tolerance=2e-2)
    with pytest.warns(gpubp.FallbackWarning, match=r"library plan.*no bf16 matmul of \(7, "):
        assert_trains_rightly(net := network("bf16"), 64, 64 + 7, tolerance=2e-2)
    assert (net.plan, net.precision) == ("general", "bf16")
    assert_trains_rightly(
        twin := with_random_biases(on_plan("general", LAYERS, "tanh", precision="bf16")), 64, 71, 2e-2
    )
    assert_same_bits(net, twin)
    net.fit(*make_data(net, 64), 1, 64)
    assert (net.plan, net.precision) == ("library", "bf16")


def test_ranks_step_down_to_the_array_engine_together(machine):
    class AnotherRankHasNoPlan:
        rank, size = 0, 1

        def start_all_reduce(self, values):
            values += not asked  # the first sum is the count of such ranks
            return lambda: asked.append(values)

    from test_cuda_streams import one_step

    net, twin, asked = network(), network(), []
    assert one_step(net, AnotherRankHasNoPlan()) == pytest.approx(one_step(twin, None), rel=1e-6)
    assert net.plan == "array"


# Autotune


@pytest.fixture
def clock(monkeypatch):
    """`clock.seconds(choice)` stands in for the card's. Each choice still runs, and is added to `clock.timed`."""

    class Clock:
        timed, seconds = [], staticmethod(lambda choice: 1.0)

    seconds = tuning._Stopwatch.seconds

    def standing_in(stopwatch, choice):
        Clock.timed.append(choice)
        return seconds(stopwatch, choice) * Clock.seconds(choice)

    monkeypatch.setattr(tuning, "seconds_each", lambda run: run(2) or 1.0)
    monkeypatch.setattr(tuning._Stopwatch, "seconds", standing_in)
    return Clock


def test_the_fastest_plan_and_tiles_run_and_are_remembered(machine, clock):
    wanted = {"gradient tile": 128, "forward tile, 48 wide": 64}
    clock.seconds = lambda c: 1.5 - 0.4 * len(wanted.items() & set(c.settings)) if c.plan == "general" else 1.0
    for _ in range(2):
        assert_trains_rightly(net := network(autotune=True), 16)
        assert [chosen for _, chosen in net._engine.selector.executors] == [
            PlanChoice("general", tuple(wanted.items()))
        ]
        new_process()
    assert clock.timed[:3] == [PlanChoice("small"), PlanChoice("library"), PlanChoice("general")]
    assert len(set(clock.timed)) == len(clock.timed)
    assert {("rows", 2), ("rows", 8)} <= {setting for each in clock.timed for setting in each.settings}
    assert_trains_rightly(network(autotune=True), 13)
    assert len(set(clock.timed)) == len(clock.timed)  # a batch of about that size is not timed again
    assert_trains_rightly(net := network(), 16)
    assert net.plan == "small"  # the default takes no notice


def test_the_fastest_algorithms_run(machine, clock):
    wanted = ("gradient algorithm, 32 to 48", 2)
    clock.seconds = lambda c: (1.0 - 0.1 * (wanted in c.settings)) if c.plan == "library" else 3.0
    assert_trains_rightly(net := network("bf16", autotune=True), 64, 70, tolerance=2e-2)
    assert not any(each.settings for each in clock.timed if each.plan != "library")  # those were hopeless
    machine.cublaslt.used.clear()
    net.fit(*make_data(net, 70), 1, 64, OPTIMIZER)
    assert [(problem[:3], rank) for problem, rank in machine.cublaslt.used if rank] == [((32, 48, 64), 2)]


def test_a_winner_with_wrong_results_does_not_run(machine, clock, monkeypatch):
    plant(monkeypatch, "tail.cu", "sum += delta;", "if (r) sum += delta;")
    clock.seconds = lambda choice: 1.0 if choice.plan == "library" else 3.0
    monkeypatch.setattr(tuning, "_PATIENCE", 0)
    with pytest.warns(gpubp.FallbackWarning, match="library plan"):
        assert_trains_rightly(net := network(autotune=True), 16)
    assert net.plan == "small"


def test_autotune_by_the_real_clock(cuda, monkeypatch):
    if cuda:
        monkeypatch.setattr(tuning, "_PATIENCE", 0)
    net = pickle.loads(pickle.dumps(network(autotune=True)))
    assert_trains_rightly(net, 16)
    x, _ = make_data(net, 1024 if cuda is None else 16)
    assert_close(net.predict(x), Reference(net).predict(x), 1e-5)
    assert net._engine.selector._autotune


def test_a_turn_is_long_enough_to_hide_its_start(monkeypatch):
    now = [0.0]
    monkeypatch.setattr(tuning, "perf_counter", lambda: now[0])
    seconds = tuning.seconds_each(lambda count: now.__setitem__(0, now[0] + 60e-6 + 10e-6 * count))
    assert seconds == pytest.approx(10e-6, rel=0.03)


def test_on_a_cpu_autotune_changes_nothing():
    nets = [gpubp.Network(LAYERS, device="cpu", autotune=autotune) for autotune in (False, True)]
    for net in nets:
        net.fit(*make_data(net, 40), 2)
    assert_same_bits(*nets)
    assert nets[1].plan is None


@pytest.mark.parametrize("rows", [64, 128, 256])
def test_every_tile_of_the_narrow_plan_passes_its_check(rows):
    with emulated(multiprocessors=1), pytest.MonkeyPatch.context() as patch:
        patch.setattr(tuning, "fastest", lambda *_: PlanChoice("narrow", (("rows", rows),)))
        assert_trains_rightly(net := network("bf16", autotune=True), 300, tolerance=2e-2)
        (executor,) = net._engine.selector.executors.values()
        assert executor.plan._tile_rows == rows
