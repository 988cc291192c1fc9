"""When two sets of weights count as the same.

Folding a BatchNorm, or reading a weight back from a Winograd tile, moves it by a few float32 roundings of the largest
weight of its output. Narrowing moves it by half a step of its grid, and no further. All else is a change.
"""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from btdsec.comparison.forms import Numbers

OWN, SHARED, FLOOR = 1e-5, 4e-6, 1e-30  # of a number's own size, of the largest beside it, and absolute
FITTED = 2e-3  # the relative error of a unit that was fitted to rounded weights
_FEWEST_LEVELS = 60  # on each side of zero, as with 7 bits. A coarser grid would excuse any change
_SAMPLE = 50_000


@dataclass(frozen=True)
class Gap:
    changed: int
    total: int
    index: tuple[int, ...]  # of the largest change
    first: float
    second: float
    relative: float  # the norm of the changes, to that of the first numbers


def _half_steps(first: Numbers, second: Numbers, is_weight: bool) -> np.ndarray:
    """Two builds on one grid have nothing to round differently."""
    one, other = np.broadcast_arrays(first.step, second.step)
    total = np.where(np.isclose(one, other, 10 * FITTED, 0), one / 4, (one + other) / 2)
    if is_weight and total.any():
        return np.minimum(total, max(np.abs(first.values).max(), np.abs(second.values).max()) / _FEWEST_LEVELS)
    return total


def gap(first: Numbers, second: Numbers, *, is_weight: bool = False, slack: float = 0) -> Gap | None:
    """`slack` is a further relative error, for numbers in a fitted unit."""
    a, b = np.broadcast_arrays(first.values, second.values)
    size = np.nan_to_num(np.abs(a), posinf=0)
    beside = size.max(tuple(range(is_weight, a.ndim)), keepdims=True)
    allowed = (OWN + slack) * size + SHARED * beside + FLOOR + 1.02 * _half_steps(first, second, is_weight)
    with np.errstate(invalid="ignore"):
        errors = np.where(a == b, 0, np.nan_to_num(np.abs(a - b), nan=np.inf, posinf=np.inf))
    changed = errors > allowed
    if not changed.any():
        return None
    errors = np.where(changed, errors, 0)
    index = tuple(map(int, np.unravel_index(errors.argmax(), a.shape)))
    relative = float(np.linalg.norm(errors.astype(float)) / (np.linalg.norm(size.astype(float)) + FLOOR))
    return Gap(int(changed.sum()), a.size, index, float(a[index]), float(b[index]), relative)


def _sampled(numbers: Numbers, shape: tuple[int, ...]) -> tuple[np.ndarray, np.ndarray]:
    stride = int(np.prod(shape)) // _SAMPLE | 1
    values, step = (np.broadcast_to(x, shape).flat[::stride].astype(float) for x in (numbers.values, numbers.step))
    return values, step


def fitted_ratio(first: Numbers, second: Numbers) -> float:
    """The positive r for which most of `first` lie within rounding of r * `second`.

    Each pair allows an interval of ratios, and the answer lies where most intervals overlap. A changed weight
    therefore does not pull it, as it would pull a least-squares fit.
    """
    shape = np.broadcast_shapes(first.values.shape, second.values.shape)
    (a, step_a), (b, step_b) = _sampled(first, shape), _sampled(second, shape)
    usable = (a * b > 0) & (np.abs(a) > step_a) & (np.abs(b) > step_b) & np.isfinite(a * b)
    if not usable.any():
        return 1.0
    a, b, half_a, half_b = np.abs(a[usable]), np.abs(b[usable]), step_a[usable] / 2, step_b[usable] / 2
    lows, highs = np.sort((a - half_a) / (b + half_b) * (1 - OWN)), np.sort((a + half_a) / (b - half_b) * (1 + OWN))
    best = (np.arange(len(lows)) - np.searchsorted(highs, lows)).argmax()
    return float(np.clip(np.median(a / b), lows[best], highs[np.searchsorted(highs, lows[best])]))


def likeness(first: Numbers, second: Numbers) -> float:
    """The cosine between two sets of weights of one size."""
    stride = first.values.size // _SAMPLE | 1
    a, b = (
        np.nan_to_num(numbers.values.flat[::stride].astype(np.float32)).astype(float) for numbers in (first, second)
    )
    return float(a @ b / (np.linalg.norm(a) * np.linalg.norm(b) + FLOOR))
