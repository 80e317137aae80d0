"""Reading data. A file's format is told from its contents, so that its name does not matter."""

import csv
import os
import re
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from gpubp.data import inputs
from gpubp.tabular.columns.table import Table
from gpubp.tabular.readers import (
    arff_files,
    arrays,
    delimited,
    files,
    frames,
    idx,
    json_files,
    libsvm,
    numpy_files,
    parquet,
)
from gpubp.tabular.readers.arrays import Arrays
from gpubp.tabular.readers.hints import Hints
from gpubp_kernels.backend import is_sparse

__all__ = ["Arrays", "Hints", "TableOrArrays", "read"]

TableOrArrays = Table | Arrays

_NOT_READ = {  # by the pattern of the first bytes
    b"\xd0\xcf\x11\xe0": "a spreadsheet; save it as CSV",
    b"\x80[\x04\x05]\x95": "a pickle, which is never loaded; save the data as CSV, Parquet or .npz",
    b"\x89HDF": "HDF5; save the data as CSV, Parquet or .npz",
    b"ARROW1": "an Arrow file; save it as Parquet",
    b"BZh9": "compressed with bzip2; unpack it first",
    b"\xfd7zXZ": "compressed with xz; unpack it first",
    b"[(]\xb5/\xfd": "compressed with zstd; unpack it first",
    b"\x1f\x8b|PK\3\4": "packed twice; unpack it first",
    b".{257}ustar(\0|  \0)": "a tar archive; unpack it first",
    b"\0\0\x08": "one IDX file; give the folder that holds it",
}


def read(data: Any, hints: Hints, test_only: bool = False) -> list[TableOrArrays]:
    """The rows of `data`, followed by its test rows if it sets some apart. `test_only` gives just the last."""
    parts = _read_path(data, hints, test_only) if isinstance(data, str | os.PathLike) else [_read_object(data, hints)]
    return [_with_spelling(part, hints) for part in parts]


def _with_spelling(data: TableOrArrays, hints: Hints) -> TableOrArrays:
    """Attach the user's decimal mark and order of dates, which apply to a table's text in any format."""
    if isinstance(data, Arrays) or not (hints.decimal or hints.dates):
        return data
    columns = {
        name: replace(cells, decimal=hints.decimal or cells.decimal, dates=hints.dates)
        for name, cells in data.columns.items()
    }
    return replace(data, columns=columns)


def _read_object(data: Any, hints: Hints) -> TableOrArrays:
    """A frame or an array, alone or as the X of a pair (X, y)."""
    x, y = data if isinstance(data, tuple) and len(data) == 2 else (data, None)
    if not frames.is_frame(x):
        x = x.tocsr() if is_sparse(x) else inputs.as_array("the data", x)
        return replace(arrays.from_arrays(x, y, "the data"), typed=True)
    table = frames.from_frame(x, hints.as_version_1)
    return table if x is data else replace(arrays.with_targets(table, y, "the data"), y_name=frames.name_of(y) or "y")


def _read_path(data: str | os.PathLike[str], hints: Hints, test_only: bool) -> Sequence[TableOrArrays]:
    if data == "digits" and not os.path.lexists(data):
        return [arrays.read_digits()]
    path = Path(data)
    if path.is_dir():
        if parts := idx.read_idx_folder(path, test_only):
            return parts
        if any(path.glob("*.npy")):
            return numpy_files.read_npy_folder(path, test_only, hints.array)
        raise ValueError(f"{path} is a folder with neither IDX files, such as train-images-idx3-ubyte, nor .npy files")
    if path.suffix.lower() in (".xlsx", ".ods"):
        raise ValueError(f"{path} is a spreadsheet; save it as CSV")
    head = b""
    if path.is_file():  # a pipe can be read only once, and is taken for text
        if files.holds_arrays(path) or path.suffix.lower() == ".npz":
            return numpy_files.read_npz(path, test_only, hints.array)
        with files.opened(path) as file:
            head = file.read(512)
    if head.startswith(b"\x93NUMPY") or path.suffix.lower() == ".npy":
        return [numpy_files.read_npy(path, hints.array)]
    if head.startswith(b"PAR1\x15") or path.suffix.lower() == ".parquet":
        return [parquet.read_parquet(path, hints)]
    for magic, what in _NOT_READ.items():
        if re.match(magic, head, re.DOTALL):
            raise ValueError(f"{path} is {what}")
    return [_read_text(path, hints)]


def _read_text(path: Path, hints: Hints) -> TableOrArrays:
    """Detect the format of a text file, and parse it. If the user gave a separator, it is CSV."""
    text, unchanged = files.read_text(path, hints.encoding)
    if hints.separator is None and libsvm.is_libsvm(text, hints.libsvm):
        return libsvm.read_libsvm(text, path)
    usual = csv.field_size_limit(2**31 - 1)  # the process has one such limit, so it is put back
    try:
        if hints.separator is None and json_files.is_json(text):
            return json_files.read_json(text, hints)
        if hints.separator is None and arff_files.is_arff(text):
            return arff_files.read_arff(text)
        return delimited.read_delimited(text, hints, path if unchanged else None)
    except ValueError as error:
        raise ValueError(f"cannot read {path} as a table: {error}") from None
    finally:
        csv.field_size_limit(usual)
