"""Which words are the same category: `Yes`, `yes ` and `YES.` are, and so are `1` and `1.0`; `a` and `A` may not be."""

import math
from collections import Counter, defaultdict
from collections.abc import Sequence

import numpy as np

from gpubp.tables.table import Cells, clean, is_missing, number_text
from gpubp_kernels.backend import HostArray

MISSING = ""
UNKNOWN = -1


def exact_key(word: str) -> str:
    word = clean(word)
    if is_missing(word):
        return MISSING
    if word[0] in "0123456789+-.":
        try:
            return number_text(float(word)) if math.isfinite(float(word)) else word
        except ValueError:
            pass
    return word


def loose_key(word: str) -> str:
    key = exact_key(word).casefold()
    return key.removesuffix(".") or key


def tally(cells: Cells) -> dict[str, int]:
    """Each category's count, under its most common spelling, in order of spelling. Empty cells count as MISSING."""
    cells = cells.all_words()
    spellings: defaultdict[str, Counter[str]] = defaultdict(Counter)
    for word, count in zip(cells.words, cells.counts().tolist(), strict=True):
        spellings[loose_key(word)][exact_key(word)] += count
    if empty := int((cells.codes < 0).sum()):
        spellings[MISSING][MISSING] += empty
    counts: dict[str, int] = {}
    for key, group in sorted(spellings.items()):
        (usual, most), *others = sorted(group.items(), key=lambda item: (-item[1], item[0]))
        # In codes as short as letters or genotypes, a second spelling that is common is meant.
        meant = {word: count for word, count in others if len(key) <= 2 and key != "no" and 10 * count >= most}
        counts |= sorted(({usual: group.total() - sum(meant.values())} | meant).items())
    return counts


def indices(cells: Cells, levels: Sequence[str]) -> HostArray:
    """Each row's place in `levels`, or UNKNOWN."""
    exact = {exact_key(level): index for index, level in enumerate(levels)}
    loose = {loose_key(level): index for index, level in enumerate(levels)}
    cells = cells.all_words()
    per_word = [
        exact[key] if (key := exact_key(word)) in exact else loose.get(loose_key(key), UNKNOWN) for word in cells.words
    ]
    return np.array([*per_word, exact.get(MISSING, UNKNOWN)], np.int32)[cells.codes]
