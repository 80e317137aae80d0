"""The kinds of fault that hurt users of trainers, on every engine and through the estimators."""

import _thread
import gc
import multiprocessing
import signal
import sys
import threading
import time
import tracemalloc
import warnings
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numpy as np
import pytest
from processes import run_python
from reference import Reference
from support import assert_close, assert_same_bits, make_data, rounding, with_random_biases
from systems import WINDOWS, needs_fork

import gpubp

pytestmark = pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")

X = np.random.default_rng(0).uniform(-1, 1, (96, 4)).astype(np.float32)
Y = X[:, :3].argmax(axis=1)
on_cpu = partial(gpubp.Network, device="cpu")


@pytest.fixture(params=["MLPClassifier", "MLPRegressor"])
def estimator(request):
    return partial(getattr(gpubp, request.param), hidden_layer_sizes=(8,), max_iter=5, random_state=0, device="cpu")


# Rates and sizes


@pytest.mark.parametrize(
    ("cost", "rate", "x_size", "y_size"),
    [
        ("log_likelihood", 1e3, 1, 1),
        ("log_likelihood", 1e-3, 1e6, 1),
        ("log_likelihood", 1e-3, 1e30, 1),
        ("quadratic", 1e3, 1, 1),
        ("quadratic", 1e-3, 1, 1e6),
        ("quadratic", 1e-3, 1, 1e-6),
        ("quadratic", 1e-3, 1, 1e30),
    ],
)
def test_a_ruined_network_is_never_quiet_and_clean_data_is_not_blamed(network, cost, rate, x_size, y_size):
    net, y = network([4, 8, 3], cost=cost), Y if cost == "log_likelihood" else X[:, :3] * y_size
    with warnings.catch_warnings(action="error", category=gpubp.TrainingWarning):  # noqa: SIM117
        with pytest.raises((gpubp.DivergenceError, gpubp.TrainingWarning), match="cale the inputs and targets"):
            net.fit(X * x_size, y[::-1], 11, 8, gpubp.Adam(rate))
    assert all(np.isfinite(array).all() for array in net.weights + net.biases)


def test_a_network_ruined_by_calls_of_one_batch_draws_few_warnings_at_the_caller_s_line():
    net = on_cpu([4, 8, 3])
    with warnings.catch_warnings(record=True, action="always") as seen:
        for _ in range(300):
            net.fit(X * 1e6, Y[::-1], 1, None, gpubp.Adam(1e-5))
    assert [(warning.category, warning.filename) for warning in seen] == [(gpubp.TrainingWarning, __file__)] * 6


@pytest.mark.filterwarnings("error::gpubp.TrainingWarning")
@pytest.mark.parametrize(("activation", "cost"), [("relu", "log_likelihood"), ("sigmoid", "quadratic")])
def test_sound_training_and_constant_features_draw_no_warning(activation, cost):
    on_cpu([4, 8, 3], activation, cost).fit(X, Y, 20, 8)
    net = on_cpu([4, 8, 3], activation, cost)
    history = net.fit(np.full_like(X, 0.5), Y, 20, 8, gpubp.Adam(0.01))
    assert history.cost[-1] < history.cost[0]


def test_estimators_report_a_ruinous_rate(estimator):
    with warnings.catch_warnings(action="error", category=gpubp.TrainingWarning):  # noqa: SIM117
        with pytest.raises((gpubp.DivergenceError, gpubp.TrainingWarning), match="learning rate"):
            estimator(learning_rate_init=1e4, max_iter=10).fit(X, np.arange(96) % 3)


def test_estimators_are_unmoved_by_constant_and_huge_features(estimator):
    plain, awkward = (np.c_[X * np.float32(size), np.full(96, size, np.float32)] for size in (1, 2.0**100))
    found, expected = (estimator().fit(x, Y) for x in (awkward, plain))
    assert (found.loss_curve_, found.score(awkward, Y)) == (expected.loss_curve_, expected.score(plain, Y))


# Forms and shapes


def read_only(array):
    array = array.copy()
    array.flags.writeable = False
    return array


@pytest.mark.parametrize(
    "form",
    [
        np.asfortranarray,
        read_only,
        lambda a: a[::-1].copy()[::-1],
        lambda a: a.repeat(2, axis=-1)[..., ::2],
        *(partial(np.asarray, dtype=dtype) for dtype in (">f8", "f2", "u1", ">i2", "g")),
    ],
)
def test_estimators_take_any_layout_and_dtype_and_leave_it_unchanged(estimator, form):
    plain = np.round(X.astype(float) * 50 + 50), Y.astype(float), Y + 1.0
    x, y, weight = given = [form(array.copy()) for array in plain]
    found, expected = estimator().fit(x, y, weight), estimator().fit(*plain)
    assert found.loss_curve_ == pytest.approx(expected.loss_curve_, rel=1e-12)
    assert_close(found.predict(x), expected.predict(plain[0]), 1e-12)
    for array, original in zip(given, plain, strict=True):
        np.testing.assert_array_equal(array, original)


@pytest.mark.parametrize(
    ("layers", "rows"), [([1, 1, 2], 1), ([17, 65, 1, 17], 127), ([65, 17], 129), ([3, *[4] * 99, 2], 5)], ids=str
)
def test_awkward_shapes(network, layers, rows):
    net = with_random_biases(network(layers, precision="float64"))
    (x, y), reference, tolerance = make_data(net, rows), Reference(net), rounding(net, rows)
    assert_close(net.predict(x), reference.predict(x), tolerance)
    assert net.fit(x, y, 2, 128, gpubp.SGD(0.1), shuffle=False).cost == pytest.approx(
        reference.fit(x, y, 2, 128, gpubp.SGD(0.1)), rel=tolerance
    )
    assert_close(net.weights, reference.weights, tolerance)


def test_no_rows_predict_an_empty_array_and_refuse_to_fit(network):
    net = network([4, 8, 3])
    assert (net.predict(X[:0]).shape, net.predict(X[:0]).dtype) == ((0, 3), np.float32)
    for call in (net.fit, net.evaluate, net.gradients):
        with pytest.raises(ValueError, match="X has no rows"):
            call(X[:0], Y[:0])


@pytest.mark.parametrize("y", [Y, Y % 2, np.eye(3, dtype=int)[Y]], ids=["three", "two", "columns"])
def test_estimators_on_no_rows_and_on_one(estimator, y):
    assert estimator().fit(X, y).predict(X[:0]).shape == y[:0].shape
    assert estimator().fit(X[:1], y[:1]).predict(X[:1]).shape == y[:1].shape
    with pytest.raises(ValueError, match="0 sample"):
        estimator().fit(X[:0], y[:0])


# Interruptions


@pytest.fixture
def ctrl_c():
    """`ctrl_c(ready)` presses it, from another thread, as soon as `ready()` is true."""
    before, threads = signal.signal(signal.SIGINT, signal.default_int_handler), []

    def press(ready):
        while not ready():
            time.sleep(0.002)
        _thread.interrupt_main()

    yield (
        lambda ready: (
            threads.append(thread := threading.Thread(target=press, args=[ready], daemon=True)) or thread.start()
        )
    )
    signal.signal(signal.SIGINT, before)


def test_ctrl_c_ends_a_long_epoch_after_a_whole_step(network, ctrl_c):
    net, twin = network([4, 8, 3]), network([4, 8, 3])
    x, y = np.tile(X, (20_000, 1)), np.tile(Y, 20_000)
    ctrl_c(lambda: net.steps)
    with pytest.raises(KeyboardInterrupt):
        net.fit(x, y, 1, 2, shuffle=False)
    assert 0 < net.steps < len(x) / 2
    twin.fit(x[: 2 * net.steps], y[: 2 * net.steps], 1, 2, shuffle=False)
    for each in (net, twin):  # the moments are those of that step too
        each.fit(X, Y, 1, shuffle=False)
    assert_same_bits(net, twin)


@pytest.mark.parametrize("solver", ["adam", "lbfgs"])
def test_ctrl_c_reaches_an_estimator_s_caller_and_leaves_it_usable(estimator, solver, ctrl_c):
    mlp = estimator(hidden_layer_sizes=(64, 64), solver=solver, max_iter=10**9, n_iter_no_change=np.inf, tol=0)
    x, y = np.random.default_rng(0).random((20_000, 4)), np.arange(20_000) % 3
    ctrl_c(lambda: mlp.__sklearn_is_fitted__() and mlp._raw._network.steps)
    with pytest.raises(KeyboardInterrupt):
        mlp.fit(x, y)
    assert np.isfinite(mlp.predict(X)).all()


SAVING_AT_THE_WORST_MOMENT = """
import os, sys, gpubp
net = gpubp.Network([64, 64, 3], device="cpu", engine="array")
if sys.argv[2] == "killed":
    os.fsync = lambda descriptor: os.kill(os.getpid(), 9)
else:
    import resource
    resource.setrlimit(resource.RLIMIT_FSIZE, (1000, 1000))
net.fit([[0] * 64], [0], checkpoint=sys.argv[1])
"""
KILLED = 9 if WINDOWS else -signal.SIGKILL  # on Windows, os.kill's number becomes the exit status
needs_size_limit = pytest.mark.skipif(WINDOWS, reason="Windows has no limit on the size of a process's files")


@pytest.mark.parametrize(
    ("fate", "status"), [("killed", KILLED), pytest.param("out of room", 1, marks=needs_size_limit)]
)
def test_a_checkpoint_that_cannot_be_finished_leaves_the_old_file(tmp_path, fate, status):
    old = on_cpu([4, 3])
    old.save(tmp_path / "model")
    job = run_python("-c", SAVING_AT_THE_WORST_MOMENT, tmp_path / "model", fate)
    assert job.returncode == status, job.stderr
    assert fate == "killed" or f"File too large: '{tmp_path / 'model'}'" in job.stderr
    assert_same_bits(gpubp.load(tmp_path / "model", "cpu"), old)


# Threads and processes

LARGE = [4, 256, 256, 3]  # enough work for the CPU engine's helper threads


def trained(make, seed, layers=LARGE):
    net = make(layers, seed=seed)
    net.fit(X, Y, 4, 48, dropout=0.1)
    return net


def carry_on(net):
    net.fit(X, Y, 2, 48)
    return net.predict(X)


@needs_fork
@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_forked_child_carries_on_as_its_parent_does():
    net, context = trained(on_cpu, 0), multiprocessing.get_context("fork")
    results = context.Queue()
    child = context.Process(target=lambda: results.put(carry_on(net)), daemon=True)
    child.start()
    np.testing.assert_array_equal(results.get(timeout=120), carry_on(net))
    child.join()


@needs_fork
@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_child_forked_while_another_thread_uses_the_network_can_use_it():
    net, context = trained(on_cpu, 0), multiprocessing.get_context("fork")
    inside, forked, results = threading.Event(), threading.Event(), context.Queue()
    expected = []

    def pause(net, history):
        expected.append(net.predict(X))
        inside.set()
        forked.wait()

    with ThreadPoolExecutor(1) as pool:
        pool.submit(net.fit, X, Y, 1, callbacks=pause)
        inside.wait()
        child = context.Process(target=lambda: results.put(net.predict(X)), daemon=True)
        child.start()
        forked.set()
    np.testing.assert_array_equal(results.get(timeout=60), expected[0])
    child.join()


def test_a_gradient_that_overflows_is_not_returned():
    net = on_cpu([1, 1, 1], cost="quadratic")
    net.set_parameters([[[0]], [[1e30]]], [[1e-20], [0]])
    with pytest.raises(gpubp.DivergenceError, match="gradient is not finite"):
        net.gradients([[1.0]], [0.0])


@pytest.mark.parametrize("engine", ["array", "fused"])
def test_fits_and_predictions_in_threads_give_the_serial_result(engine):
    make = partial(on_cpu, engine=engine)
    serial = [trained(make, seed) for seed in range(4)]
    expected = [serial[0].predict(X[:rows]) for rows in range(1, 97)]
    with ThreadPoolExecutor(4) as pool:
        fits = pool.map(partial(trained, make), range(4))
        found = list(pool.map(lambda rows: serial[0].predict(X[:rows]), range(1, 97)))
    for net, twin in zip(fits, serial, strict=True):
        assert_same_bits(net, twin)
    np.testing.assert_array_equal(np.concatenate(found), np.concatenate(expected))


def test_estimators_in_threads_give_the_serial_result(estimator):
    def predictions(seed):
        return estimator(random_state=seed).fit(X, Y).predict(X)

    with ThreadPoolExecutor(4) as pool:
        np.testing.assert_array_equal(list(pool.map(predictions, range(8))), list(map(predictions, range(8))))


@pytest.mark.parametrize("kind", ["new networks", "one network", "estimators"])
def test_a_thousand_fits_leave_nothing_behind(kind):
    net = on_cpu([4, 8, 3])

    def fit(i):
        rows, rate = 1 + i % 96, 1e-3 + 1e-9 * i
        if kind == "estimators":
            gpubp.MLPRegressor(hidden_layer_sizes=8, solver="sgd", max_iter=1, device="cpu").partial_fit(X, Y)
        else:
            (net if kind == "one network" else on_cpu([4, 8, 3], seed=i)).fit(
                X[:rows], Y[:rows], 1, 32, gpubp.Adam(rate)
            )

    def after(fits):
        for i in fits:
            fit(i)
        gc.collect()
        sys._clear_type_cache()  # in which Python keeps up to 4,096 names of attributes
        return tracemalloc.get_traced_memory()[0], threading.active_count()

    after(range(96))
    tracemalloc.start()
    try:
        (warm, threads), (late, late_threads) = after(range(96, 384)), after(range(384, 1056))
    finally:
        tracemalloc.stop()
    assert late_threads <= threads
    assert late - warm < 672 * 50  # less than the smallest object for each fit
