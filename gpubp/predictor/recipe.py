"""The default settings, from the data's size alone."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from typing import Any

from gpubp.arguments import non_negative, one_of, whole
from gpubp.optimizers import SGD, Adam, AdamW, Optimizer, RMSprop
from gpubp.schedules import Cosine, Schedule, Warmup

OPTIMIZERS = ("adamw", "adam", "sgd", "rmsprop")
_RATE = 3e-3
_RATES = {"sgd": 0.03, "rmsprop": 1e-3}
_DECAY = 8  # rate times weight decay, summed over the steps, for a table of up to _SMALL rows
_SMALL = 4000
_FEWEST_STEPS = 400
_LARGE = 20_000  # rows


@dataclass(frozen=True)
class Recipe:
    """None stands for the default."""

    hidden: tuple[int, ...] | None = None
    activation: str | None = None
    cost: str | None = None
    precision: str | None = None
    optimizer: str | None = None
    lr: float | None = None
    weight_decay: float | None = None  # of adamw
    batch_size: int | None = None
    epochs: int | None = None
    l2: float | None = None
    dropout: float | None = None
    patience: int | None = None  # epochs without a better validation score before training stops; 0 never stops early

    def __post_init__(self) -> None:
        for name, least in (("batch_size", 1), ("epochs", 1), ("patience", 0)):
            if (value := getattr(self, name)) is not None:
                object.__setattr__(self, name, whole(name, value, least))
        for name in ("lr", "weight_decay", "l2", "dropout"):
            if (value := getattr(self, name)) is not None:
                object.__setattr__(self, name, non_negative(name, value, 1 if name == "dropout" else math.inf))
        if self.optimizer is not None:
            one_of("optimizer", self.optimizer, OPTIMIZERS)
        if self.hidden is not None:
            object.__setattr__(self, "hidden", tuple(whole("a hidden layer's width", width) for width in self.hidden))

    def given(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if value is not None}

    def over(self, defaults: Recipe) -> Recipe:
        """These settings, else `defaults`. A rate goes with its optimizer, and epochs that were asked for all run."""
        if self.optimizer not in (None, defaults.optimizer):
            defaults = replace(defaults, lr=_RATES.get(self.optimizer, _RATE))
        if self.lr and defaults.lr and defaults.weight_decay:  # a higher rate must not shrink the weights faster
            defaults = replace(defaults, weight_decay=defaults.weight_decay * min(1, defaults.lr / self.lr))
        if self.epochs is not None:
            defaults = replace(defaults, patience=0)
        return replace(defaults, **self.given())

    def make_optimizer(self) -> Optimizer:
        lr = self.lr or 0.0
        if self.optimizer == "sgd":
            return SGD(lr, momentum=0.9)
        if self.optimizer == "rmsprop":
            return RMSprop(lr)
        return Adam(lr) if self.optimizer == "adam" else AdamW(lr, (0.9, 0.95), weight_decay=self.weight_decay or 0.0)

    def make_schedule(self, rows: int) -> Schedule:
        steps = (self.epochs or 1) * math.ceil(rows / (self.batch_size or rows))
        return Warmup(max(1, min(steps // 20, 1000)), Cosine())


def default_recipe(rows: int, width: int, task: str, image: bool) -> Recipe:
    """For `rows` training rows of `width` inputs. docs/tables.md has the scores behind these choices."""
    batch = 2 ** min(max(6, round(math.log2(rows) / 2)), 9)
    steps_per_epoch = math.ceil(rows / batch)
    epochs = max(round(40 * (rows / 1000) ** -0.25), 4, math.ceil(_FEWEST_STEPS / steps_per_epoch))
    large = rows >= _LARGE
    decay = 1 if image else _DECAY * min(1, math.sqrt(_SMALL / rows))
    return Recipe(
        hidden=(256, 128) if large or image or width > 512 else (128, 128),
        activation="relu",
        cost="log_likelihood" if task == "classification" else "quadratic",
        precision="float32",
        optimizer="adamw",
        lr=_RATE,
        weight_decay=float(f"{decay / (_RATE * epochs * steps_per_epoch):.2g}"),
        batch_size=batch,
        epochs=epochs,
        l2=0.0,
        dropout=0.0 if rows >= 10 * _LARGE else 0.1,
        # On fewer rows, the validation rows cost more than they give: their score is noisy, and training misses them.
        patience=max(5, epochs // 2) if large and not image else 0,
    )
