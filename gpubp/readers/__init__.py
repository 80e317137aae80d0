"""Reading data. A file's format is told from its contents, so that its name does not matter."""

import os
from pathlib import Path
from typing import Any

import numpy as np

from gpubp import inputs
from gpubp.readers import arrays, delimited, files, frames, query
from gpubp.readers.arrays import Arrays
from gpubp.readers.hints import Hints
from gpubp.tables.table import Table

__all__ = ["Arrays", "Dataset", "Hints", "read"]

Dataset = Table | Arrays

_NOT_READ = {
    b"\x93NUMPY": "a single NumPy array; save inputs and targets together with numpy.savez(path, X=..., y=...)",
    b"\xd0\xcf\x11\xe0": "a spreadsheet; save it as CSV",
    b"\x80\x04\x95": "a pickle, which is never loaded; save the data as CSV, Parquet or .npz",
    b"\x80\x05\x95": "a pickle, which is never loaded; save the data as CSV, Parquet or .npz",
    b"\x89HDF": "HDF5; save the data as CSV, Parquet or .npz",
    b"ARROW1": "an Arrow file; save it as Parquet",
    b"BZh9": "compressed with bzip2; unpack it first",
    b"\xfd7zXZ": "compressed with xz; unpack it first",
    b"\x28\xb5\x2f\xfd": "compressed with zstd; unpack it first",
    b"\0\0\x08": "one IDX file; give the folder that holds it",
}


def read(data: Any, hints: Hints, test_only: bool = False) -> list[Dataset]:
    """A path's or a frame's rows, followed by its test rows if it sets some apart. `test_only` gives just the last."""
    if frames.is_frame(data):
        return [frames.from_frame(data)]
    if not isinstance(data, str | os.PathLike):
        x, y = data if isinstance(data, tuple) and len(data) == 2 else (data, None)
        return [arrays.from_arrays(inputs.as_array("the data", x), None if y is None else np.asarray(y), "the data")]
    if data == "digits":
        return [arrays.read_digits()]
    path = Path(data)
    if path.is_dir():
        return list(arrays.read_idx_folder(path, test_only))
    head = b""
    if path.is_file():  # a pipe can be read only once, and is taken for text
        with files.opened(path) as file:
            head = file.read(8)
    if path.suffix.lower() in (".xlsx", ".ods"):
        raise ValueError(f"{path} is a spreadsheet; save it as CSV")
    if head.startswith((b"PK\3\4", b"PK\5\6")) or path.suffix.lower() == ".npz":
        return list(arrays.read_npz(path, test_only, hints.array))
    if head.startswith(b"PAR1\x15") or path.suffix.lower() == ".parquet":
        return [query.read_parquet(path, hints.verbatim)]
    for magic, what in _NOT_READ.items():
        if head.startswith(magic):
            raise ValueError(f"{path} is {what}")
    text = files.read_text(path, hints.encoding)
    if hints.separator is None and arrays.is_libsvm(text):
        return [arrays.read_libsvm(text, path)]
    return [delimited.read_delimited(text, path, hints)]
