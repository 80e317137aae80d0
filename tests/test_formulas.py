"""Users' formulas, written as people write them."""

import numpy as np
import pytest
from scipy.special import expit

import gpubp
from gpubp import ops

Z = np.array([-1e4, -100, -1.5, 0.5, 4, 100, 1e4])


def _mish_slope(z):
    t = np.tanh(np.logaddexp(0, z))
    return t + z * (1 - t * t) * expit(z)


SLOPES = {
    "root": (lambda z: ops.sqrt(ops.maximum(z, 0)), lambda z: (z > 0) * 0.5 / np.sqrt(abs(z))),
    "power": (lambda z: (2 * ops.maximum(z, 0)) ** 0.25, lambda z: (z > 0) * 0.5 * abs(2 * z) ** -0.75),
    "sigmoid": (lambda z: 1 / (1 + ops.exp(-z)), lambda z: expit(z) * expit(-z)),
    "logistic": (lambda z: ops.exp(z) / (ops.exp(z) + 1), lambda z: expit(z) * expit(-z)),
    "swish": (lambda z: z / (1 + np.exp(-z)), lambda z: expit(z) * (1 + z * expit(-z))),
    "softplus": (lambda z: ops.log1p(ops.exp(z)), expit),
    "mish": (lambda z: z * ops.tanh(ops.log(1 + ops.exp(z))), _mish_slope),
}


@pytest.mark.parametrize("engine", ["array", "fused"])
@pytest.mark.parametrize("name", SLOPES)
def test_a_finite_derivative_comes_out_finite(name, engine):
    f, slope = SLOPES[name]
    net = gpubp.Network([1, len(Z), 1], gpubp.Activation(f), gpubp.Cost(lambda a, y: a), device="cpu", engine=engine)
    net.set_parameters([np.zeros((len(Z), 1)), np.ones((1, len(Z)))], [Z, [0]])
    found = net.gradients([[0.0]], [0.0]).biases[0]
    np.testing.assert_allclose(found, slope(Z), rtol=0, atol=16 * np.finfo(np.float32).eps)


@pytest.mark.parametrize(
    "cost",
    [lambda a, y: a[0] - y[0], lambda a, y: ((a - y) ** 2).sum(), lambda a, y: sum(a - y), lambda a, y: np.sum(a - y)],
)
def test_what_a_formula_cannot_do_points_to_ops(cost):
    with pytest.raises((TypeError, AttributeError), match=r"gpubp\.ops"):
        gpubp.Cost(cost)
