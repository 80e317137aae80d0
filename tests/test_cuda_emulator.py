"""Where there is no GPU the emulator is the only proof, so it must catch what would go wrong on one."""

import ctypes
import importlib
import inspect
import re
import sys
from collections import defaultdict

import numpy as np
import pytest
from gpus import emulated, on_plan
from processes import lacking
from support import make_data

from gpubp_kernels.cuda import cublaslt, source

# The emulator's error is an AssertionError, so that no `except RuntimeError` in gpubp can swallow it.


@pytest.fixture
def cupy(machine):
    return sys.modules["cupy"]


@pytest.mark.parametrize(
    ("file", "right", "wrong", "complaint"),
    [
        ("tile.cuh", "__syncthreads();  // this stage is whole", "//", "shared memory"),
        ("tile.cuh", "__syncthreads();  // the panels, or", "//", "race in shared memory"),
        ("tile.cuh", "row < rows &&", "row <= rows &&", "out of bounds"),
        ("forward.cu", "load(layer.b + column)", "load(layer.b + column + 1)", "misaligned"),
        ("head.cuh", "batch.costs[blockIdx.x]", "batch.costs[0]", "race in global memory"),
        ("head.cu", "first < batch.rows;", "first + threadIdx.x / lanes < batch.rows;", "only some lanes"),
    ],
    ids=["barrier before reading", "barrier before writing", "index", "alignment", "two blocks", "shuffle"],
)
def test_a_fault_planted_in_a_kernel_is_caught(machine, monkeypatch, file, right, wrong, complaint):
    read = source.read_source
    assert right in read(file)
    monkeypatch.setattr(
        source, "read_source", lambda name: read(name).replace(right, wrong) if name == file else read(name)
    )
    net = on_plan("general", [5, 3], capacity=67)
    with pytest.raises(AssertionError, match=complaint):
        net.predict(make_data(net, 67)[0])


SCALE = 'extern "C" __global__ void scale(float* x, float by, int n) { if (threadIdx.x < n) x[threadIdx.x] *= by; }'


def test_arguments_must_have_their_parameters_types(cupy):
    scale, x, two, n = cupy.RawKernel(SCALE, "scale"), cupy.ones(4, np.float32), np.float32(2), np.int32(4)
    scale((1,), (32,), (x, two, n))
    assert x.tolist() == [2] * 4
    with pytest.raises(AssertionError, match="parameter 1 of scale is f4, but is given f8"):
        scale((1,), (32,), (x, 2.0, n))
    with pytest.raises(AssertionError, match="parameter 2 of scale is i4, but is given i8"):
        scale((1,), (32,), (x, two, 4))
    with pytest.raises(AssertionError, match="has 3 parameters"):
        scale((1,), (32,), (x, two))
    with pytest.raises(TypeError, match="size one"):
        scale((1,), (32,), (np.ones(4, np.float32), two, n))
    with pytest.raises(AssertionError, match="more shared memory"):
        scale((1,), (32,), (x, two, n), shared_mem=50_000)


def test_a_graph_freezes_its_arguments_and_keeps_no_memory_alive(cupy):
    scale, x, by = cupy.RawKernel(SCALE, "scale"), cupy.ones(4, np.float32), np.array(2, np.float32)
    scale.compile()
    with pytest.raises(RuntimeError, match="default"):
        cupy.cuda.get_current_stream().begin_capture()
    stream = cupy.cuda.Stream(non_blocking=True)
    stream.begin_capture()
    scale((1,), (32,), (x, by, np.int32(4)), stream=stream)
    with stream, pytest.raises(AssertionError, match="during capture"):
        x @ x
    graph = stream.end_capture()
    by[...] = 5
    assert x.tolist() == [1] * 4
    graph.launch()
    assert x.tolist() == [2] * 4
    del x
    with pytest.raises(AssertionError, match="not device memory"):
        graph.launch()


def test_a_side_stream_must_rejoin_its_capture(cupy):
    x, stream, side = cupy.ones(4), cupy.cuda.Stream(non_blocking=True), cupy.cuda.Stream(non_blocking=True)
    stream.begin_capture()
    side.wait_event(stream.record())
    x.data.memset_async(0, x.nbytes, side)
    with pytest.raises(RuntimeError, match="Unjoined"):
        stream.end_capture()


def test_device_memory_is_not_host_memory(cupy):
    x = cupy.empty(3, np.float32)
    assert np.isnan(x.get()).all()
    for mix in (np.asarray, lambda x: x + np.ones(3), lambda x: x.set(np.ones(3))):
        with pytest.raises(TypeError):
            mix(x)


def parameters(function):
    """The names of a function's parameters. CuPy's compiled ones give theirs in the docstring."""
    if found := re.match(r"[\w.]+\((.*)\)", function.__doc__ or ""):
        listed = re.sub(r"\([^()]*\)|\[[^\[\]]*\]", "", found[1])
        return {re.split("[=:]", part)[0].split()[-1].lstrip("*") for part in listed.split(",") if part.strip()} - {
            "self"
        }
    return set(inspect.signature(function).parameters) - {"self"}


def test_the_stand_in_offers_nothing_that_cupy_lacks():
    try:
        real = importlib.import_module("cupy")
    except ImportError:
        lacking("CuPy")
    with emulated():
        fake = sys.modules["cupy"]
    pairs = [(fake, real), (fake.cuda, real.cuda), (fake.cuda.runtime, real.cuda.runtime)]
    pairs += [(fake.ndarray, real.ndarray), (fake.RawKernel, real.RawKernel), (fake.cuda.memory, real.cuda.memory)]
    pairs += [(getattr(fake.cuda, name), getattr(real.cuda, name)) for name in ("Device", "Event", "Graph", "Stream")]
    pairs += [(sys.modules["emulator.arrays"].MemoryPointer, real.cuda.MemoryPointer)]
    pairs += [(fake.get_default_memory_pool, real.cuda.MemoryPool), (fake.cuda.MemoryHook, real.cuda.MemoryHook)]
    compared = 0
    for ours, theirs in pairs:
        for name, member in vars(ours).items():
            if name.startswith("_") or name == "lane":
                continue
            assert hasattr(theirs, name), (theirs, name)
            if inspect.isfunction(member) and member.__name__ != "<lambda>":
                assert parameters(member) <= parameters(getattr(theirs, name)), (theirs, name)
                compared += 1
    assert compared > 20


def test_the_real_cublaslt_takes_our_descriptors():
    """Its descriptors work without a GPU. The library is too large to ask of every machine that runs the tests."""
    try:
        library = cublaslt.load()
    except Exception as error:
        pytest.skip(f"cuBLASLt is not installed: {type(error).__name__}")
    for name, types in cublaslt.SIGNATURES.items():
        getattr(library, f"cublasLt{name}").argtypes = types
    for kind, arguments, attributes in [
        (
            "MatmulDesc",
            (77, 0),
            {3: ctypes.c_int(1), 4: ctypes.c_int(1), 7: ctypes.c_uint32(6), 8: ctypes.c_void_p(256)},
        ),
        ("MatrixLayout", (14, 32, 5, 32), {}),
        ("MatmulPreference", (), {1: ctypes.c_uint64(1 << 25), 3: ctypes.c_uint32(2)}),
    ]:
        made = ctypes.c_void_p()
        assert getattr(library, f"cublasLt{kind}Create")(ctypes.byref(made), *arguments) == 0
        for attribute, value in attributes.items():
            configure = getattr(library, f"cublasLt{kind}SetAttribute")
            assert configure(made, attribute, ctypes.byref(value), ctypes.sizeof(value)) == 0
        assert getattr(library, f"cublasLt{kind}Destroy")(made) == 0
    assert ctypes.sizeof(cublaslt.Heuristic) == 96


def test_bank_conflicts_and_wasted_sectors_are_counted(machine, cupy):
    code = """extern "C" __global__ void apart(float* x) {
        __shared__ float column[32][32];
        column[threadIdx.x][0] = 1;
        __syncthreads();
        x[8 * threadIdx.x] = column[0][0];
    }"""
    machine.traffic = defaultdict(sys.modules["emulator"].Traffic)
    cupy.RawKernel(code, "apart")((1,), (32,), (cupy.empty(256, np.float32),))
    counts = machine.traffic["apart"]
    assert (counts.wavefronts, counts.least_wavefronts, counts.bytes_moved, counts.bytes_used) == (33, 2, 1024, 128)
