"""Data and comparisons that many tests use."""

import numpy as np


def make_data(net, rows, seed=0, density=1.0):
    """Random inputs, with targets that suit the network's cost."""
    rng = np.random.default_rng(seed)
    x = rng.uniform(-1, 1, (rows, net.layers[0])) * (rng.random((rows, net.layers[0])) < density)
    shape = rows, net.layers[-1]
    y = {
        "any": rng.normal(size=shape),
        "probability": rng.random(shape),
        "distribution": rng.integers(0, shape[1], rows),
        "sign": rng.choice([-1.0, 1.0], shape),
        "count": rng.poisson(2.0, shape).astype(float),
    }[net.cost.targets]
    return x.astype(np.float32), y


def row_parameters(net):
    return {name: p for name, p in net.parameters.items() if not name.startswith("layers.")}


def with_random_biases(net, seed=1):
    """New networks have zero biases, and scales of 1, which would hide a kernel that ignored them."""
    rng = np.random.default_rng(seed)
    net.set_parameters(net.weights, [rng.uniform(-0.3, 0.3, b.shape) for b in net.biases])
    for name, p in row_parameters(net).items():
        net.set_parameters({name: p + rng.uniform(-0.3, 0.3, p.shape)})
    return net


def rounding(net, terms):
    """A bound on the error of a result, relative to its array's largest value, after sums of `terms` terms.

    Independent roundings add as a random walk, through each layer on the way forward and on the way back; the factor
    8 covers the tail of that walk and the few units in the last place of each vector function.
    """
    sizes = net.architecture.sizes
    return 8 * np.finfo(net.precision).eps * np.sqrt(2 * len(sizes) * (terms + max(sizes)))


def assert_close(found, expected, tolerance):
    """Compare every element of an array, or of each array in a list. A NaN fails."""
    pairs = zip(found, expected, strict=True) if isinstance(expected, list) else [(found, expected)]
    for got, wanted in pairs:
        assert np.shape(got) == np.shape(wanted)
        np.testing.assert_allclose(got, wanted, rtol=0, atol=tolerance * np.abs(wanted).max(), equal_nan=False)


def assert_same_bits(first, second):
    for one, other in zip(first.weights + first.biases, second.weights + second.biases, strict=True):
        np.testing.assert_array_equal(one, other)
