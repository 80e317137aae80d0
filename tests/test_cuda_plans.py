"""Each CUDA plan against the float64 reference, the choice among them, and what their kernels do to memory."""

from collections import defaultdict

import numpy as np
import pytest
import scipy.sparse
from gpus import emulated, on_plan
from reference import ACTIVATIONS, Reference
from support import assert_close, assert_same_bits, make_data, rounding, row_parameters, with_random_biases
from test_mathematics import JOINS
from test_training import OPTIMIZERS

import gpubp
from gpubp import LayerNorm, Residual, ops
from gpubp.blueprint import Blueprint
from gpubp_kernels.contract import Data, Steps
from gpubp_kernels.cuda import choice
from gpubp_kernels.cuda.narrow_tiling import narrow_tiling
from gpubp_kernels.cuda.work import Limits, Work
from gpubp_kernels.isolated import isolate
from gpubp_kernels.lowering import Goal

H100 = Limits(90, 132, 232_448, 80 << 30)
LIBRARY_ROWS = 64
TENSOR_PLANS = [("narrow", "bf16"), ("library", "bf16"), ("library", "tf32"), ("general", "bf16")]
PLANS = [("general", "float32"), ("small", "float32"), ("library", "float32"), *TENSOR_PLANS]


def bf16(values):
    bits = np.asarray(values, np.float32).view(np.uint32)
    return ((bits + 0x7FFF + (bits >> 16 & 1)) & 0xFFFF0000).view(np.float32).astype(np.float64)


class RoundedReference(Reference):
    """It rounds where a bf16 plan's forward pass does, so that both are on the same side of every kink."""

    def __init__(self, net, training):
        super().__init__(net)
        self.library, self.training = net._engine.forced_plan == "library", training

    def forward(self, x):
        a, z = [bf16(x)], []
        for w, b, name in zip(self.weights, self.biases, self.hidden, strict=False):
            product = a[-1] @ bf16(w).T
            if self.library:  # whose products come out in bf16, unless it adds the bias itself
                product, b = (product, bf16(b)) if name == "relu" and self.training else (bf16(product), b)
            z.append(product + b)
            a.append(bf16(ACTIVATIONS[name][0](z[-1])))
        last = Reference.__new__(Reference)
        vars(last).update(weights=[bf16(self.weights[-1])], biases=self.biases[-1:], hidden=[], output=self.output)
        (_, output), (z_last,) = last.forward(a[-1])
        return [*a, output], [*z, z_last]


def tolerance_of(net, rows):
    """With tensor cores, each layer rounds its activations, weights, slopes and deltas, by half a unit each."""
    unit = {"bf16": 2.0**-7, "tf32": 2.0**-10}.get(net.precision)
    return rounding(net, rows) if unit is None else unit * 2 * np.sqrt(len(net.architecture.sizes))


@pytest.fixture
def eager_library(monkeypatch):
    """The library plan is chosen from few rows, which the emulator gets through sooner."""
    monkeypatch.setattr(choice, "_LIBRARY_ROWS", LIBRARY_ROWS)


def needs_tensor_cores(net, precision):
    if net.precision != precision:
        pytest.skip(f"this GPU has no {precision}")


@pytest.mark.parametrize(
    ("layers", "rows", "precision", "plan"),
    [
        ([784, 256, 128, 10], 128, "float32", "small"),
        ([784, 256, 128, 10], 128, "bf16", "small"),
        ([32, 64, 64, 64, 64, 16], 262_144, "bf16", "narrow"),
        ([32, 64, 64, 64, 64, 16], 262_144, "float32", "library"),
        ([128] * 6, 262_144, "bf16", "narrow"),
        ([128, 129, 128], 262_144, "bf16", "library"),
        ([784, 1024, 1024, 10], 1024, "tf32", "library"),
        ([784, 1024, 1024, 10], 256, "float32", "general"),
        ([784, 1024, 1024, 10], 128, "tf32", "general"),
        ([784, 1024, 1024, 10], 128, "bf16", "general"),
        ([1024, 4096, 4096, 4096, 1000], 4096, "bf16", "library"),
        ([1024, 4096, 4096, 4096, 1000], 4096, "float64", "library"),
        ([8] * 101, 32, "float32", "general"),
        ([784, 256, LayerNorm(), 10], 128, "float32", "general"),
        ([32, 64, Residual(64), 16], 262_144, "bf16", "library"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_the_choice_on_an_h100(layers, rows, precision, plan):
    architecture = Blueprint.checked(layers, "relu", "log_likelihood", None, precision, 0).architecture
    assert choice.capacity(architecture, rows, H100.memory // 8) == rows
    assert choice.choose(architecture, Work(rows, Goal(backward=True)), H100) == plan


@pytest.mark.parametrize(
    ("layers", "batch", "precision", "per_step"),
    [
        ([20, 33, 3], 16, "float32", {"rows": 1, "gradient": 1}),
        ([520, 33, 3], 16, "float32", {"forward": 1, "rows": 1, "gradient": 1}),
        ([20, 33, 3], 40, "float32", {"forward": 2, "head": 1, "delta": 1, "gradient": 1}),
        ([20, 33, 3], 1024, "bf16", {"narrow": 1, "finish": 1}),
        ([20, 33, 3], LIBRARY_ROWS, "tf32", {"cublasLtMatmul": 3, "tail": 1, "finish": 2}),
        ([20, 33, 17], LIBRARY_ROWS, "tf32", {"cublasLtMatmul": 5, "head": 1, "hadamard": 2, "finish": 2}),
        (
            [20, 33, Residual(9), 3], 16, "float32",
            {"forward": 4, "row_forward": 1, "head": 1, "delta": 3, "row_backward": 1, "gradient": 1},
        ),
        (
            [20, 33, Residual(9), 3], LIBRARY_ROWS, "bf16",
            {"cublasLtMatmul": 9, "row_forward": 1, "activate": 1, "tail": 1, "hadamard": 4, "row_backward": 1,
             "finish": 4},
        ),
    ],
    ids=["small", "small with a wide input", "general", "narrow", "library", "library with many outputs",
         "general blocks", "library blocks"],
)  # fmt: skip
def test_the_chosen_plan_runs_as_one_reused_graph(machine, eager_library, layers, batch, precision, per_step):
    net = gpubp.Network(layers, precision=precision, device="cuda")
    x, y = make_data(net, 2 * batch)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("gpubp.training.loop._RUN_SECONDS", 1e9)
        patch.setattr("gpubp.training.diagnosis.is_due", lambda *steps: False)  # which would predict
        for _ in range(3):  # a step at a time, then both launched, then both captured
            net.fit(x, y, 1, batch)
        machine.launches.clear()
        made, launched = machine.graphs_made, machine.graphs_launched
        net.fit(x, y, 1, batch, gpubp.Adam(0.1))
    assert (machine.graphs_made, machine.graphs_launched) == (made, launched + 1)
    assert machine.launches == {name: 2 * count for name, count in per_step.items()} | {"stage": 2, "reduce_costs": 1}


@pytest.mark.parametrize("case", range(len(JOINS)), ids=[f"{cost}-{output}" for cost, output in JOINS])
@pytest.mark.parametrize("plan", ["narrow", "library"])
def test_every_formula_in_bf16_on_random_shapes(cuda, plan, case):
    rng = np.random.default_rng(case)
    names = np.roll(list(ACTIVATIONS), -case)[: case % 3 + 1].tolist()
    layers = [int(rng.integers(1, 50)), *rng.integers(8, 50, len(names)).tolist(), int(rng.integers(2, 35))]
    net = with_random_biases(on_plan(plan, layers, names, *JOINS[case], precision="bf16"))
    needs_tensor_cores(net, "bf16")
    net.set_parameters([w / max(1, np.abs(w).max() * np.sqrt(w.shape[1])) for w in net.weights], net.biases)
    x, y = make_data(net, int(rng.integers(1, 300)), case)
    reference, found, tolerance = RoundedReference(net, True), net.gradients(x, y, 0.3), tolerance_of(net, len(x))
    cost, weights, biases = reference.gradients(x, y, 0.3 / len(x))
    assert_close([found.cost, *found.weights, *found.biases], [cost, *weights, *biases], tolerance)
    if case % 4 == 0:
        assert_close(net.predict(x), RoundedReference(net, False).predict(x), tolerance)


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize("plan", ["general", "small", "library"])
def test_random_networks_train_as_the_reference(cuda, plan, seed):
    rng = np.random.default_rng([seed, len(plan)])
    layers = [int(2 ** rng.uniform(0, 7.2)) + (i > 0) for i in range(rng.integers(2, 6))]
    names, (cost, output) = rng.choice(list(ACTIVATIONS)[:-2], len(layers) - 2).tolist(), JOINS[rng.integers(8)]
    rows, optimizer = int(rng.integers(1, 60)), OPTIMIZERS[rng.integers(len(OPTIMIZERS))]
    capacity = int(rng.choice([0, 7]))  # which takes a batch in chunks
    net = with_random_biases(on_plan(plan, layers, names, cost, output, precision="float64", capacity=capacity))
    x, y = make_data(net, rows, seed)
    settings = {"epochs": 2, "batch_size": int(rng.integers(rows // 4, rows)) + 1, "optimizer": optimizer, "l2": 0.1}
    settings |= {"clip_norm": [None, 0.5][seed % 2], "sample_weight": [None, rng.random(rows)][seed // 2]}
    reference = Reference(net)
    assert_close(net.fit(x, y, shuffle=False, **settings).cost, reference.fit(x, y, **settings), 1e-9)
    assert_close(net.weights + net.biases, reference.weights + reference.biases, 1e-9)
    assert_close(net.predict(x), reference.predict(x), 1e-9)
    assert net.plan == plan


def whole_numbers(net, rows):
    """Weights and rows so small and sparse that every activation and delta is exact in bf16."""
    rng = np.random.default_rng(0)
    weights = [rng.integers(-1, 2, w.shape) * (rng.random(w.shape) < 3 / w.shape[1]) for w in net.weights]
    net.set_parameters(weights, [rng.integers(-1, 2, b.shape) for b in net.biases])
    for name, p in row_parameters(net).items():
        net.set_parameters({name: p.round() + rng.choice([-1, 1], p.shape) * (rng.random(p.shape) < 3 / p.size)})
    return (rng.integers(-2, 3, (rows, n)).astype(np.float32) for n in (net.layers[0], net.layers[-1]))


def assert_exact_gradient(net, rows):
    x, y = whole_numbers(net, rows)
    cost, weights, biases = Reference(net).gradients(x, y, share=np.ones(rows))
    found_cost, flat = net._engine.gradient(Data(x, y), 1.0)
    assert found_cost == cost
    found_weights, found_biases = net._engine.architecture.split(flat)
    assert_close(found_weights + found_biases, weights + biases, 0)


@pytest.mark.parametrize(("plan", "precision"), TENSOR_PLANS)
def test_tensor_cores_are_exact_on_whole_numbers(cuda, plan, precision):
    net = on_plan(plan, [19, 70, 33, 17], cost="quadratic", precision=precision)
    needs_tensor_cores(net, precision)
    assert_exact_gradient(net, 700)


@pytest.mark.parametrize(("shared", "tile"), [(232_448, (8, 2)), (166_912, (8, 1)), (101_376, (4, 1))])
def test_each_cards_tiling_of_the_narrow_workload_is_exact(shared, tile):
    with emulated(shared=shared, multiprocessors=1):
        net = on_plan("narrow", [32, 64, 64, 64, 64, 16], cost="quadratic", precision="bf16")
        limits = gpubp.devices.gpu("cuda").limits
        assert narrow_tiling(net._engine.architecture, Work(512, Goal(backward=True)), limits)[:2] == tile
        assert_exact_gradient(net, 300)


@pytest.mark.parametrize(("plan", "precision"), PLANS)
def test_every_option_of_a_step_at_once(cuda, plan, precision):
    """Dropout, clipping, weights, a penalty, scaling, a user's formulas and chunks, against the array engine."""
    layers, mish = [21, 40, 18, 5], gpubp.Activation(lambda z: z * ops.tanh(ops.softplus(z)))
    cost = gpubp.Cost(lambda a, y: ops.log1p(ops.sum((a - y) ** 2)))
    net = with_random_biases(on_plan(plan, layers, [mish, "tanh"], cost, precision=precision, capacity=32))
    needs_tensor_cores(net, precision)
    twin = with_random_biases(gpubp.Network(layers, [mish, "tanh"], cost, None, "cpu", "float64", "array"))
    rng, before = np.random.default_rng(0), twin.weights + twin.biases
    x, y = rng.integers(0, 256, (90, 21), np.uint8), rng.normal(size=(90, 5))
    settings = {"dropout": [0.3, 0.1], "clip_norm": 0.5, "sample_weight": rng.random(90), "l2": 0.5}
    changes = []
    for each in (net, twin):
        each.scaling = np.full(21, 128), np.full(21, 1 / 128)
        costs = each.fit(x, y, 2, 50, gpubp.SGD(0.3, 0.5), **settings).cost
        changes.append(
            [np.array(costs), *(new - old for new, old in zip(each.weights + each.biases, before, strict=True))]
        )
    assert_close(*changes, max(tolerance_of(net, 180), 1e-5))  # a float32 weight rounds a small change


@pytest.mark.parametrize("precision", ["bf16", "tf32"])
def test_blocks_on_tensor_cores_pass_their_check_and_follow_float64(cuda, eager_library, precision):
    shape = [21, Residual(18), 40, Residual(33), LayerNorm(), 5], "tanh", "quadratic"
    net = with_random_biases(gpubp.Network(*shape, device="cuda", precision=precision))
    needs_tensor_cores(net, precision)
    twin, results = gpubp.Network(*shape, device="cpu", precision="float64", engine="array"), []
    twin.set_parameters(before := net.parameters)
    x, y = make_data(net, LIBRARY_ROWS)
    for each in (net, twin):
        flat, by_input = each._engine.backward(Data(x, y.astype(each.architecture.dtype)), True)
        outputs = each.predict(x)
        each.fit(x, y, 1, None, gpubp.SGD(0.5), dropout=0.2)
        results.append([outputs, flat, by_input, *(p - before[name] for name, p in each.parameters.items())])
    assert (net.plan, net.precision) == ("library", precision)
    assert_close(*results, tolerance_of(net, LIBRARY_ROWS))


def test_the_narrow_plan_takes_a_given_gradient_and_goes_on_to_the_inputs(cuda):
    net = gpubp.Network([19, 33, 17], cost="huber", precision="bf16", device="cuda")
    needs_tensor_cores(net, "bf16")
    data, twin = Data(*whole_numbers(net, 1024)), gpubp.Network(net.layers, cost="huber", device="cpu", engine="array")
    twin.set_parameters(net.parameters)
    for inputs in (False, True):
        assert_close(*(list(each._engine.backward(data, inputs)[: 1 + inputs]) for each in (net, twin)), 0)
        assert net.plan == "narrow"


@pytest.mark.parametrize("plan", ["narrow", "library"])
def test_every_form_of_the_same_rows_gives_the_same_bits_in_bf16(cuda, plan):
    nets = [on_plan(plan, [20, 33, 3], precision="bf16") for _ in range(4)]
    needs_tensor_cores(nets[0], "bf16")
    x, y = make_data(nets[0], 70, density=0.5)
    x = x.astype(np.float16)
    for net, form in zip(
        nets, [x.astype(np.float32), x.astype(np.float32), x, scipy.sparse.csr_array(x.astype("f4"))], strict=True
    ):
        net.fit(form, y, 2, 32)
        assert_same_bits(net, nets[0])
    x = x.astype(np.float32)
    x[66, 19] = np.inf
    with pytest.raises(ValueError, match="row 66, column 19"):
        nets[0].predict(x)


@pytest.mark.parametrize(("plan", "precision"), TENSOR_PLANS)
def test_tensor_cores_learn_as_float32_does(cuda, plan, precision):
    x = np.random.default_rng(0).uniform(-1, 1, (256, 20)).astype(np.float32)
    y = (x[:, 0] * x[:, 1] > 0) + (x[:, 2] > 0.5).astype(int)
    net, twin = (
        on_plan(plan, [20, 33, 3], precision=precision),
        gpubp.Network([20, 33, 3], device="cpu", engine="array"),
    )
    found, expected = (each.fit(x, y, 15, 128, gpubp.Adam(0.03)).cost for each in (net, twin))
    assert expected[-1] < expected[0] / 4
    assert found == pytest.approx(expected, rel=0.05)
    assert net.weights[0].dtype == np.float32
    assert (bf16(net.weights[0]) != net.weights[0]).mean() > 0.9  # the master weights keep all their digits


def test_the_rounded_weights_follow_every_change(cuda):
    net = on_plan("library", [20, 33, 3], precision="bf16")
    needs_tensor_cores(net, "bf16")
    x, y = make_data(net, 32)

    def train_on(plan):
        net._engine.forced_plan = plan
        net.fit(x, y, 1, len(plan), gpubp.SGD(0.5))
        net._engine.forced_plan = "library"

    for change in (lambda: train_on("library"), lambda: train_on("general"), lambda: with_random_biases(net, 5)):
        net.predict(x)
        change()
        assert_close(net.predict(x), RoundedReference(net, False).predict(x), tolerance_of(net, 1))


@pytest.mark.parametrize("plan", ["narrow", "library"])
def test_divergence_in_bf16_leaves_finite_weights(cuda, plan):
    net = on_plan(plan, [19, 70, 33, 17], cost="quadratic", precision="bf16")
    needs_tensor_cores(net, "bf16")
    with pytest.raises(gpubp.DivergenceError):
        net.fit(*make_data(net, 32), 20, 8, gpubp.SGD(1e3))
    assert all(np.isfinite(w).all() for w in net.weights)


def test_without_an_algorithm_for_the_epilogue_our_kernel_activates(machine):
    machine.cublaslt.refuses = lambda problem: problem.epilogue
    assert_exact_gradient(on_plan("library", [19, 70, 33, 17], cost="quadratic", precision="bf16"), 20)
    assert machine.launches["activate"] == 2


@pytest.mark.parametrize(
    ("plan", "precision", "dtype"), [("small", "float32", np.uint8), ("narrow", "bf16", np.float32)]
)
def test_rows_past_two_billion_values(cuda, plan, precision, dtype):
    net, twin = (on_plan(plan, [32, 4], precision=precision) for _ in range(2))
    needs_tensor_cores(net, precision)
    cupy, rows = gpubp.devices.gpu("cuda").xp, (1 << 26) + 8
    try:
        x, y = cupy.empty((rows, 32), dtype), cupy.empty(rows, np.int64)
    except MemoryError:
        pytest.skip("there is not the memory")
    last = np.random.default_rng(0).integers(0, 4, (8, 32))
    x[-8:], y[-8:] = cupy.asarray(last), cupy.asarray(last[:, 0])
    rule = gpubp.SGD().rule
    steps = Steps(rule, rule.table(np.ones(1), np.array(0.1)), np.array([[1 / 8, 0]]), rows - 8, 8, 0, None)
    assert net._engine.train(Data(x, y), steps) == twin._engine.train(Data(x[-8:], y[-8:]), steps._replace(start=0))
    assert_same_bits(net, twin)


def test_a_hundred_layers(cuda):
    net = with_random_biases(gpubp.Network([3] * 101, "tanh", device="cuda", precision="float64"))
    (x, y), reference, settings = make_data(net, 4), Reference(net), {"epochs": 2, "batch_size": 4, "l2": 0.1}
    expected = reference.fit(x, y, optimizer=gpubp.SGD(0.1), **settings)
    assert_close(net.fit(x, y, optimizer=gpubp.SGD(0.1), **settings).cost, expected, 1e-12)
    assert_close(net.weights, reference.weights, 1e-12)


def test_every_float16_value_is_widened_exactly(cuda):
    x = np.arange(1 << 16, dtype=np.uint16).view(np.float16)
    x = x[np.isfinite(x)].reshape(-1, 32)
    net = on_plan("library", [32, 32], cost="quadratic")
    net.set_parameters([np.eye(32)], [np.zeros(32)])
    np.testing.assert_array_equal(net.predict(x), x)


@pytest.mark.parametrize("precision", ["tf32", "bf16"])
def test_a_card_without_the_format_says_what_it_uses(eager_library, precision):
    with emulated(capability=75, shared=65_536):
        net = gpubp.Network([20, 33, 3], precision=precision, device="cuda")
        assert "precision='float32'" in repr(net)
        x, _ = make_data(net, LIBRARY_ROWS)
        assert_close(net.predict(x), Reference(net).predict(x), rounding(net, 1))
        assert net.plan == "library"


@pytest.mark.parametrize(("plan", "layer"), [("delta", 0), ("gradient", 1)])
@pytest.mark.parametrize("rows", [40, LIBRARY_ROWS])
def test_one_product_can_be_repeated_for_timing(machine, eager_library, plan, layer, rows):
    net, rule = gpubp.Network([20, 33, 3], device="cuda"), gpubp.SGD().rule
    before, (x, y) = net.weights, make_data(net, rows)
    steps = Steps(rule, rule.table(np.ones(1), np.array(0.1)), np.array([[1 / rows, 0]]), 0, rows, 0, None)
    repeat = isolate(net._engine, plan, layer, net._engine.place(Data(x, y)), steps)
    gradient = Reference(net).gradients(x, y)[1][1]
    machine.launches.clear()
    repeat(3)
    library = ["cublasLtMatmul", "hadamard" if plan == "delta" else "finish"]
    assert machine.launches == dict.fromkeys([plan] if rows == 40 else library, 3)
    assert_close(net.weights, [before[0], before[1] - 0.3 * gradient * (plan == "gradient")], 1e-5)


@pytest.mark.parametrize(
    ("plan", "precision", "layers", "rows", "multiprocessors"),
    [
        ("small", "float32", [784, 256, 128, 10], 16, 132),
        ("general", "float32", [128, 128, 128, 16], 64, 1),
        ("general", "float32", [128, 128, 128, 16], 64, 8),
        ("narrow", "bf16", [32, 64, 64, 64, 64, 16], 2048, 1),
        ("library", "bf16", [256, 256, 256, 256], 64, 4),
        ("library", "bf16", [256, 1024, 10], 64, 4),
        ("library", "bf16", [256, Residual(256), 1024, LayerNorm(), 256], 16, 4),
    ],
)
def test_no_bank_conflicts_and_no_wasted_sectors(plan, precision, layers, rows, multiprocessors):
    with emulated(multiprocessors=multiprocessors) as machine:
        from emulator import Traffic

        net, machine.traffic = on_plan(plan, layers, precision=precision), defaultdict(Traffic)
        net.fit(*make_data(net, rows), 1, rows)
    del machine.traffic["reduce_costs"]  # which runs once for many steps
    for name, traffic in machine.traffic.items():
        assert traffic.wavefronts == traffic.least_wavefronts, name
        # Shuffled labels cannot fill their sectors, and under the narrow plan they are most of what `stage` moves.
        assert traffic.bytes_moved <= 1.05 * traffic.bytes_used or (plan, name) == ("narrow", "stage"), name
