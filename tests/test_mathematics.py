"""Costs, activations and gradients on every engine, against published values and the float64 reference."""

import numpy as np
import pytest
from reference import ACTIVATIONS, COSTS, Reference
from support import assert_close, make_data, rounding, with_random_biases

import gpubp
from gpubp import ops

OUTPUTS = [*ACTIVATIONS, "softmax"]
SUITED = {
    "cross_entropy": ["sigmoid", "softmax"],
    "log_likelihood": ["softmax"],
    "kl_divergence": ["softmax"],
    "hinge": ["identity", "tanh", "leaky_relu", "elu", "selu", "gelu", "silu", "sine"],
    "poisson": ["exp", "softplus", "sigmoid", "softmax"],
}
PAIRS = [(cost, output) for cost in COSTS for output in SUITED.get(cost, OUTPUTS)]
# Each cost on its default output, and each way in which an output and a cost are joined. The other pairs differ from
# these only in the expression, which every engine is handed alike.
JOINS = [(cost, None) for cost in COSTS] + [
    ("quadratic", "softmax"),
    ("cross_entropy", "softmax"),
    ("hinge", "tanh"),
    ("poisson", "softplus"),
    ("huber", "sine"),
]


def assert_matches_reference(net, x, y, l2=0.0):
    reference, tolerance = Reference(net), rounding(net, len(x))
    cost, weights, biases = reference.gradients(x, y, l2 / len(x))
    found = net.gradients(x, y, l2)
    assert_close(net.predict(x), reference.predict(x), tolerance)
    assert_close([found.cost, net.evaluate(x, y, l2).cost], [cost, cost], tolerance)
    assert_close(found.weights + found.biases, weights + biases, tolerance)


@pytest.mark.parametrize(("precision", "tolerance"), [("float64", 1e-9), ("float32", 1e-7)])
def test_mazurs_worked_example(network, precision, tolerance):
    net = network([2, 2, 2], "sigmoid", "quadratic", "sigmoid", precision=precision)
    net.set_parameters([[[0.15, 0.20], [0.25, 0.30]], [[0.40, 0.45], [0.50, 0.55]]], [[0.35] * 2, [0.60] * 2])
    history = net.fit([[0.05, 0.10]], [[0.01, 0.99]], epochs=1, optimizer=gpubp.SGD(0.5))
    assert history.cost == pytest.approx([0.298371109], abs=tolerance)
    published = [
        [[0.149780716, 0.19956143], [0.24975114, 0.29950229]],
        [[0.35891648, 0.408666186], [0.511301270, 0.561370121]],
    ]
    np.testing.assert_allclose(net.weights, published, rtol=0, atol=max(tolerance, 5e-9))  # some have 8 places


def test_ngs_gradient_check(network):
    def sines(rows, columns):
        return np.sin(np.arange(1, rows * columns + 1)).reshape(rows, columns, order="F") / 10

    net = network([3, 5, 3], "sigmoid", "cross_entropy", precision="float64")
    first, second = sines(5, 4), sines(3, 6)
    net.set_parameters([first[:, 1:], second[:, 1:]], [first[:, 0], second[:, 0]])
    found = net.gradients(sines(5, 3), [1, 2, 0, 1, 2], l2=3)
    assert found.cost == pytest.approx(2.146359815, abs=1e-9)
    assert found.biases[0] == pytest.approx([-9.2783e-3, 8.8991e-3, -8.3601e-3, 7.6281e-3, -6.7480e-3], abs=5e-8)
    assert found.weights[0][:, 0] == pytest.approx([-1.6768e-2, 3.9433e-2, 5.9336e-2, 2.4764e-2, -3.2688e-2], abs=5e-7)


@pytest.mark.parametrize(("cost", "output"), PAIRS)
def test_every_suited_pair_passes_finite_differences(cost, output):
    net = gpubp.Network([4, 5, 3], "tanh", cost, output, "cpu", "float64", "array")
    x, y = make_data(with_random_biases(net), 7)
    assert gpubp.check_gradients(net, x, y, l2=0.3) < 1e-7
    assert_matches_reference(net, x, y, l2=0.3)


@pytest.mark.parametrize(("cost", "output"), [(c, o) for c in COSTS for o in OUTPUTS if (c, o) not in PAIRS])
def test_every_other_pair_is_refused_by_name(cost, output):
    with pytest.raises(ValueError, match=f"'{cost}' does not suit the output '{output}'"):
        gpubp.Network([4, 3], cost=cost, output=output)


@pytest.mark.parametrize("precision", ["float32", "float64"])
@pytest.mark.parametrize(("cost", "output"), JOINS)
def test_costs(network, cost, output, precision):
    net = with_random_biases(network([5, 19], [], cost, output, precision=precision))
    assert_matches_reference(net, *make_data(net, 9), l2=0.3)


@pytest.mark.parametrize("precision", ["float32", "float64"])
@pytest.mark.parametrize("names", np.reshape(list(ACTIVATIONS), (3, 4)).tolist(), ids="-".join)
def test_activations(network, names, precision):
    net = with_random_biases(network([30, 17, 9, 20, 7, 3], names, precision=precision))
    x, y = make_data(net, 11)
    assert_matches_reference(net, x, y)
    if precision == "float64":
        assert gpubp.check_gradients(net, x, y, samples=5) < 1e-6


@pytest.mark.parametrize("precision", ["float32", "float64"])
@pytest.mark.parametrize(
    ("layers", "rows"),
    [([1, 1, 2], 1), ([64, 64, 16], 64), ([65, 63, 17], 65), ([3, 129, 1, 33], 127), ([130, 257, 31, 2], 129)],
    ids=str,
)
@pytest.mark.parametrize("density", [1.0, 0.3])
def test_shapes_that_miss_the_tile_edges(network, layers, rows, density, precision):
    net = with_random_biases(network(layers, precision=precision))
    assert_matches_reference(net, *make_data(net, rows, density=density), l2=0.1)


@pytest.mark.parametrize(
    ("cost", "y", "expected_cost", "delta"),
    [
        ("log_likelihood", [0, 1, 0], 2e4, [1, -1, 0]),
        ("kl_divergence", [0, 0.5, 0.5], 1.5e4 - np.log(2), [1, -0.5, -0.5]),
        ("cross_entropy", [0, 1, 0], 2e4 + np.log(2), [1, -1, 0.5]),
    ],
)
def test_huge_outputs_have_a_finite_exact_cost(network, cost, y, expected_cost, delta):
    net = network([1, 3], cost=cost)
    net.set_parameters([np.zeros((3, 1))], [[1e4, -1e4, 0]])
    found = net.gradients([[1.0]], [y])
    assert found.cost == pytest.approx(expected_cost, rel=2e-7)
    assert found.biases[0] == pytest.approx(delta, abs=2e-7)


def test_cross_entropy_of_a_saturated_softmax(network):
    net = network([1, 3], cost="cross_entropy", output="softmax")
    net.set_parameters([np.zeros((3, 1))], [[1e4, -1e4, 0]])
    found = net.gradients([[1.0]], [[0, 1, 0]])
    assert found.cost == pytest.approx(3e4, rel=2e-7)  # -ln a[1] = 2e4 and -ln(1 - a[0]) = 1e4
    assert found.biases[0] == pytest.approx([2, -1, -1], abs=5e-7)


def test_users_formulas_pass_finite_differences(network):
    def mish(z):
        return z * ops.tanh(ops.softplus(z))

    def cosine_and_worst(a, y):
        cosine = ops.sum(a * y) / ops.sqrt(ops.sum(a**2) * ops.sum(y**2))
        return 1 - cosine + 0.1 * ops.max(abs(a - y) ** 1.5) + ops.mean(ops.cos(a) * (y > 0))

    net = network([4, 6, 19], gpubp.Activation(mish), gpubp.Cost(cosine_and_worst), precision="float64")
    x, y = make_data(with_random_biases(net), 5)
    a = mish(x @ net.weights[0].T + net.biases[0]) @ net.weights[1].T + net.biases[1]
    assert_close(net.predict(x), a, 1e-13)
    assert net.evaluate(x, y).cost == pytest.approx(cosine_and_worst(a, y).mean(), rel=1e-13)
    assert gpubp.check_gradients(net, x, y) < 1e-7


def test_an_overflow_in_the_branch_not_taken_does_no_harm(network):
    elu = gpubp.Activation(lambda z: ops.where(z > 0, z, ops.exp(z) - 1))
    net = network([1, 1, 1], elu, "quadratic")
    net.set_parameters([[[1.0]], [[1.0]]], [[0.0], [0.0]])
    assert net.gradients([[200.0]], [199.0]).biases[0] == [1]


def test_sample_weights_count_as_repeated_rows(network):
    net = with_random_biases(network([6, 9, 4], precision="float64"))
    x, y = make_data(net, 20)
    counts = np.arange(20) % 4
    weighted, repeated = net.gradients(x, y, 0.5, counts), net.gradients(x.repeat(counts, 0), y.repeat(counts), 0.5)
    assert_close([weighted.cost, *weighted.weights], [repeated.cost, *repeated.weights], 1e-13)
    found, expected = net.evaluate(x, y, 0.5, counts), net.evaluate(x.repeat(counts, 0), y.repeat(counts), 0.5)
    assert (found.cost, found.accuracy) == pytest.approx((expected.cost, expected.accuracy), rel=1e-13)


def test_per_row_gradients(network):
    net = with_random_biases(network([3, 5, 4], "tanh", precision="float64"))
    x, y = make_data(net, 6)
    x = x.astype(np.float64)
    found = net.gradients(x, y, per_row=True)
    assert_close(found.activations, Reference(net).forward(x)[0], 1e-14)
    assert_close([delta.mean(axis=0) for delta in found.deltas], found.biases, 1e-13)
    step = 1e-6 * np.eye(3)[1]
    slope = (net.evaluate(x[2:3] + step, y[2:3]).cost - net.evaluate(x[2:3] - step, y[2:3]).cost) / 2e-6
    assert found.inputs[2, 1] == pytest.approx(slope, rel=1e-6)


@pytest.mark.parametrize("dtype", [np.float64, np.float32, np.uint8])
def test_scaling_happens_before_narrowing(network, dtype):
    net = with_random_biases(network([19, 8, 3]))
    small = np.random.default_rng(0).integers(0, 200, (9, 19))
    offset = 1.7e12 if dtype == np.float64 else 0  # timestamps, which float32 could not tell apart
    factor = np.linspace(0.01, 0.02, 19)
    expected = Reference(net).predict((small - 100) * factor)
    net.scaling = np.full(19, offset + 100), factor
    assert_close(net.predict((small + offset).astype(dtype)), expected, rounding(net, 1))
