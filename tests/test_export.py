"""ONNX and PyTorch give a network's own outputs."""

import sys

import numpy as np
import pytest
from support import assert_close, assert_same_bits, make_data, rounding, with_random_biases

import gpubp
from gpubp import ops
from gpubp.activations import ACTIVATIONS

EVERYTHING = gpubp.Activation(
    lambda z: (
        ops.where((z > 0.5) ^ (z != 1) & (z <= 2) | (z == 3), ops.cos(z) ** 3, ops.log1p(z * z) / ops.sqrt(1 + abs(z)))
        - ops.minimum(ops.tanh(z), 0.1) * ops.log(ops.softplus(z)) * 2**-z
    )
)
CENTRED = gpubp.Activation(lambda z: z - ops.mean(z) + ops.max(z))
FORMULAS = [(name, "identity") for name in ACTIVATIONS if name != "softmax"]
FORMULAS += [("relu", "softmax"), (EVERYTHING, CENTRED), ("tanh", gpubp.Activation(ops.sum))]


def small(activation="relu", output="identity", precision="float32"):
    return with_random_biases(gpubp.Network([5, 9, 3], activation, "quadratic", output, "cpu", precision, "array"))


def run_onnx(model, x):
    onnx, runtime = pytest.importorskip("onnx"), pytest.importorskip("onnxruntime")
    onnx.checker.check_model(model, full_check=True)
    session = runtime.InferenceSession(model.SerializeToString(), providers=["CPUExecutionProvider"])
    return session.run(["output"], {"input": x})[0]


@pytest.fixture
def onnx():
    return pytest.importorskip("onnx")


@pytest.fixture
def torch():
    return pytest.importorskip("torch")


@pytest.mark.parametrize("precision", ["float32", "float64"])
@pytest.mark.parametrize(("activation", "output"), FORMULAS, ids=str)
def test_onnx_runtime_agrees(onnx, activation, output, precision):
    net = small(activation, output, precision)
    x = make_data(net, 11)[0].astype(precision)
    assert_close(run_onnx(gpubp.to_onnx(net), x), net.predict(x), rounding(net, 1))


@pytest.mark.parametrize("precision", ["float32", "float64"])
@pytest.mark.parametrize(("activation", "output"), FORMULAS, ids=str)
def test_torch_agrees_and_converts_back(torch, activation, output, precision):
    net = small(activation, output, precision)
    x = make_data(net, 11)[0].astype(precision)
    module = gpubp.to_torch(net)
    assert_close(module(torch.tensor(x)).detach().numpy(), net.predict(x), rounding(net, 1))
    back = gpubp.from_torch(module, device="cpu", engine="array")
    assert_same_bits(back, net)
    assert (back.activations, back.output, back.precision) == (net.activations, net.output, precision)


@pytest.mark.parametrize(("offset", "dtype"), [(10, np.float32), (1.7e9, np.float64)])
def test_scaling_is_exported_with_the_digits_it_needs(onnx, torch, offset, dtype, tmp_path):
    net = small()
    x = (make_data(net, 11)[0].astype(np.float64) + offset).astype(dtype)
    net.standardize(x)
    gpubp.to_onnx(net, tmp_path / "m.onnx", output_scaling=[[1, 2, 3], [4, 5, 6]], metadata={"unit": "kg"})
    model, tolerance = onnx.load(tmp_path / "m.onnx"), 20 * rounding(net, 1)  # the centre is 20 deviations out
    assert_close(run_onnx(model, x), net.predict(x) * [4, 5, 6] + [1, 2, 3], tolerance)
    assert [(entry.key, entry.value) for entry in model.metadata_props] == [("unit", "kg")]
    for given in (x.astype(np.float32), x.astype(np.float64)):
        assert_close(run_onnx(gpubp.to_onnx(net, input_dtype=given.dtype), given), net.predict(given), tolerance)
    module = gpubp.to_torch(net)
    assert_close(module(torch.tensor(x)).detach().numpy(), net.predict(x), rounding(net, 1))
    np.testing.assert_array_equal(gpubp.from_torch(module, device="cpu", engine="array").predict(x), net.predict(x))


def test_modules_as_people_write_them(torch):
    nn, shared = torch.nn, torch.nn.LeakyReLU(0.2)
    torch.manual_seed(0)
    layers = [nn.Flatten(), nn.Linear(5, 6, bias=False), shared, nn.Dropout(), nn.Linear(6, 6), shared]
    for activation in (nn.ELU(0.5), nn.Softplus(2), nn.Mish(), nn.ReLU6(), nn.Hardtanh(-0.1, 0.2), nn.Identity()):
        layers.append(nn.Sequential(nn.Linear(6, 6), activation))
    module, x = nn.Sequential(*layers, nn.Linear(6, 3)).double().eval(), torch.randn(7, 5).double()
    settings = {"device": "cpu", "engine": "array"}
    assert_close(gpubp.from_torch(module, **settings).predict(x), module(x).detach().numpy(), 1e-13)
    probabilities = module(x).softmax(1).detach().numpy()
    assert_close(gpubp.from_torch(module, "log_likelihood", **settings).predict(x), probabilities, 1e-13)
    module.append(nn.LogSoftmax(1))
    assert_close(gpubp.from_torch(module, **settings).predict(x), np.log(probabilities), 1e-13)


def test_modules_without_a_counterpart_are_refused(torch):
    nn = torch.nn
    for tail, message in [
        ([nn.GELU()], "approximate='tanh'"),
        ([nn.BatchNorm1d(3)], "BatchNorm1d.* no counterpart"),
        ([nn.Softmax(0)], "no counterpart"),
        ([nn.ReLU(), nn.Tanh()], "right after a Linear"),
        ([nn.Linear(4, 2)], "cannot follow"),
    ]:
        with pytest.raises(ValueError, match=message):
            gpubp.from_torch(nn.Sequential(nn.Linear(2, 3), *tail))
    with pytest.raises(TypeError, match="Sequential"):
        gpubp.from_torch(nn.Linear(2, 3))


def test_a_missing_library_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "onnx", None)
    with pytest.raises(ImportError, match="pip install onnx"):
        gpubp.to_onnx(small())


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("SGD", {"lr": 0.1, "momentum": 0.9, "nesterov": True}),
        ("SGD", {"lr": 0.1, "momentum": 0.5}),
        ("Adam", {"lr": 0.01, "eps": 1e-3}),
        ("AdamW", {"lr": 0.01, "weight_decay": 0.3}),
        ("RMSprop", {"lr": 0.01, "momentum": 0.5}),
    ],
)
def test_a_whole_run_follows_pytorch_step_by_step(network, torch, name, settings):
    net = with_random_biases(network([5, 9, 7, 3], precision="float64"))
    (x, y), module = make_data(net, 21), gpubp.to_torch(net)[:-1]
    optimizer = getattr(torch.optim, name)(module.parameters(), **settings)
    scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 12)
    options = {"l2": 0.4, "total_rows": 21, "clip_norm": 0.5, "label_smoothing": 0.1, "schedule": gpubp.Cosine(12)}
    for rows in np.split(np.arange(21), [8, 16]) * 4:
        logits = module(torch.tensor(x[rows]).double())
        cost = torch.nn.functional.cross_entropy(logits, torch.tensor(y[rows]), label_smoothing=0.1)
        cost = cost + 0.4 / (2 * 21) * sum(linear.weight.square().sum() for linear in module[::2])
        optimizer.zero_grad()
        cost.backward()
        torch.nn.utils.clip_grad_norm_(module.parameters(), 0.5)
        optimizer.step()
        scheduler.step()
        history = net.fit(x[rows], y[rows], 1, optimizer=getattr(gpubp, name)(**settings), **options)
        assert history.cost == pytest.approx([cost.item()], rel=1e-10)
        assert_close(net.weights, [linear.weight.detach().numpy() for linear in module[::2]], 1e-10)
        assert_close(net.biases, [linear.bias.detach().numpy() for linear in module[::2]], 1e-10)
