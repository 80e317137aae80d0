"""Checks on scalar arguments, each of which returns the value as a plain Python one."""

import math
from collections.abc import Collection
from numbers import Integral, Real

import numpy as np


def whole(name: str, value: object, least: int = 1) -> int:
    if type(value) is not int:
        if isinstance(value, bool) or not isinstance(value, Integral):
            raise TypeError(f"{name} must be a whole number, not {value!r}")
        value = int(value)
    if value < least:
        raise ValueError(f"{name} must be at least {least}, not {value}")
    return value


def non_negative(name: str, value: object, below: float = math.inf) -> float:
    if type(value) is not float:
        if isinstance(value, bool) or not isinstance(value, Real):
            raise TypeError(f"{name} must be a number, not {value!r}")
        value = float(value)
    if not 0 <= value < below:
        raise ValueError(
            f"{name} must be at least 0 and {'finite' if below == math.inf else f'below {below:g}'}, not {value}"
        )
    return value


def positive(name: str, value: object) -> float:
    if (number := non_negative(name, value)) == 0:
        raise ValueError(f"{name} must be above 0")
    return number


def one_of(name: str, value: object, choices: Collection[str]) -> str:
    if not isinstance(value, str) or value not in choices:
        error = ValueError if isinstance(value, str) else TypeError
        raise error(f"unknown {name} {value!r}; choose from {', '.join(choices)}")
    return value


def flag(name: str, value: object) -> bool:
    if type(value) is bool:
        return value
    if not isinstance(value, int | np.bool_) or value not in (0, 1):
        raise TypeError(f"{name} must be True or False, not {value!r}")
    return bool(value)
