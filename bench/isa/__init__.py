"""Holding every library to AVX2 on a machine that has AVX-512. This is imported before any of them."""

import argparse
import ctypes
import os
import platform
import subprocess
import sys
import tempfile
from collections.abc import Mapping
from functools import cache
from pathlib import Path

TITLES = {"avx2": "AVX2", "avx512": "AVX-512", "neon": "NEON", "other": "Other vectors"}
_MARK = "GPUBP_BENCH_ISA"
_SETTINGS = {
    _MARK: "avx2",
    "NUMBA_CPU_NAME": "haswell",
    "NUMBA_CPU_FEATURES": "+avx,+avx2,+bmi,+bmi2,+f16c,+fma,+lzcnt,+popcnt",
    "NPY_DISABLE_CPU_FEATURES": "X86_V4 AVX512_ICL AVX512_SPR",
    "OPENBLAS_CORETYPE": "Haswell",
    "ATEN_CPU_CAPABILITY": "avx2",  # Inductor takes its vector length from this too
    "TORCHINDUCTOR_CPP_MARCH": "haswell",
    "ONEDNN_MAX_CPU_ISA": "AVX2",
    "MKL_ENABLE_INSTRUCTIONS": "AVX2",
}
# These add to what the user has set: (separator, addition). The C library's copies would use AVX-512 too.
_ADDITIONS = {
    "XLA_FLAGS": (" ", "--xla_cpu_max_isa=AVX2"),
    "GLIBC_TUNABLES": (":", "glibc.cpu.hwcaps=-AVX512F,-AVX512VL,-AVX512BW,-AVX512DQ,-AVX512CD"),
}
_WITHOUT_A_SETTING = ("jax", "jax transposed", "onnxruntime", "onnxruntime serial")  # YNNPACK's and MLAS's matmuls


def held() -> bool:
    return _MARK in os.environ


def current() -> str:
    """The instruction set that gpubp's kernels use in this process."""
    from gpubp_kernels.cpu import host

    target = host.target(4)
    return "neon" if target.machine == "arm" else {32: "avx2", 64: "avx512"}.get(target.vector_bytes, "other")


def environment(base: Mapping[str, str]) -> dict[str, str]:
    """`base`, with each library's own setting for AVX2."""
    added = {name: joint.join(filter(None, (base.get(name), more))) for name, (joint, more) in _ADDITIONS.items()}
    return {**base, **_SETTINGS, **added}


@cache
def hide_avx512() -> bool:
    """Hide it from CPUID in this thread and its later ones. That takes Linux, a C compiler and CPUID faulting."""
    if (platform.system(), platform.machine()) != ("Linux", "x86_64"):
        return False
    with tempfile.TemporaryDirectory() as folder:
        source, library = Path(__file__).with_name("hide_avx512.c"), f"{folder}/hide_avx512.so"
        try:
            subprocess.run([os.environ.get("CC", "cc"), "-shared", "-fPIC", source, "-o", library], check=True)
            return bool(ctypes.CDLL(library).hide_avx512())
        except (OSError, subprocess.CalledProcessError):
            return False


def escapes(contestant: str) -> bool:
    """Whether it still uses AVX-512 while the others are held to AVX2."""
    return held() and contestant.partition(",")[0] in _WITHOUT_A_SETTING and not hide_avx512()


def add_option(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--isa", choices=["avx2", "avx512"], help="the instruction set; the machine's own by default")


def enter(wanted: str | None, parser: argparse.ArgumentParser) -> None:
    """Return in a process that uses `wanted`. Libraries read their settings on import, so this one may start again."""
    if wanted in (None, current()):
        return
    if current() != "avx512" or held():
        parser.error(f"this process uses {TITLES[current()]}, and cannot be switched to {TITLES[wanted or '']}")
    command = [sys.executable, *sys.orig_argv[1:]]
    if os.name == "nt":  # where exec returns to the shell at once
        sys.exit(subprocess.run(command, env=environment(os.environ)).returncode)
    os.execve(sys.executable, command, environment(os.environ))
