"""What is predicted: classes under their own labels, or values in their own units."""

from __future__ import annotations

import re
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from gpubp.costs import Cost
from gpubp.data.targets import threshold
from gpubp.tabular.columns import categories
from gpubp.tabular.columns.inference import are_labels
from gpubp.tabular.columns.numbers import describe_strays, read_numbers, report_strays, spelled
from gpubp.tabular.columns.table import Cells, name_words, quoted
from gpubp_kernels.backend import HostArray

TASKS = ("classification", "regression")
MAX_CLASSES = 20_000
_CLASS_WORDS = {"class", "classes", "label", "labels", "category", "type", "cluster", "group", "code", "id"}
_SCORE_WORDS = {"score", "quality", "rating", "stars", "grade", "count", "age", "price", "number", "num", "total"}
_FEW_VALUES = 30

Label = str | int | float | bool


@dataclass(frozen=True)
class Classes:
    name: str
    labels: tuple[Label, ...]
    task = "classification"

    @staticmethod
    def of(name: str, cells: Cells, as_text: bool, literal: bool) -> Classes:
        """Find the classes in `cells`.

        `as_text` means that they come from a text file, where 3 and "3" look alike. `literal` makes `NA` a class.
        """
        levels = [level for level in categories.value_counts(cells, literal) if level != categories.MISSING]
        if len(levels) > MAX_CLASSES:
            raise ValueError(f"the target {quoted(name)} has {len(levels):,} classes; the limit is {MAX_CLASSES:,}")
        if all(numbers := [spelled(level) for level in levels]):
            order = [(min(number.by_mark.values()) if number else 0) for number in numbers]
            levels = [level for _, level in sorted(zip(order, levels, strict=True))]
        labels: list[Label] = list(levels)
        if cells.originals is not None:
            found, first_rows = np.unique(categories.indices(cells, levels), return_index=True)
            for place, row in zip(found.tolist(), first_rows.tolist(), strict=True):
                if place != categories.UNKNOWN:
                    labels[place] = _label(cells.originals[row], levels[place])
        if (as_text or cells.originals is None) and all(
            re.fullmatch("0|-?[1-9][0-9]{0,17}", str(label)) for label in labels
        ):
            labels = list(map(int, labels))
        return Classes(name, tuple(labels))

    @property
    def width(self) -> int:
        return len(self.labels)

    def read(self, cells: Cells | HostArray) -> tuple[HostArray, HostArray]:
        """Each row's class, with -1 for a label that is new; and whether it has a label at all."""
        places = categories.indices(as_labels(cells), [*map(str, self.labels), categories.MISSING])
        return places, places != len(self.labels)

    def for_network(self, y: HostArray) -> HostArray:
        return y

    def answers(self, outputs: HostArray, cost: Cost) -> HostArray:
        """Class indices."""
        if outputs.shape[1] == 1:
            return (outputs[:, 0] > threshold(cost)).astype(np.int64)
        return np.asarray(outputs.argmax(axis=1))

    def label_array(self) -> HostArray:
        alike = len(set(map(type, self.labels))) == 1 and not isinstance(self.labels[0], str)
        return np.array(self.labels, None if alike else object)

    def describe(self) -> dict[str, Any]:
        return {"task": self.task, "name": self.name, "labels": list(self.labels)}


def as_labels(cells: Cells | HostArray) -> Cells:
    if not isinstance(cells, Cells):
        raise ValueError(f"classes need one label a row, but the targets have shape {cells.shape}")
    return cells


def as_probabilities(outputs: HostArray) -> HostArray:
    """(rows, classes) that sum to 1, from softmax or sigmoid outputs."""
    if outputs.shape[1] == 1:
        return np.concatenate([1 - outputs, outputs], axis=1)
    outputs = np.maximum(outputs, np.finfo(outputs.dtype).tiny)
    return np.asarray(outputs / outputs.sum(axis=1, keepdims=True))


def _label(original: Any, level: str) -> Label:
    """The label in the user's own form, such as `+1`, True or 2.0. Text takes its most common spelling."""
    original = original.item() if isinstance(original, np.generic) else original
    if isinstance(original, int | float):
        return original
    text = str(original).strip()
    return text if categories.exact_key(text) == level else level


@dataclass(frozen=True)
class Values:
    """The network learns (value - centre) / scale."""

    name: str
    centre: tuple[float, ...]
    scale: tuple[float, ...]
    unit: str | None = None
    decimal: str | None = None
    non_negative: tuple[int, ...] = ()  # the outputs that had no negative training target
    yes_or_no: bool = False  # the outputs are a multilabel classifier's, and each answer is 0 or 1
    task = "regression"

    @staticmethod
    def of(name: str, cells: Cells | HostArray) -> Values:
        """A target with the identity scaling; `scaled` fits the real one."""
        if not isinstance(cells, Cells):
            return Values(name, (0.0,) * cells.shape[1], (1.0,) * cells.shape[1])
        reading = read_numbers(name, cells)
        return Values(name, (0.0,), (1.0,), reading.style, reading.decimal)

    def scaled(self, y: HostArray, cost: Cost) -> Values:
        """Fit the centre and scale to the training targets `y`, as far as the cost's domain allows."""
        size = np.abs(y).max(axis=0)
        size = np.where(size > 0, size, 1)  # dividing by it first keeps the squares in range
        centre, scale = np.zeros_like(size), np.ones_like(size)
        if cost.targets == "any":
            centre, scale = (y / size).mean(axis=0) * size, (y / size).std(axis=0) * size
        elif cost.targets == "count" and y.min() >= 0:
            scale = (y / size).mean(axis=0) * size
        elif cost.targets != "probability" or y.min() < 0 or y.max() > 1:
            raise ValueError(
                f"the cost {cost!r} does not suit regression on {quoted(self.name)}, which runs from {y.min():g} to "
                f"{y.max():g}; use quadratic, huber or absolute"
            )
        if y.shape[1] == 1 and y.min() == y.max():
            raise ValueError(f"the target {quoted(self.name)} is {y.min():g} in every training row")
        scale, every = np.where(scale > 0, scale, 1), tuple(range(self.width))
        return replace(self, centre=tuple(centre.tolist()), scale=tuple(scale.tolist()), non_negative=every)

    def trained_on(self, y: HostArray) -> Values:
        least = y.min(axis=0)
        return replace(self, non_negative=tuple(j for j in self.non_negative if least[j] >= 0))

    @property
    def floor(self) -> HostArray:
        """Each output's lower bound: 0 or -inf."""
        floor = np.full(self.width, -np.inf)
        floor[list(self.non_negative)] = 0
        return floor

    @property
    def width(self) -> int:
        return len(self.centre)

    def read(self, cells: Cells | HostArray) -> tuple[HostArray, HostArray]:
        """The values (rows, width), and which rows have them."""
        if isinstance(cells, Cells):
            reading = read_numbers(self.name, cells, self.unit, self.decimal)
            if len(reading.strays):
                report_strays(f"the target {quoted(self.name)} should hold numbers", cells, reading)
            cells = reading.values[:, None]
        if cells.shape[1] != self.width:
            raise ValueError(f"the model predicts {self.width} values a row, but the targets have {cells.shape[1]}")
        return cells, np.asarray(np.isfinite(cells).all(axis=1))

    def for_network(self, y: HostArray) -> HostArray:
        return np.asarray((y - self.centre) / self.scale)

    def answers(self, outputs: HostArray, cost: Cost) -> HostArray:
        if self.yes_or_no:
            return (outputs > threshold(cost)).astype(np.int64)
        return np.asarray(np.maximum(outputs * np.array(self.scale) + self.centre, self.floor))

    def describe(self) -> dict[str, Any]:
        return {"task": self.task, **vars(self)}


TargetSpec = Classes | Values


def restore(description: dict[str, Any]) -> TargetSpec:
    name = str(description["name"])
    if description["task"] == "classification":
        if not all(isinstance(label, Label) for label in description["labels"]):
            raise ValueError("its labels are not plain values")
        return Classes(name, tuple(description["labels"]))
    centre, scale = (tuple(map(float, description[key])) for key in ("centre", "scale"))
    if len(centre) != len(scale) or not np.isfinite([centre, scale]).all() or min(scale) <= 0:
        raise ValueError("its scaling of the target is impossible")
    non_negative = tuple(sorted(set(range(len(centre))) & set(description.get("non_negative", ()))))
    yes_or_no = bool(description.get("yes_or_no"))
    return Values(name, centre, scale, description["unit"], description["decimal"], non_negative, yes_or_no)


def infer_task(name: str, cells: Cells | HostArray, labelled: bool) -> tuple[str, str]:
    """The task, and the reason for it."""
    if not isinstance(cells, Cells):
        return "regression", "several values a row"
    if cells.declared:
        return "classification" if cells.declared == "category" else "regression", f"declared a {cells.declared}"
    counts = cells.word_counts()
    text, plain = sum(n for word, n in counts.items() if not spelled(word)), np.isfinite(cells.numbers).sum()
    if text > (plain + sum(counts.values())) / 2 or are_labels(counts, plain):
        return "classification", "text"
    reading = read_numbers(name, cells)
    values, rows = np.unique(reading.values[~np.isnan(reading.values)], return_counts=True)
    if len(reading.strays) > max(1, len(cells) / 100) and len(values) <= _FEW_VALUES:
        return "classification", f"not all numbers: {describe_strays(cells, reading.strays)}"
    if len(values) <= 2:
        return "classification", "two values"
    if reading.style or (values != np.floor(values)).any():
        return "regression", "measurements"
    words, repeated = set(name_words(name)), rows.sum() >= 3 * len(values)
    if words & _SCORE_WORDS:
        return "regression", "whole numbers, named as a score or a count"
    if (words & _CLASS_WORDS or labelled) and repeated:
        return "classification", "whole numbers, given as labels"
    if len(values) > _FEW_VALUES and (rows.min() < rows.max() or not repeated):
        return "regression", "many whole numbers"
    unused = values[-1] - min(values[0], 1) + 1 - len(values)  # of the codes that count from 0 or 1
    if values[0] < 0 or unused > max(1, len(values) // 6) or not repeated:
        return "regression", "whole numbers that look like ordered scores"
    # Classes' sizes are even, or uneven in no order. Scores rise to one peak and fall from it, up to the noise.
    peak, noise = int(rows.argmax()), 2 * np.sqrt(rows[1:] + rows[:-1])
    against = np.diff(rows) * np.where(np.arange(len(rows) - 1) < peak, -1, 1)
    even = rows.max() - rows.min() < max(rows.max() / 2, 6 * np.sqrt(rows.mean()))
    if len(values) > 3 and not even and (against < noise).all():
        return "regression", "whole numbers that look like ordered scores"
    return "classification", "whole numbers that look like class codes"
