"""The 8-bit grid that a weight lies on: weight = scale * (stored - zero_point).

A compiler that folds the scales into the weights rounds each product to float32, a few times at most. That leaves an
element within 127 * 2^-22 of a level, whereas a weight on no grid is a quarter of a level off on average.
"""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from btdsec.graph.levels import is_whole

_OFF_GRID = 2e-4  # levels
_SAMPLE = 256  # taps, on which each candidate is tried first
# What the largest element may be, in levels. Quantisers make it 127, and otherwise the coarsest grid is taken.
_TOPS = (127, *range(1, 127), 128)
_UNSIGNED_TOPS = (*_TOPS, *range(129, 256))


@dataclass(frozen=True)
class Grid:
    stored: np.ndarray  # int8, in the weight's shape
    zero_point: int
    scale: np.ndarray  # float64: one number, or one for each output channel


def find_grid(weight: np.ndarray) -> Grid | None:
    """The grid of a weight whose first axis is the output channel, or None if it has none."""
    if not np.isfinite(weight).all():
        return None
    if is_whole(weight) and (grid := _stored(weight, np.ones(()))):
        return grid
    for rows, tops in ((weight.reshape(1, -1), _UNSIGNED_TOPS), (weight.reshape(len(weight), -1), _TOPS)):
        if (found := _levels(rows, tops)) and (grid := _stored(found[0].reshape(weight.shape), found[1].squeeze())):
            return grid
    return None


def _stored(levels: np.ndarray, scale: np.ndarray) -> Grid | None:
    low, high = int(levels.min()), int(levels.max())
    zero = max(-128 - low, 0) + min(127 - high, 0)
    return Grid((levels + zero).astype(np.int8), zero, scale) if high - low <= 255 else None


def _is_on_grid(levels: np.ndarray) -> np.ndarray:
    return np.abs(levels - np.round(levels)).max(axis=1, initial=0) < _OFF_GRID


def _levels(rows: np.ndarray, tops: tuple[int, ...]) -> tuple[np.ndarray, np.ndarray] | None:
    """Whole numbers and a scale for each row, whose product is the row."""
    largest = np.abs(rows).max(axis=1, keepdims=True)
    shares = rows / np.where(largest > 0, largest, 1)
    sample, chosen = shares[:, :: rows.shape[1] // _SAMPLE | 1], np.zeros(len(rows), np.float32)
    for top in tops:
        likely = np.flatnonzero((chosen == 0) & _is_on_grid(sample * top))
        chosen[likely[_is_on_grid(shares[likely] * top)]] = top
        if chosen.all():
            levels = np.round(shares * chosen[:, None])
            fitted, squares = (np.einsum("ij,ij->i", levels, x, dtype=np.float64) for x in (rows, levels))
            return levels, np.where(squares > 0, fitted / np.maximum(squares, 1), largest.max() / 127)
    return None
