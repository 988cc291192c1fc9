"""A logarithm or a hyperbolic tangent that a compiler has inlined as polynomials under a few tests.

Each is taken for the function only if its curve is the function's. Its tests must be of the known kinds, and its
polynomials of a low degree, so that no special case can hide between the points that are compared.
"""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from btdsec.tracer.summary.formulas.curves import MAX_DEGREE, curve, degree
from btdsec.tracer.summary.formulas.formula import Formula, Formulas, Term

WORD = 0xFFFF_FFFF
FRACTION, HALF, MANTISSA_BITS = 0x807F_FFFF, 0x3F00_0000, 23  # (bits & FRACTION) | HALF is frexp's, from 0.5 to 1
LEAST_NORMAL = 2.0**-126  # a logarithm's argument is first raised to it
FRACTIONS, EXPONENTS = np.linspace(0.5, 1, 40), np.array([1, 60, 120, 126, 127, 128, 135, 200, 254])[:, None]
SATURATED, NEAR_ZERO = 7, 1e-3  # beyond the first, tanh is 1 in float32; within the second, it is its argument
TOLERANCE = 2e-6


def inlined(make: Formulas, condition: Formula, a: Formula, b: Formula) -> Formula | None:
    """`condition ? a : b` as a logarithm or a tanh, or as the one arm that a finite number can reach."""
    if (test := condition.matches("feq", "flt")) is None:
        return None
    for special, usual in ((a, b), (b, a)):
        if special.bits is not None and not np.isfinite(special.bias):
            found = usual if _argument(usual) else _logarithm(make, usual)
            is_for_infinity = test.op == "flt" and test.args[1].bias == np.inf
            return found if found and _guards(condition, found) and is_for_infinity == (special is b) else None
    if test.op == "flt":
        return _tanh(make, test, a, b)
    if b.matches("log") and _guards(condition, b):  # log1p: 1 + x == 1 ? x : log(1 + x)
        return b if _opened(make, make.combined(-1.0, [(test.args[0], 1.0)])) is _opened(make, a) else None
    return b if _is_own_logarithm(test) else None


def is_idle(condition: Formula, result: Formula) -> bool:
    """Whether this is a test that `inlined` drops, as it changes no element."""
    if choice := condition.matches("select"):
        return all(part.bits is not None or is_idle(part, result) for part in choice.args)
    return _guards(condition, result) or bool((test := condition.matches("feq")) and _is_own_logarithm(test))


def _argument(formula: Formula) -> Formula | None:
    """x, if it is a multiple of log(x)."""
    alone = len(formula.terms) == 1 and not formula.bias and not len(formula.addresses)
    return formula.terms[0][0].args[0] if alone and formula.terms[0][0].op == "log" else None


def _guards(condition: Formula, result: Formula) -> bool:
    """Whether the result is a logarithm, and the condition tests its argument for 0, 1, a sign or infinity."""
    test = condition.matches("feq", "flt")
    if test is None or test.args[0] is not _argument(result) or test.args[1].bits is None:
        return False
    return test.args[1].bias in (0, np.inf) or (test.op, test.args[1].bias) == ("feq", 1)


def cancelled(make: Formulas, x: Formula, quotient: Term) -> Formula | None:
    """x * (log(u) / (u - 1)) = log(u), where u = 1 + x. That is how log1p mends the rounding of u."""
    numerator, denominator = quotient.args
    return numerator if numerator.matches("log") and _opened(make, denominator) is _opened(make, x) else None


def _is_own_logarithm(test: Term) -> bool:
    """u == log(u), which is a way to test for infinity."""
    return any((term := b.matches("log")) and term.args[0] is a for a, b in (test.args, test.args[::-1]))


def _opened(make: Formulas, formula: Formula) -> Formula:
    """With the sum multiplied out that it only shifts or scales."""
    while len(formula.terms) == 1 and formula.terms[0][0].op == "shared" and not len(formula.addresses):
        formula = make.combined(formula.bias, [(formula.terms[0][0].args[0], formula.terms[0][1])])
    return formula


def _parts(formula: Formula, ops: tuple[str, ...]) -> tuple[list[Term], list[Term]] | None:
    """The terms with these operations that it is made of, and the other terms beneath them. None if they read."""
    inner, leaves, todo = dict[Term, None](), dict[Term, None](), [formula]
    while todo:
        if len((part := todo.pop()).addresses) or len(leaves) > 3:
            return None
        for term in (term for term, _ in part.terms if term not in inner):
            is_inner = term.op in ops and not _is_normal(term)
            (inner if is_inner else leaves)[term] = None
            todo += term.args if is_inner else ()
    return [*inner], [*leaves]


def _operand(formula: Formula | None, op: str, bits: int) -> Formula | None:
    term = formula and formula.matches(op)
    return term.args[0] if term and term.args[1].bits is not None and term.args[1].bits & WORD == bits else None


def _is_tiny(formula: Formula) -> bool:
    return formula.bits is not None and 0 <= formula.bias <= LEAST_NORMAL


def _is_normal(term: Term) -> bool:
    """Whether it tests that a number is no denormal."""
    return term.op == "flt" and _is_tiny(term.args[0])


def _source(formula: Formula | None, steps: Sequence[tuple[str, int]]) -> Formula | None:
    """The float from whose bits these steps, the last first, make the formula."""
    for op, bits in steps:
        formula = _operand(_operand(formula, "zext", 32) or _operand(formula, "sext", 32) or formula, op, bits)
    raised = formula and formula.matches("fmax")
    return raised.args[0] if raised and len(raised.args) == 2 and _is_tiny(raised.args[1]) else formula


def _logarithm(make: Formulas, formula: Formula) -> Formula | None:
    """A polynomial in a float's fraction, plus a multiple of its exponent. A power leaves its factor in both."""
    inner, leaves = _parts(formula, ("fmul", "shared", "select", "flt")) or ([], [])
    normal, tests = [term for term in leaves if _is_normal(term)], [term for term in inner if term.op == "flt"]
    leaves = sorted({*leaves} - {*normal}, key=lambda term: term.op)
    if [term.op for term in leaves] != ["itof", "or"] or len(tests) != 1 or tests[0].args[1].bits is None:
        return None
    fraction = make.sum(0.0, [(leaves[1], 1.0)])
    x = _source(fraction, [("or", HALF), ("and", FRACTION)])
    if x is None or {_source(leaves[0].args[0], [("shr", MANTISSA_BITS)]), *[test.args[1] for test in normal]} != {x}:
        return None
    compared, bound = tests[0].args  # below the bound, the fraction is doubled
    grid = np.append(FRACTIONS, np.clip([bound.bias - 1e-7, bound.bias], 0.5, 1))
    given = {leaves[0]: EXPONENTS} | dict.fromkeys(normal, np.array(True))
    values, tested = (part.bias + curve(part.terms, fraction, grid, given) for part in (formula, compared))
    if not np.array_equal(tested, grid) or degree(formula, [*leaves, *normal]) > MAX_DEGREE:
        return None
    exact = np.log(grid * 2.0 ** (EXPONENTS - 126))
    factor = float(f"{(values * exact).sum() / (exact * exact).sum():.6g}")
    fits = factor and np.allclose(values, factor * exact, TOLERANCE, 10 * TOLERANCE * abs(factor))
    if not fits:
        return None
    make.absorbed.update([0, 1, LEAST_NORMAL, np.inf, bound.bias])
    return make.scaled(make.of("log", x), factor)


def _tanh(make: Formulas, test: Term, near: Formula, far: Formula) -> Formula | None:
    """A quotient of polynomials in the clamped argument, which near zero is the result itself."""
    size, quotient, limit = test.args[0].matches("fabs"), far.matches("fdiv"), test.args[1]
    if size is None or quotient is None or limit.bits is None or not 0 <= limit.bias < NEAR_ZERO:
        return None
    x, leaves = size.args[0], [_parts(side, ("fmul", "shared")) for side in quotient.args]
    if not leaves[0] or not leaves[1] or len({*leaves[0][1], *leaves[1][1]}) != 1:
        return None
    clamped = make.sum(0.0, [(leaves[0][1][0], 1.0)])
    if near not in (x, clamped) or not (reach := _reach(clamped, x)):
        return None
    if max(degree(side, leaves[0][1]) for side in quotient.args) > MAX_DEGREE:
        return None
    grid = np.linspace(-reach, reach, 161)
    above, below = (side.bias + curve(side.terms, clamped, grid) for side in quotient.args)
    has_no_pole = (below / below[len(grid) // 2] > 0.5).all()
    if not has_no_pole or not np.allclose(above / below, np.tanh(grid), 0, TOLERANCE):
        return None
    make.absorbed.update([limit.bias, reach])
    return make.of("tanh", x)


def _reach(clamped: Formula, x: Formula) -> float | None:
    """c, if the first is the second held within ±c, and tanh is saturated there."""
    bounds = {}
    while (term := clamped.matches("fmax", "fmin")) and clamped is not x and len(term.args) == 2:
        if term.args[1].bits is None or term.op in bounds:
            return None
        bounds[term.op], clamped = term.args[1].bias, term.args[0]
    is_even = clamped is x and len(bounds) == 2 and bounds["fmin"] == -bounds["fmax"]
    return bounds["fmin"] if is_even and SATURATED <= bounds["fmin"] < 3 * SATURATED else None
