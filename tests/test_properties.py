"""Random networks, data and settings against the float64 reference. A failing seed is a whole test case."""

import numpy as np
import pytest
import scipy.sparse
from reference import ACTIVATIONS, COSTS, Reference
from support import assert_close, make_data, rounding, with_random_biases

import gpubp

OUTPUTS = {
    "quadratic": ["identity", "tanh", "softmax"],
    "cross_entropy": ["sigmoid", "softmax"],
    "hinge": ["identity", "tanh"],
    "poisson": ["exp", "softplus"],
}
OPTIMIZERS = [gpubp.SGD(0.02), gpubp.SGD(0.01, 0.8, True), gpubp.Adam(0.01, eps=1e-2), gpubp.RMSprop(0.001, eps=1e-2)]
HIDDEN = sorted(set(ACTIVATIONS) - {"exp", "sine"})  # stacked, these two multiply a rounding error without bound

pytestmark = pytest.mark.filterwarnings("ignore::gpubp.TrainingWarning")


def check_a_random_case(network, seed):
    rng = np.random.default_rng(seed)

    def pick(choices):
        return choices[rng.integers(len(choices))]

    cost = sorted(COSTS)[seed % len(COSTS)]
    layers = [*np.exp(rng.uniform(0, np.log(80), rng.integers(1, 5))).astype(int), rng.integers(2, 20)]
    hidden, output = [pick(HIDDEN) for _ in layers[2:]], pick(OUTPUTS.get(cost, [None]))
    net = with_random_biases(network(layers, hidden, cost, output, precision="float64", seed=seed), seed)
    rows, density = int(rng.integers(2, 140)), pick([1.0, 0.3])
    (x, y), reference, tolerance = make_data(net, rows, seed, density), Reference(net), rounding(net, rows)
    given = scipy.sparse.csr_array(x) if density < 1 and pick([False, True]) else x
    weight, l2 = pick([None, rng.integers(0, 3, rows) + np.eye(rows)[0]]), pick([0.0, 0.7])
    total = rows if weight is None else weight.sum()

    assert_close(net.predict(given), reference.predict(x), tolerance)
    expected, dw, db = reference.gradients(x, y, l2 / total, None if weight is None else weight / total)
    found = net.gradients(given, y, l2, weight)
    assert [found.cost, net.evaluate(given, y, l2, weight).cost] == pytest.approx([expected] * 2, rel=tolerance)
    assert_close(*(np.concatenate(arrays, axis=None) for arrays in (found.weights + found.biases, dw + db)), tolerance)

    batch = int(rng.integers(rows // 4 + 1, rows + 9))
    settings = {"l2": l2, "sample_weight": weight, "clip_norm": pick([None, 0.5]), "optimizer": pick(OPTIMIZERS)}
    history, costs = net.fit(given, y, 2, batch, shuffle=False, **settings), reference.fit(x, y, 2, batch, **settings)
    assert history.cost == pytest.approx(costs, rel=net.steps * tolerance)
    assert_close(net.weights + net.biases, reference.weights + reference.biases, net.steps * tolerance)


@pytest.mark.parametrize("seed", range(2))
def test_on_every_engine(network, seed):
    check_a_random_case(network, seed)


@pytest.mark.parametrize("engine", ["array", "fused"])
@pytest.mark.parametrize("seed", range(2, 24))
def test_many_more_on_the_cpu(engine, seed):
    check_a_random_case(lambda *shape, **settings: gpubp.Network(*shape, device="cpu", engine=engine, **settings), seed)
