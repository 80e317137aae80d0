"""Optional libraries."""

import importlib
from typing import Any


def require(module: str, purpose: str) -> Any:
    """Import `module`, or say what to install."""
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        package = module.partition(".")[0]
        raise ModuleNotFoundError(f"{purpose} needs {package}: pip install {package}", name=package) from error
