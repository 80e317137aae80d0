"""The default settings, from the data's size alone."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from typing import Any

from gpubp.arguments import non_negative, one_of, whole
from gpubp.optimizers import SGD, Adam, AdamW, Optimizer, RMSprop
from gpubp.schedules import Cosine, Schedule, Warmup

OPTIMIZERS = ("adamw", "adam", "sgd", "rmsprop")
_RATES = {"sgd": 0.03, "rmsprop": 1e-3}


@dataclass(frozen=True)
class Recipe:
    """None stands for the default."""

    hidden: tuple[int, ...] | None = None
    activation: str | None = None
    cost: str | None = None
    precision: str | None = None
    optimizer: str | None = None
    lr: float | None = None
    batch_size: int | None = None
    epochs: int | None = None
    l2: float | None = None
    dropout: float | None = None
    patience: int | None = None  # epochs without a better validation score before training stops; 0 never stops early

    def __post_init__(self) -> None:
        for name, least in (("batch_size", 1), ("epochs", 1), ("patience", 0)):
            if (value := getattr(self, name)) is not None:
                object.__setattr__(self, name, whole(name, value, least))
        for name in ("lr", "l2", "dropout"):
            if (value := getattr(self, name)) is not None:
                object.__setattr__(self, name, non_negative(name, value, 1 if name == "dropout" else math.inf))
        if self.optimizer is not None:
            one_of("optimizer", self.optimizer, OPTIMIZERS)
        if self.hidden is not None:
            object.__setattr__(self, "hidden", tuple(whole("a hidden layer's width", width) for width in self.hidden))

    def given(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if value is not None}

    def over(self, defaults: Recipe) -> Recipe:
        """These settings, with `defaults` where there are none. A rate goes with its optimizer."""
        if self.optimizer not in (None, defaults.optimizer):
            defaults = replace(defaults, lr=_RATES.get(self.optimizer, 2e-3))
        return replace(defaults, **self.given())

    def make_optimizer(self) -> Optimizer:
        lr = self.lr or 0.0
        if self.optimizer == "sgd":
            return SGD(lr, momentum=0.9)
        if self.optimizer == "rmsprop":
            return RMSprop(lr)
        return Adam(lr) if self.optimizer == "adam" else AdamW(lr, (0.9, 0.95), weight_decay=0.02)

    def make_schedule(self, rows: int) -> Schedule:
        steps = (self.epochs or 1) * math.ceil(rows / (self.batch_size or rows))
        return Warmup(max(1, min(steps // 20, 1000)), Cosine())


def default_recipe(rows: int, width: int, task: str, image: bool) -> Recipe:
    cost = "log_likelihood" if task == "classification" else "quadratic"
    batch = 64 if rows < 5000 else 128
    return Recipe((256, 128), "relu", cost, "float32", "adamw", 3e-3, batch, 30, 0.0, 0.1, 0)
