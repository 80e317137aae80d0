"""NVIDIA's own compiler accepts every kernel, for old and new cards, and makes of the workloads' what was intended."""

import re
from importlib.resources import files
from unittest.mock import patch

import numpy as np
import pytest
from cuda_layers import Bypass, Peak
from gpus import emulated, tiles_of
from machine_code import Disassembly, compiled, having, nvrtc

import gpubp
from gpubp import Residual, devices, ops
from gpubp_kernels.cuda import choice, translate
from gpubp_kernels.cuda.executor import Executor, PlanChoice, ProgramSpec, Update
from gpubp_kernels.cuda.gpu import Gpu
from gpubp_kernels.cuda.narrow_tiling import narrow_tiling
from gpubp_kernels.cuda.records import read_source, records
from gpubp_kernels.cuda.source import BF16, Kernel
from gpubp_kernels.cuda.work import Limits, Work
from gpubp_kernels.lowering import Goal

# T4, A100, RTX 4090, H100, B200 and RTX 5090.
CARDS = {
    75: Limits(75, 40, 65_536, 16 << 30),
    80: Limits(80, 108, 166_912, 40 << 30),
    89: Limits(89, 128, 101_376, 24 << 30),
    90: Limits(90, 132, 232_448, 80 << 30),
    100: Limits(100, 148, 232_448, 180 << 30),
    120: Limits(120, 170, 101_376, 32 << 30),
}
TRAINING = Goal(backward=True)
# The wide workload has the medium one's kernels, but `head` in place of `tail`.
WORKLOADS = [
    ([784, 256, 128, 10], 128, "float32", "small"),
    ([32, 64, 64, 64, 64, 16], 262_144, "bf16", "narrow"),
    ([784, 1024, 1024, 10], 128, "float32", "general"),
    ([784, 1024, 1024, 10], 1024, "tf32", "library"),
    ([784, 1024, 1024, 10], 1024, "bf16", "library"),
]


def kernels_of(capability, layers, work, precision, plan=None, clip=False, scaled=False, tuned=(), **settings):
    """The plan for some work on that card, and the kernels that it would launch."""
    found, limits = [], CARDS[capability]
    with emulated(**limits._asdict()), patch.object(Gpu, "_compile", lambda gpu, kernel: found.append(kernel) or print):
        state = gpubp.Network(layers, precision=precision, device="cuda", **settings)._engine.state
        name = plan or choice.choose(state.architecture, work, devices.gpu("cuda").limits)
        executor = Executor(state, work, PlanChoice(name, tuned))
        update = Update(gpubp.Adam().rule, clip, None) if work.goal.backward and not work.goal.inputs else None
        executor.program(ProgramSpec((work.capacity,), update=update))
        if executor.plan.keeps_rounded:
            found.append(Kernel("round_parameters", executor.plan.real, executor.plan.operand))
    return name, [
        *found,
        Kernel("stage", executor.plan.real, executor.plan.operand, (translate.constants(SCALED=scaled),)),
    ]


def shared_bytes(kernel, report):
    return kernel.shared + sum(map(int, re.findall(r"(\d+) bytes smem", report)))


FLOAT64 = r"D(ADD|MUL|FMA|SETP|MNMX)|\S*\.F64"
# Outside its loops, an update stores a block's two sums of squares. The other kernels store only packs.
NARROW_STORES = {"gradient": 2, "finish": 2, "forward": 0, "delta": 0, "activate": 0, "hadamard": 0}
ROW_KERNELS = {"row_forward", "row_backward"}
# Costs are summed in float64: a conversion and a sum for each row that a thread has at once, and six over the block.
FLOAT64_INSTRUCTIONS = {"rows": 1, "head": 2 + 6, "tail": 2 + 6, "narrow": 4 * 2 + 6}


def assert_the_tiles_loop(kernel, code):
    """Operands come by `cp.async` where the card has it, and each read of them feeds as much arithmetic as it can."""
    constants = dict(re.findall(r"constexpr auto (\w+) = (\w+);", "".join(kernel.formulas)))
    tile, span, is_async = int(constants["TILE"]), int(constants["SPAN"]), int(constants["STAGES"]) > 2
    if constants["TF32"] == "true":
        opcode, count, reads = r"HMMA\.1688\.F32\.TF32", {16: 4, 128: 32}.get(tile, 16), {16: 8, 128: 12}.get(tile, 8)
    elif constants["BF16"] == "true":
        opcode, count, reads = r"HMMA\.16816\.F32\.BF16", {16: 2, 128: 16}.get(tile, 8), {16: 8, 128: 12}.get(tile, 8)
    else:
        opcode, count, reads = "FFMA", 4 * span * span, 2 * span
    loops = sorted((loop for loop in code.loops if len(having(opcode, loop)) == count), key=len)
    width = "(64|128)" if tile == 16 and opcode != "FFMA" else "128"
    assert having("LDS", loops[0]) == having(rf"LDS\S*\.{width}", loops[0])
    assert len(having("LDS", loops[0])) <= reads
    stage = next(loop for loop in loops if having("BAR", loop))
    fetches = having(r"LDGSTS\S*\.128" if is_async else r"LDG\.\S*128", stage)
    assert having(r"LD(G|GSTS|L)?\b", stage) == fetches
    assert (len(fetches), len(having("BAR", stage)), bool(having("STS", stage))) == (4, 1, not is_async)


def assert_wide_accesses(kernel, code):
    packs = r"STG\S*\.(128|64)" if kernel.name == "finish" and kernel.operand == BF16 else r"STG\S*\.128"
    if kernel.name in NARROW_STORES:
        assert having(r"LDG\S*\.128", code.all)
        assert len(having("STG", code.all)) - len(having(packs, code.all)) <= NARROW_STORES[kernel.name]
        for loop in (loop for loop in code.loops if having(r"LDG\S*\.128", loop)):
            assert having(r"LD(G|GSTS)?\.", loop) == having(r"LDG\S*\.128", loop)
    if kernel.name in ("forward", "delta", "gradient"):
        assert_the_tiles_loop(kernel, code)
    if kernel.name == "rows":
        assert len(having(r"LDG\S*\.128", code.all)) >= 16  # the weights
    if kernel.name == "tail":  # the matmuls' operands, and the delta below
        assert len(having(r"LDG\S*\.128", code.all)) >= 4 + 4 + 4 + 4
        assert len(having(r"STG\S*\.128", code.all)) >= 4
        carrying = min((loop for loop in code.loops if len(having("FFMA", loop)) >= 64), key=len)
        assert having("LD", carrying) == having(r"LD[GS]\S*\.128", carrying)
    if kernel.name == "stage":
        assert having(r"STG\S*\.(128|64)", max(code.loops, key=len))
    if kernel.name == "narrow":
        assert all(having(needed, max(code.loops, key=len)) for needed in ("HMMA", "LDSM", r"LDG?\.\S*128"))


def assert_no_needless_float64(kernel, code):
    if kernel.name == "stage":  # which only narrows rows that come as float64
        assert set(having(FLOAT64, code.all)) <= {"F2F.F32.F64", "DSETP.GEU.AND"}
    elif kernel.name != "reduce_costs":  # which runs once for many steps
        assert len(having(FLOAT64, code.all)) <= FLOAT64_INSTRUCTIONS.get(kernel.name, 0)


@pytest.mark.parametrize("capability", CARDS)
def test_the_workloads_machine_code(capability):
    nvrtc()
    found = {}
    for layers, batch, precision, plan in WORKLOADS:
        if precision != "bf16" or capability >= choice.TENSOR_CORES:
            work = Work(batch, TRAINING, plain_input=True)
            found |= dict.fromkeys(kernels_of(capability, layers, work, precision, plan)[1])
    found |= dict.fromkeys(kernels_of(capability, [64, 64, 10], Work(64, TRAINING), "float32", "library", clip=True)[1])
    assert {*NARROW_STORES, "rows", "head", "tail", "stage"} <= {kernel.name for kernel in found}
    for kernel in found:
        report, _, cubin = compiled(kernel, capability)
        try:
            assert "0 bytes stack frame, 0 bytes spill stores, 0 bytes spill loads" in report
            assert shared_bytes(kernel, report) <= CARDS[capability].shared
            assert_wide_accesses(kernel, code := Disassembly(cubin))
            assert_no_needless_float64(kernel, code)
        except AssertionError as error:
            error.add_note(f"in {kernel.name}, for {kernel.operand}")
            raise


@pytest.mark.parametrize(
    ("capability", "plan", "precision", "width"),
    [(75, "general", "float32", 100), (90, "library", "bf16", 4096), (120, "library", "tf32", 7001)],
)
def test_the_machine_code_of_blocks(capability, plan, precision, width):
    """Rows within a warp, across a block, and too long for its registers; skips; and the gradient by the inputs."""
    nvrtc()
    work, layers = Work(256, Goal(backward=True, given=True, inputs=True)), [32, width, Residual(64), Bypass(64), 10]
    kernels = dict.fromkeys(kernels_of(capability, layers, work, precision, plan, activation="gelu")[1])
    new = [k for k in kernels if k.name in {*ROW_KERNELS, "input_gradient"} or "SKIP = true" in "".join(k.formulas)]
    assert len({kernel.name for kernel in new}) == 5
    for kernel in new:
        report, _, cubin = compiled(kernel, capability)
        code = Disassembly(cubin)
        assert "0 bytes stack frame, 0 bytes spill stores, 0 bytes spill loads" in report, kernel.name
        assert_wide_accesses(kernel, code)
        if kernel.name == "input_gradient":
            assert having(r"LDG\S*\.128", code.all)
            assert having(r"STG?\.\S*128", code.all)
        else:
            assert_no_needless_float64(kernel, code)
        if kernel.name in ROW_KERNELS:
            assert having(r"STG?\.", code.all) == having(r"STG\S*\.128", code.all), kernel.name
            for part in code.loops if width % 4 else [code.all]:  # a load may be split where the row ends inside it
                assert having(r"LDG?\.", part) == having(r"LDG\S*\.128", part), kernel.name
            assert bool(having("BAR", code.all)) == (width > 512)
            assert int(re.search(r"Used (\d+) registers", report)[1]) <= 128  # two blocks to a multiprocessor


@pytest.mark.parametrize(
    ("capability", "precision", "tile"),
    [
        (75, "float32", 128), (80, "float32", 128), (80, "tf32", 64), (80, "bf16", 128), (89, "tf32", 128),
        (89, "bf16", 32), (90, "tf32", 32), (90, "bf16", 64), (100, "bf16", 16), (120, "tf32", 16), (120, "bf16", 64),
    ],
)  # fmt: skip
def test_the_machine_code_of_the_general_tile(capability, precision, tile):
    nvrtc()
    with tiles_of(tile):
        _, kernels = kernels_of(capability, [256, 256, 256], Work(256, TRAINING), precision, "general")
    for kernel in {kernel.name: kernel for kernel in kernels if kernel.name in NARROW_STORES}.values():
        report, _, cubin = compiled(kernel, capability)
        assert "0 bytes stack frame, 0 bytes spill stores, 0 bytes spill loads" in report, kernel.name
        assert_wide_accesses(kernel, code := Disassembly(cubin))
        assert bool(having("LDGSTS", code.all)) == (capability >= 80)
        assert bool(having("HMMA", code.all)) == (precision != "float32")
        if capability >= 80:  # a multiprocessor has 1 KiB more than a block may ask for, and keeps that for each block
            assert 2 * shared_bytes(kernel, report) + 1024 <= CARDS[capability].shared


@pytest.mark.parametrize(
    ("capability", "precision", "width"),
    [(75, "float32", 4096), (80, "float64", 16), (89, "bf16", 32), (90, "bf16", 2048), (120, "bf16", 4096)],
)
def test_the_largest_tails_do_not_spill(capability, precision, width):
    nvrtc()
    _, kernels = kernels_of(capability, [8, width, 16], Work(64, TRAINING), precision, "library", activation="gelu")
    (tail,) = (kernel for kernel in kernels if kernel.name == "tail")
    assert "0 bytes stack frame, 0 bytes spill stores, 0 bytes spill loads" in compiled(tail, capability).report


@pytest.mark.parametrize("capability", [80, 120])
def test_the_update_reads_a_bf16_gradient_four_values_at_a_time(capability):
    nvrtc()
    _, kernels = kernels_of(capability, [64, 32], Work(64, TRAINING), "bf16", "library", tuned=(("bf16 gradient", 1),))
    (finish,) = (kernel for kernel in kernels if kernel.name == "finish")
    report, _, cubin = compiled(finish, capability)
    assert "0 bytes stack frame, 0 bytes spill stores, 0 bytes spill loads" in report
    (updating,) = (loop for loop in Disassembly(cubin).loops if having(r"LDG\S*\.64", loop) and having("STG", loop))
    assert having("(LD|ST)G", updating) == having(r"(LD|ST)G\S*\.(64|128)", updating)


def every_operation(a, y):
    smooth = ops.sin(a) * ops.cos(y) + ops.log1p(ops.exp(a)) / ops.sqrt(1 + y * y) + ops.expm1(ops.tanh(-a))
    return ops.sum(ops.minimum(smooth, 1e300)) + ops.max(abs(a - y) ** 1.5 * ((a > y) & (a != 0) | (y <= 0)))


@pytest.mark.parametrize("capability", [75, 80, 90, 120])
def test_every_family_compiles(capability):
    nvrtc()
    settings = {"activation": "gelu", "cost": gpubp.Cost(every_operation), "clip": True, "scaled": True}
    cases = [("general", "float64"), ("small", "float32"), ("library", "bf16"), ("narrow", "bf16")]
    by_name, layers = {}, [20, 33, 33, 3]
    for plan, precision in cases[: 3 if capability < choice.TENSOR_CORES else 4]:
        _, kernels = kernels_of(capability, layers, Work(64, Goal(True, (0.5, 0.5))), precision, plan, **settings)
        by_name = {kernel.name: kernel for kernel in kernels} | by_name
    to_the_inputs = Work(64, Goal(backward=True, inputs=True))
    _, kernels = kernels_of(capability, [600, Peak(), 3], to_the_inputs, "float64", "general")
    by_name = {kernel.name: kernel for kernel in kernels} | by_name
    if capability >= choice.TENSOR_CORES:
        _, (off_chip, *_) = kernels_of(capability, [130, 9, 3], Work(64, TRAINING), "bf16", "narrow", **settings)
        by_name[off_chip.name] = off_chip
    for kernel in by_name.values():
        report = compiled(kernel, capability).report
        assert set(re.findall(r"warning #(\d+)", report)) <= {"128", "177"}, report  # code that this kernel leaves out
        assert shared_bytes(kernel, report) <= CARDS[capability].shared
    families = {path.name.removesuffix(".cu") for path in (files("gpubp_kernels.cuda") / "csrc").iterdir()}
    lacked = {"narrow", "narrow_off_chip", "round_parameters"} if capability < choice.TENSOR_CORES else set()
    assert set(by_name) == {name for name in families if "." not in name} - lacked


def test_float32_formulas_stay_in_float32_and_no_sum_is_atomic():
    nvrtc()
    _, kernels = kernels_of(90, [20, 33, 3], Work(64, TRAINING), "float32", "general", activation="gelu")
    for kernel in kernels:
        ptx = compiled(kernel, 90).ptx
        assert not re.search(r"\b(atom|red)\.\S*f(32|64)", ptx)
        assert kernel.name not in ("forward", "delta") or ".f64" not in ptx


@pytest.mark.parametrize("real", [np.float32, np.float64])
def test_records_have_the_same_layout_on_the_host(real):
    real, checks = np.dtype(real), []
    for name in re.findall(r"struct (\w+)", read_source("records.cuh")):
        dtype = records(real)[name]
        checks.append(f"static_assert(sizeof({name}) == {dtype.itemsize});")
        checks += [f"static_assert(sizeof({name}::{field}) == {dtype[field].itemsize});" for field in dtype.names]
    assert "Compiling entry function" in compiled(Kernel("reduce_costs", real, real), 90, "\n".join(checks)).report


@pytest.mark.parametrize("capability", CARDS)
def test_tilings_fit_each_card(capability):
    rng, limits = np.random.default_rng(capability), CARDS[capability]
    for _ in range(100):
        layers = (2 ** rng.uniform(1, rng.choice([7, 11]), rng.integers(2, 11))).astype(int).tolist()
        precision = choice.precision_in_use(rng.choice(["float32", "float64", "bf16"]), limits)
        architecture = gpubp.blueprint.Blueprint.checked(layers, "gelu", "quadratic", None, precision, 0).architecture
        work = Work(int(2 ** rng.uniform(0, 18)), Goal(backward=bool(rng.integers(2))))
        for tiling in (
            choice.small_tiling(architecture, work, limits),
            narrow_tiling(architecture, work, limits),
        ):
            assert tiling is None or tiling.shared + 256 <= limits.shared  # block_sum's static 256 bytes
