"""Compile with Numba, once per machine.

Each kernel is a C function of its own, which the step calls by address. So a new formula compiles one small
kernel, and a new layer size nothing. Numba's own disk cache is not used: it does not see a change in another file
or in a formula, and it trusts a damaged entry.
"""

import ctypes
import gc
import hashlib
import importlib
import inspect
import os
import pickle
import sys
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path
from typing import Any

import numba
from llvmlite import ir
from numba.core.compiler_lock import global_compiler_lock
from numba.core.registry import cpu_target
from numba.extending import intrinsic
from numba.misc.appdirs import AppDirs

from gpubp_kernels import compiling
from gpubp_kernels.cpu.host import Target
from gpubp_kernels.cpu.vector import LONG, Value, Writer
from gpubp_kernels.formulas import identify

KernelWriter = Callable[..., Value | None]
OPTIONS = {"_nrt": False, "error_model": "numpy"}  # compiled code neither allocates nor raises
_LONGEST = "step", "run"  # to compile. Every job needs it, and asks for it first
_loaded: dict[str, int] = {}
_libraries: list[Any] = []  # machine code lives as long as its library


def kernel(write: KernelWriter, target: Target, *settings: object) -> int:
    """The address of `write(k, *settings, **arguments)` as a C function of a pointer to its arguments.

    The arguments are its keyword-only parameters, in order. They and its result are 64-bit integers.
    """

    def source() -> Callable[[int], Any]:
        @intrinsic  # type: ignore[untyped-decorator]
        def body(typing_context: Any, arguments: Any) -> Any:
            def generate(context: Any, builder: ir.IRBuilder, signature: Any, values: Any) -> ir.Value:
                builder.function.attributes.add("noinline")  # or its C wrapper would get a second copy
                return write_body(builder, values[0], write, target, settings)

            return numba.int64(numba.int64), generate

        return lambda arguments: body(arguments)

    return compiled(write.__name__, identify((write.__module__, target.instruction_set, *settings)), source)


def write_body(builder: ir.IRBuilder, block: ir.Value, write: KernelWriter, target: Target, settings: Any) -> ir.Value:
    k = Writer(builder, target)
    arguments = {
        name: k.read(Value(k, block) + 8 * i, LONG) for i, name in enumerate(inspect.getfullargspec(write).kwonlyargs)
    }
    result = write(k, *settings, **arguments)
    return LONG(0) if result is None else result.raw


@cache
def numba_function(module: str, name: str) -> int:
    """The address of a function in this package. Importing its module compiles, so the disk cache is tried first."""
    return compiled(name, module, lambda: getattr(importlib.import_module(f"{__package__}.{module}"), name))


@cache
def as_function(address: int) -> Callable[[int], int]:
    """Compiled code as a Python function, which releases the GIL while it runs."""
    return ctypes.CFUNCTYPE(ctypes.c_int64, ctypes.c_int64)(address)


def compiled(name: str, identity: str, source: Callable[[], Callable[[int], Any]]) -> int:
    """The address of the Python function that `source()` gives, as a C function from int64 to int64."""
    key = f"{name}_{hashlib.sha256((_toolchain() + identity).encode()).hexdigest()[:32]}"
    with global_compiler_lock:
        if key not in _loaded:
            path = cache_directory() / key
            if not (entry := _read(path)):
                if (identity, name) == _LONGEST:
                    compiling.announce()
                with compiling.timed(), _without_garbage_collection():
                    entry = _compile(path, source())
            library, symbol = entry
            _libraries.append(library)
            _loaded[key] = library.get_pointer_to_function(symbol)
    return _loaded[key]


@contextmanager
def _without_garbage_collection() -> Iterator[None]:
    """Collecting among all that Numba keeps alive would take a tenth of the time."""
    was_on = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_on:
            gc.enable()


def cache_directory() -> Path:
    return Path(numba.config.CACHE_DIR or AppDirs(appname="numba", appauthor=False).user_cache_dir) / "gpubp"


def _compile(path: Path, function: Callable[[int], Any]) -> tuple[Any, str]:
    function.__qualname__ = path.name  # symbols from different processes meet in one namespace
    result = numba.cfunc("int64(int64)", **OPTIONS)(function)
    payload = pickle.dumps((result._library.serialize_using_object_code(), result.native_name))
    draft = path.with_suffix(f".{uuid.uuid4().hex}")
    with suppress(OSError):  # with nowhere to write, the next process compiles again
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            draft.write_bytes(_seal(path, payload) + payload)
            draft.replace(path)
        finally:
            draft.unlink(missing_ok=True)
    return result._library, result.native_name


def _read(path: Path) -> tuple[Any, str] | None:
    with suppress(OSError):
        entry = path.read_bytes()
        if entry[:32] == _seal(path, entry[32:]):
            state, symbol = pickle.loads(entry[32:])
            return cpu_target.target_context.codegen().unserialize_library(state), symbol
    return None


def _seal(path: Path, payload: bytes) -> bytes:
    return hashlib.sha256(path.name.encode() + payload).digest()


@cache
def _toolchain() -> str:
    """All that machine code depends on besides a kernel's settings."""
    folder = Path(__file__).parent
    sources = [*sorted(folder.glob("*.py")), folder.parent / "counters.py", folder.parent / "contract.py"]
    digest = hashlib.sha256(b"".join(source.read_bytes() for source in sources)).hexdigest()
    return repr((digest, numba.__version__, sys.version_info[:2], cpu_target.target_context.codegen().magic_tuple()))


if hasattr(os, "register_at_fork"):  # a child could never take the lock if another thread held it
    _release = global_compiler_lock.release
    os.register_at_fork(before=global_compiler_lock.acquire, after_in_parent=_release, after_in_child=_release)
