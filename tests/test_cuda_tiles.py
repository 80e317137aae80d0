"""The general tile in each size and precision, and the choice among its sizes."""

from collections import defaultdict

import numpy as np
import pytest
from gpus import on_plan, tiles_of
from support import assert_close
from test_cuda_plans import bf16, needs_tensor_cores

import gpubp
from gpubp_kernels.contract import Data
from gpubp_kernels.cuda import general_tiling
from gpubp_kernels.cuda.executor import PlanChoice
from gpubp_kernels.cuda.general_tiling import Matmuls
from gpubp_kernels.cuda.work import Limits, Work
from gpubp_kernels.lowering import Goal

T4, L4, H100 = Limits(75, 40, 65_536, 16 << 30), Limits(89, 58, 101_376, 24 << 30), Limits(90, 132, 232_448, 80 << 30)


def tf32(values):
    """A tie goes away from zero."""
    return ((np.asarray(values, np.float32).view(np.uint32) + 0x1000) & 0xFFFFE000).view(np.float32).astype(np.float64)


ROUNDED = {"float32": np.float64, "tf32": tf32, "bf16": bf16}


# tf32 and bf16 have the same geometry, so they share out the sizes.
@pytest.mark.parametrize(
    ("precision", "tile"),
    [*(("float32", tile) for tile in (16, 32, 64, 128)), ("bf16", 16), ("tf32", 32), ("bf16", 64), ("tf32", 128)],
)
def test_the_three_matmuls_are_those_of_the_rounded_operands(cuda, monkeypatch, precision, tile):
    """Each result passes the largest tile, and each sum passes the deepest panel."""
    monkeypatch.setattr(general_tiling, "_LONG_SUM", 0)
    rows, n_in, n_out = 133, 131, 147
    if cuda:
        from emulator import Traffic

        cuda.traffic = defaultdict(Traffic)
    net, rng = on_plan("general", [n_in, n_out], cost="quadratic", precision=precision), np.random.default_rng(0)
    needs_tensor_cores(net, precision)
    x, d = (rng.uniform(0, 1, (rows, n)).astype(np.float32) for n in (n_in, n_out))
    with tiles_of(tile):
        z, (flat, by_input) = net.predict(x), net._engine.backward(Data(x, d), True)
    x, d, w = map(ROUNDED[precision], (x, d, net.weights[0]))
    found = [z, by_input, *net.architecture.named(flat).values()]
    assert_close(found, [x @ w.T, d @ w, d.T @ x, d.sum(axis=0)], np.finfo(np.float32).eps * n_out)
    for name in ("forward", "delta", "gradient") if cuda else ():
        assert cuda.traffic[name].wavefronts == cuda.traffic[name].least_wavefronts > 0, name


def test_rounding_to_tf32_keeps_what_is_not_finite(cuda):
    net = on_plan(
        "general", [1, 1, 1], gpubp.Activation(lambda z: 1 / gpubp.ops.sqrt(z)), "quadratic", precision="tf32"
    )
    needs_tensor_cores(net, "tf32")
    net.set_parameters([np.ones((1, 1))] * 2, [np.zeros(1)] * 2)
    outputs = net._engine.forward(Data(np.array([[-1], [0], [4]], np.float32)))[1]
    np.testing.assert_array_equal(outputs[:, 0], [np.nan, np.inf, 0.5])


def test_tensor_cores_take_no_more_memory(machine):
    pool, held, nets = gpubp.devices.gpu("cuda").xp.get_default_memory_pool(), set(), []
    for precision in ("float32", "tf32", "bf16"):
        before = pool.used_bytes()
        nets.append(on_plan("general", [20, 33, 17], precision=precision))
        nets[-1]._engine.selector.made(Work(20, Goal(backward=True)), PlanChoice("general")).plan.prepare()
        held.add(pool.used_bytes() - before)
    assert len(held) == 1


@pytest.mark.parametrize(
    ("limits", "rows", "tile"),
    [(L4, 64, 32), (L4, 128, 32), (L4, 192, 64), (L4, 256, 32), (L4, 896, 128), (H100, 16, 16), (H100, 128, 32)],
)
def test_a_layer_of_1024_fills_its_waves(limits, rows, tile):
    """On 58 multiprocessors, 48 large blocks beat 192 small ones, and 64 lose to 256."""
    assert general_tiling.tile_for(Matmuls([(rows, 1024)], 1024, "float32"), limits) == tile


def test_the_small_workloads_gradient_does_not_leave_an_l4_a_second_wave_of_11_blocks():
    shapes = [(256, 784), (1, 256), (128, 256), (1, 128), (10, 128), (1, 16)]
    assert sum(general_tiling.tiles(*shape, 64) for shape in shapes) == 58 + 11
    assert general_tiling.tile_for(Matmuls(shapes, 128, "float32", moved=6), L4) == 32


@pytest.mark.parametrize(("limits", "stages"), [(T4, 2), (L4, 3), (H100, 4)])
def test_the_stages_leave_room_for_a_second_block(limits, stages):
    assert general_tiling.stages(limits) == stages
