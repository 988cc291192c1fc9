"""Copies of a process's pages, as arrays with one row of words each, and masks over those."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from btdsec.tracer.memory import PAGE
from btdsec.tracer.process.memory import PAGE_WORDS
from btdsec.tracer.process.words import Words

LONGEST_GAP = 4  # pages of padding inside one tensor


def covering(pages: np.ndarray, values: Sequence[Words]) -> np.ndarray:
    return np.unique(np.concatenate([pages, *(np.arange(w.start // PAGE, -(-w.stop // PAGE)) for w in values)]))


def segments(pages: np.ndarray, mask: np.ndarray) -> list[Words]:
    rows, found = np.flatnonzero(mask.any(1)), []
    for group in np.split(rows, np.flatnonzero(np.diff(pages[rows]) > 1 + LONGEST_GAP) + 1) if len(rows) else ():
        whole = np.zeros((pages[group[-1]] - pages[group[0]] + 1, PAGE_WORDS), bool)
        whole[pages[group] - pages[group[0]]] = mask[group]
        found.append(Words(int(pages[group[0]]) * PAGE, whole.ravel()))
    return found


def outside(spans: Sequence[range], pages: np.ndarray, mask: np.ndarray) -> np.ndarray:
    """Clears the mask over spans that start at the start of a page."""
    for span in spans:
        mask[(pages >= span.start // PAGE) & (pages < span.stop // PAGE)] = False
        mask[pages == span.stop // PAGE, : span.stop % PAGE // 4] = False
    return mask


def could_be_floats(*copies: np.ndarray) -> np.ndarray:
    """Not small integers, and not pointers, whose upper half is one."""
    normal = np.logical_or.reduce([copy & 0x7F80_0000 != 0 for copy in copies])
    pointer = np.logical_or.reduce([(copy[:, 1::2] >= 0x5500) & (copy[:, 1::2] < 0x8000) for copy in copies])
    normal[:, ::2] &= normal[:, 1::2] | ~pointer
    return normal
