"""The error bounds of the vector functions, against the C library in higher precision."""

import numpy as np
import pytest

import gpubp
from gpubp_kernels.cpu import compiler, host
from gpubp_kernels.cpu.functions import on_vectors
from gpubp_kernels.cpu.memory import address
from gpubp_kernels.formulas import Z
from gpubp_kernels.symbolic.expr import apply
from gpubp_kernels.symbolic.rewrite import lower

ULPS = {
    "exp": 1.5,
    "expm1": 2.5,
    "log": 2.5,
    "log1p": 2.5,
    "tanh": 3,
    "sin": 2.5,
    "cos": 2.5,
    "sigmoid": 3,
    "softplus": 4,
}
EXACT = {"sigmoid": lambda x: 1 / (1 + np.exp(-x)), "softplus": lambda x: np.logaddexp(0, x)}
SPECIAL = [0.0, 1.0, -1.0, np.inf, -np.inf, np.nan, 1e4, -1e4, 1e30, -1e30]
DTYPES = [np.float32, np.float64]


def in_place(k, formula, *, values, size):
    with k.loop(size, k.width) as offset:
        k.store(values + offset, on_vectors(k, [formula], {Z: k.load(values + offset)})[0])


def computed(name, x):
    values = np.resize(x, len(x) + -len(x) % 16)
    arguments = np.array([address(values), values.nbytes])
    compiler.as_function(compiler.kernel(in_place, host.target(x.itemsize), lower(apply(name, Z))))(address(arguments))
    return values[: len(x)]


def exact(name, x):
    with np.errstate(all="ignore"):
        return (EXACT.get(name) or getattr(np, name))(x.astype(np.longdouble))


def ulps(found, wanted):
    """The reference has an error of its own where a long double is only a double."""
    own = np.finfo(np.longdouble).eps / np.finfo(found.dtype).eps
    return (abs(found - wanted) / np.spacing(abs(wanted).astype(found.dtype))).max() - own


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("name", ULPS)
def test_error_in_units_of_the_last_place(name, dtype):
    rng, info = np.random.default_rng(0), np.finfo(dtype)
    sizes = np.exp(rng.uniform(np.log(info.tiny * 2), np.log(info.max / 2), 50_000)) * rng.choice([-1, 1], 50_000)
    x = np.concatenate([sizes, *(rng.uniform(-top, top, 50_000) for top in (2, 20, 750, 1e5))]).astype(dtype)
    wanted = exact(name, x)
    normal = (abs(wanted) > info.tiny * 4) & (abs(wanted) < info.max)  # the kernels flush smaller values to 0
    assert ulps(computed(name, x)[normal], wanted[normal]) <= ULPS[name]


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("name", ULPS)
def test_special_values(name, dtype):
    x = np.array(SPECIAL, dtype)
    with np.errstate(over="ignore"):
        wanted = exact(name, x).astype(dtype)
    np.testing.assert_allclose(computed(name, x), wanted, rtol=ULPS[name] * np.finfo(dtype).eps, equal_nan=True)


@pytest.mark.parametrize("precision", ["float32", "float64"])
@pytest.mark.parametrize("width", [10, 100])
def test_softmax(precision, width):
    """Rounding z - max(z) costs up to |z - max(z)| units, the sum about one for each level, and exp and / the rest."""
    net = gpubp.Network([width, width], device="cpu", precision=precision)
    net.set_parameters([np.eye(width)], [np.zeros(width)])
    z = np.random.default_rng(0).uniform(-4, 4, (1000, width)).astype(precision)
    powers = exact("exp", z)
    assert ulps(net.predict(z), powers / powers.sum(axis=1, keepdims=True)) <= 8 + np.log2(width) + 3
