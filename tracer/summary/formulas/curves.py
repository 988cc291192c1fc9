"""The curve of a formula that is a function of one other formula."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Mapping
from functools import cache
from itertools import combinations
from typing import Any

import numpy as np

from btdsec.tracer.summary.formulas.formula import Formula, Term
from btdsec.tracer.symbolic.arithmetic import COMPARISONS, REAL

FUNCTIONS: dict[str, Any] = {**REAL, **COMPARISONS, "select": np.where, "shared": lambda x: x}
MAX_DEGREE = 16  # of a polynomial that stands for a function; one of a far higher degree can be a spike
_TESTS = (*COMPARISONS, "fmax", "fmin")


def curve(
    terms: Iterable[tuple[Term, float]], x: Formula, grid: np.ndarray, given: Mapping[Term, np.ndarray] | None = None
) -> np.ndarray:
    """The sum of the terms, where `x` takes these values. It is NaN if they depend on more than that and `given`."""
    return _evaluated(terms, x, grid, given)[0]


def degree(formula: Formula, variables: Collection[Term]) -> int:
    """That of a polynomial. Any operation but a product has the highest degree among its operands."""

    @cache
    def of_term(term: Term) -> int:
        return 1 if term in variables else (sum if term.op == "fmul" else max)(map(of_formula, term.args))

    def of_formula(own: Formula) -> int:
        return max([int(len(own.addresses) > 0), *[of_term(term) for term, _ in own.terms]])

    return of_formula(formula)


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
    terms: Iterable[tuple[Term, float]], x: Formula, grid: np.ndarray, given: Mapping[Term, np.ndarray] | None = None
) -> tuple[np.ndarray, dict[Formula | Term, Any]]:
    """The curve, and the values of all its parts."""
    done: dict[Formula | Term, Any] = {x: grid}
    done.update((given or {}).items())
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
