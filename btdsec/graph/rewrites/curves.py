"""Which named activation has the same curve as an expression in one variable.

The match is f(x) = gain * g(scale * x + shift) + offset. The inner pair is guessed from the expression's own linear
parts, and the outer pair is fitted. How the compiler spelt g, through exp, selects or a polynomial, does not matter.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Any

import numpy as np
import sympy

from btdsec.graph.formula import NUMERIC, apply, numeric
from btdsec.graph.ir import Tensor, elementwise
from btdsec.tracer.breakpoints import around_breakpoints

X = sympy.Symbol("x")
TOLERANCE = 1e-5
_SIDE = np.concatenate([np.geomspace(1e-4, 0.1, 8), np.linspace(0.13, 9.97, 100), np.geomspace(11, 1e9, 60)])
GRID = np.concatenate([-_SIDE[::-1], _SIDE])
_NEAR = np.abs(GRID) < 10
_TESTS = ("Less", "LessOrEqual", "Max", "Min", "Clip")

_FIXED: dict[str, tuple[str, dict[str, Any]]] = {
    **{op: (op, {}) for op in ("Relu", "Sigmoid", "Tanh", "Silu", "HardSwish", "Gelu", "Softplus", "Mish")},
    "HardSigmoid": ("HardSigmoid", {"alpha": 1 / 6, "beta": 0.5}),
    "GeluTanh": ("Gelu", {"approximate": "tanh"}),
}


@dataclass(frozen=True)
class Match:
    op: str
    attrs: dict[str, Any] = field(default_factory=dict)
    scale: float = 1
    shift: float = 0
    gain: float = 1
    offset: float = 0

    @property
    def steps(self) -> int:
        """The operators that it needs besides the named one."""
        return (self.scale != 1) + (self.shift != 0) + (self.gain != 1) + (self.offset != 0)


def rounded(value: float) -> float:
    """The shortest decimal that is the same to within float32's rounding."""
    candidates = (float(f"{value:.{digits}g}") for digits in range(1, 10))
    return next((short for short in candidates if abs(short - value) <= 3e-7 * abs(value)), float(value))


@lru_cache(maxsize=1024)
def match_curve(expression: sympy.Expr, arguments: tuple[tuple[float, float], ...]) -> Match | None:
    """`arguments` are the (scale, shift) of each linear function of x that the expression computes."""
    function, best = numeric(expression, (X,)), None
    # A sigmoid is written with exp(-z), and a tanh with exp(2z) or exp(-2z).
    guesses = [(rounded(a * k), rounded(b * k)) for k in (1, -1, 0.5, -0.5, 2) for a, b in arguments if a]
    for scale, shift in dict.fromkeys([(1.0, 0.0), *guesses]):
        if best is not None and best.steps <= (scale != 1) + (shift != 0):
            continue
        values = np.broadcast_to(function((GRID - shift) / scale), GRID.shape).astype(float)
        if not np.isfinite(values[np.abs(GRID) < 80]).all():  # beyond that, exp may overflow in any spelling
            return None
        for op, attrs, curve in _candidates(values):
            outer = _fit(values, curve)
            if outer and (best is None or Match(op, attrs, scale, shift, *outer).steps < best.steps):
                best = Match(op, attrs, scale, shift, *outer)
    return best if best and _holds_at_breakpoints(expression, best) else None


def _switches(expression: sympy.Expr) -> sympy.Tuple:
    """The expressions at whose zeros this one may change its course."""
    found = {X, *expression.atoms(sympy.Add)}
    for call in expression.atoms(sympy.Function):
        first, *others = call.args
        found |= {first - other for other in others} if call.func.__name__ in _TESTS else {first}
    return sympy.Tuple(*sorted(found, key=hash))


def _holds_at_breakpoints(expression: sympy.Expr, match: Match) -> bool:
    """A special case, such as another result for 0.499 < x < 0.501, would slip between the points of the grid."""
    points = around_breakpoints(numeric(_switches(expression), (X,)), (GRID - match.shift) / match.scale)
    if points is None:
        return False
    z, values = match.scale * points + match.shift, numeric(expression, (X,))(points)
    source = Tensor("Input", (), z.shape)
    curve = numeric(apply(elementwise(match.op, source, **match.attrs), [X]), (X,))(z)
    return np.isfinite(values[np.abs(z) < 80]).all() and _agrees(z, values, curve, match.gain, match.offset)


@lru_cache(maxsize=1)
def _fixed_curves() -> list[tuple[str, dict[str, Any], np.ndarray]]:
    return [(op, attrs, NUMERIC[name](GRID)) for name, (op, attrs) in _FIXED.items()]


def _candidates(values: np.ndarray) -> Iterator[tuple[str, dict[str, Any], np.ndarray]]:
    yield from _fixed_curves()
    low, high = rounded(values[0]), rounded(values[-1])
    if -1e8 < low < high < 1e8:
        yield "Clip", {"min": low, "max": high}, np.clip(GRID, low, high)
    for op in ("LeakyRelu", "Elu"):
        left = NUMERIC[op](np.minimum(GRID, 0), 1.0)
        basis = np.stack([left, np.maximum(GRID, 0), np.ones_like(GRID)], axis=1)
        negative, positive, _ = np.linalg.lstsq(basis[_NEAR], values[_NEAR])[0]
        alpha = rounded(negative / positive)
        if np.isfinite(alpha) and 1e-6 < abs(alpha) < 1e3 and not (op == "LeakyRelu" and abs(alpha) >= 1):
            yield op, {"alpha": alpha}, NUMERIC[op](GRID, alpha)


def _fit(values: np.ndarray, curve: np.ndarray) -> tuple[float, float] | None:
    """(gain, offset) with values = gain * curve + offset."""
    centred = curve[_NEAR] - curve[_NEAR].mean()
    gain = centred @ values[_NEAR] / (centred @ centred)
    offset = (values - gain * curve)[_NEAR].mean()
    if not abs(gain) > 1e-6:
        return None
    if np.abs(gain * curve + offset - values)[_NEAR].max() > 100 * TOLERANCE * (abs(gain) + abs(offset)):
        return None
    gain = 1.0 if abs(gain - 1) < TOLERANCE / 2 else rounded(gain)
    offset = 0.0 if abs(offset) < abs(gain) * TOLERANCE / 2 else rounded(offset)
    return (gain, offset) if _agrees(GRID, values, curve, gain, offset) else None


def _agrees(z: np.ndarray, values: np.ndarray, curve: np.ndarray, gain: float, offset: float) -> bool:
    # Far out, z * g(z) magnifies the rounding of a g that should have reached zero.
    allowed = TOLERANCE * (abs(gain) + np.abs(values)) + 2e-7 * np.abs(gain * z) * (np.abs(curve).max() > 1e8)
    errors = np.abs(gain * curve + offset - values)
    return bool((errors <= allowed)[np.isfinite(values)].all())
