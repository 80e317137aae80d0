"""The emulator runs an asm statement as its text and constraints say, and refuses what it does not know."""

import sys
from collections import defaultdict

import numpy as np
import pytest
from gpus import emulated

import gpubp


def run(body, *arrays):
    """Run one warp of a kernel whose parameters are the float32 arrays x and y. Returns what y then holds."""
    cupy = gpubp.devices.gpu("cuda").xp
    x, y = (cupy.asarray(np.asarray(array, np.float32)) for array in arrays)
    code = f'extern "C" __global__ void probe(const float* x, float* y) {{ const int t = threadIdx.x; {body} }}'
    cupy.RawKernel(code, "probe")((1,), (32,), (x, y))
    return y.get()


def test_operands_go_where_the_text_puts_them(cuda):
    body = """
        alignas(16) __shared__ double staged[32][2];
        float a, b, c, d;
        unsigned long long low, high;
        const unsigned own = __cvta_generic_to_shared(staged[t]), other = __cvta_generic_to_shared(staged[31 - t]);
        asm volatile("ld.global.v4.f32 {%3, %2, %1, %0}, [%4];"
                     : "=f"(a), "=f"(b), "=f"(c), "=f"(d) : "l"(__cvta_generic_to_global(x + 4 * t)));
        asm volatile("st.shared.v2.f32 [%0], {%1, %2};\\n\\t"
                     "st.shared.v2.b32 [%0 + 8], {%4, %3};" ::"r"(own), "f"(a), "f"(b), "f"(c), "f"(d) : "memory");
        __syncthreads();
        asm volatile("ld.shared.v2.b64 {%0, %1}, [%2];" : "=l"(low), "=l"(high) : "r"(other) : "memory");
        asm volatile("st.v2.b64 [%0], {%2, %1};" ::"l"(y + 4 * t), "l"(low), "l"(high) : "memory");
    """
    x = np.arange(128).reshape(32, 4)
    np.testing.assert_array_equal(run(body, x, 0 * x), x[::-1, [0, 1, 3, 2]])


NEWER = """
    #if __CUDA_ARCH__ >= 800
    unsigned pair;
    asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(x[t]), "f"(x[t + 1]));
    y[t] = __uint_as_float(pair);
    asm("max.NaN.f32 %0, %1, %2;" : "=f"(y[32 + t]) : "f"(x[t]), "f"(x[t + 1]));
    #endif
    asm("max.f32 %0, %0, %1;" : "+f"(y[64 + t]) : "f"(x[t]));
"""


def test_rounding_and_maxima_and_the_architecture(cuda):
    x = np.resize([1 + 2**-8, 1 + 3 * 2**-8, np.nan, -2, -1 - 2**-8 - 2**-20], 33)
    y = run(NEWER, x, np.zeros((3, 32)))
    np.testing.assert_array_equal(y[2], np.fmax(x[:32], 0).astype(np.float32))
    if gpubp.devices.gpu("cuda").limits.capability >= 80:
        halves = np.resize([0x3F80, 0x3F82, 0x7FFF, 0xC000, 0xBF81], 33)  # a tie goes to the even neighbour
        np.testing.assert_array_equal(y[0].view(np.uint32), halves[:-1] << 16 | halves[1:])
        np.testing.assert_array_equal(y[1], np.maximum(x[:-1], x[1:]).astype(np.float32))


def test_an_older_card_compiles_its_own_branch_and_lacks_the_newer_instructions():
    with emulated(capability=75):
        np.testing.assert_array_equal(run(NEWER, np.ones(33), np.zeros((3, 32)))[:, 0], [0, 0, 1])
        with pytest.raises(AssertionError, match=r"cvt.rn.bf16x2.f32 needs sm_80"):
            run(NEWER.replace("800", "750"), np.ones(33), np.zeros((3, 32)))


def store(opcode="st.global.v4.f32", operands="[%0], {%1, %1, %1, %1};", address='"l"(y + 4 * t)'):
    return f'asm volatile("{opcode} {operands}" ::{address}, "f"(1.0f) : "memory");'


MISTAKES = {
    "st.global.v3.f32 is not an instruction": store("st.global.v3.f32"),
    "st.global.wide.v4.f32 is not an instruction": store("st.global.wide.v4.f32"),
    "at most 16 bytes": store("st.global.v4.f64"),
    "is not 2 registers": store("st.global.v2.f32"),
    "%1 is a .f32 register, where .u32": store("st.global.v4.u32"),
    "%1 is a .f32 register, where .f64": store("st.global.f64", "[%0], %1;"),
    "%2 is not one of": store("st.global.f32", "[%0], %2;"),
    "too many operands": store("st.global.f32", "[%0], %1, %1;"),
    "semicolon": store("st.global.f32", "[%0], %1"),
    "%1 is written, but is not an output": store("ld.global.f32", "%1, [%0];"),
    "the constraint m": store(address='"m"(*y)'),
    "%0 is a .b32 register": store(address='"r"(t)'),
    "misaligned": store(address='"l"(y + 4 * t + 2)'),
    "out of bounds": store(address='"l"(y + 4 * t + 4)'),
    "race in global memory": store(address='"l"(y)'),
    "not device memory": store(address='"l"(staged + 4 * t)'),
    "not an address in shared memory": store("st.shared.v4.f32", address='"l"(staged + 4 * t)'),
    "race in shared memory": store("st.shared.v4.f32", address='"l"(__cvta_generic_to_shared(staged))'),
}


@pytest.mark.parametrize("complaint", MISTAKES)
def test_a_wrong_statement_is_refused(machine, complaint):
    cases = "".join(f"if (*x == {i}) {statement}" for i, statement in enumerate(MISTAKES.values()))  # one compilation
    with pytest.raises(AssertionError, match=complaint):
        run(f"alignas(16) __shared__ float staged[128]; {cases}", [list(MISTAKES).index(complaint)], np.zeros(128))


COPY = """
    alignas(16) __shared__ float staged[2][128];
    for (int i = 0; i < 2; ++i)
        asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2; cp.async.commit_group;"
                     ::"r"(unsigned(__cvta_generic_to_shared(staged[i] + 4 * t))),
                       "l"(__cvta_generic_to_global(x + 4 * t)), "r"(t % 2 ? 0 : 16) : "memory");
    asm volatile("cp.async.wait_group %0;" ::"n"(1) : "memory");
    __syncthreads();
    y[t] = staged[0][127 - 4 * t];
    asm volatile("cp.async.wait_group 0;" ::: "memory");
"""


def test_a_copy_lands_when_its_group_is_waited_for(cuda):
    if gpubp.devices.gpu("cuda").limits.capability < 80:
        pytest.skip("this GPU has no cp.async")
    x = np.arange(128)
    np.testing.assert_array_equal(run(COPY, x, np.ones(32)), x[::-4] * (np.arange(32) % 2))


@pytest.mark.parametrize(
    ("right", "wrong", "complaint"),
    [
        ("= staged[0]", "= staged[1]", "has not been written"),
        ("__syncthreads();", "", "has not been written|race in shared memory"),
        ("wait_group 0", "wait_group 1", "without waiting for a copy"),
    ],
)
def test_a_copy_that_may_not_have_landed_is_refused(machine, right, wrong, complaint):
    with pytest.raises(AssertionError, match=complaint):
        run(COPY.replace(right, wrong), np.zeros(128), np.zeros(32))


def test_an_operand_must_have_its_constraints_type(machine):
    with pytest.raises(sys.modules["cupy"].cuda.compiler.CompileException, match="does not match its constraint"):
        run('asm volatile("st.global.b32 [%0], %1;" ::"l"(y), "r"(1.0f));', [0], [0])


def test_the_traffic_of_wide_stores_is_counted(machine):
    shared = store("st.shared.v4.f32", address='"l"(__cvta_generic_to_shared(staged + 8 * t))')
    machine.traffic = defaultdict(sys.modules["emulator"].Traffic)
    run("alignas(16) __shared__ float staged[256];" + shared + store(address='"l"(y + 8 * t)'), [0], np.zeros(256))
    counts = machine.traffic["probe"]
    assert (counts.wavefronts, counts.least_wavefronts, counts.bytes_moved, counts.bytes_used) == (8, 4, 1024, 512)
