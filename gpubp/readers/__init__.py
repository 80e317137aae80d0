"""Reading data. A file's format is told from its contents, so that its name does not matter."""

import os
from pathlib import Path
from typing import Any

import numpy as np

from gpubp import inputs
from gpubp.readers import arrays, delimited, files, frames, idx, libsvm, numpy_files, query
from gpubp.readers.arrays import Arrays
from gpubp.readers.hints import Hints
from gpubp.tables.table import Table
from gpubp_kernels.backend import is_sparse

__all__ = ["Arrays", "Dataset", "Hints", "read"]

Dataset = Table | Arrays

_NOT_READ = {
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
        x = x.tocsr() if is_sparse(x) else inputs.as_array("the data", x)
        return [arrays.from_arrays(x, None if y is None else np.asarray(y), "the data")]
    if data == "digits":
        return [arrays.read_digits()]
    path = Path(data)
    if path.is_dir():
        return _read_folder(path, hints, test_only)
    head = b""
    if path.is_file():  # a pipe can be read only once, and is taken for text
        with files.opened(path) as file:
            head = file.read(8)
    if path.suffix.lower() in (".xlsx", ".ods"):
        raise ValueError(f"{path} is a spreadsheet; save it as CSV")
    if head.startswith((b"PK\3\4", b"PK\5\6")) or path.suffix.lower() == ".npz":
        return list(numpy_files.read_npz(path, test_only, hints.array))
    if head.startswith(b"\x93NUMPY") or path.suffix.lower() == ".npy":
        return [numpy_files.read_npy(path, hints.array)]
    if head.startswith(b"PAR1\x15") or path.suffix.lower() == ".parquet":
        return [query.read_parquet(path, hints.verbatim)]
    for magic, what in _NOT_READ.items():
        if head.startswith(magic):
            raise ValueError(f"{path} is {what}")
    text = files.read_text(path, hints.encoding)
    if hints.separator is None and libsvm.is_libsvm(text):
        return [libsvm.read_libsvm(text, path)]
    return [delimited.read_delimited(text, path, hints)]


def _read_folder(folder: Path, hints: Hints, test_only: bool) -> list[Dataset]:
    if parts := idx.read_idx_folder(folder, test_only):
        return list(parts)
    if any(folder.glob("*.npy")):
        return list(numpy_files.read_npy_folder(folder, test_only, hints.array))
    raise ValueError(f"{folder} is a folder with neither IDX files, such as train-images-idx3-ubyte, nor .npy files")
