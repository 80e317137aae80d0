"""The parts of the backward pass that only `autotune` may hand to cuBLASLt."""

import numpy as np
import pytest
from cuda_layers import Bypass
from gpus import on_plan, with_settings
from reference import Reference
from support import assert_close, assert_same_bits, make_data, with_random_biases
from test_cuda_plans import bf16, needs_tensor_cores, tolerance_of, whole_numbers

import gpubp
from gpubp_kernels.contract import Data
from gpubp_kernels.cuda import choice, tuning
from gpubp_kernels.cuda.executor import PlanChoice

RELU_BIAS, RELU_AUX_BIAS, DRELU, DRELU_BGRAD, BGRADB = 6, 134, 136, 152, 512
SLOPE, SLOPE_AND_SUMS = {"delta epilogue": 1}, {"delta epilogue": 2}
SUMS, ROUNDED = {"gradient epilogue": 1}, {"bf16 gradient": 1}
LAYERS, ALL = [19, 140, 33, 17], SLOPE_AND_SUMS | SUMS | ROUNDED


def epilogues_used(machine):
    return {problem.epilogue for problem, _ in machine.cublaslt.used} - {0}


@pytest.mark.parametrize(
    ("precision", "settings", "epilogues", "hadamards", "rounded_biases"),
    [
        ("bf16", {}, {RELU_BIAS}, 3, []),
        ("bf16", SLOPE, {RELU_AUX_BIAS, DRELU}, 3, []),
        ("bf16", SLOPE_AND_SUMS, {RELU_AUX_BIAS, DRELU_BGRAD}, 1, [0, 1]),
        ("bf16", SUMS, {RELU_BIAS, BGRADB}, 2, []),
        ("bf16", SLOPE | SUMS, {RELU_AUX_BIAS, DRELU, BGRADB}, 0, []),
        ("bf16", ROUNDED, {RELU_BIAS}, 3, []),
        ("bf16", ALL, {RELU_AUX_BIAS, DRELU_BGRAD, BGRADB}, 0, [0, 1, 2]),
        ("bf16", ALL | {"epilogue": 0}, {BGRADB}, 2, [2]),
        ("tf32", ALL, {RELU_AUX_BIAS, DRELU_BGRAD, BGRADB}, 0, []),
    ],
)
def test_a_step_is_exact_but_for_one_rounding_of_what_cublaslt_gives_in_bf16(
    cuda, precision, settings, epilogues, hadamards, rounded_biases
):
    net, rows = on_plan("library", LAYERS, cost="quadratic", precision=precision), 256
    needs_tensor_cores(net, precision)
    x, y = whole_numbers(net, rows)
    before, (_, weights, biases) = net.weights + net.biases, Reference(net).gradients(x, y)
    assert any((bf16(g) != g).any() for g in weights)
    weights = [bf16(g) if precision == "bf16" and "bf16 gradient" in settings else g for g in weights]
    biases = [bf16(g) if layer in rounded_biases else g for layer, g in enumerate(biases)]
    with with_settings(settings):
        net.fit(x, y, 1, rows, gpubp.SGD(1))
    assert_close([old - new for old, new in zip(before, net.weights + net.biases, strict=True)], weights + biases, 0)
    if cuda:
        assert (epilogues_used(cuda), cuda.launches["hadamard"]) == (epilogues, hadamards)


def test_a_stored_gradient_is_summed_over_chunks_in_float32(cuda):
    net = on_plan("library", LAYERS, cost="quadratic", precision="bf16", capacity=100)
    needs_tensor_cores(net, "bf16")
    x, y = whole_numbers(net, 250)
    _, weights, biases = Reference(net).gradients(x, y, share=np.ones(250))
    with with_settings(SLOPE | SUMS | ROUNDED):
        found = net.architecture.split(net._engine.gradient(Data(x, y), 1.0)[1])
    assert_close(found[0] + found[1], weights + biases, 0)


def test_only_the_layers_that_suit_an_epilogue_get_it(cuda):
    """Beside a tail, a skip, dropout and another activation."""
    shape = [21, 40, 18, 70, Bypass(9), 20, 24, 5], ["relu", "tanh", *["relu"] * 4], "quadratic"
    nets, changes = [with_random_biases(on_plan("library", *shape, precision="tf32")) for _ in range(2)], []
    needs_tensor_cores(nets[0], "tf32")
    for net, settings in zip(nets, [{}, ALL], strict=True):
        before = net.parameters
        with with_settings(settings):
            net.fit(*make_data(net, 30), 1, None, gpubp.SGD(0.5), dropout=[0, 0, 0, 0, 0.3, 0])
        changes.append([p - before[name] for name, p in net.parameters.items()])
    assert_close(*changes, tolerance_of(nets[0], 30))
    if cuda:
        assert {problem.m for problem, _ in cuda.cublaslt.used if problem.epilogue == DRELU_BGRAD} == {48, 16}


@pytest.mark.parametrize("refused", [RELU_AUX_BIAS, DRELU_BGRAD, BGRADB])
def test_a_batch_without_an_algorithm_for_an_extra_does_without_them(machine, refused):
    machine.cublaslt.refuses = lambda problem: problem.epilogue == refused
    nets = [on_plan("library", LAYERS, precision="bf16") for _ in range(2)]
    for net, settings in zip(nets, [{}, ALL], strict=True):
        with with_settings(settings):
            net.fit(*make_data(net, 20), 1, 16)
    assert_same_bits(*nets)


def autotuned(monkeypatch):
    """A network that has only the library plan to choose from."""
    monkeypatch.setattr(choice, "eligible", lambda *_: ["library"])
    return gpubp.Network([19, 40, 33, 17], precision="bf16", device="cuda", autotune=True)


def tuned_to(monkeypatch, settings):
    monkeypatch.setattr(tuning, "fastest", lambda *_: PlanChoice("library", tuple(settings.items())))
    net = autotuned(monkeypatch)
    needs_tensor_cores(net, "bf16")
    return net


def test_the_extras_pass_their_check_and_repeat_bit_for_bit(cuda, monkeypatch):
    nets = [tuned_to(monkeypatch, ALL) for _ in range(2)]
    for net in nets:
        net.fit(*make_data(net, 21), 3, 16)
        assert net.plan == "library"
    assert_same_bits(*nets)


def test_a_library_whose_epilogue_differs_from_its_manual_is_used_without_it(machine, monkeypatch):
    monkeypatch.setattr(np, "unpackbits", lambda *bits, unpack=np.unpackbits, **how: 1 - unpack(*bits, **how))
    net = tuned_to(monkeypatch, SLOPE)
    with pytest.warns(gpubp.FallbackWarning, match="library plan failed its check"):
        net.fit(*make_data(net, 16), 1)
    assert [chosen for _, chosen in net._engine.selector.executors] == [PlanChoice("library")]


def test_timing_tries_each_extra_and_keeps_those_that_gain(machine, monkeypatch):
    def seconds(stopwatch, chosen):
        if not chosen.settings:
            timed(stopwatch, chosen)  # which finds its other settings
        return 1 - 0.1 * len(ALL.items() & set(chosen.settings))

    timed = tuning._Stopwatch.seconds
    monkeypatch.setattr(tuning, "seconds_each", lambda run: run(1) or 1.0)
    monkeypatch.setattr(tuning._Stopwatch, "seconds", seconds)
    net = autotuned(monkeypatch)
    net.fit(*make_data(net, 16), 1)
    assert [chosen for _, chosen in net._engine.selector.executors] == [PlanChoice("library", tuple(ALL.items()))]
