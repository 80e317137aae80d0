"""A network's state, apart from its device: what is saved, pickled and moved between devices."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

import numpy as np

from gpubp.arguments import whole
from gpubp.blueprint import Blueprint
from gpubp.model_file import Contents, nest, nested
from gpubp.optimizers import describe_optimizer, restore_optimizer
from gpubp.schedules import UNNAMED, Plateau
from gpubp.training.loop import Progress
from gpubp_kernels.backend import HostArray

MAX_MOMENTS = 16


class ModelState(NamedTuple):
    blueprint: Blueprint
    slots: list[HostArray]  # the flat parameters, then the optimizer's moments
    steps: int
    progress: Progress
    scaling: HostArray | None
    attachments: dict[str, Contents]

    def with_parameters(self, flat: HostArray) -> ModelState:
        return self._replace(slots=[flat, *self.slots[1:]])

    def to_contents(self) -> Contents:
        progress = self.progress
        description = {
            "network": self.blueprint.describe(),
            "epochs": progress.epochs,
            "steps": self.steps,
            "optimizer": {
                "kind": list(progress.optimizer),
                "start": progress.optimizer_start,
                "settings": None if progress.kept is None else describe_optimizer(progress.kept),
            },
            "schedule": progress.schedule and {"settings": progress.schedule, "start": progress.schedule_start},
            "plateau": progress.plateau and progress.plateau._asdict(),
        }
        tensors = _name_tensors(self.blueprint, self.slots, progress.optimizer)
        if self.scaling is not None:
            tensors["scaling"] = self.scaling
        return nest(Contents(description, tensors), "attachments", self.attachments)

    @staticmethod
    def from_contents(contents: Contents) -> ModelState:
        """Call this under `blaming`: it raises for contents that `to_contents` could not have given."""
        description, tensors = contents
        blueprint = Blueprint.restore(description["network"])
        architecture = blueprint.architecture
        kind = tuple(map(str, description["optimizer"]["kind"]))
        steps = whole("steps", description["steps"], 0)
        start = whole("the optimizer's start", description["optimizer"]["start"], 0)
        plateau = None if description["plateau"] is None else Plateau.checked(**description["plateau"])
        progress = Progress(whole("epochs", description["epochs"], 0), kind, start, plateau)
        if (kept := description["optimizer"].get("settings")) is not None:
            progress.kept = restore_optimizer(kept)
        if (schedule := description.get("schedule", {"settings": UNNAMED, "start": 0})) is not None:
            progress.schedule = str(schedule["settings"])
            progress.schedule_start = whole("the schedule's start", schedule["start"], 0)
        if len(set(kind[1:])) != len(kind[1:]) or len(kind[1:]) > MAX_MOMENTS:
            raise ValueError(f"an optimizer has up to {MAX_MOMENTS} moments, with different names")
        n_slots = max(1, len(kind))
        if n_slots * architecture.n_parameters > sum(tensor.size for tensor in tensors.values()):
            raise ValueError("it holds fewer values than its layers need")
        if not max(start, progress.schedule_start) <= steps < 2**62 or progress.epochs >= 2**62:
            raise ValueError("its counts of steps and epochs are impossible")
        slots = [np.empty(architecture.n_parameters, architecture.dtype) for _ in range(n_slots)]
        wanted = _name_tensors(blueprint, slots, kind)
        if "scaling" in tensors:
            wanted["scaling"] = np.empty((2, blueprint.layers[0]))
        for name, view in wanted.items():
            tensor = tensors[name]
            if tensor.shape != view.shape or tensor.dtype != view.dtype or not np.isfinite(tensor).all():
                raise ValueError(f"{name} should be finite {view.dtype} of shape {view.shape}")
            view[...] = tensor
        return ModelState(blueprint, slots, steps, progress, wanted.get("scaling"), nested(contents, "attachments"))


@contextmanager
def blaming(source: object) -> Iterator[None]:
    """Report whatever goes wrong while interpreting a file's contents as damage to `source`."""
    try:
        yield
    except (ValueError, TypeError, LookupError, ArithmeticError, RecursionError) as error:
        problem = f"it lacks {error}" if isinstance(error, KeyError) else error
        raise ValueError(f"{source} is damaged: {problem!s:.300}") from None


def _name_tensors(blueprint: Blueprint, slots: list[HostArray], optimizer: tuple[str, ...]) -> dict[str, HostArray]:
    tensors: dict[str, HostArray] = {}
    for prefix, flat in zip(["", *(f"optimizer.{moment}." for moment in optimizer[1:])], slots, strict=True):
        tensors |= {prefix + name: view for name, view in blueprint.architecture.named(flat).items()}
    return tensors
