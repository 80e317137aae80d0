"""Setting rows aside, and knowing the training data again so that a score never counts rows that were trained on."""

from __future__ import annotations

import hashlib
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from gpubp import inputs
from gpubp.predictor.examples import Examples
from gpubp_kernels.backend import HostArray, is_sparse

_CHUNK_VALUES = 1 << 18
_MIX = np.uint64(0x9E3779B97F4A7C15)  # 2^64 over the golden ratio
_HASHED_COLUMNS = 128


def split(rows: HostArray, classes: HostArray | None, share: float, seed: int) -> tuple[HostArray, HostArray]:
    """The rows to keep and those to set aside, each in order. Each class gives its share, and keeps one row or more."""
    order = np.random.default_rng(seed).permutation(rows)
    if classes is not None:
        order = order[np.argsort(classes[order].astype(np.int16), kind="stable")]
    aside, count = np.zeros(len(order), bool), int(len(order) * share + 1e-9)
    aside[np.arange(1, count + 1) * len(order) // max(count, 1) - 1] = True  # evenly spaced, so through every class
    if classes is not None:
        starts = np.flatnonzero(np.diff(classes[order], prepend=np.int32(-2)))
        aside[starts[np.logical_and.reduceat(aside, starts)]] = False
    return np.sort(order[~aside]), np.sort(order[aside])


def row_hashes(examples: Examples) -> HostArray:
    """64 bits for each row of inputs and targets, the same whether the inputs are dense or sparse.

    A memory map is not read through for this: its rows go by their positions, and by a sample of them all.
    """
    x, y, _ = examples.in_memory()
    columns = slice(None, None, x.shape[1] // _HASHED_COLUMNS + 1)
    hashes = np.empty(len(y), np.uint64)
    for span in inputs.spans(range(len(y)), _CHUNK_VALUES // _HASHED_COLUMNS):
        part = x[span, columns].toarray() if is_sparse(x) else x[span, columns]
        with np.errstate(over="ignore"):
            values = np.hstack([part, y[span].reshape(len(part), -1)], dtype=np.float32, casting="unsafe") + 0
        factors = np.cumprod(np.full(values.shape[1], _MIX))
        hashes[span] = np.einsum("ij,j->i", values.view(np.uint32), factors)
    if len(y) < len(examples.y):
        first = int(_digest(hashes)[:15], 16)
        return np.arange(first, first + len(examples.y), dtype=np.uint64)
    return hashes


class Seen(NamedTuple):
    """One data set that was trained on. It holds nothing of any single row, so a model file gives none away."""

    rows: int
    digest: str  # of the sorted row hashes
    trained: HostArray  # a bit for each row, in that order; set unless the row is sure to have been held out

    @staticmethod
    def of(hashes: HostArray, trained: HostArray) -> Seen:
        order = np.argsort(hashes, kind="stable")
        return Seen(len(hashes), _digest(hashes[order]), np.packbits(trained[order]))

    def leads(self, hashes: HostArray) -> bool:
        """Whether the rows are this data set, in any order, and perhaps more after it."""
        return self.rows <= len(hashes) and _digest(np.sort(hashes[: self.rows])) == self.digest


def _digest(hashes: HostArray) -> str:
    return hashlib.sha256(hashes.astype("<u8", copy=False).data).hexdigest()


def trained_rows(seen: Sequence[Seen], hashes: HostArray) -> HostArray:
    """Which rows were trained on, for as many of the first rows as are a known data set."""
    for record in sorted(seen, key=lambda record: -record.rows):
        if record.leads(hashes):
            trained = np.empty(record.rows, bool)
            trained[np.argsort(hashes[: record.rows], kind="stable")] = np.unpackbits(record.trained, count=record.rows)
            return trained
    return np.empty(0, bool)


def updated(seen: Sequence[Seen], hashes: HostArray, trained: HostArray) -> tuple[Seen, ...]:
    """The records, once these rows are `trained` on. A data set that does not lead them may share any row with them."""
    if np.array_equal(trained_rows(seen, hashes), trained):
        return tuple(seen)
    earlier = [
        Seen.of(hashes[: record.rows], trained[: record.rows])
        if record.leads(hashes)
        else record._replace(trained=np.full_like(record.trained, 0xFF))
        for record in seen
    ]
    latest = Seen.of(hashes, trained)
    return (*(record for record in earlier if record.digest != latest.digest), latest)
