"""What is certain of a formula of floats that is about to become an integer."""

from __future__ import annotations

import math
from functools import lru_cache

from btdsec.tracer.summary.formulas.formula import Formula, Term

ROUNDINGS = ("rint", "floor", "ceil", "trunc")
Bounds = tuple[bool, float, float]


@lru_cache(64)  # each clamp of a level asks again for what lies beneath it
def whole_bounds(formula: Formula) -> Bounds:
    """Whether it is always a whole number, and its least and greatest value."""
    if len(formula.addresses):
        return False, -math.inf, math.inf
    is_whole, low, high = float(formula.bias).is_integer(), formula.bias, formula.bias
    for term, weight in formula.terms:
        own, *ends = _of_term(term)
        is_whole &= own and float(weight).is_integer()
        low, high = low + min(weight * end for end in ends), high + max(weight * end for end in ends)
    return is_whole, low, high


def _of_term(term: Term) -> Bounds:
    if term.op not in (*ROUNDINGS, "fmax", "fmin", "select", "shared"):
        return False, -math.inf, math.inf
    wholes, lows, highs = zip(*map(whole_bounds, term.args[term.op == "select" :]), strict=True)
    if term.op in ROUNDINGS:
        return (
            True,
            lows[0] // 1 if math.isfinite(lows[0]) else lows[0],
            -(-highs[0] // 1) if math.isfinite(highs[0]) else highs[0],
        )
    if term.op == "select":
        return all(wholes), min(lows), max(highs)
    pick = min if term.op == "fmin" else max
    return all(wholes), pick(lows), pick(highs)
