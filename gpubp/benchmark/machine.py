"""What a measurement was made on."""

import os
import platform
import re
from collections.abc import Iterable
from contextlib import suppress
from importlib import metadata
from pathlib import Path
from typing import Any


def cpu_name() -> str:
    info = Path("/proc/cpuinfo")
    found = re.search(r"^model name\s*: (.+)$", info.read_text(), re.MULTILINE) if info.exists() else None
    return found[1] if found else platform.processor() or platform.machine()


def cores() -> int:
    """Those that this process may use."""
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def versions(packages: Iterable[str]) -> dict[str, str]:
    """Of those that are installed."""
    found = {"python": platform.python_version()}
    for package in packages:
        with suppress(metadata.PackageNotFoundError):
            found[package] = metadata.version(package)
    return found


def describe(packages: Iterable[str] = ()) -> dict[str, Any]:
    return {
        "cpu": cpu_name(),
        "cores": cores(),
        "system": f"{platform.system()} {platform.machine()}",
        "versions": versions(["numpy", "numba", *packages]),
    }


def summary(machine: dict[str, Any]) -> str:
    """What `describe` gave, as a sentence."""
    software = ", ".join(f"{package} {version}" for package, version in machine["versions"].items())
    gpus = "".join(f"{device} is {name}; " for device, name in machine.get("gpus", {}).items())
    return f"{gpus}{machine['cores']} cores of {machine['cpu']}, {machine['system']}; {software}"
