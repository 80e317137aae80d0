"""Opening data files, within limits on what they may expand to."""

import gzip
import io
import math
import re
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any, Literal

import numpy as np

from gpubp_kernels.backend import HostArray

MAX_ARRAY_BYTES = 64 << 30
MAX_ROW_VALUES = 1 << 26
MAX_TEXT_BYTES = 4 << 30
MAX_EXPANSION = 1032  # the most that deflate can do
_ENCODINGS = ("utf-8", "windows-1252", "latin-1")  # after any that a byte-order mark names
_CONTROLS = re.compile("[\x01-\x08\x0e-\x19]")
_GZIP = b"\x1f\x8b"
_BLOCK = 1 << 20

Stream = IO[bytes] | gzip.GzipFile
Order = Literal["C", "F"]


def is_gzip(path: Path) -> bool:
    with path.open("rb") as file:
        return file.read(2) == _GZIP


def most_bytes(path: Path) -> int:
    """What `opened` could give at most."""
    return path.stat().st_size * (MAX_EXPANSION if is_gzip(path) else 1)


@contextmanager
def opened(path: Path) -> Iterator[Stream]:
    """The file's bytes, through gzip if they are compressed. It may be a pipe."""
    with path.open("rb") as file:
        try:
            yield gzip.GzipFile(fileobj=file) if file.peek(2).startswith(_GZIP) else file
        except (EOFError, zlib.error, gzip.BadGzipFile) as error:
            raise ValueError(f"{path} is damaged or cut short: {error}") from None


def _read_up_to(file: Stream, size: int) -> bytes:
    """Memory grows with the bytes that are really there, whatever `size` is."""
    payload = io.BytesIO()
    while block := file.read(min(_BLOCK, size - payload.tell())):
        payload.write(block)
    return payload.getvalue()


def claimed_bytes(source: object, dtype: np.dtype[Any], shape: tuple[int, ...], available: int) -> int:
    """The size of the array that a header claims, which is refused before any memory is spent on it."""
    # An axis of length 0 must not let the others claim what they like.
    if math.prod(max(1, length) for length in shape[1:]) > MAX_ROW_VALUES or min(shape, default=0) < 0:
        raise ValueError(f"{source} is damaged or too large: its header claims an array of shape {shape!s:.80}")
    if (size := math.prod(shape) * dtype.itemsize) > available or max(shape, default=0) > max(
        available, MAX_ROW_VALUES
    ):
        raise ValueError(f"{source} is damaged or cut short: it cannot hold an array of shape {shape!s:.80}")
    return size


def read_array(
    file: Stream, source: object, dtype: np.dtype[Any], shape: tuple[int, ...], available: int, order: Order = "C"
) -> HostArray:
    """The rest of `file`, which has at most `available` bytes, as the array that its header claims."""
    if (size := claimed_bytes(source, dtype, shape, available)) > MAX_ARRAY_BYTES:
        raise ValueError(f"{source} holds more than {MAX_ARRAY_BYTES >> 30} GiB: save it as an uncompressed .npy file")
    if len(payload := _read_up_to(file, size + 1)) != size:
        raise ValueError(f"{source} is damaged or cut short: its header claims {size:,} bytes of data")
    return np.frombuffer(payload, dtype).reshape(shape, order=order)


def read_text(path: Path, encoding: str | None) -> str:
    """With "\\n" for every line end."""
    from bs4.dammit import UnicodeDammit

    with opened(path) as file:
        oversize = path.stat().st_size > MAX_TEXT_BYTES
        if oversize or len(payload := _read_up_to(file, MAX_TEXT_BYTES + 1)) > MAX_TEXT_BYTES:
            raise ValueError(f"{path} holds more than {MAX_TEXT_BYTES >> 30} GiB of text; save it as Parquet or .npy")
    if not payload[:5].strip(b"\xef\xbb\xbf\xff\xfe"):  # no more than a byte-order mark
        raise ValueError(f"{path} is empty")
    try:
        text = (
            payload.decode(encoding) if encoding else UnicodeDammit(payload, user_encodings=_ENCODINGS).unicode_markup
        )
    except UnicodeError as error:
        raise ValueError(f"{path} is not text in {encoding}: {error}") from None
    text = (text or "").removeprefix("\N{BYTE ORDER MARK}")
    if 100 * len(_CONTROLS.findall(head := text[:4096])) > 3 * len(head):
        raise ValueError(f"{path} is not text, nor in another format that gpubp reads")
    return text.replace("\r\n", "\n").replace("\r", "\n") if "\r" in text else text
