"""An inline exponential: a polynomial times 2^n, where n = floor(x / ln 2 + 1/2) is written into a float's bits."""

from __future__ import annotations

import math

import numpy as np

from btdsec.tracer.summary.formulas.curves import curve, parts_of
from btdsec.tracer.summary.formulas.formula import Formula, Formulas, Term
from btdsec.tracer.symbolic.arithmetic import ONE

MANTISSA = 1 << 23
RANGE = 80  # a clamp further out only keeps the result finite
GRID = np.linspace(-20, 20, 59)
_POLYNOMIAL = ("fmul", "shared", "floor", "rint")


def _exponent(bits: Formula, scale: int = 1) -> tuple[Formula, int, int] | None:
    """n, a and b, where the bits are a * ftoi(n) + b."""
    term = bits.matches("ftoi", "add", "mul", "zext", "sext")
    if term is None or term.op == "ftoi":
        return None if term is None else (term.args[0], scale, 0)
    number = term.args[1].bits
    inner = None if number is None else _exponent(term.args[0], scale * number if term.op == "mul" else scale)
    return inner and (*inner[:2], inner[2] + scale * (number or 0) * (term.op == "add"))


def _is_distant_clamp(term: Term) -> bool:
    if term.op not in ("fmax", "fmin") or len(term.args) != 2 or term.args[1].bits is None:
        return False
    return term.args[1].bias <= -RANGE if term.op == "fmax" else term.args[1].bias >= RANGE


def _unclamped(formula: Formula) -> Formula:
    while (term := formula.term) and _is_distant_clamp(term):
        formula = term.args[0]
    return formula


def exponential(make: Formulas, polynomial: Formula, power: Formula) -> Formula | None:
    """The product of the two, if it is one."""
    found = _exponent(power)
    if found is None or found[1] != MANTISSA or found[2] & 0xFFFF_FFFF != ONE:
        return None
    rounded = _unclamped(found[0]).matches("floor", "rint")
    if rounded is None or len(rounded.args[0].terms) != 1:
        return None
    x = make.sum(0.0, [(rounded.args[0].terms[0][0], 1.0)])
    if not all(part.op in _POLYNOMIAL or _is_distant_clamp(part) for part in parts_of(polynomial.terms, x)):
        return None  # a test or a pole in it could hide between the points of the grid
    product = make.term("fmul", (polynomial, make.of("exp", make.scaled(found[0], math.log(2)))))
    matches = np.allclose(curve([(product, 1.0)], x, GRID), np.exp(GRID), rtol=1e-5, atol=0)
    return make.of("exp", _unclamped(x)) if matches else None
