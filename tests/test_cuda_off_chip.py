"""The narrow plan on networks that do not fit on chip. tests/kernel_cases.py has its exact cases."""

from collections import defaultdict

import pytest
import test_cuda_plans as plans
from gpus import emulated, on_plan
from machine_code import Disassembly, compiled, having, nvrtc
from support import assert_close, assert_same_bits, make_data
from test_cuda_nvrtc import CARDS, FLOAT64, TRAINING, kernels_of, shared_bytes
from test_cuda_selection import plant
from test_mathematics import JOINS

import gpubp
from gpubp import devices, ops
from gpubp.blueprint import Blueprint
from gpubp_kernels.cuda import choice, narrow_tiling, self_check
from gpubp_kernels.cuda.off_chip_tiling import rows_per_launch
from gpubp_kernels.cuda.plans import PLANS
from gpubp_kernels.cuda.plans.base import Settings
from gpubp_kernels.cuda.work import Limits, Work
from gpubp_kernels.lowering import Goal

LIMITS = {
    "A100": CARDS[80],
    "L4": Limits(89, 58, 101_376, 24 << 30),
    "RTX 3060": Limits(86, 28, 101_376, 12 << 30),
    "H100": CARDS[90],
}
NARROW_128, MANY_INPUTS = [32, 128, 128, 128, 128, 3], [130, 9, 3]


def architecture_of(layers, activation="relu"):
    return Blueprint.checked(layers, activation, "quadratic", None, "bf16", 0).architecture


@pytest.fixture
def nothing_fits(monkeypatch):
    monkeypatch.setattr(narrow_tiling, "_NARROW_WIDTH", 0)


@pytest.fixture
def eager(monkeypatch):
    """The narrow plan is chosen from few rows, which the emulator gets through sooner."""
    monkeypatch.setattr(choice, "_NARROW_ROWS", 64)


@pytest.mark.parametrize("card", LIMITS)
def test_which_networks_get_the_narrow_plan(card):
    def plan(layers, activation="relu", rows=65_536, goal=TRAINING):
        return choice.choose(architecture_of(layers, activation), Work(rows, goal), LIMITS[card])

    for goal in (Goal(), TRAINING, Goal(backward=True, given=True, inputs=True)):
        for layers in NARROW_128, [32, *[80] * 4, 3], [129, 64, 3], [32, *[64] * 5, 16], [128] * 17, [10_000, 128, 3]:
            assert plan(layers, goal=goal) == "narrow"
        assert plan([32, 64, 64, 64, 64, 16], "gelu", goal=goal) == "narrow"
    assert plan([784, 128, 10], rows=1024) == "narrow"
    assert "narrow" not in (plan([10_000, 128, 3], rows=1024), plan([32, 129, 3]), plan([128] * 18))


@pytest.mark.parametrize("case", range(len(JOINS)), ids=[f"{cost}-{output}" for cost, output in JOINS])
def test_every_formula(cuda, nothing_fits, case):
    plans.test_every_formula_in_bf16_on_random_shapes(cuda, "narrow", case)
    assert not cuda or set(cuda.launches) & {"narrow", "narrow_off_chip"} == {"narrow_off_chip"}


def test_every_option_of_a_step_at_once(cuda, nothing_fits):
    plans.test_every_option_of_a_step_at_once(cuda, "narrow", "bf16")


def test_divergence_leaves_finite_weights(cuda, nothing_fits):
    plans.test_divergence_in_bf16_leaves_finite_weights(cuda, "narrow")


def test_sixteen_layers_are_exact(cuda):
    net = on_plan("narrow", [5] * 17, cost="quadratic", precision="bf16")
    plans.needs_tensor_cores(net, "bf16")
    plans.assert_exact_gradient(net, 20)


def test_a_slope_that_is_infinite_at_0_does_not_reach_the_biases(cuda):
    shape = MANY_INPUTS, gpubp.Activation(lambda z: ops.sqrt(z + 100)), "quadratic"
    net, twin = on_plan("narrow", *shape, precision="bf16"), gpubp.Network(*shape, device="cpu", engine="array")
    plans.needs_tensor_cores(net, "bf16")
    x, y = make_data(net, 5)
    assert_close(net.gradients(x, y).biases, twin.gradients(x, y).biases, plans.tolerance_of(net, 5))


def test_it_is_checked_once_for_each_library_and_repeats_its_bits(machine, eager, monkeypatch):
    checked, fault, nets = [], self_check.fault, []
    monkeypatch.setattr(self_check, "fault", lambda executor, *rest: checked.append(1) or fault(executor, *rest))
    for version, checks in [(1, 1), (1, 1), (2, 2)]:
        devices.forget()
        devices.gpu("cuda").library_version = version
        nets.append(net := gpubp.Network(MANY_INPUTS, precision="bf16", device="cuda"))
        net.fit(*make_data(net, 150), 2, 140)
        assert (net.plan, len(checked)) == ("narrow", checks)
        assert_same_bits(net, nets[0])


def test_wrong_results_step_down(machine, eager, monkeypatch):
    plant(monkeypatch, "narrow_off_chip.cu", "unit] = sum;", "unit] = 0.8f * sum;")
    net = gpubp.Network(MANY_INPUTS, precision="bf16", device="cuda")
    with pytest.warns(gpubp.FallbackWarning, match="narrow plan.*bias"):
        net.fit(*make_data(net, 64), 1, 64)
    assert net.plan != "narrow"


def test_a_height_that_cublaslt_refuses_steps_down_before_any_step(machine, eager, monkeypatch):
    monkeypatch.setattr(self_check, "fault", lambda *_: None)
    machine.cublaslt.refuses = lambda problem: problem.k == 7
    net = gpubp.Network(MANY_INPUTS, precision="bf16", device="cuda")
    with pytest.warns(gpubp.FallbackWarning, match=r"narrow plan.*no bf16 matmul of \(7, "):
        net.fit(*make_data(net, 64 + 7), 1, 64)
    assert (net.plan, net.steps) == ("general", 2)


@pytest.mark.parametrize(("shared", "layers"), [(80_000, [192, 80, 128, 16]), (232_448, [144, 48, 32])])
def test_launches_bank_conflicts_and_sectors(shared, layers):
    with emulated(multiprocessors=1, shared=shared) as machine:
        from emulator import Traffic

        net, machine.traffic = on_plan("narrow", layers, precision="bf16"), defaultdict(Traffic)
        net.fit(*make_data(net, 256), 1, 256)
    traffic, launches = machine.traffic["narrow_off_chip"], machine.launches
    assert (launches["narrow_off_chip"], launches["cublasLtMatmul"], launches["finish"]) == (1, len(layers) - 1, 1)
    assert traffic.wavefronts == traffic.least_wavefronts
    assert traffic.bytes_moved <= 1.05 * traffic.bytes_used


@pytest.mark.parametrize("card", LIMITS)
@pytest.mark.parametrize(("activation", "by_autograd"), [("relu", 4 + 2), ("gelu", 2 * 4 + 1)])
def test_the_buffers_are_no_larger_than_autograds(card, activation, by_autograd):
    """At the top hidden layer's backward step, that holds so many arrays of (rows, 128) in bf16."""
    rows, limits = 65_536, LIMITS[card]
    with emulated(**limits._asdict()):
        state = gpubp.Network(NARROW_128, activation, precision="bf16", device="cuda")._engine.state
        plan = PLANS["narrow"](state, Work(rows, TRAINING), Settings())
        held = {array.data.ptr: array.nbytes for array in plan._buffers.values()}
    assert sum(held.values()) <= 2 * rows * (by_autograd * 128 + 16)
    assert 2 * rows_per_launch(state.architecture, plan.work, limits) > rows  # so two slices are enough


@pytest.mark.parametrize(
    ("capability", "layers", "activation", "goal"),
    [
        (80, NARROW_128, "relu", TRAINING),
        (90, NARROW_128, "relu", TRAINING),
        (89, [32, 64, 64, 64, 64, 16], "gelu", TRAINING),
        (120, [784, 128, 80, 10], "relu", Goal(backward=True, dropout=(0.1, 0.1), inputs=True)),
    ],
)
def test_the_machine_code(capability, layers, activation, goal):
    nvrtc()
    _, (kernel, *_) = kernels_of(capability, layers, Work(65_536, goal), "bf16", activation=activation)
    report, _, cubin = compiled(kernel, capability)
    code = Disassembly(cubin)
    tile = max(code.loops, key=len)
    assert kernel.name == "narrow_off_chip"
    assert "0 bytes stack frame, 0 bytes spill stores, 0 bytes spill loads" in report
    assert shared_bytes(kernel, report) <= CARDS[capability].shared
    assert all(having(needed, tile) for needed in (r"HMMA\S*BF16", "LDSM", r"LDGSTS\S*128", r"STG\S*128"))
    assert having(r"STG|LDGSTS", tile) == having(r"(STG|LDGSTS)\S*128", tile)
    assert len(having(FLOAT64, code.all)) <= 2 * 2 + 6 + 1  # as on chip, and the sum with earlier slices' costs
