"""Cases that between them run all of the kernels' source. Each compares every result with the array engine in float64.

A case has as many options on as it can, since a fault may need two of them at once. It tells gpubp that the card has
only a few multiprocessors, so that blocks loop over their shares at small sizes, on a real GPU too.
"""

from contextlib import contextmanager
from functools import partial
from unittest.mock import patch

import numpy as np
import pytest
import scipy.sparse
from cuda_layers import Bypass, Mix, Peak
from gpus import on_plan, tiles_of, with_settings
from support import assert_close, assert_same_bits, make_data, rounding, with_random_biases
from test_cuda_plans import whole_numbers

import gpubp
from gpubp import LayerNorm, Residual, devices, ops
from gpubp_kernels.backend import on_gpu, to_host
from gpubp_kernels.contract import Data
from gpubp_kernels.cuda import feed

SGD, ADAM = gpubp.SGD(0.3, 0.5), gpubp.Adam(0.01, eps=1e-3)  # a smaller eps would magnify a tiny gradient's rounding
ABSOLUTE = gpubp.Activation(lambda z: ops.maximum(z, -z))  # exact on whole numbers, and its slope has to be kept
SINC = gpubp.Activation(lambda z: ops.sin(z) / z)  # NaN at 0, and so in the padding


class Drift(gpubp.SGD):
    """It moves a parameter whose gradient is 0, as that of the padding is."""

    def step(self, w, g, moments, t, lr):
        return super().step(w + 0.01, g, moments, t, lr)


@contextmanager
def twins(plan, precision, layers, *formulas, multiprocessors=2, capacity=0, **limits):
    """A network on that plan, and the same one in float64 on the array engine."""
    gpu = devices.gpu("cuda")
    limits = {name: min(value, getattr(gpu.limits, name)) for name, value in limits.items()}
    with (
        patch.object(gpu, "limits", gpu.limits._replace(multiprocessors=multiprocessors, **limits)),
        patch("gpubp.training.loop._RUN_SECONDS", 1e9),  # so that the clock does not decide how many steps go together
    ):
        net = with_random_biases(on_plan(plan, layers, *formulas, precision=precision, capacity=capacity))
        if net.precision != precision:
            pytest.skip(f"this GPU has no {precision}")
        twin = gpubp.Network(layers, *formulas, device="cpu", precision="float64", engine="array")
        twin.set_parameters(net.parameters)
        yield net, twin
        assert net._engine.plan == plan


def tolerance(net, twin, terms):
    return rounding(twin, terms) * np.finfo(net.weights[0].dtype).eps / np.finfo(np.float64).eps


def in_form(form, x, nets):
    """Rows of that dtype, or sparse. Bytes need scaling, which `nets` are given."""
    if form == "sparse":
        return scipy.sparse.csr_array(x * (np.abs(x) > 0.5))
    if form != np.uint8:
        return x.astype(form)
    for net in nets:
        net.scaling = np.linspace(100, 150, x.shape[1]), np.linspace(0.005, 0.01, x.shape[1])
    return (128 + 127 * x).astype(np.uint8)


def trains(*network, rows, batch, optimizer, form=np.float32, clip=None, l2=0.5, shuffle=True, **card):
    """Two epochs with dropout and weighted rows, and then a prediction."""
    with twins(*network, **card) as (net, twin):
        x, y = make_data(net, rows)
        x[0, 0] = 2.0**-20  # below float16's normal numbers
        x, weight = in_form(form, x, [net, twin]), np.random.default_rng(1).uniform(0.5, 2, rows)
        settings = {"dropout": np.linspace(0.3, 0.1, len(net.activations)).tolist(), "clip_norm": clip}
        settings["label_smoothing"] = 0.1 * (net.cost.targets == "distribution")
        results = []
        for each in (net, twin):
            costs = each.fit(x, y, 2, batch, optimizer, l2, shuffle, weight, **settings).cost
            results.append([np.array(costs), *each.parameters.values(), each.predict(x)])
        assert_close(*results, tolerance(net, twin, 2 * rows))


def in_tiles(tile, case, *network, **settings):
    with tiles_of(tile):
        case(*network, **settings)


def streams(*network, **settings):
    """The same with no room for the data, which comes from the host a few batches at a time."""
    with patch.object(feed, "PIECE_BYTES", 2000), patch.object(devices.gpu("cuda"), "available_memory", lambda: 0):
        trains(*network, **settings)


def steps_exactly(plan, layers, *, rows, form=np.float32, labels=False, precision="bf16", activations=None, **card):
    """A prediction and one step with dropout, on numbers that bf16 holds exactly. So the bound is float32's."""
    n_activations = sum(getattr(entry, "n_activations", 1) for entry in layers[1:-1])
    activations = activations or [ABSOLUTE, "relu", "relu"][:n_activations]
    with twins(plan, precision, layers, activations, "quadratic", **card) as (net, twin):
        x, y = whole_numbers(net, rows)
        x, y = in_form(form, x, []), y.argmax(axis=1) if labels else y
        twin.set_parameters(net.parameters)
        assert_close(net.predict(x), twin.predict(x), 0)
        weight = 1.0 + (np.random.default_rng(1).permutation(rows) < 2 ** rows.bit_length() - rows)  # 2^k in all
        results = []
        for each in (net, twin):
            costs = each.fit(x, y, 1, None, gpubp.SGD(0.5), 0.5, sample_weight=weight, dropout=0.5).cost
            results.append([np.array(costs), *each.parameters.values()])
        assert_close(*results, tolerance(net, twin, rows))
        after_the_update = net.predict(x[:20])
        net.set_parameters(net.weights, net.biases)  # which rounds them afresh
        assert_close(after_the_update, net.predict(x[:20]), 0)


def rounds_gradients(*network, **settings):
    """The same with dW in bf16, which holds it exactly if there are very few rows."""
    with with_settings({"bf16 gradient": 1}):
        steps_exactly(*network, **settings)


def carries_back(*network, rows, scaled=False, on_device=False, **card):
    """The backward pass from a given gradient to the inputs. In bf16 it is on numbers that are held exactly."""
    with twins(*network, **card) as (net, twin):
        rng, dtype = np.random.default_rng(0), net.weights[0].dtype
        x, d = whole_numbers(net, rows) if net.precision == "bf16" else make_data(net, rows)
        twin.set_parameters(net.parameters)
        weight, scaling = rng.integers(1, 3, rows), rng.uniform(0.5, 1, (2, x.shape[1])) if scaled else None
        place = devices.gpu("cuda").xp.asarray if on_device else np.asarray
        found = net._engine.backward(Data(*(place(a.astype(dtype)) for a in (x, d, weight)), scaling=scaling), True)
        expected = twin._engine.backward(Data(*(a.astype(float) for a in (x, d, weight)), scaling=scaling), True)
        assert [on_gpu(each) for each in found] == [on_device] * 2
        named = net.architecture.named
        results = ([*named(to_host(flat)).values(), to_host(by_input)] for flat, by_input in (found, expected))
        assert_close(*results, tolerance(net, twin, rows))


def stops(*network, cause, rows, batch, **card):
    """A step that overflows, and all later ones, leave the parameters as the steps before have made them."""
    with twins(*network, **card) as (net, twin):
        x, y = make_data(net, rows)
        last, optimizer, weight = 2 * batch, gpubp.SGD(1e-3), np.ones(rows)
        if cause == "cost":
            y[last + 1] = 1e200
        elif cause == "weight":
            y[last + 1], weight[last + 1] = 3e153, 1e3  # which, scaled to a mean of 1, is about `rows`
        else:  # the cost is finite, as the weights of this input are 0
            x, y[last + 1] = x.astype(np.float64), 1e20
            x[:, 0], x[last + 1, 0] = 0, 1e300
        for each in (net, twin):
            each.set_parameters([w * (np.arange(w.shape[1]) > 0) for w in each.weights], each.biases)
            with pytest.raises(gpubp.DivergenceError):
                each.fit(x, y, 1, batch, optimizer, shuffle=False, sample_weight=weight)
        assert net._engine.steps == twin._engine.steps
        assert_close(net.weights + net.biases, twin.weights + twin.biases, tolerance(net, twin, rows))


def squares_overflow(*network):
    """The penalty and the clipping are right for weights whose squares pass float32."""
    with twins(*network) as (net, twin):
        (x, y), results = make_data(net, 8), []
        for each in (net, twin):
            each.set_parameters([w * 2.0**70 for w in each.weights], each.biases)
            costs = each.fit(x * 2.0**-70, y, 2, 8, SGD, l2=4, clip_norm=2.0**68).cost
            results.append([np.array(costs), *each.weights])
        assert_close(*results, tolerance(net, twin, 16))


def refuses(*network, form, rows=20, **card):
    """An input that is not finite is found, and nothing changes."""
    with twins(*network, **card) as (net, twin):
        x, y = make_data(net, rows)
        for column in range(x.shape[1] - 4, x.shape[1]):  # each place in a pack
            spoilt = x.copy()
            spoilt[-1, column] = np.inf
            for call in (net.predict, partial(net.fit, y=y)):
                with pytest.raises(ValueError, match=f"row {rows - 1}, column {column}"):
                    call(in_form(form, spoilt, []))
        assert_same_bits(net, twin)


def must_stage(*network, cause):
    """Float32 rows that a kernel cannot read in place, though their width would allow it."""
    with twins(*network) as (net, twin):
        x, _ = whole_numbers(net, 20)
        twin.set_parameters(net.parameters)
        if cause == "scaling":
            net.scaling = twin.scaling = np.ones(x.shape[1]), np.full(x.shape[1], 0.5)
            found = net.predict(x)
        else:
            misaligned = devices.gpu("cuda").xp.asarray(np.append(np.float32(0), x))[1:].reshape(x.shape)
            found = net.predict(misaligned).get()
        assert_close(found, twin.predict(x), 0)


def keeps_nan(precision):
    """`maximum` and `minimum` pass on a NaN from either side, so that no activation hides one."""

    def activation(z):
        half, root = z / 2, ops.sqrt(z)
        largest = ops.where(z * z < 2, ops.maximum(root, half), ops.maximum(half, root))
        smallest = ops.where(z * z < 10, ops.minimum(root, half), ops.minimum(half, root))
        return ops.where(z * z < 5, largest, ops.where(z * z < 20, smallest, np.nan))

    with twins("general", precision, [1, 1, 1], gpubp.Activation(activation), "quadratic") as nets:
        for net in nets:
            net.set_parameters([np.ones((1, 1))] * 2, [np.zeros(1)] * 2)
        found, expected = (net._engine.forward(Data(np.arange(-4.0, 6)[:, None]))[1] for net in nets)
        assert np.isnan(expected).sum() == 5
        np.testing.assert_allclose(found, expected, rtol=tolerance(*nets, 1), equal_nan=True)


NARROW = "narrow", "bf16", [20, 40, 33, 19], [ABSOLUTE, "relu"], "quadratic"
WIDE_INPUT = "small", "float64", [1100, 20, 3], "tanh"
ONE_LAYER = "general", "float64", [5, 3], "relu", "quadratic"
CASES = {
    "general, large tiles": partial(
        trains, "general", "float64", [70, 75, 70], "tanh", "huber", rows=150, batch=100, optimizer=ADAM, form=np.uint8
    ),
    "general, deep and clipped": partial(
        trains, "general", "float32", [64] * 10 + [3], "relu", rows=10, batch=10, optimizer=SGD, clip=0.1,
        multiprocessors=40, capacity=7,
    ),
    "general, large and clipped": partial(
        trains, "general", "float32", [600, 450], "relu", rows=2, batch=2, optimizer=SGD, clip=0.1
    ),
    "general, 8 x 8 by plain loads": partial(
        in_tiles, 64, trains, "general", "float32", [70, 75, 70], "tanh", rows=70, batch=70, optimizer=SGD,
        capability=75,
    ),
    "general, bf16": partial(in_tiles, 128, steps_exactly, "general", [70, 135, 17], rows=130),
    "general, tf32": partial(in_tiles, 16, steps_exactly, "general", [20, 33, 17], rows=20, precision="tf32"),
    "general, streamed": partial(
        streams, "general", "float64", [20, 9, 3], "tanh", "huber", rows=31, batch=4, optimizer=ADAM
    ),
    "general, padding": partial(trains, "general", "float64", [5, 9, 3], SINC, rows=8, batch=8, optimizer=Drift(0.1)),
    "small, tall blocks": partial(
        trains, "small", "float64", [20, 270, 50, 35], ["relu", "gelu"], rows=21, batch=13, optimizer=ADAM,
        form=np.float16, multiprocessors=1,
    ),
    "small, wide input": partial(trains, *WIDE_INPUT, rows=19, batch=2, optimizer=ADAM, form=np.float64),
    "small, sparse": partial(trains, *WIDE_INPUT, rows=5, batch=2, optimizer=ADAM, form="sparse", l2=0),
    "library": partial(
        trains, "library", "float64", [70, 150, 40], "tanh", rows=170, batch=150, optimizer=ADAM, shuffle=False,
        multiprocessors=1,
    ),
    "library, many parts": partial(
        trains, "library", "float64", [3, 70, 17], "tanh", rows=600, batch=600, optimizer=ADAM, multiprocessors=5
    ),
    "library, bf16": partial(steps_exactly, "library", [70, 270, 33, 17], rows=150, multiprocessors=1),
    "library, wide tail": partial(
        trains, "library", "float64", [5, 1100, 10], "tanh", rows=16, batch=13, optimizer=ADAM
    ),
    "library, tall tail": partial(
        trains, "library", "float64", [5, 20, 13], "gelu", "huber", rows=300, batch=290, optimizer=ADAM, clip=0.1
    ),
    "library, tail in bf16": partial(steps_exactly, "library", [20, 33, 270, 16], rows=50, multiprocessors=1),
    "library, dW in bf16": partial(rounds_gradients, "library", [70, 33, 5], rows=2, multiprocessors=1),
    "library, only a tail": partial(trains, "library", "float32", [70, 2], "relu", rows=9, batch=5, optimizer=SGD),
    "general, blocks": partial(
        trains, "general", "float64", [20, LayerNorm(), 70, Residual(33), Bypass(9), Peak(), 3],
        ["gelu", "tanh", "relu"], rows=30, batch=19, optimizer=ADAM, form="sparse",
    ),
    "general, long rows": partial(
        trains, "general", "float64", [3, 3096, Peak(), 4, 400, LayerNorm(), 2], "tanh", rows=3, batch=3, optimizer=SGD
    ),
    "library, blocks": partial(
        trains, "library", "float64", [20, Residual(9), 70, Bypass(33), Residual(40), LayerNorm(), 3], "tanh", rows=50,
        batch=40, optimizer=ADAM, multiprocessors=1,
    ),
    "library, row operations in bf16": partial(steps_exactly, "library", [20, 70, Mix(), Bypass(33), 2], rows=20),
    "general, to the inputs": partial(
        carries_back, "general", "float64", [131, Bypass(9), 3], "tanh", "quadratic", rows=150, scaled=True,
        multiprocessors=1, capacity=130,
    ),
    "small, to the inputs": partial(carries_back, *WIDE_INPUT, "quadratic", rows=5, on_device=True),
    "library, to the inputs in bf16": partial(
        carries_back, "library", "bf16", [24, Mix(), 33, 5], "relu", "quadratic", rows=20, on_device=True, capacity=16
    ),
    "narrow, stacked": partial(steps_exactly, "narrow", [20, 40, 33, 19], rows=1100),
    "narrow, four warps": partial(
        steps_exactly, "narrow", [35, 70, 32], rows=150, form="sparse", labels=True, shared=60_000
    ),
    "narrow, scaled": partial(must_stage, *NARROW, cause="scaling"),
    "narrow, misaligned": partial(must_stage, *NARROW, cause="alignment"),
    "narrow off chip, paged": partial(steps_exactly, "narrow", [200, 128, 90, 70], rows=600, shared=90_000),
    "narrow off chip, resident": partial(steps_exactly, "narrow", [130, 70, 33, 5], rows=300, labels=True),
    "narrow off chip, in slices": partial(
        steps_exactly, "narrow", [129, 9, 20, 20, 20, 9, 3], rows=1100, activations=["relu"] * 5
    ),
    "narrow off chip, to the inputs": partial(
        carries_back, "narrow", "bf16", [140, 20, 20, 20, 5], "relu", "quadratic", rows=600, capacity=400
    ),
    "NaN in float32": partial(keeps_nan, "float32"),
    "NaN in float64": partial(keeps_nan, "float64"),
    "a weighted cost overflows": partial(stops, *ONE_LAYER, cause="weight", rows=20, batch=4),
    "a cost overflows": partial(stops, *ONE_LAYER, cause="cost", rows=20, batch=4),
    "an update overflows": partial(stops, *ONE_LAYER, cause="update", rows=20, batch=4),
    "squares overflow": partial(squares_overflow, "general", "float32", *ONE_LAYER[2:]),
    "infinite float16": partial(refuses, *WIDE_INPUT, form=np.float16),
    "infinite in place": partial(refuses, *NARROW, form=np.float32),
}  # fmt: skip
