"""Contexts in which `device="cuda"` means the emulator, or a real GPU."""

from contextlib import contextmanager, nullcontext
from unittest.mock import patch

import pytest
from processes import lacking

import gpubp
from gpubp import devices
from gpubp_kernels.cuda import engine, general_tiling
from gpubp_kernels.cuda.executor import PlanChoice


@contextmanager
def emulated(*cards, **settings):
    """Each card is a dict of `emulator.Card`'s fields. `settings` are those of a single one."""
    try:
        import emulator
    except ModuleNotFoundError as error:
        lacking(f"{error.name}, for the CUDA emulator")
    if tool := emulator.missing_tool():
        lacking(f"{tool}, for the CUDA emulator")
    with emulator.installed(*(emulator.Card(**card) for card in cards or [settings])) as machine:
        yield machine


def real_gpu():
    try:
        devices.resolve("cuda")
    except gpubp.DeviceError as error:
        pytest.skip(str(error))
    return nullcontext()


def tiles_of(tile):
    """A context in which new plans take this general tile for every matmul."""
    return patch.object(general_tiling, "tile_for", lambda launch, limits: tile)


def on_plan(plan, *arguments, capacity=0, **settings):
    """A network that takes this plan whatever its shape, and perhaps so many rows at once."""
    net = gpubp.Network(*arguments, device="cuda", **settings)
    net._engine.forced_plan, net._engine.forced_capacity = plan, capacity
    return net


def with_settings(settings):
    """A context in which a forced plan has these settings, as if `autotune` had chosen them."""
    return patch.object(engine, "PlanChoice", lambda plan: PlanChoice(plan, tuple(settings.items())))
