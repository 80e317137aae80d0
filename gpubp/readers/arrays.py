"""Data that is numbers already: the built-in digits, IDX folders, .npz and libsvm."""

import gzip
import importlib.util
import io
import math
import re
import struct
import zipfile
import zlib
from dataclasses import dataclass, field, replace
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np

from gpubp.readers import files
from gpubp.tables.table import Cells, listed
from gpubp_kernels.backend import HostArray

MAX_SPARSE_COLUMNS = 1 << 24


@dataclass
class Arrays:
    x: Any  # (rows, ...) real numbers, or SciPy CSR
    y: Cells | HostArray | None  # one target per row, or (rows, outputs)
    labelled: bool = False  # whole-number targets are classes, as far as the format says
    named: bool = False  # the targets can be chosen by name
    notes: list[str] = field(default_factory=list)

    def __len__(self) -> int:
        return int(self.x.shape[0])


def from_arrays(x: HostArray, y: HostArray | None, source: object) -> Arrays:
    if x.dtype.kind not in "fiub" or not x.ndim or not x.size:
        raise ValueError(f"{source}: the inputs must be rows of real numbers, not {x.dtype} of shape {x.shape}")
    x = x.astype(x.dtype.newbyteorder("="), copy=False)
    if y is None:
        return Arrays(x, None)
    if y.ndim not in (1, 2) or len(y) != len(x) or not y.size:
        raise ValueError(f"{source}: there are {len(x):,} rows of inputs, but targets of shape {y.shape}")
    y = y[:, 0] if y.shape[1:] == (1,) else y
    if y.ndim == 1 and y.dtype.kind in "US":
        words = y.astype(str).tolist()
        return Arrays(x, Cells.of_words(np.full(len(y), np.nan), np.arange(len(y)), words))
    if y.dtype.kind not in "fiub":
        raise ValueError(f"{source}: the targets must be numbers or text, not {y.dtype}")
    if y.ndim == 2 and ((y == 0) | (y == 1)).all() and (y.sum(axis=1) == 1).all():
        y = y.argmax(axis=1)
    if y.ndim == 2:
        return Arrays(x, y.astype(np.float64))
    return Arrays(x, Cells.of_numbers(y), labelled=y.dtype.kind != "f" and 0 <= y.min() <= 1)


def read_digits() -> Arrays:
    """scikit-learn's 1,797 handwritten digits, 8 by 8, from its file: importing the package would take a second."""
    spec = importlib.util.find_spec("sklearn")
    if spec is None or spec.origin is None:
        raise ImportError("the digits come with scikit-learn, which is not installed")
    with gzip.open(Path(spec.origin).parent / "datasets" / "data" / "digits.csv.gz") as file:
        rows = np.loadtxt(file, delimiter=",").astype(np.uint8)
    return from_arrays(rows[:, :-1].reshape(-1, 8, 8), rows[:, -1], "digits")


# IDX

_IDX_TYPES = {0x08: "u1", 0x09: "i1", 0x0B: ">i2", 0x0C: ">i4", 0x0D: ">f4", 0x0E: ">f8"}
_IDX_NAME = re.compile(r"(train|t10k|test)[-_.](images|labels)[-_.]idx[0-9]", re.IGNORECASE)


def read_idx(path: Path) -> HostArray:
    with files.opened(path) as file:
        head = file.read(4)
        if len(head) < 4 or head[:2] != b"\0\0" or head[2] not in _IDX_TYPES or not 1 <= head[3] <= 32:
            raise ValueError(f"{path} is not an IDX file")
        if len(lengths := file.read(4 * head[3])) < 4 * head[3]:
            raise ValueError(f"{path} is cut short within its header")
        shape, dtype = struct.unpack(f">{head[3]}I", lengths), np.dtype(_IDX_TYPES[head[2]])
        size = math.prod(shape) * dtype.itemsize
        files.check_array_size(
            path, shape, size, path.stat().st_size * (files.MAX_EXPANSION if files.is_gzip(path) else 1)
        )
        payload = files.read_up_to(file, size + 1)
    if len(payload) != size:
        raise ValueError(f"{path} is damaged or cut short: its header claims {size:,} bytes of data, of shape {shape}")
    return np.frombuffer(payload, dtype).reshape(shape)


def read_idx_folder(folder: Path, test_only: bool) -> list[Arrays]:
    """The training part, then the test part, as far as they are there."""
    found: dict[tuple[bool, str], Path] = {}
    for path in sorted([*folder.iterdir(), *folder.glob("*/*")], key=lambda path: (len(path.parts), path.name)):
        if path.is_file() and not path.name.startswith(".") and (match := _IDX_NAME.search(path.name)):
            first = found.setdefault((match[1].lower() != "train", match[2].lower()), path)
            if first.name[: match.start(1)] + match[1] != path.name[: match.end(1)]:
                raise ValueError(f"{folder} holds more than one data set: {first.name} and {path.name}")
    parts = [test for test in (False, True) if (test, "images") in found]
    if not parts:
        raise ValueError(
            f"{folder} is a folder without IDX files, such as train-images-idx3-ubyte and train-labels-idx1-ubyte"
        )
    return [
        from_arrays(read_idx(found[test, "images"]), read_idx(labels) if labels else None, found[test, "images"])
        for test in parts[-1 if test_only else 0 :]
        for labels in [found.get((test, "labels"))]
    ]


# .npz

_INPUT_NAMES = ("x", "data", "images", "features", "inputs", "arr0")
_TARGET_NAMES = ("y", "target", "targets", "labels", "label", "arr1")


def read_npz(path: Path, test_only: bool, target: str | None) -> list[Arrays]:
    """Arrays named X and y, or x_train, y_train, x_test and y_test, or the like. `target` names another y."""
    try:
        with zipfile.ZipFile(path) as archive:
            names = [name.removesuffix(".npy") for name in archive.namelist() if name.endswith(".npy")]
            targets = _TARGET_NAMES if target is None else (target,)
            pairs = [
                (_npz_member(names, _INPUT_NAMES, part), _npz_member(names, targets, part))
                for part in ("train", "", "test")
            ]
            pairs = [pair for pair in (pairs[0] if pairs[0][0] else pairs[1], pairs[2]) if pair[0]]
            if not pairs:
                raise ValueError(
                    f"{path} should hold arrays named X and y, or x_train, y_train, x_test and y_test; "
                    f"it holds {listed(names) or 'none'}"
                )
            return [
                replace(
                    from_arrays(_read_member(archive, x, path), _read_member(archive, y, path) if y else None, path),
                    named=True,
                )
                for x, y in pairs[-1 if test_only else 0 :]
            ]
    except (zipfile.BadZipFile, zlib.error, EOFError, NotImplementedError, RuntimeError) as error:
        raise ValueError(f"{path} is damaged, or is not an .npz file: {error}") from None


def _npz_member(names: list[str], roles: tuple[str, ...], part: str) -> str:
    by_key = {name.lower().replace("_", ""): name for name in names}
    keys = (key.lower().replace("_", "") for role in roles for key in (role + part, part + role))
    return next((by_key[key] for key in keys if key in by_key), "")


def _read_member(archive: zipfile.ZipFile, name: str, path: Path) -> HostArray:
    source, info = f"{path} (array {name!r})", archive.getinfo(f"{name}.npy")
    with archive.open(info) as file:
        try:
            first_version = np.lib.format.read_magic(file) == (1, 0)
            read_header = np.lib.format.read_array_header_1_0 if first_version else np.lib.format.read_array_header_2_0
            shape, fortran, dtype = read_header(file)
        except ValueError as error:
            raise ValueError(f"{source} is damaged: {error!s:.100}") from None
        if dtype.hasobject:
            raise ValueError(f"{source} holds pickled objects, which are never loaded: save it as numbers or text")
        size = math.prod(shape) * max(dtype.itemsize, 1)
        files.check_array_size(source, shape, size, min(info.file_size, path.stat().st_size * files.MAX_EXPANSION))
        payload = files.read_up_to(file, size + 1)
    if len(payload) != size:
        raise ValueError(f"{source} is damaged or cut short: its header claims {size:,} bytes of data")
    return np.frombuffer(payload, dtype).reshape(shape, order="F" if fortran else "C")


# libsvm

_PAIR = r"(?:[0-9]+|qid):[-+.0-9eE]+"
_LIBSVM_LINE = re.compile(rf"[ \t]*(?:[-+.,0-9eE]+[ \t]+)?{_PAIR}(?:[ \t]+{_PAIR})*[ \t]*(?:#.*)?")


def is_libsvm(text: str) -> bool:
    """A row of zeros is a label alone, so lines of one field are not looked at."""
    first = (match[0] for match in islice(re.finditer(".+", text), 20))
    lines = [line for line in first if len(line.split("#")[0].split(None, 1)) > 1]
    return bool(lines) and all(_LIBSVM_LINE.fullmatch(line) and "," not in line.split()[0] for line in lines)


def read_libsvm(text: str, source: object) -> Arrays:
    """Column j is the file's index j, so column 0 is empty in a file that counts from 1. Lines may lack labels."""
    from sklearn.datasets import load_svmlight_file

    lines = [line for raw in text.split("\n") if (line := raw.split("#", 1)[0].strip())]
    lines = [f"nan {line}" if ":" in line.split(None, 1)[0] else line for line in lines]
    try:
        x, y = load_svmlight_file(io.BytesIO("\n".join(lines).encode()), zero_based=True)
    except (ValueError, OverflowError) as error:
        raise ValueError(f"{source} is not valid libsvm: {error!s:.150}") from None
    if x.shape[1] > MAX_SPARSE_COLUMNS:
        raise ValueError(f"{source} has an index of {x.shape[1] - 1:,}; the limit is {MAX_SPARSE_COLUMNS - 1:,}")
    labels = replace(Cells.of_numbers(y), originals=[line.split(None, 1)[0] for line in lines])
    return Arrays(x, None if np.isnan(y).all() else labels)
