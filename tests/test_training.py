"""Whole training runs on every engine."""

import pickle

import numpy as np
import pytest
import scipy.sparse
from reference import Reference
from support import assert_close, assert_same_bits, make_data, rounding, with_random_biases

import gpubp

OPTIMIZERS = [
    gpubp.SGD(0.1),
    gpubp.SGD(0.05, momentum=0.9),
    gpubp.SGD(0.05, momentum=0.9, nesterov=True),
    gpubp.Adam(0.01),
    gpubp.AdamW(0.01, betas=(0.8, 0.95), weight_decay=0.1),
    gpubp.RMSprop(0.003),
    gpubp.RMSprop(0.003, momentum=0.5),
]


def assert_trains_as_reference(net, x, y, tolerance, **settings):
    reference = Reference(net)
    expected = reference.fit(x, y, **settings)
    assert_close(net.fit(x, y, shuffle=False, **settings).cost, expected, tolerance)
    assert_close(net.weights + net.biases, reference.weights + reference.biases, tolerance)


def assert_trains_as_array_engine(network, layers, x, y, activation="relu", **settings):
    net = with_random_biases(network(layers, activation, precision="float64"))
    twin = with_random_biases(gpubp.Network(layers, activation, device="cpu", precision="float64", engine="array"))
    dense = x.toarray() if scipy.sparse.issparse(x) else x
    assert_close(net.fit(x, y, **settings).cost, np.array(twin.fit(dense, y, **settings).cost), 1e-10)
    assert_close(net.weights + net.biases, twin.weights + twin.biases, 1e-10)


@pytest.mark.parametrize("optimizer", OPTIMIZERS, ids=repr)
def test_optimizers_step_by_step(network, optimizer):
    net = with_random_biases(network([7, 18, 5, 3], precision="float64"))
    assert_trains_as_reference(net, *make_data(net, 21), 1e-10, epochs=3, batch_size=8, optimizer=optimizer, l2=0.2)


@pytest.mark.parametrize(("layers", "rows", "batch"), [([3, 2], 5, 1), ([67, 130, 33, 10], 150, 70)], ids=str)
def test_float32_training(network, layers, rows, batch):
    net = with_random_biases(network(layers, "tanh"))
    settings = {"epochs": 2, "batch_size": batch, "optimizer": gpubp.SGD(0.05, 0.5), "l2": 0.2}
    assert_trains_as_reference(net, *make_data(net, rows, density=0.4), rounding(net, 2 * rows), **settings)


def test_sample_weights_with_zeros(network):
    net = with_random_biases(network([7, 9, 3], precision="float64"))
    settings = {"epochs": 2, "batch_size": 8, "optimizer": gpubp.Adam(0.01), "l2": 0.2}
    assert_trains_as_reference(net, *make_data(net, 30), 1e-10, sample_weight=np.arange(30) % 5 / 2, **settings)


@pytest.mark.parametrize("clip_norm", [0.05, 1e3])
def test_clipping_by_norm(network, clip_norm):
    net = with_random_biases(network([7, 19, 3], precision="float64"))
    settings = {"epochs": 2, "batch_size": 8, "optimizer": gpubp.SGD(0.1, 0.9), "l2": 0.2}
    assert_trains_as_reference(net, *make_data(net, 20), 1e-10, clip_norm=clip_norm, **settings)


def test_one_seed_gives_one_row_order_everywhere(network):
    x, y = make_data(gpubp.Network([5, 3], engine="array"), 75)
    assert_trains_as_array_engine(network, [5, 9, 3], x, y, epochs=2, batch_size=16)


@pytest.mark.parametrize("activation", ["relu", "tanh"])
def test_one_seed_gives_one_dropout_mask_everywhere(network, activation):
    x, y = make_data(gpubp.Network([5, 3], engine="array"), 40)
    settings = {"epochs": 2, "batch_size": 16, "dropout": [0.5, 0, 0.2]}
    assert_trains_as_array_engine(network, [5, 35, 6, 17, 3], x, y, activation, **settings)


def test_sparse_input_gives_the_dense_result(network):
    x, y = make_data(gpubp.Network([150, 3], engine="array"), 40, density=0.05)
    x[7] = 0
    sparse = scipy.sparse.coo_matrix(x)
    assert_trains_as_array_engine(network, [150, 20, 3], sparse, y, epochs=2, batch_size=16, l2=0.1)
    net = network([150, 20, 3], precision="float64")
    assert_close(net.predict(sparse), net.predict(x), 1e-13)
    assert_close(net.gradients(sparse, y).weights, net.gradients(x, y).weights, 1e-13)


def test_total_rows_sets_the_penalty_of_a_part(network):
    whole, parts = network([4, 6, 3]), network([4, 6, 3])
    x, y = make_data(whole, 24)
    whole.fit(x, y, epochs=1, batch_size=8, l2=2.0, shuffle=False)
    for start in range(0, 24, 8):
        parts.fit(x[start : start + 8], y[start : start + 8], epochs=1, l2=2.0, total_rows=24)
    assert_same_bits(whole, parts)


@pytest.mark.parametrize("between", ["nothing", "file", "pickle"])
def test_a_second_fit_carries_on(network, between, tmp_path):
    once, twice = network([6, 20, 3], seed=5), network([6, 20, 3], seed=5)
    x, y = make_data(once, 50)
    settings = {"batch_size": 16, "dropout": 0.25}
    expected = once.fit(x, y, epochs=2, **settings).cost
    found = twice.fit(x, y, epochs=1, **settings).cost
    if between == "file":
        twice.save(tmp_path / "model")
        twice = gpubp.load(tmp_path / "model", twice.device, engine=twice.engine)
    elif between == "pickle":
        twice = pickle.loads(pickle.dumps(twice))
    found += twice.fit(x, y, epochs=1, **settings).cost
    assert found == pytest.approx(expected, rel=1e-12)
    assert_same_bits(once, twice)


def test_another_rate_keeps_the_state_and_another_kind_drops_it(network):
    net = with_random_biases(network([4, 6, 3], precision="float64"))
    x, y = make_data(net, 16)
    reference = Reference(net)
    for optimizer in (gpubp.Adam(0.01), gpubp.Adam(0.002), gpubp.RMSprop(0.01), gpubp.Adam(0.01)):
        if optimizer.lr == 0.01:
            reference.moments, reference.t = None, 0
        reference.fit(x, y, 1, 8, optimizer)
        net.fit(x, y, 1, 8, optimizer, shuffle=False)
        assert_close(net.weights, reference.weights, 1e-10)


def test_validation_cost_has_no_penalty(network):
    net = network([4, 6, 3])
    x, y = make_data(net, 30)
    history = net.fit(x[:20], y[:20], epochs=2, batch_size=None, l2=5.0, validation=(x[20:], y[20:]))
    assert len(history.cost) == len(history.validation_cost) == 2
    assert history.validation_cost[-1] == net.evaluate(x[20:], y[20:]).cost


@pytest.mark.parametrize("clip_norm", [None, 1e38])
@pytest.mark.parametrize("optimizer", [gpubp.SGD(1e3), gpubp.SGD(1e38), gpubp.Adam(1e18)], ids=repr)
def test_divergence_is_named_and_leaves_finite_weights(network, optimizer, clip_norm, tmp_path):
    net = network([4, 20, 2], cost="quadratic")
    x, y = make_data(net, 32, density=0.5)
    with pytest.raises(gpubp.DivergenceError, match=r"epoch \d+.*learning rate"):
        net.fit(100 * x, y, epochs=20, batch_size=8, optimizer=optimizer, clip_norm=clip_norm)
    net.save(tmp_path / "model")
    assert all(np.isfinite(w).all() for w in gpubp.load(tmp_path / "model", "cpu").weights)  # load checks moments too


@pytest.mark.parametrize("value", [np.nan, -np.inf, 1e300])
def test_a_value_that_is_not_finite_is_named_before_any_change(network, value):
    net, fresh = network([21, 6, 3]), network([21, 6, 3])
    x, y = make_data(net, 70)
    x = x.astype(np.float64)
    x[66, 20] = value
    calls = [net.predict, lambda x: net.evaluate(x, y), lambda x: net.gradients(x, y), lambda x: net.fit(x, y, 1, 8)]
    for call in calls:
        for form in (x, scipy.sparse.csr_array(x)):
            with pytest.raises(ValueError, match="row 66, column 20"):
                call(form)
    assert_same_bits(net, fresh)


@pytest.mark.parametrize("dtype", ["f4", "i8", ">f8"])
def test_a_stream_of_requests_follows_every_change_to_the_network(network, dtype):
    net = network([5, 8, 3])
    x, y = make_data(net, 24)
    requests = (10 * x).astype(dtype)[:, None, ::-1]

    def check():
        answers = [net.predict(request) for request in requests[:12]]
        assert_close(np.concatenate(answers), net.predict(requests[:12, 0]), rounding(net, 1))

    check()
    net.fit(x, y, epochs=1)
    check()
    with_random_biases(net)
    check()
    net.standardize(x)
    check()


def test_a_bad_request_in_a_stream_is_named_and_spoils_no_other(network):
    net, row = network([5, 8, 3]), np.ones((1, 5))
    answers = [net.predict(row) for _ in range(12)]
    with pytest.raises(ValueError, match="NaN in row 0"):
        net.predict(row * np.nan)
    np.testing.assert_array_equal(net.predict(row), answers[0])
