"""The libsvm format, also known as svmlight."""

import io
import re
from dataclasses import replace
from itertools import islice

import numpy as np

from gpubp.readers.arrays import Arrays
from gpubp.tables.table import Cells

MAX_SPARSE_COLUMNS = 1 << 24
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
    labels = replace(Cells.of_numbers(y), originals=np.array([line.split(None, 1)[0] for line in lines], object))
    return Arrays(x, None if np.isnan(y).all() else labels, libsvm=True)
