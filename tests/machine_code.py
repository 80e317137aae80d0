"""Kernels as NVIDIA's own compiler makes them, and their disassembly. Neither tool needs a driver."""

import re
import shutil
import subprocess
import tempfile
from functools import cache
from importlib import metadata
from pathlib import Path
from typing import NamedTuple

import pytest
from processes import lacking

_LINE = re.compile(r"^(\.L_x_\d+):|/\*[0-9a-f]+\*/\s+(@!?U?P\w+ )?([A-Z][\w.]*)(.*);", re.MULTILINE)


@cache
def nvrtc():
    """CuPy's binding, and the options that CuPy adds to ours."""
    try:
        from cupy._core.core import assemble_cupy_compiler_options
        from cupy.cuda import nvrtc

        nvrtc.getVersion()
    except (ImportError, RuntimeError) as error:
        lacking(f"CuPy and NVRTC: {error}")
    return nvrtc, [*assemble_cupy_compiler_options(()), "-ftz=true", "--device-as-default-execution-space"]


class Compiled(NamedTuple):
    report: str
    ptx: str
    cubin: bytes


@cache
def compiled(kernel, capability, appendix=""):
    binding, options = nvrtc()
    program = binding.createProgram(kernel.text() + appendix, f"{kernel.name}.cu", [], [])
    try:
        binding.compileProgram(
            program, [*kernel.options, *options, f"-arch=sm_{capability}", "--ptxas-options=-v", "--no-cache"]
        )
        cubin = binding.getCUBIN(program) + b"\0"  # CuPy cuts off the last byte
        return Compiled(binding.getProgramLog(program), binding.getPTX(program).decode(), cubin)
    except binding.NVRTCError:
        pytest.fail(binding.getProgramLog(program))
    finally:
        binding.destroyProgram(program)


@cache
def _nvdisasm():
    try:
        return next(file.locate() for file in metadata.files("nvidia-cuda-nvdisasm") if file.stem == "nvdisasm")
    except metadata.PackageNotFoundError:
        return shutil.which("nvdisasm") or lacking("nvdisasm: pip install nvidia-cuda-nvdisasm")


class Disassembly:
    """Opcodes with their modifiers, such as STG.E.128: all of them, and those of each loop."""

    def __init__(self, cubin):
        with tempfile.TemporaryDirectory() as folder:
            (path := Path(folder, "kernel.cubin")).write_bytes(cubin)
            text = subprocess.run([_nvdisasm(), "-c", path], capture_output=True, text=True, check=True).stdout
        self.all, self.loops, labels, last_exit = [], [], {}, -1
        for label, predicate, opcode, operands in _LINE.findall(text):
            if label:
                labels[label] = len(self.all)
            elif predicate != "@!PT ":  # which never runs: the assembler puts three such reads before `cp.async`
                self.all.append(opcode)
            if opcode == "EXIT" and not predicate:  # what follows lies out of line, and its way back is not a loop
                last_exit = len(self.all) - 1
            if opcode.startswith("BRA") and labels.get(target := re.search(r"\.L_x_\d+", operands)[0], -1) > last_exit:
                self.loops.append(self.all[labels[target] :])


def having(pattern, opcodes):
    return [opcode for opcode in opcodes if re.match(pattern, opcode)]
