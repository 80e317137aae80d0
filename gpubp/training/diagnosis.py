"""Noticing a network that training has ruined although its cost is still finite."""

import warnings
from dataclasses import replace

import numpy as np

from gpubp.data.loader import RowLoader
from gpubp.errors import TrainingWarning
from gpubp_kernels.architecture import Architecture, Dense
from gpubp_kernels.array_engine import ArrayEngine
from gpubp_kernels.backend import Array, is_sparse, to_host
from gpubp_kernels.contract import Data

_SAMPLE_ROWS = 64
_FIRST_STEPS = 8  # before these, a network is still close to its initial weights
_LONG_CALL = 1024  # steps, compared with which checking the sample costs nothing
_PATIENT_STEPS = 128  # before these, outputs that differ at all may still be drawing apart
_HARDLY = 0.01  # of the targets' spread
_FAR_WORSE = 10


def is_due(first_step: int, steps: int) -> bool:
    """Whether to check: after a long call, and whenever short ones take the step count past a power of 2."""
    return steps - first_step >= _LONG_CALL or (steps.bit_length() > first_step.bit_length() and steps >= _FIRST_STEPS)


@np.errstate(all="ignore")
def warn_if_useless(rows: RowLoader, lr: float) -> None:
    piece = next(iter(rows.pieces(rows.totals.rows)), None)
    if piece is None or (rows.group and rows.group.rank):
        return
    count = len(piece.y)
    sample = piece.rows(np.linspace(0, count - 1, min(count, _SAMPLE_ROWS)).astype(int))
    if not (_varies(sample.x) and _varies(sample.y)):
        return
    cost, outputs = rows.engine.forward(sample)
    if np.ptp(to_host(outputs), axis=0).max() <= _HARDLY * _spread(sample.y) * (rows.engine.steps >= _PATIENT_STEPS):
        symptom = "gives almost the same output for every row"
    elif 0 < (blank := _blank_cost(rows.engine.architecture, sample)) * _FAR_WORSE < cost:
        symptom = f"has {cost / blank:.3g} times the cost that it would have with all weights zero"
    else:
        return
    warnings.warn(
        f"the trained network {symptom}. Scale the inputs and targets to about 1 (Network.standardize does the "
        f"inputs), or try a lower learning rate (now {lr:g}) for more epochs",
        TrainingWarning,
        stacklevel=5,
    )


def _varies(rows: Array) -> bool:
    if is_sparse(rows):
        return bool((rows[1:] != rows[:-1]).nnz)
    rows = to_host(rows)
    return bool((rows != rows[0]).any())


def _spread(y: Array) -> float:
    """How far targets lie apart, in a way that one outlier does not decide."""
    y = to_host(y)
    return 1.0 if y.ndim == 1 else 2 * float(abs(y - np.median(y, axis=0)).mean(axis=0, dtype=np.float64).max())


def _blank_cost(architecture: Architecture, data: Data) -> float:
    """The cost when z[L] is 0."""
    blank = ArrayEngine(replace(architecture, n_in=1, operations=(Dense(architecture.sizes[-1]),)))
    return blank.forward(data._replace(x=np.zeros((len(data.y), 1)), scaling=None))[0]
