"""When two results count as the same.

A real mistake moves some element by about the size of the signal. Float32 rounding moves it by a few millionths of
that, unless the computation is ill-conditioned, as a tanh or a softmax of large sums is. So each element may differ
by a thousandth of the signal, and beyond that only as far as jitter in the last bits of the input moves the result.

Integers must be equal. Float16 rounds each step of a sum of n terms by up to 2^-11 of its size, and those errors add up
like a random walk, so code that computes in it is allowed 2^-11 sqrt(n) times a margin. A pool's terms may all be
alike, and then so are their errors. That drift is worked out by adding them up in float16, and allowed on top.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import numpy as np

TOLERANCE = 1e-3
_ROUNDING = 4e-6  # of an element's own size
_JITTER, _JITTER_DRAWS, _JITTER_MARGIN = 4e-6, 4, 4
_HALF, _HALF_MARGIN = 2.0**-11, 4
_FLOOR = 1e-30  # some binaries flush denormals, and some clamp the argument of exp

ArrayFunction = Callable[[Sequence[np.ndarray]], Sequence[np.ndarray]]


@dataclass(frozen=True)
class Difference:
    input: str  # the kind of input
    absolute: float
    relative: float  # to the signal
    passed: bool
    compared: int  # elements
    output: int = 0
    run: int = 0  # which of the whole network's inputs
    excused: bool = False  # it passed only because jitter or a tipped tie can move the result as far

    def __str__(self) -> str:
        return f"on {self.input} inputs: by up to {self.absolute:.3g}, or {self.relative:.2g} times the signal"


def compare(
    name: str,
    expected: np.ndarray,
    actual: np.ndarray,
    noise: Callable[[], float],
    baseline: np.ndarray | None = None,
    *,
    half_steps: int = 0,
    summed: float = 0,
    drift: float = 0,
) -> Difference:
    """The signal is the distance of `expected` from `baseline`. Where `expected` overflowed, nothing is compared.

    `half_steps` is the number of roundings to float16 behind one element. `summed` is the mean size of the sums that
    were rounded, which an activation may have cut to far less. `drift` is as `half_drift` gives it.
    """
    expected, actual = expected.ravel(), actual.ravel()
    if expected.dtype.kind != "f":
        error = float(np.abs(expected.astype(np.float64) - actual).max())
        moved = np.abs(expected.astype(np.float64) - (expected.mean() if baseline is None else baseline.ravel()))
        return Difference(name, error, error / max(float(moved.mean()), 1), not error, expected.size)
    if expected.dtype == np.float16:
        expected = np.where(expected == np.finfo(np.float16).min, -np.inf, expected).astype(np.float32)
    rounding = _ROUNDING + _HALF_MARGIN * _HALF * half_steps**0.5 + drift
    kept = np.abs(expected) < 1e30
    signal = expected if baseline is None else expected - np.nan_to_num(baseline.ravel(), posinf=0, neginf=0)
    if not kept.all():
        # The lowest float, or minus infinity, pads a maximum. That is a value like any other, and must be there.
        if (actual[expected <= -1e30] > -1e30).any():
            return Difference(name, np.inf, np.inf, False, expected.size)
        expected, actual, signal = expected[kept], actual[kept], signal[kept]
    if not expected.size:
        return Difference(name, 0, 0, True, 0)
    error, signal = np.abs(actual - expected), np.abs(signal)
    scale = signal + np.float32(signal.mean(dtype=np.float64) + _FLOOR)
    found = Difference(name, float(error.max()), float((error / scale).max()), True, expected.size)
    if found.relative <= TOLERANCE:
        return found
    usual = max((size := np.abs(expected)).mean(dtype=np.float64), summed)
    excess = float((error - TOLERANCE * scale - rounding * (size + np.float32(usual))).max())
    passed = excess <= _FLOOR or excess <= _JITTER_MARGIN * noise()
    return replace(found, passed=passed, excused=passed and excess > _FLOOR)


def sensitivity(function: ArrayFunction, inputs: Sequence[np.ndarray], output: int) -> float:
    """The most that an element of an output moves when the last bits of the inputs change."""
    rng, centre, moved = np.random.default_rng(0), function(inputs)[output], 0.0
    for _ in range(_JITTER_DRAWS):
        # A blank frame has no last bits, but the layers behind the first have.
        steps = [rng.normal(0, _JITTER, x.shape) * (x if x.any() else 1) for x in inputs]
        shaken = [
            (x + step).astype(x.dtype) if x.dtype.kind == "f" else x for x, step in zip(inputs, steps, strict=True)
        ]
        change = np.abs(function(shaken)[output] - centre)
        moved = max(moved, float(change[np.isfinite(change)].max(initial=0)))
    return moved


def half_drift(x: np.ndarray, axes: Sequence[int]) -> float:
    """How far sums over these axes stray if each addition is rounded to float16, as a share of their mean size."""
    rows = np.moveaxis(x, axes, range(len(axes))).reshape(-1, *np.delete(x.shape, axes))
    exact, rounded = rows.sum(0, np.float64), np.cumsum(rows, 0, np.float16)[-1]
    errors = np.abs(rounded - exact)[np.isfinite(rounded)]
    return float(errors.max(initial=0) / (np.abs(exact).mean() + _FLOOR))


def is_constant(answers: Sequence[np.ndarray]) -> bool:
    """Whether some answers to different inputs are one answer, but for rounding."""
    stacked = np.array(answers, np.float64)
    return bool((np.ptp(stacked, axis=0) <= 4 * _ROUNDING * np.abs(stacked).max(0)).all())


def logarithm(probabilities: np.ndarray) -> np.ndarray:
    """A softmax squeezes the errors of all but the top class to nothing. Its logarithm shows them again."""
    return np.log(np.maximum(probabilities, _FLOOR))
