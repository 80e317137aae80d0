"""Every way in which the CPU engine shares a step, on every vector width, against the array engine in float64."""

import ctypes
import threading

import numpy as np
import pytest
from scipy import sparse
from support import assert_close, assert_same_bits, make_data, rounding, with_random_biases

import gpubp
from gpubp import LayerNorm, Residual
from gpubp.blueprint import Blueprint
from gpubp_kernels.array_engine import ArrayEngine
from gpubp_kernels.contract import Data, Steps
from gpubp_kernels.cpu import host, memory, plan
from gpubp_kernels.cpu.engine import CpuEngine
from gpubp_kernels.cpu.host import Target
from gpubp_kernels.cpu.records import FORWARD, TRAIN
from gpubp_kernels.isolated import isolate

GUARD = 4096
WIDTHS = {"AVX-512": (64, 32), "AVX2": (32, 16), "NEON": (16, 32)}


@pytest.fixture(autouse=True)
def guard_zones(monkeypatch):
    """Surround each of the engine's buffers by bytes that no kernel may write, and that read as NaN."""
    allocate, blocks = memory.allocate, []

    def guarded(shape, dtype=np.uint8):
        size = int(np.prod(shape)) * np.dtype(dtype).itemsize
        blocks.append(block := allocate(size + 2 * GUARD))
        block[:GUARD] = block[-GUARD:] = 0xFF
        return np.ndarray(shape, dtype, block, GUARD)

    monkeypatch.setattr(memory, "allocate", guarded)
    yield
    assert all((block[:GUARD] == 0xFF).all() and (block[-GUARD:] == 0xFF).all() for block in blocks)


def force(monkeypatch, slices, split, chunk):
    def choose(architecture, rows, task, *_):
        if task < FORWARD:
            return plan.Choice(1, "rows", chunk)
        return plan.Choice(min(slices, rows) if split == "rows" else slices, split, min(chunk, rows))

    monkeypatch.setattr(plan, "choose", choose)


def use_width(monkeypatch, name):
    machine = host.target(4).machine
    monkeypatch.setattr(host, "target", lambda item: Target(*WIDTHS[name], item, machine))


def assert_like_array_engine(layers, rows, density=1.0, given=np.asarray, precision="float64", **settings):
    fused = with_random_biases(gpubp.Network(layers, device="cpu", precision=precision))
    plain = gpubp.Network(layers, device="cpu", precision="float64", engine="array")
    plain.set_parameters(fused.parameters)
    x, y = make_data(fused, rows, density=density)
    tolerance = rounding(fused, rows)
    assert_close(fused.predict(given(x)), plain.predict(x), tolerance)
    found, expected = fused.gradients(given(x), y), plain.gradients(x, y)
    assert_close([*found.parameters.values()], [*expected.parameters.values()], tolerance)
    settings = {"epochs": 2, "optimizer": gpubp.SGD(0.05, momentum=0.5), "l2": 0.3} | settings
    assert_close(
        np.array(fused.fit(given(x), y, **settings).cost), np.array(plain.fit(x, y, **settings).cost), tolerance
    )
    assert_close([*fused.parameters.values()], [*plain.parameters.values()], tolerance)


@pytest.mark.parametrize("split", ["rows", "panels", "inputs", "all inputs", "stages"])
@pytest.mark.parametrize(("slices", "chunk"), [(2, 512), (3, 37), (16, 50)])
@pytest.mark.parametrize("clip_norm", [None, 0.1])
def test_every_split(monkeypatch, split, slices, chunk, clip_norm):
    force(monkeypatch, slices, split, chunk)
    assert_like_array_engine([1100, 150, 17, 70, 5], 203, 0.4, batch_size=101, clip_norm=clip_norm, dropout=0.2)


@pytest.mark.parametrize("split", ["rows", "panels", "inputs", "stages"])
@pytest.mark.parametrize(("slices", "chunk"), [(2, 512), (5, 37)])
@pytest.mark.parametrize("clip_norm", [None, 0.1])
def test_row_operations_and_skips_in_every_split(monkeypatch, split, slices, chunk, clip_norm):
    force(monkeypatch, slices, split, chunk)
    layers = [400, 150, Residual(17), Residual(200), 20, Residual(140), LayerNorm(), 5]
    assert_like_array_engine(layers, 203, 0.4, batch_size=101, clip_norm=clip_norm, dropout=0.2)


@pytest.mark.parametrize("split", ["rows", "panels"])
@pytest.mark.parametrize("precision", ["float32", "float64"])
def test_sparse_input_to_a_row_operation(monkeypatch, split, precision):
    force(monkeypatch, 3, split, 37)
    assert_like_array_engine([150, Residual(20), 5], 203, 0.1, sparse.csr_array, precision, batch_size=101)


@pytest.mark.parametrize("split", ["rows", "panels"])
@pytest.mark.parametrize("index", [np.int32, np.int64])
def test_sparse_input_in_every_split(monkeypatch, split, index):
    def listed(x):
        x = sparse.csr_array(x)
        x.indices, x.indptr = x.indices.astype(index), x.indptr.astype(index)
        return x

    force(monkeypatch, 3, split, 37)
    assert_like_array_engine([300, 150, 5], 203, 0.01, listed, batch_size=101)


@pytest.mark.parametrize("width", WIDTHS)
def test_every_vector_width(monkeypatch, width):
    use_width(monkeypatch, width)
    for layers, density in ([67, 130, 33, 3], 1.0), ([200, 100, 129, 40], 0.2):
        assert_like_array_engine(layers, 131, density, precision="float32", batch_size=70)


@pytest.mark.parametrize("width", WIDTHS)
@pytest.mark.parametrize("batch", [1, 2, 3, 5, 11])
def test_few_rows_go_back_through_untransposed_weights(monkeypatch, width, batch):
    use_width(monkeypatch, width)
    layers, calls = [9, 131, 290, 37, 3], []
    assert_like_array_engine(layers, 2 * batch, precision="float32", batch_size=batch)
    net = gpubp.Network(layers, "tanh", device="cpu", threads=1)
    net.gradients(*make_data(net, batch))
    (runner,) = net._engine._runners.values()
    spy = ctypes.CFUNCTYPE(ctypes.c_int64, ctypes.c_int64)(lambda arguments: calls.append(1) or 0)
    runner.memory.plan["dots"] = ctypes.cast(spy, ctypes.c_void_p).value
    net.gradients(*make_data(net, batch))
    assert calls


@pytest.mark.parametrize(("l1", "l2"), [(8 << 10, 64 << 10), (128 << 10, 4 << 20)])
def test_small_and_large_caches(monkeypatch, l1, l2):
    target = host.target(8)._replace(l1=l1, l2=l2)
    monkeypatch.setattr(host, "target", lambda item: target)
    assert_like_array_engine([300, 200, 129, 40], 700, 0.3, batch_size=600)


@pytest.mark.parametrize("seed", range(40))
def test_random_shapes_and_plans(monkeypatch, seed):
    rng = np.random.default_rng(seed)
    layers = np.exp(rng.uniform(np.log(2), np.log(400), rng.integers(2, 6))).astype(int).tolist()
    slices = int(rng.integers(1, 6))
    splits = ["rows", "panels", "inputs", "all inputs"]
    force(monkeypatch, slices, rng.choice(splits), int(rng.integers(1, 700)))
    rows = int(rng.integers(1, 700))
    assert_like_array_engine(
        layers, rows, rng.choice([0.05, 0.4, 1.0]), batch_size=int(rng.integers(rows // 4, rows)) + 1
    )


def test_threads_change_no_bit_of_a_plan(monkeypatch):
    force(monkeypatch, 4, "panels", 64)
    nets = [gpubp.Network([300, 200, 150, 4], device="cpu") for _ in range(2)]
    x, y = make_data(nets[0], 2000, density=0.5)
    nets[0].fit(x, y, epochs=2)
    monkeypatch.setattr("gpubp_kernels.cpu.jobs._WAKE_WORK", np.inf)
    monkeypatch.setattr("gpubp_kernels.cpu.jobs._CLOSE_SECONDS", -1)
    nets[1].fit(x, y, epochs=2)
    assert_same_bits(*nets)


def test_plans_suit_the_step():
    target = Target(64, 32, 4, "x86")

    def shape(*layers):
        return Blueprint.checked(layers, "relu", "quadratic", None, "float32", 0).architecture

    assert plan.useful_threads(shape(4, 8, 3), 16, TRAIN, target.lanes) == 1
    assert plan.useful_threads(shape(784, 2048, 2048, 10), 512, TRAIN, target.lanes) >= 64
    assert plan.choose(shape(500, 700, 100, 600, 10), 4, TRAIN, 2, target, False).split == "all inputs"
    assert plan.choose(shape(32, 64, 64, 16), 4096, TRAIN, 8, target, False).split == "rows"
    assert plan.choose(shape(2048, 2048, 2048, 10), 256, TRAIN, 8, target, False).split != "rows"


class RanksAsThreads:
    """Ranks as threads of this process."""

    def __init__(self, rank, barrier, table):
        self.rank, self.size, self.barrier, self.table = rank, barrier.parties, barrier, table

    def _exchange(self, value):
        self.table[self.rank] = value
        self.barrier.wait()
        values = list(self.table)
        self.barrier.wait()
        return values

    def start_all_reduce(self, values):
        total = sum(self._exchange(values.copy()))
        values[:] = np.nan  # until the wait
        return lambda: np.copyto(values, total)

    def broadcast(self, message):
        return self._exchange(message)[0]


def steps_of(optimizer, count, batch, **settings):
    rule = optimizer.rule
    coefficients = rule.table(np.arange(count) + 1, np.array(optimizer.lr))
    return Steps(rule, coefficients, np.tile([1 / batch, 0.01], (count, 1)), 0, batch, 7, 3, **settings)


def engine_like(net, kind, *arguments):
    made = kind(net._engine.architecture, *arguments)
    made.reset_moments(2)
    made.write(0, net._engine.read(0))
    return made


@pytest.mark.parametrize("clip", [0.0, 0.1])
def test_ranks_on_unlike_machines_end_with_the_same_bits(clip):
    net = with_random_biases(gpubp.Network([150, 200, Residual(30), 4], device="cpu", precision="float64"))
    data = Data(*make_data(net, 2002))  # the last step has 2 rows for 3 ranks
    steps = steps_of(gpubp.Adam(), 3, 1000, dropout=(0.2, 0.0), clip=clip)
    alone = engine_like(net, ArrayEngine)
    expected = alone.train(data, steps)
    own = host.target(8)
    ranks = [engine_like(net, CpuEngine, *given) for given in ((2, own), (1, own._replace(vector_bytes=16)), (3, own))]
    barrier, table, totals = threading.Barrier(3, timeout=120), [None] * 3, {}

    def train(rank):
        totals[rank] = ranks[rank].train(data, steps._replace(group=RanksAsThreads(rank, barrier, table)))

    threads = [threading.Thread(target=train, args=(rank,)) for rank in range(3)]
    for act in threading.Thread.start, threading.Thread.join:
        list(map(act, threads))
    assert totals[0].tolist() == totals[1].tolist() == totals[2].tolist() == pytest.approx(expected, rel=1e-12)
    assert_close(ranks[0].read(0), alone.read(0), 1e-10)
    for other in ranks[1:]:
        assert other.steps == 3
        np.testing.assert_array_equal(other.read(0), ranks[0].read(0))


@pytest.mark.parametrize("layer", range(3))
def test_a_timed_gradient_kernel_updates_its_layer_alone(layer):
    net = gpubp.Network([150, 200, 30, 4], device="cpu", precision="float64")
    data, steps = Data(*make_data(net, 300)), steps_of(gpubp.Adam(), 1, 300)
    timed, trained = engine_like(net, CpuEngine), engine_like(net, CpuEngine)
    isolate(timed, "delta", min(layer, 1), data, steps)(3)
    isolate(timed, "gradient", layer, data, steps)(1)
    trained.train(data, steps)
    split = timed.architecture.split
    expected = [*net.weights[:layer], split(trained.read(0))[0][layer], *net.weights[layer + 1 :]]
    assert_close(split(timed.read(0))[0], expected, 1e-10)


def test_every_float16_is_widened_exactly():
    values = np.arange(1 << 16, dtype=np.uint16).view(np.float16)
    net = gpubp.Network([1, 1], cost="quadratic", device="cpu")
    net.set_parameters([[[1]]], [[0]])
    x = values[np.isfinite(values), None]
    np.testing.assert_array_equal(net.predict(x), x)
    for value in np.inf, -np.inf, np.nan:
        with pytest.raises(ValueError, match="row 0"):
            net.predict(np.full((1, 1), value, np.float16))
