"""What numpy does too slowly for arrays of addresses."""

from __future__ import annotations

from typing import Any

import numpy as np


def distinct(numbers: Any) -> np.ndarray:
    """`np.unique`. From numpy 2.3 on that hashes the numbers, which takes ten times as long as sorting them."""
    ordered = np.sort(numbers, axis=None)
    is_first = np.ones(len(ordered), bool)
    is_first[1:] = ordered[1:] != ordered[:-1]
    return ordered[is_first]
