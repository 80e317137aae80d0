"""The libsvm format, also known as svmlight."""

import io
import re
from dataclasses import replace

import numpy as np

from gpubp.tabular.columns.table import Cells
from gpubp.tabular.readers.arrays import Arrays

MAX_SPARSE_COLUMNS = 1 << 24
_NUMBER = r"(?:[-+.0-9e]++|nan|inf(?:inity)?)++"
_PAIR = rf"(?:[0-9]++|qid):{_NUMBER}"
_END = r"[ \t]*+(?:#.*+)?(?:\n|\Z)"
# A row of zeros is a label alone, and a pair alone could be a time of day: neither identifies the format.
_SHORT_LINES = rf"(?:[ \t]*+(?:{_PAIR}|{_NUMBER})?{_END})*+"
_START = re.compile(rf"{_SHORT_LINES}[ \t]*+(?:{_PAIR}|{_NUMBER})(?:[ \t]++{_PAIR})++{_END}", re.IGNORECASE)


def is_libsvm(text: str, expected: bool) -> bool:
    """Decide by the first line that has more than one field. If there is none, go by `expected`."""
    return bool(_START.match(text) or (expected and re.fullmatch(_SHORT_LINES, text, re.IGNORECASE)))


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
    labels = replace(Cells.of_numbers(y), originals=np.array([line.split(None, 1)[0] for line in lines], object))
    return Arrays(x, y=None if np.isnan(y).all() else labels, libsvm=True)
