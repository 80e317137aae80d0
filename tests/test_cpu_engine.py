"""What is particular to the CPU engine: its compile cache, its threads, its instruction sets and its zero skipping."""

import copy
import gc
import os
import pickle
import re
import signal
import subprocess
import sys
import threading
import time
import tracemalloc
import weakref
from functools import partial
from types import SimpleNamespace

import llvmlite.binding as llvm
import numpy as np
import pytest
from llvmlite import ir
from scipy import sparse
from support import assert_same_bits, make_data
from systems import WINDOWS

import gpubp
from gpubp.training import loop
from gpubp_kernels.cpu import compiler, epilogues, gather, head, host, processor, rowwise, sparse_tiles, tiles
from gpubp_kernels.cpu.host import Target
from gpubp_kernels.cpu.records import FORWARD
from gpubp_kernels.cpu.staffing import Staffing
from gpubp_kernels.cpu.vector import LONG

# The compile cache


def answer(k, number):
    return k.constant(number)


@pytest.fixture
def compile_afresh(monkeypatch, tmp_path):
    """Runs a small kernel as a new process would. Returns its result, and whether it had to be compiled."""
    monkeypatch.setattr("numba.config.CACHE_DIR", str(tmp_path / "cache"))
    compile_, compiled = compiler._compile, []
    monkeypatch.setattr(compiler, "_compile", lambda *arguments: compiled.append(1) or compile_(*arguments))

    def run(number):
        monkeypatch.setattr(compiler, "_loaded", {})
        compiled.clear()
        return compiler.as_function(compiler.kernel(answer, host.target(4), number))(0), bool(compiled)

    return run


def test_a_kernel_is_compiled_once(compile_afresh):
    assert [compile_afresh(number) for number in (1, 1, 2)] == [(1, True), (1, False), (2, True)]


@pytest.mark.parametrize("damage", [lambda old: b"", lambda old: old[:-9], lambda old: old[:99] + b"x" + old[100:]])
def test_a_damaged_entry_is_replaced(compile_afresh, damage):
    compile_afresh(3)
    (entry,) = compiler.cache_directory().iterdir()
    entry.write_bytes(damage(entry.read_bytes()))
    assert [compile_afresh(3) for _ in range(2)] == [(3, True), (3, False)]


def test_another_kernels_entry_is_not_run(compile_afresh):
    compile_afresh(4), compile_afresh(5)
    first, second = compiler.cache_directory().iterdir()
    contents = first.read_bytes(), second.read_bytes()
    second.write_bytes(contents[0]), first.write_bytes(contents[1])
    assert [compile_afresh(number) for number in (4, 5)] == [(4, True), (5, True)]


def test_new_source_or_another_processor_compiles_again(compile_afresh, monkeypatch):
    compile_afresh(6)
    monkeypatch.setattr(compiler, "_toolchain", lambda: "changed")
    assert compile_afresh(6) == (6, True)


def test_a_cache_that_cannot_be_written_is_done_without(compile_afresh, tmp_path):
    (tmp_path / "cache").write_text("a file where the folder should be")
    assert [compile_afresh(7) for _ in range(2)] == [(7, True), (7, True)]


def test_an_edited_formula_runs_its_new_code():
    for slope in 2.0, 3.0:
        net = gpubp.Network([1, 1, 1], gpubp.Activation(lambda z: slope * z), "quadratic", device="cpu")  # noqa: B023
        net.set_parameters([[[1]], [[1]]], [[0], [0]])
        assert net.predict([[1.0]]) == slope


@pytest.mark.filterwarnings("ignore::gpubp.TrainingWarning")
def test_new_layer_sizes_compile_nothing(monkeypatch):
    def use(layers, batch):
        net = gpubp.Network(layers, device="cpu")
        x, y = make_data(net, 2000)
        net.fit(x, y, epochs=1, batch_size=batch, validation=(x, y))
        return net.predict(x)

    use([200, 300, 10], 100)
    known = set(compiler._loaded)
    use([7, 33, 1000, 5, 70], 13)
    assert set(compiler._loaded) == known


def test_the_first_compile_is_announced_and_is_not_counted_as_training(tmp_path, monkeypatch, caplog):
    def slowly(*entry):
        time.sleep(0.5)
        return loaded, loaded.symbol

    gpubp.train(data := (np.eye(8), np.arange(8) % 2), holdout=0, epochs=1, device="cpu", verbose=False)
    (key,) = (key for key in compiler._loaded if key.rpartition("_")[0] == "run")
    loaded = SimpleNamespace(symbol=compiler._loaded[key], get_pointer_to_function=lambda address: address)
    monkeypatch.setattr(compiler, "_loaded", {name: at for name, at in compiler._loaded.items() if name != key})
    monkeypatch.setattr(compiler, "cache_directory", lambda: tmp_path)
    monkeypatch.setattr(compiler, "_compile", slowly)
    monkeypatch.setitem(sys.modules, "gpubp_kernels.cpu.step", SimpleNamespace(run=None))
    compiler.numba_function.cache_clear()
    caplog.clear()
    seconds = gpubp.train(data, holdout=0, epochs=1, device="cpu", verbose=False).report.seconds
    assert [message.partition(".")[0] for message in caplog.messages] == ["gpubp: compiling kernels for this CPU"]
    assert seconds["training"] < 0.5 <= seconds["compiling"]


def test_processes_may_compile_at_once(tmp_path):
    code = "from gpubp_kernels.cpu import compiler, host, tiles; compiler.kernel(tiles.add, host.target(4))"
    environment = os.environ | {"NUMBA_CACHE_DIR": str(tmp_path), "PYTHONPATH": os.pathsep.join(sys.path)}
    children = [subprocess.Popen([sys.executable, "-c", code], env=environment) for _ in range(2)]
    assert [child.wait() for child in children] == [0, 0]
    (entry,) = (tmp_path / "gpubp").iterdir()
    assert pickle.loads(entry.read_bytes()[32:])


# Instruction sets

# On Windows llvmlite makes every target an ELF one, whose assembly does not have Apple's syntax.
APPLE_FMA = r"fmla\s+v\d+\.2d" if WINDOWS else r"fmla\.2d"
MACHINES = {
    "NEON": ("aarch64-unknown-linux-gnu", "neoverse-n1", Target(16, 32, 4, "arm"), r"fmla\s+v\d+\.4s"),
    "NEON float64": ("arm64-apple-darwin", "apple-m1", Target(16, 32, 8, "arm"), APPLE_FMA),
    "AVX2": ("x86_64-unknown-linux-gnu", "haswell", Target(32, 16, 4, "x86"), r"vfmadd\d+ps.*ymm"),
}


@pytest.mark.parametrize("machine", MACHINES)
def test_kernels_compile_for_other_processors(machine):
    triple, cpu, target, fma = MACHINES[machine]
    llvm.initialize_all_targets(), llvm.initialize_all_asmprinters()
    architecture = gpubp.Network([2, gpubp.Residual(2), 2], "gelu", device="cpu")._engine.architecture
    unit, norm = architecture.hidden[0].dropped, architecture.operations[0].formula
    kernels = {
        **dict.fromkeys(
            (
                tiles.dense,
                sparse_tiles.sparse,
                sparse_tiles.listed,
                tiles.count,
                tiles.transpose,
                tiles.dots,
                tiles.add,
            ),
            (),
        ),
        **dict.fromkeys((gather.shuffle, epilogues.measure, processor.set_mode, processor.relax), ()),
        gather.gather: (2, True),
        epilogues.activate: (unit, True, True),
        epilogues.hadamard: (unit,),
        epilogues.update: (gpubp.Adam().rule,),
        head.output: (architecture.head.output,),
        rowwise.row_forward: (norm,),
        rowwise.row_backward: (norm, unit, True),
        rowwise.input_gradient: (),
        head.cost: (architecture.head, True, True),
    }
    compiling = llvm.Target.from_triple(triple).create_target_machine(cpu=cpu, opt=2)
    for write, settings in kernels.items():
        module = ir.Module()
        module.triple = triple
        function = ir.Function(module, ir.FunctionType(LONG, [LONG]), "kernel")
        builder = ir.IRBuilder(function.append_basic_block())
        builder.ret(compiler.write_body(builder, function.args[0], write, target, settings))
        parsed, passes = llvm.parse_assembly(str(module)), llvm.create_new_module_pass_manager()
        passes.add_sroa_pass()
        passes.run(parsed, llvm.create_pass_builder(compiling, llvm.create_pipeline_tuning_options()))
        assembly = compiling.emit_assembly(parsed)
        assert "kernel:" in assembly
        assert write not in (tiles.dense, sparse_tiles.sparse) or re.search(fma, assembly)


def test_denormals_are_flushed_inside_a_call_only():
    net = gpubp.Network([1, 1], cost="quadratic", device="cpu")
    net.set_parameters([[[1e-20]]], [[0]])
    assert net.predict(np.float32([[1e-20]])) == 0
    assert np.float32(1e-20) * np.float32(1e-20) > 0


# Threads


@pytest.mark.parametrize(("setting", "most"), [("1", 1), ("1,4", 1), ("", None), ("0", None), ("many", None)])
def test_omp_num_threads_limits_the_threads(monkeypatch, setting, most):
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)
    cores = host.available_threads()
    monkeypatch.setenv("OMP_NUM_THREADS", setting)
    assert host.available_threads() == (most or cores)


@pytest.mark.parametrize("threads", [1, 2, 64])
def test_any_number_of_threads_learns_the_same(threads):
    nets = [gpubp.Network([300, 400, 200, 5], device="cpu", precision="float64", threads=n) for n in (threads, 3)]
    x, y = make_data(nets[0], 600, density=0.3)
    found, expected = (net.fit(x, y, epochs=2, batch_size=256).cost for net in nets)
    assert found == pytest.approx(expected, rel=1e-11)
    assert max(kind[1].slices for kind in nets[0]._engine._runners) == threads


def test_a_prepared_predictor_outlives_the_engines_hold_on_its_runner():
    net = gpubp.Network([5, 9, 3], device="cpu")
    x, y = make_data(net, 8)
    net.fit(x, y, 1), net.predict(x[:1])
    (runner,) = (weakref.ref(runner) for kind, runner in net._engine._runners.items() if kind[0] == FORWARD)
    net._engine._runners.clear()
    gc.collect()
    assert runner() is not None
    assert net.predict(x[1:2]) == pytest.approx(net.predict(x)[1:2], rel=1e-5)


def share_alone(staffing, together, alone, seconds):
    """Of so much work, in jobs that take so many seconds each way."""
    spent = {False: 0.0, True: 0.0}
    while sum(spent.values()) < seconds:
        spent[staffing.alone] += (job := alone if staffing.alone else together)
        staffing.note(job, 1000)
    return spent[True] / sum(spent.values())


@pytest.mark.parametrize("job", [1e-5, 0.02])
def test_short_steps_take_the_threads_that_the_clock_prefers(job):
    staffing = Staffing()
    for together, least, most in (0.6, 0, 0.03), (1.6, 0.85, 1), (0.6, 0, 0.15):
        assert least <= share_alone(staffing, together * job, job, max(500 * job, 1)) <= most


def test_a_thread_may_train_after_the_main_one_has_ended():
    code = """if True:
        import threading, gpubp, numpy as np
        def train():
            threading.main_thread().join()
            print(len(net.fit(x, y, epochs=1).cost))
        net, x, y = gpubp.Network([200, 300, 10], device="cpu", threads=2), np.eye(200), np.arange(200) % 10
        net.fit(x, y, epochs=1)
        threading.Thread(target=train).start()
    """
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    assert subprocess.run([sys.executable, "-c", code], env=environment, capture_output=True, text=True).stdout == "1\n"


def test_the_length_of_runs_changes_no_bit(network, monkeypatch):
    nets, costs = [network([8, 16, 3]) for _ in range(2)], []
    x, y = make_data(nets[0], 200)
    for net, seconds in zip(nets, (1e9, 0.0), strict=True):
        monkeypatch.setattr(loop, "_RUN_SECONDS", seconds)
        costs.append(net.fit(x, y, epochs=3, batch_size=16, l2=0.1).cost)
    assert costs[0] == costs[1]
    assert_same_bits(*nets)


@pytest.mark.parametrize("threads", [1, 2])
@pytest.mark.parametrize("call", ["fit", "gradients"])
def test_ctrl_c_gives_up_a_long_step(threads, call):
    """The step would take minutes."""
    net = gpubp.Network([2, 3000, 3000, 2], "tanh", device="cpu", threads=threads)
    x, y = make_data(net, 1_000_000)
    use = partial(net.fit, epochs=1, batch_size=None) if call == "fit" else net.gradients
    use(x[:2000], y[:2000])
    before = copy.deepcopy(net)
    threading.Timer(0.5, signal.raise_signal, [signal.SIGINT]).start()
    with pytest.raises(KeyboardInterrupt):
        use(x, y)
    assert net.steps == before.steps
    for each in net, before:
        each.fit(x[:2000], y[:2000], epochs=1, batch_size=None)
    assert_same_bits(net, before)


# Zeros


@pytest.mark.parametrize("given", [np.asarray, sparse.csr_array])
def test_skipping_zeros_hides_no_divergence(given):
    """The cost is finite. The first layer's deltas overflow, and every input that they would multiply is 0."""
    net = gpubp.Network([128, 128, 1], cost="quadratic", device="cpu")
    net.set_parameters([np.zeros((128, 128)), np.full((1, 128), 1e30)], [np.full(128, 1e-20), [0]])
    before = net.biases[0]
    with pytest.raises(gpubp.DivergenceError):
        net.fit(given(np.zeros((64, 128), np.float32)), np.zeros(64), epochs=1, optimizer=gpubp.SGD(1e-50))
    np.testing.assert_array_equal(net.biases[0], before)


def test_sparse_input_is_never_made_dense():
    columns = np.random.default_rng(0).integers(100_000, size=200_000)
    x = sparse.csr_array((np.full(200_000, 0.5, np.float32), (np.arange(200_000) // 10, columns)), (20_000, 100_000))
    y = np.arange(20_000) % 2
    net = gpubp.Network([100_000, 16, 2], device="cpu")
    net.fit(x[:512], y[:512], epochs=1, batch_size=512)
    tracemalloc.start()
    try:
        net.fit(x, y, epochs=1, batch_size=512)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < 512 * 100_000 * 4 / 4  # a quarter of one dense batch


@pytest.mark.parametrize("n_out", [3, 40])
@pytest.mark.parametrize("cost", ["log_likelihood", "hinge"])
def test_accuracy_takes_the_first_of_equal_outputs(n_out, cost):
    rng = np.random.default_rng(0)
    x, y, weight = rng.integers(0, 3, (500, n_out)), rng.integers(0, 3, 500), rng.random(500)
    net = gpubp.Network([n_out, n_out], cost=cost, device="cpu", precision="float64")
    net.set_parameters([np.eye(n_out)], [np.zeros(n_out)])
    expected = np.average(x.argmax(axis=1) == y, weights=weight)
    assert net.evaluate(x, y, sample_weight=weight).accuracy == pytest.approx(expected, rel=1e-12)
