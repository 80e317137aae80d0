"""The record of one call to `fit`."""

from dataclasses import dataclass, field


@dataclass
class History:
    """One value per epoch."""

    cost: list[float] = field(default_factory=list)  # each row's cost before its step, plus the penalty then
    validation_cost: list[float] = field(default_factory=list)  # after the epoch, with no penalty
