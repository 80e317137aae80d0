"""A whole table as a matrix of inputs."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict, dataclass, replace
from typing import Any

import numpy as np

from gpubp.tabular.advice import option
from gpubp.tabular.columns import categories, features
from gpubp.tabular.columns.features import Category, Feature
from gpubp.tabular.columns.inference import Column, infer
from gpubp.tabular.columns.table import Cells, Table, name_key, quoted
from gpubp_kernels.backend import HostArray

_CHUNK_VALUES = 1 << 20
_THREADS = 2  # more would only wait for the GIL
_DENSE_VALUES = 1 << 27  # a larger matrix, if it is mostly one-hot, is sparse
_MAX_RAMPS, _ROWS_PER_RAMP, _RAMP_INPUTS, _RAMP_VALUES = 16, 32, 512, 1 << 26


@dataclass(frozen=True)
class TableEncoder:
    names: tuple[str, ...]  # all columns of the training table, the target too
    has_header: bool
    features: tuple[Feature, ...]
    as_version_1: bool = True  # as in format version 1; see `Hints`
    forced: tuple[tuple[str, str], ...] = ()  # the columns whose use the user asked for, each with that use

    @staticmethod
    def fitted(
        table: Table, target: str, rows: HostArray, forced: Mapping[str, str], straight: bool
    ) -> tuple[TableEncoder, list[Column], list[Any]]:
        """Fit on the training `rows`. Return the encoder, its use of each column, and what `read` gives for `table`."""
        others = {name: cells for name, cells in table.columns.items() if name != target}
        # Ramps let a network bend sharply along a column. They need rows to learn from, and they cost time and memory.
        ramps = min(
            _MAX_RAMPS,
            len(rows) // _ROWS_PER_RAMP,
            min(_RAMP_INPUTS, _RAMP_VALUES // len(table)) // max(1, len(others)),
        )
        columns = [infer(name, cells, rows, forced.get(name), ramps, straight) for name, cells in others.items()]
        # In order of name, so that the order of the file's columns changes nothing.
        used = sorted((column for column in columns if column.feature), key=lambda column: name_key(column.name))
        if not used:
            reasons = "".join(f"; {quoted(column.name)} was left out ({column.detail})" for column in columns[:5])
            keep = f"Keep one with {option('numbers')} or {option('categories')}"
            remedy = keep if columns else f"Is {option('separator')} needed?"
            raise ValueError(f"there is no column to learn {quoted(target)} from{reasons}. {remedy}")
        kept = tuple(column.feature for column in used if column.feature)
        names = tuple(dict.fromkeys([*table.columns, target]))
        encoder = TableEncoder(names, table.has_header, kept, as_version_1=False, forced=tuple(forced.items()))
        return encoder, [column._replace(values=None) for column in columns], [column.values for column in used]

    @property
    def width(self) -> int:
        return sum(feature.width for feature in self.features)

    def aligned(self, table: Table, target: str) -> Table:
        """The features' columns of `table`, under their names in training, and its targets if it has them."""
        found = self._matched(table, target)
        columns = replace(table, columns=found).select([feature.name for feature in self.features])
        return Table(columns, y=found.get(target) if table.y is None else table.y)

    def _matched(self, table: Table, target: str) -> dict[str, Cells]:
        """Columns match by name, or by position if the training table had none."""
        given = list(table.columns)
        if not self.has_header and not (table.has_header and set(given) & set(self.names)):
            names = [name for name in self.names if name != target or len(given) == len(self.names)]
            if len(given) != len(names):
                raise ValueError(
                    f"the table has {len(given)} columns, but the model was trained on {len(self.names)} unnamed ones, "
                    "of which only the target may be left out"
                )
            return dict(zip(names, table.columns.values(), strict=True))
        known, used = set(self.names), {target, *(feature.name for feature in self.features)}
        for name, written in table.written.items():
            if written in used and name not in known:
                raise ValueError(f"the table has more than one column named {quoted(written)}; keep only one")
        ours, theirs = _by_key(known - set(given)), _by_key(set(given) - known)
        return table.columns | {ours[key]: table.columns[theirs[key]] for key in ours.keys() & theirs.keys()}

    def read(self, table: Table) -> list[Any]:
        """Each feature's values in an aligned `table`."""
        return [feature.read(table.columns[feature.name]) for feature in self.features]

    def cells(self, values: Sequence[Any]) -> HostArray:
        """(rows, features): each feature's value before expansion. It is bitwise equal on every processor."""
        pairs = zip(self.features, values, strict=True)
        return np.stack([feature.cells(column) for feature, column in pairs], dtype=np.float32).T

    def matrix(self, values: Sequence[Any]) -> Any:
        """(rows, width): the network's inputs."""
        rows = len(values[0])
        stored = sum(1 if isinstance(feature, Category) else feature.width for feature in self.features)
        if rows * self.width > _DENSE_VALUES and 4 * stored < self.width:
            return self._sparse(values, rows, stored)
        x = np.empty((rows, self.width), np.float32)
        size = max(1024, _CHUNK_VALUES // self.width)

        def fill(first: int) -> None:
            chunk, start = np.empty((self.width, min(size, rows - first)), np.float32), 0
            for feature, column in zip(self.features, values, strict=True):
                feature.expand(column[first : first + size], chunk[start : start + feature.width])
                start += feature.width
            x[first : first + size] = chunk.T

        if rows <= size:
            fill(0)
        else:
            with ThreadPoolExecutor(_THREADS) as pool:
                list(pool.map(fill, range(0, rows, size)))
        return x

    def _sparse(self, values: Sequence[Any], rows: int, stored: int) -> Any:
        from scipy.sparse import csr_array

        data, places = np.empty((stored, rows), np.float32), np.empty((stored, rows), np.int32)
        slot = start = 0
        for feature, column in zip(self.features, values, strict=True):
            if isinstance(feature, Category):
                data[slot], places[slot] = column != categories.UNKNOWN, start + np.maximum(column, 0)
                slot += 1
            else:
                feature.expand(column, data[slot : slot + feature.width])
                places[slot : slot + feature.width] = start + np.arange(feature.width)[:, None]
                slot += feature.width
            start += feature.width
        x = csr_array((data.T.ravel(), places.T.ravel(), np.arange(rows + 1) * stored), (rows, self.width))
        x.eliminate_zeros()
        return x

    def describe(self) -> dict[str, Any]:
        return {"kind": "table"} | asdict(self)

    @staticmethod
    def restore(description: dict[str, Any]) -> TableEncoder:
        restored = tuple(map(features.restore, description["features"]))
        names, as_version_1 = tuple(map(str, description["names"])), bool(description.get("as_version_1", True))
        forced = tuple((str(name), str(use)) for name, use in description.get("forced", ()))
        return TableEncoder(names, bool(description["has_header"]), restored, as_version_1, forced)


def _by_key(names: set[str]) -> dict[str, str]:
    """Map keys to names. Names that share a key are left out, since matching them would be a guess."""
    counts = Counter(map(name_key, names))
    return {key: name for name in names if counts[key := name_key(name)] == 1}
