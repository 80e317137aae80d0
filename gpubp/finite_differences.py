"""Checking backpropagation against the cost itself."""

from typing import Any

import numpy as np

from gpubp.arguments import whole
from gpubp.network import Network
from gpubp_kernels.backend import to_host

_STEP = 1e-6  # near the cube root of float64's epsilon, where rounding and truncation errors balance


def check_gradients(net: Network, X: Any, y: Any, l2: float = 0.0, *, samples: int = 20) -> float:
    """The largest gap between `net.gradients` and central differences, relative to the largest gradient.

    The differences are taken in float64, for up to `samples` entries of each of the parameters. Expect
    below 1e-6 from a float64 network, and below 1e-4 from a float32 one. `net` is not changed.
    """
    samples = whole("samples", samples)
    claimed = net.gradients(X, y, l2)
    probe = Network(net.layers, net.activations, net.cost, net.output, "cpu", "float64", "array")
    probe.scaling = net.scaling
    probe.set_parameters(net.parameters)
    rng, pairs = np.random.default_rng(0), []
    for name, start in probe.parameters.items():
        array, gradient = start.copy(), to_host(claimed.parameters[name])
        for i in rng.choice(array.size, min(samples, array.size), replace=False):
            value, costs = start.flat[i], []
            for array.flat[i] in (value + _STEP, value - _STEP):
                probe.set_parameters({name: array})
                costs.append(probe.evaluate(X, y, l2).cost)
            array.flat[i] = value
            pairs.append((gradient.flat[i], (costs[0] - costs[1]) / (2 * _STEP)))
        probe.set_parameters({name: start})
    found = np.array(pairs)
    return float(np.ptp(found, axis=1).max() / (abs(found).max() or 1))
