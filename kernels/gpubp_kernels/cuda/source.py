"""A kernel's whole text: a file of csrc/, with its includes and its formulas."""

import re
from functools import cache
from typing import Any, NamedTuple

import numpy as np

from gpubp_kernels.cuda import translate
from gpubp_kernels.cuda.records import read_source

BF16 = np.dtype(np.uint16)  # only kernels look inside these
_C_TYPES: dict[np.dtype[Any], str] = {np.dtype(np.float32): "float", np.dtype(np.float64): "double", BF16: "bf16"}
_INCLUDE = re.compile(r'^#include "(.+)"$', re.MULTILINE)


class Kernel(NamedTuple):
    name: str  # of the function, and of its file
    real: np.dtype[Any]
    operand: np.dtype[Any]
    formulas: tuple[str, ...] = ()  # from `translate`
    threads: int = 256
    shared: int = 0  # bytes of dynamic shared memory
    options: tuple[str, ...] = ()

    def text(self) -> str:
        """Includes are resolved here, because CuPy's disk cache would not notice a change to an included file."""
        written = {
            "types": f"using real = {_C_TYPES[self.real]};\nusing operand = {_C_TYPES[self.operand]};",
            "formulas": "\n".join([translate.randomness(), *self.formulas]),
        }

        def expand(name: str) -> str:
            return written[name] if name in written else _INCLUDE.sub(lambda m: expand(m[1]), read_source(name))

        return expand(f"{self.name}.cu")


@cache
def parameter_types(name: str) -> list[str]:
    """The C type of each of a kernel's parameters."""
    (parameters,) = re.findall(rf"__global__ [^{{]*\b{name}\(([^)]*)\)", read_source(f"{name}.cu"))
    return [parameter.split()[-2] for parameter in parameters.split(",")]
