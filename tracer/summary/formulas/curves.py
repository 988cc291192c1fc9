"""The curve of a formula that is a function of one other formula."""

from __future__ import annotations

from collections.abc import Iterable
from itertools import combinations
from typing import Any

import numpy as np

from btdsec.tracer.summary.formulas.formula import Formula, Term
from btdsec.tracer.symbolic.arithmetic import COMPARISONS, REAL

FUNCTIONS: dict[str, Any] = {**REAL, **COMPARISONS, "select": np.where, "shared": lambda x: x}
_TESTS = (*COMPARISONS, "fmax", "fmin")


def curve(terms: Iterable[tuple[Term, float]], x: Formula, grid: np.ndarray) -> np.ndarray:
    """The sum of the terms, where `x` takes these values. It is NaN if they depend on anything else."""
    return _evaluated(terms, x, grid)[0]


def parts_of(terms: Iterable[tuple[Term, float]], x: Formula) -> list[Term]:
    """The terms that lie between `x` and these, themselves included."""
    return [part for part in _evaluated(terms, x, np.ones(1))[1] if isinstance(part, Term) and part is not x.term]


def switches(terms: Iterable[tuple[Term, float]], x: Formula, grid: np.ndarray) -> list[Any]:
    """The values at whose zeros the curve may change its course, for `breakpoints.around_breakpoints`."""
    values = _evaluated(terms, x, grid)[1]
    sums = [value for part, value in values.items() if isinstance(part, Formula) and part.bits is None]
    tests = [part for part in values if isinstance(part, Term) and part.op in _TESTS and part is not x.term]
    pairs = [pair for test in tests for pair in combinations(test.args, 2)]
    return sums + [np.subtract(values.get(a, np.nan), values.get(b, np.nan), dtype=float) for a, b in pairs]


def _evaluated(
    terms: Iterable[tuple[Term, float]], x: Formula, grid: np.ndarray
) -> tuple[np.ndarray, dict[Formula | Term, Any]]:
    """The curve, and the values of all its parts."""
    done: dict[Formula | Term, Any] = {x: grid}
    if x.term is not None:
        done[x.term] = grid

    def of_term(term: Term) -> Any:
        if term not in done:
            function = FUNCTIONS.get(term.op, lambda *args: np.nan)
            args = np.broadcast_arrays(*[of_formula(arg) for arg in term.args])
            done[term] = function.reduce(args) if term.op in ("fmax", "fmin") else function(*args)
        return done[term]

    def of_formula(formula: Formula) -> Any:
        if formula not in done:
            if len(formula.addresses) and not (
                len(x.addresses) == 1 and np.array_equal(formula.addresses, x.addresses)
            ):
                return np.nan
            own = formula.weights.sum() / x.weights[0] * (grid - x.bias) if len(formula.addresses) else 0
            done[formula] = formula.bias + own + sum([weight * of_term(term) for term, weight in formula.terms])
        return done[formula]

    with np.errstate(all="ignore"):
        return sum([weight * of_term(term) for term, weight in terms], np.zeros_like(grid)), done
