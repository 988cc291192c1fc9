"""Where a function of one variable has to be sampled, so that no special case lies between the samples.

`|x - 3| < 1e-4 ? 99 : x` is the identity on any ordinary grid. But it can only change its course where one of its
*switches* is zero: a sum inside it, or the difference between two things that it compares.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Any

import numpy as np

_FAR = np.geomspace(1e-30, 1e30, 61)
_STEPS = np.linspace(0, 1, 17)[1:-1]
RESOLUTION = 1e-8  # of a point's magnitude: finer than float32
NOISE = 1e-12  # what is left of a difference that is zero but for rounding
MAX_POINTS = 20_000


def around_breakpoints(switches: Callable[[np.ndarray], Iterable[Any]], grid: np.ndarray) -> np.ndarray | None:
    """The grid, and points that close in on every zero of every switch from both sides.

    `switches` gives the values of each switch at some points. None is returned if there are too many zeros.
    """
    sought = np.unique(np.concatenate([grid, -_FAR, [0], _FAR]))
    found = [grid]
    while len(sought) < MAX_POINTS:
        with np.errstate(all="ignore"):
            values = np.array([np.broadcast_to(switch, sought.shape) for switch in switches(sought)], float)
            suspect = _may_hold_a_zero(values.reshape(-1, len(sought)))
        low, width = sought[:-1], np.diff(sought)
        suspect &= width > RESOLUTION * np.maximum(np.abs(low), 1e-6)
        if not suspect.any():
            return np.unique(np.concatenate(found))
        found.append((low[suspect, None] + width[suspect, None] * _STEPS).ravel())
        sought = np.union1d(sought, found[-1])
    return None


def _may_hold_a_zero(values: np.ndarray) -> np.ndarray:
    """Per gap between two columns, whether any row changes its sign there, or dips towards zero beside it."""
    size = np.where(np.abs(values) < NOISE, 0, np.abs(values))
    suspect = (np.abs(np.diff(np.sign(values) * (size > 0))) > 0).any(0)
    left, middle, right = size[:, :-2], size[:, 1:-1], size[:, 2:]
    dips = ((middle <= np.minimum(left, right)) & (middle + NOISE < 0.999 * np.maximum(left, right))).any(0)
    suspect[:-1] |= dips
    suspect[1:] |= dips
    return suspect
