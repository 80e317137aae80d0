"""Row operations, skips and the backward pass from a given gradient, on every engine.

The reference restates only the forward pass. Its derivatives are complex steps, Im f(x + ih) / h, which are exact to
rounding for any tiny h.
"""

import copy
import pickle
from dataclasses import dataclass
from typing import ClassVar

import numpy as np
import pytest
import scipy.sparse
from support import assert_close

import gpubp
from gpubp import LayerNorm, Residual, layers, ops
from gpubp_kernels.backend import namespace, on_gpu, to_host
from gpubp_kernels.contract import Data

ROUNDING = {"float32": 2e-5, "float64": 1e-12}  # relative to an array's largest value: about 170 and 4,500 epsilons
_STEP = 1e-30
ACTIVATIONS = {
    "tanh": np.tanh,
    "relu": lambda z: z * (z.real > 0),
    "silu": lambda z: z / (1 + np.exp(-z)),  # whose slope does not follow from its value
}


@dataclass(frozen=True)
class Sharpen(layers.RowLayer):
    """A row operation that no engine knows of: it has a setting, a maximum, and a parameter inside a sum."""

    power: float
    initial: ClassVar = {"delta": 1.0}  # a name that kernels have a use for too

    def formula(self, a, gain):
        return a * ops.softmax(self.power * gain * a) + 0.1 * ops.max(a)


@dataclass(frozen=True)
class Swish(layers.RowLayer):
    """An element-wise one, with no parameter."""

    def formula(self, a):
        return a * ops.sigmoid(a)


def forward(net, parameters, x):
    """z[L]"""
    p, activations, seen = parameters, iter(net.activations), dict.fromkeys(["layers", "norms", "sharpen"], -1)

    def take(group):
        seen[group] += 1
        return f"{group}.{seen[group]}"

    def dense(a):
        name = take("layers")
        return a @ p[f"{name}.weight"].T + p[f"{name}.bias"]

    def norm(a):
        name, centred = take("norms"), a - a.mean(axis=1, keepdims=True)
        deviation = np.sqrt((centred**2).mean(axis=1, keepdims=True) + 1e-5)
        return p[f"{name}.scale"] * centred / deviation + p[f"{name}.shift"]

    a = x * np.float64(1) if net.scaling is None else (x - net.scaling[0]) * net.scaling[1]
    for entry in net.layers[1:-1]:
        match entry:
            case LayerNorm():
                a = norm(a)
            case Residual():
                a = a + dense(ACTIVATIONS[next(activations).name](dense(norm(a))))
            case Sharpen(power):
                e = np.exp(power * p[f"{take('sharpen')}.delta"] * a)
                a = a * e / e.sum(axis=1, keepdims=True) + 0.1 * np.take_along_axis(a, a.real.argmax(1)[:, None], 1)
            case Swish():
                a = ACTIVATIONS["silu"](a)
            case _:
                a = ACTIVATIONS[next(activations).name](dense(a))
    return dense(a)


def outputs(net, parameters, x):
    z = forward(net, parameters, x)
    return np.exp(z) / np.exp(z).sum(axis=1, keepdims=True) if net.output.name == "softmax" else z


def slopes(f, values):
    """The gradient of a function of a dict of arrays."""
    found, values = {}, {name: array.astype(complex) for name, array in values.items()}
    for name, array in values.items():
        found[name] = np.empty(array.shape)
        for i in range(array.size):
            array.flat[i] += 1j * _STEP
            found[name].flat[i] = f(values).imag / _STEP
            array.flat[i] = array.flat[i].real
    return found


def disturbed(net, seed=1):
    """With scales that are not 1, and biases and shifts that are not 0."""
    rng = np.random.default_rng(seed)
    net.set_parameters({name: p + rng.uniform(-0.3, 0.3, p.shape) for name, p in net.parameters.items() if p.ndim == 1})
    return net


def rows_for(net, count, seed=0):
    rng = np.random.default_rng(seed)
    return rng.uniform(-1, 1, (count, net.layers[0])).astype(np.float32), rng.integers(net.layers[-1], size=count)


def assert_same_tensors(found, expected, tolerance):
    assert list(found) == list(expected)
    assert_close([to_host(each) for each in found.values()], list(expected.values()), tolerance)


NETWORKS = {
    "a norm between layers": ([5, 19, LayerNorm(), 7, 3], "tanh"),
    "blocks": ([5, 9, Residual(18), Residual(4), LayerNorm(), 3], ["silu", "relu", "silu"]),
    "a block on the input": ([6, Residual(7), 4, 3], "relu"),
    "new operations": ([5, Sharpen(0.5), 37, Swish(), Sharpen(2.0), 3], "tanh"),
}


@pytest.mark.parametrize("precision", ROUNDING)
@pytest.mark.parametrize("shape", NETWORKS)
def test_outputs_and_gradients(network, shape, precision):
    net = disturbed(network(*NETWORKS[shape], precision=precision))
    (x, y), parameters = rows_for(net, 21), dict(net.parameters)

    def cost(p):
        squares = sum((array**2).sum() for name, array in p.items() if name.endswith("weight"))
        return (0.15 * squares - np.log(outputs(net, p, x)[np.arange(len(y)), y]).sum()) / len(y)

    assert_close(net.predict(x), outputs(net, parameters, x), ROUNDING[precision])
    assert_close(net.predict(x[:1]), outputs(net, parameters, x[:1]), ROUNDING[precision])
    assert_same_tensors(net.gradients(x, y, l2=0.3).parameters, slopes(cost, parameters), ROUNDING[precision])


@pytest.mark.parametrize("shape", ["a plain stack", *NETWORKS])
def test_the_backward_pass_from_a_given_gradient(network, shape):
    net = disturbed(network(*NETWORKS.get(shape, ([5, 9, 4, 3], ["silu", "relu"])), precision="float64"))
    x, rng = rows_for(net, 7)[0].astype(np.float64), np.random.default_rng(2)
    d, weight, net.scaling = rng.normal(size=(7, 3)), rng.uniform(1, 2, 7), rng.uniform(0.5, 1, (2, x.shape[1]))
    expected = slopes(lambda p: (weight[:, None] * d * outputs(net, p, p["x"])).sum(), {**net.parameters, "x": x})
    xp = np if net.device == "cpu" else gpubp.devices.gpu(net.device).xp
    for place in {np, xp}:
        data = Data(*map(place.asarray, (x, d, weight)), scaling=net.scaling)
        flat, by_input = net._engine.backward(data, inputs=True)
        assert namespace(flat) is namespace(by_input) is place
        assert_same_tensors(net._engine.architecture.named(flat) | {"x": by_input}, expected, ROUNDING["float64"])
        again, nothing = net._engine.backward(data, inputs=False)
        assert nothing is None
        assert on_gpu(again) == on_gpu(flat)
        assert_close(to_host(again), to_host(flat), ROUNDING["float64"])


@pytest.mark.parametrize("shape", ["blocks", "new operations"])
def test_steps_follow_the_gradient(network, shape):
    net = disturbed(network(*NETWORKS[shape], precision="float64"))
    (x, y), expected = rows_for(net, 12), dict(net.parameters)
    for rows in slice(0, 7), slice(7, 12):
        g = slopes(lambda p, rows=rows: -np.log(outputs(net, p, x[rows])[np.eye(3)[y[rows]] > 0]).mean(), expected)
        expected = {name: p - 0.2 * (g[name] + name.endswith("weight") * p * 0.6 / 12) for name, p in expected.items()}
    net.fit(x, y, 1, 7, gpubp.SGD(0.2), l2=0.6, shuffle=False)
    assert_same_tensors(net.parameters, expected, ROUNDING["float64"])


@pytest.mark.parametrize("form", [np.asarray, scipy.sparse.csr_array])
@pytest.mark.parametrize("shape", ["blocks", "a block on the input"])
@pytest.mark.parametrize("clip_norm", [None, 0.1])
def test_every_option_of_a_step_at_once(network, shape, form, clip_norm):
    net = disturbed(network(*NETWORKS[shape], precision="float64"))
    twin = disturbed(gpubp.Network(*NETWORKS[shape], precision="float64", device="cpu", engine="array"))
    (x, y), weight = rows_for(net, 50), np.linspace(0.5, 2, 50)
    x[abs(x) < 0.4] = 0
    settings = {"dropout": [0.1 * (i + 1) for i in range(len(net.activations))], "clip_norm": clip_norm}
    costs = [
        each.fit(form(x), y, 2, 16, gpubp.Adam(0.01, eps=1e-3), 0.5, sample_weight=weight, **settings).cost
        for each in (net, twin)
    ]
    assert_close(*map(np.array, costs), ROUNDING["float64"])
    assert_same_tensors(net.parameters, twin.parameters, 100 * ROUNDING["float64"])  # Adam divides by up to eps


@pytest.mark.parametrize("shape", NETWORKS)
def test_a_network_is_saved_whole(shape, tmp_path):
    net = disturbed(gpubp.Network(*NETWORKS[shape], device="cpu"))
    x, y = rows_for(net, 20)
    net.fit(x, y, 1)
    net.save(tmp_path / "net.safetensors")
    copies = [gpubp.load(tmp_path / "net.safetensors", "cpu"), pickle.loads(pickle.dumps(net)), copy.deepcopy(net)]
    for each in net, *copies:
        each.fit(x, y, 1)
    for each in copies:
        assert each.layers == net.layers
        assert_same_tensors(each.parameters, net.parameters, 0)


@pytest.mark.parametrize("shape", NETWORKS)
def test_both_exporters(shape):
    torch, onnxruntime = pytest.importorskip("torch"), pytest.importorskip("onnxruntime")
    net = disturbed(gpubp.Network(*NETWORKS[shape], device="cpu"))
    x, _ = rows_for(net, 20)
    expected, proto = outputs(net, net.parameters, x), gpubp.to_onnx(net)
    assert {tensor.name for tensor in proto.graph.initializer} >= set(net.parameters)
    (found,) = onnxruntime.InferenceSession(proto.SerializeToString()).run(None, {"input": x})
    assert_close(found, expected, ROUNDING["float32"])
    module = gpubp.to_torch(net)
    assert sum(p.numel() for p in module.parameters()) == sum(p.size for p in net.parameters.values())
    assert_close(module(torch.tensor(x)).detach().numpy(), expected, ROUNDING["float32"])
    if shape != "new operations":
        back = gpubp.from_torch(module, device="cpu")
        assert (back.layers, back.activations) == (net.layers, net.activations)
        assert_same_tensors(back.parameters, net.parameters, 0)


def test_norms_from_torch():
    torch = pytest.importorskip("torch")
    nn, x = torch.nn, torch.linspace(-1, 2, 15).reshape(3, 5) ** 2
    module = nn.Sequential(nn.LayerNorm(5, elementwise_affine=False), nn.Linear(5, 4), nn.LayerNorm(4), nn.Linear(4, 2))
    nn.init.uniform_(module[2].weight)
    assert_close(gpubp.from_torch(module, device="cpu").predict(x), module(x).detach().numpy(), ROUNDING["float32"])
    for modules, message in [
        ([nn.LayerNorm(5, eps=1e-3), nn.Linear(5, 2)], "eps=1e-5"),
        ([nn.LayerNorm(4), nn.Linear(5, 2)], "cannot follow"),
        ([nn.Linear(5, 4), nn.LayerNorm(4), nn.ReLU(), nn.Linear(4, 2)], "right after a Linear"),
        ([nn.Linear(5, 4), nn.LayerNorm(4)], "must end in a Linear"),
    ]:
        with pytest.raises(ValueError, match=message):
            gpubp.from_torch(nn.Sequential(*modules))


def test_a_variance_that_overflows_is_an_error(network):
    with pytest.raises(ValueError, match="row 1"):
        network([3, LayerNorm(), 2]).predict([[1, 2, 3], [1e20, -2e20, 3]])


def test_estimators_take_only_widths():
    with pytest.raises(TypeError, match=r"use gpubp\.Network"):
        gpubp.MLPClassifier((8, Residual(4))).fit(np.eye(4), [0, 1, 0, 1])


def test_rows_are_traced_by_entry_of_layers():
    net = disturbed(gpubp.Network(*NETWORKS["blocks"], device="cpu", precision="float64"))
    x, y = rows_for(net, 4)
    traced = net.gradients(x, y, per_row=True)
    assert [a.shape[1] for a in traced.activations] == [5, 9, 9, 9, 9, 3]
    assert [delta.shape[1] for delta in traced.deltas] == [9, 9, 9, 9, 3]
    assert_close(traced.deltas[1].mean(axis=0), traced.parameters["layers.2.bias"], ROUNDING["float64"])
    assert gpubp.check_gradients(net, x, y, l2=0.1) < 1e-6


def test_parameters_by_name():
    net = gpubp.Network([3, 4, Residual(5), LayerNorm(), 2], device="cpu", engine="array")
    assert {name: p.shape for name, p in net.parameters.items()} == {
        "layers.0.weight": (4, 3), "layers.0.bias": (4,), "norms.0.scale": (4,), "norms.0.shift": (4,),
        "layers.1.weight": (5, 4), "layers.1.bias": (5,), "layers.2.weight": (4, 5), "layers.2.bias": (4,),
        "norms.1.scale": (4,), "norms.1.shift": (4,), "layers.3.weight": (2, 4), "layers.3.bias": (2,),
    }  # fmt: skip
    assert [net.parameters[f"norms.1.{name}"].tolist() for name in ("scale", "shift")] == [[1] * 4, [0] * 4]
    net.set_parameters({"norms.0.scale": [1, 2, 3, 4]})
    net.set_parameters([w * 0 for w in net.weights], net.biases)
    before = net.parameters
    assert before["norms.0.scale"].tolist() == [1, 2, 3, 4]
    assert_same_tensors(copy.deepcopy(before), pickle.loads(pickle.dumps(before)), 0)
    with pytest.raises(TypeError, match="set_parameters"):
        before["norms.0.scale"] = np.zeros(4)
    for wrong, message in [
        ({"norms.0.shift": np.ones(4), "norms.2.scale": np.ones(4)}, "unknown parameter 'norms.2.scale'"),
        ({"norms.0.shift": np.ones(3)}, r"norms.0.shift must have shape \(4,\)"),
        ({"norms.0.shift": np.full(4, np.nan)}, "norms.0.shift"),
    ]:
        with pytest.raises(ValueError, match=message):
            net.set_parameters(wrong)
    assert_same_tensors(net.parameters, before, 0)


@pytest.mark.parametrize(
    ("entries", "activation", "message"),
    [
        ([LayerNorm(), 4, 2], "relu", "begin with the input's width"),
        ([3, 4, LayerNorm()], "relu", "end with the output's"),
        ([3, 4, Residual(5), LayerNorm(), 2], ["relu"], "2 hidden layers, but 1 activations"),
        ([3, Residual(2**27), 2], "relu", "may have layers"),
        ([3, LayerNorm, 2], "relu", r"LayerNorm\(\)"),
    ],
)
def test_a_wrong_list_of_layers(entries, activation, message):
    with pytest.raises((ValueError, TypeError), match=message):
        gpubp.Network(entries, activation, device="cpu")
