"""Testing an installation: each family of kernels on each device, against the array engine in float64."""

import importlib
import math
import warnings
from collections.abc import Iterator
from itertools import chain
from typing import NamedTuple

import numpy as np

from gpubp import devices
from gpubp.errors import DeviceError, FallbackWarning
from gpubp.network import Network
from gpubp.optimizers import SGD
from gpubp_kernels.backend import HostArray
from gpubp_kernels.cuda.engine import CudaEngine

_LAYERS, _ROWS, _BATCH, _EPOCHS = (20, 70, 33, 5), 330, 150, 2  # none is a whole tile; the second epoch replays graphs
_TALLEST_TILE = 256  # rows
# Some tens of roundings, each of a unit in the format's last place.
_TOLERANCES = {"float64": 1e-12, "float32": 2e-5, "tf32": 1e-2, "bf16": 5e-2}
_ON_CPU: dict[str, tuple[str, ...]] = {"fused": ("float32", "float64")}
_ON_GPU = {
    "array": ("float32",),
    "general": ("float32", "float64", "tf32", "bf16"),
    "small": ("float32", "float64"),
    "narrow": ("bf16",),
    "library": ("float32", "float64", "tf32", "bf16"),
}


class Trial(NamedTuple):
    family: str
    precision: str
    error: float | None  # relative, in the worst of the costs, the outputs and each layer's change
    fault: str | None
    runs: str | None  # the family that did the work: another one, if this failed the check of its first use


class DeviceReport(NamedTuple):
    device: str
    description: str  # or, if it is not `usable`, the cause and the remedy
    usable: bool
    trials: list[Trial]

    @property
    def passed(self) -> bool:
        return self.usable and not any(trial.fault for trial in self.trials)


def gpu_names() -> list[str]:
    """The GPUs that the driver shows, working or not."""
    driver = devices.driver()
    return [] if driver is None else [f"cuda:{index}" for index in range(max(driver.gpus, bool(driver.error)))]


def check_cpu(description: str) -> DeviceReport:
    return DeviceReport("cpu", description, True, list(_trials("cpu", _ON_CPU, _ROWS)))


def check_gpu(device: str) -> DeviceReport:
    try:
        gpu = devices.gpu(device)
    except DeviceError as error:
        return DeviceReport(device, str(error), False, [])
    limits = gpu.limits
    with warnings.catch_warnings(action="ignore"):  # CuPy's own advice on NCCL
        nccl = "with" if importlib.import_module("cupy.cuda.nccl").available else "without"
    description = (
        f"{gpu.name}, compute capability {limits.capability / 10}, {limits.multiprocessors} multiprocessors, "
        f"{limits.memory / 1e9:.0f} GB; CuPy {gpu.xp.__version__}, {nccl} NCCL (for several GPUs)"
    )
    return DeviceReport(
        device, description, True, list(_trials(device, _ON_GPU, _TALLEST_TILE * limits.multiprocessors + _ROWS))
    )


def _trials(device: str, families: dict[str, tuple[str, ...]], many: int) -> Iterator[Trial]:
    """With `many` rows, the blocks of a tensor-core plan take more than one tile each."""
    x = np.random.default_rng(0).uniform(-1, 1, (many, _LAYERS[0])).astype(np.float32)
    expected = _results(_network("cpu", "float64", "array"), x)
    for family, precisions in families.items():
        for precision in precisions:
            try:
                net = _network(device, precision, "array" if family == "array" else "fused")
                if net.precision == precision:  # or the card lacks the format
                    yield _trial(family, net, x if precision == "bf16" else x[:_ROWS], expected)
            except Exception as failure:  # one broken family must not hide the others
                yield Trial(family, precision, None, f"{type(failure).__name__}: {failure}", None)


def _network(device: str, precision: str, engine: str) -> Network:
    return Network(_LAYERS, ["tanh", "silu"], device=device, precision=precision, engine=engine)


def _trial(family: str, net: Network, x: HostArray, expected: list[HostArray]) -> Trial:
    """A plan goes through the check of its first use again, and steps down as it would for a user."""
    engine, precision, faults = net._engine, net.precision, dict[str, str]()
    if isinstance(engine, CudaEngine):
        engine.selector.doubted, faults = family, engine.selector.faults
    with warnings.catch_warnings(record=True, action="always", category=FallbackWarning) as warned:
        pairs = zip(_results(net, x), expected, strict=False)
    error = float(np.max([np.linalg.norm(got - wanted) / np.linalg.norm(wanted) for got, wanted in pairs]))
    fallbacks = (str(each.message) for each in warned or () if each.category is FallbackWarning)
    fault = next(
        chain(faults.values(), fallbacks), None if error <= _TOLERANCES[precision] else "its results are wrong"
    )
    return Trial(family, precision, error if math.isfinite(error) else None, fault, net.plan or family)


def _results(net: Network, x: HostArray) -> list[HostArray]:
    """Train with and without a stored gradient, and predict. Any rows beyond the usual ones give a gradient too."""
    y, before, optimizer = x[:, : _LAYERS[-1]].argmax(axis=1), net.weights, SGD(0.1, momentum=0.5)
    few = x[:_ROWS], y[:_ROWS]
    costs = net.fit(*few, _EPOCHS, _BATCH, optimizer, l2=0.1, dropout=0.1).cost
    costs += net.fit(*few, 1, _BATCH, optimizer, dropout=0.1, clip_norm=0.1).cost
    changes = [np.append(w - old, b) for w, old, b in zip(net.weights, before, net.biases, strict=True)]
    return [np.array(costs), net.predict(few[0]), *changes, *(net.gradients(x, y).weights if len(x) > _ROWS else ())]
