"""Opening data files, within limits on what they may expand to."""

import gzip
import io
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO

MAX_ARRAY_BYTES = 64 << 30
MAX_TEXT_BYTES = 4 << 30
MAX_EXPANSION = 1032  # the most that deflate can do
_ENCODINGS = ("utf-8", "windows-1252")
_GZIP = b"\x1f\x8b"
_BLOCK = 1 << 20


def is_gzip(path: Path) -> bool:
    with path.open("rb") as file:
        return file.read(2) == _GZIP


@contextmanager
def opened(path: Path) -> Iterator[IO[bytes] | gzip.GzipFile]:
    """The file's bytes, through gzip if they are compressed. It may be a pipe."""
    with path.open("rb") as file:
        try:
            yield gzip.GzipFile(fileobj=file) if file.peek(2).startswith(_GZIP) else file
        except (EOFError, zlib.error, gzip.BadGzipFile) as error:
            raise ValueError(f"{path} is damaged or cut short: {error}") from None


def read_up_to(file: IO[bytes] | io.BufferedIOBase, size: int) -> bytes:
    """Memory grows with the bytes that are really there, whatever `size` is."""
    payload = io.BytesIO()
    while block := file.read(min(_BLOCK, size - payload.tell())):
        payload.write(block)
    return payload.getvalue()


def check_array_size(source: object, shape: tuple[int, ...], size: int, available: int) -> None:
    """Refuse what a header claims before any memory is spent on it."""
    claim = f"its header claims an array of shape {shape!s:.80}"
    if size > available or any(not 0 <= length < 2**32 for length in shape):
        raise ValueError(f"{source} is damaged or cut short: {claim}, which the file cannot hold")
    if size > MAX_ARRAY_BYTES:
        raise ValueError(f"{source} is too large: {claim}, and the limit is {MAX_ARRAY_BYTES >> 30} GiB")


def read_text(path: Path, encoding: str | None) -> str:
    """With "\\n" for every line end."""
    from bs4.dammit import UnicodeDammit

    with opened(path) as file:
        oversize = path.stat().st_size > MAX_TEXT_BYTES
        if oversize or len(payload := read_up_to(file, MAX_TEXT_BYTES + 1)) > MAX_TEXT_BYTES:
            raise ValueError(f"{path} holds more than {MAX_TEXT_BYTES >> 30} GiB of text; save it as Parquet or .npy")
    try:
        text = (
            payload.decode(encoding) if encoding else UnicodeDammit(payload, user_encodings=_ENCODINGS).unicode_markup
        )
    except UnicodeError as error:
        raise ValueError(f"{path} is not text in {encoding}: {error}") from None
    text = (text or "").removeprefix("\N{BYTE ORDER MARK}")
    return text.replace("\r\n", "\n").replace("\r", "\n") if "\r" in text else text
