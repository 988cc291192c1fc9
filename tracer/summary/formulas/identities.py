"""Identities that undo how compilers spell an operation: with masks, with branches, with sign bits."""

from __future__ import annotations

import numpy as np

from btdsec.tracer.summary.formulas import approximations
from btdsec.tracer.summary.formulas.exponentials import exponential
from btdsec.tracer.summary.formulas.formula import FEW, Formula, Formulas, Term
from btdsec.tracer.symbolic.arithmetic import COMPARISONS, INTEGER, REAL, compute

WORD, SIGN = 0xFFFF_FFFF, 0x8000_0000
HUGE = 1e37  # a maximum starts from minus infinity, or from something like it
_COMMUTATIVE = ("fmul", "feq", "and", "or", "xor", "add", "mul")


def _order(formula: Formula) -> tuple[bool, int, int, float]:
    return formula.bits is not None, formula.kind, formula.anchor, formula.bias


def ordered(op: str, args: tuple[Formula, ...]) -> tuple[Formula, ...]:
    """The operands in their one order, if the operation commutes."""
    return tuple(sorted(args, key=_order)) if op in _COMMUTATIVE else args


def simplified(make: Formulas, op: str, *args: Formula) -> Formula:
    if op == "select":
        return _select(make, *args)
    if op in ("fmax", "fmin"):
        return _extreme(make, op, args)
    args = ordered(op, args)
    if all(arg.bits is not None for arg in args) and op != "gather":
        return make.constant(int(compute(op, *[arg.bits for arg in args])))
    if op in ("fmul", "fdiv"):
        return _product(make, op, *args)
    return (_on_bits(make, op, *args) if op in INTEGER or op == "itof" else None) or make.of(op, *args)


def idle_operand(op: str, args: list[Formula], result: Formula) -> Formula | None:
    """The operand that did not change this result: a test that chose nothing, or what a constant masks away."""
    if op == "select" and result in args[1:]:
        return None if approximations.is_idle(args[0], result) else args[0]
    for value, mask in (args, args[::-1]) if op in ("and", "or") else ():
        if mask.bits is not None and mask.bits & WORD == (0 if op == "and" else WORD):
            return value
    return None


def _factored(make: Formulas, formula: Formula) -> tuple[float, Formula]:
    if len(formula.terms) != 1 or formula.bias or len(formula.addresses):
        return 1.0, formula
    return formula.terms[0][1], make.sum(0.0, [(formula.terms[0][0], 1.0)])


def _product(make: Formulas, op: str, a: Formula, b: Formula) -> Formula:
    """With these, the Newton steps after an exact reciprocal cancel."""
    if b.bits is not None:
        return make.scaled(a, b.bias if op == "fmul" else 1 / np.float64(b.bias))
    (p, a), (q, b) = _factored(make, a), _factored(make, b)
    if (p, q) != (1, 1):  # (p a)(q b) = pq (a b)
        return make.scaled(simplified(make, op, a, b), p * q if op == "fmul" else p / q)
    if (first := a.matches("select")) and (second := b.matches("select")) and first.args[0] is second.args[0]:
        arms = (simplified(make, op, *pair) for pair in zip(first.args[1:], second.args[1:], strict=True))
        return _select(make, first.args[0], *arms)  # (c ? p : q) / (c ? r : s) = c ? p / r : q / s
    for x, y in ((a, b), (b, a)) if op == "fmul" else ():
        if found := exponential(make, x, y) or _gated(make, x, y):
            return found
        if (quotient := y.matches("fdiv")) and quotient.args[1] is x:  # x (n / x) = n
            return quotient.args[0]
        if quotient and (logarithm := approximations.cancelled(make, x, quotient)):
            return logarithm
        if quotient and quotient.args[0].bits is not None:  # x (c / d) = c (x / d)
            return make.scaled(make.of("fdiv", x, quotient.args[1]), quotient.args[0].bias)
    return make.of(op, a, b)


def _gated(make: Formulas, x: Formula, gate: Formula) -> Formula | None:
    """(s + b) clamp(s + c) = t clamp(t + c - b), with t = s + b. A scalar tail may add a hard swish's 3 to the bias."""
    if not x.bias or len(x.addresses) or [(term.op, weight) for term, weight in x.terms] != [("shared", 1)]:
        return None
    clamps, shared = list[Term](), x.terms[0][0]
    while (clamp := gate.matches("fmax", "fmin")) and len(clamp.args) == 2 and clamp.args[1].bits is not None:
        clamps, gate = [clamp, *clamps], clamp.args[0]
    if not clamps or len(gate.addresses) or [term for term, _ in gate.terms] != [shared]:
        return None
    total, slope = make.combined(x.bias, [(shared.args[0], 1)]), gate.terms[0][1]
    gate = make.sum(gate.bias - slope * x.bias, make.as_terms(total, slope))
    for clamp in clamps:
        gate = make.of(clamp.op, gate, clamp.args[1])
    return make.of("fmul", *ordered("fmul", (total, gate)))


def _operands(op: str, formula: Formula) -> tuple[Formula, ...]:
    """Those of a maximum or minimum. Anything else is the maximum of itself."""
    return term.args if (term := formula.matches(op)) else (formula,)


def _extreme(make: Formulas, op: str, args: tuple[Formula, ...]) -> Formula:
    # To order the two zeros, a maximum may first swap its operands under a test of one's sign.
    if (
        len(args) == 2
        and (a := args[0].matches("select"))
        and (b := args[1].matches("select"))
        and a.args == (b.args[0], b.args[2], b.args[1])
    ):
        args = a.args[1:]
    flat: dict[Formula, None] = {}
    for arg in args:
        flat |= dict.fromkeys(_operands(op, arg))
    varying = sorted([arg for arg in flat if arg.bits is None], key=_order)
    sign = 1 if op == "fmax" else -1
    bound = max([arg for arg in flat if arg.bits is not None], key=lambda arg: sign * arg.bias, default=None)
    if bound is not None and not varying:
        return bound
    if len(varying) == 2 and bound is None:  # max(x, -x) = |x|, which would otherwise pass for a pool
        (p, x), (q, y) = (_factored(make, arg) for arg in varying)
        if x is y and p == -q:
            return make.scaled(make.of("fabs", varying[p < 0]), sign)
    return make.of(op, *varying, *([bound] if bound is not None and sign * bound.bias > -HUGE else []))


def _cases(make: Formulas, formula: Formula) -> tuple[Formula, Formula, Formula] | None:
    if formula.matches(*COMPARISONS):
        return formula, make.constant(1), make.constant(0)
    term = formula.matches("select")
    return (term.args[0], term.args[1], term.args[2]) if term else None


def bounded(condition: Formula) -> tuple[Formula, Formula, bool] | None:
    """For `c < x` or `x < c`: x, the constant, and whether that is the lower of the two."""
    test = condition.matches("flt")
    if test is None or (is_floor := test.args[0].bits is not None) == (test.args[1].bits is not None):
        return None
    return test.args[is_floor], test.args[not is_floor], is_floor


def _implied(other: Formula, condition: Formula, arm: int) -> int | None:
    """The arm that another test takes, if it compares the same value with a constant beyond the condition's."""
    known, asked = bounded(condition), bounded(other)
    if not known or not asked or known[0] is not asked[0]:
        return None
    is_above = known[2] == (arm == 1)
    is_settled = known[1].bias > asked[1].bias if is_above else known[1].bias < asked[1].bias
    return (1 if asked[2] == is_above else 2) if is_settled else None


def _assuming(make: Formulas, formula: Formula, condition: Formula, arm: int, depth: int = 4) -> Formula:
    """The formula where the condition is true (arm 1) or false (arm 2)."""
    cases = _cases(make, formula)
    if cases and (taken := arm if cases[0] is condition else _implied(cases[0], condition, arm)):
        return cases[taken]
    if cases and depth and formula is not cases[0]:  # jump threading nests a branch in those of other elements
        arms = [_assuming(make, case, condition, arm, depth - 1) for case in cases[1:]]
        return formula if tuple(arms) == cases[1:] else _select(make, cases[0], *arms)
    if not formula.term and not len(formula.addresses) and [own.op for own, _ in formula.terms] in (["fmax"], ["fmin"]):
        ((term, weight),) = formula.terms  # a dequantised level
        inner = _assuming(make, clamp := make.of(term.op, *term.args), condition, arm, 0)
        return formula if inner is clamp else make.combined(formula.bias, [(inner, weight)])
    extreme, test = formula.matches("fmax", "fmin"), condition.matches("flt")
    if extreme and test and set(extreme.args) == {x for arg in test.args for x in _operands(extreme.op, arg)}:
        return test.args[(extreme.op == "fmax") == (arm == 1)]
    if extreme and test and len(extreme.args) == 2 and extreme.args[1].bits is not None and extreme.args[0].term:
        inner = _assuming(make, extreme.args[0], condition, arm, 0)  # the other end of a clamp
        return formula if inner is extreme.args[0] else _extreme(make, extreme.op, (inner, extreme.args[1]))
    return formula


def _select(make: Formulas, condition: Formula, a: Formula, b: Formula) -> Formula:
    if condition.bits is not None:
        return a if condition.bits else b
    if term := condition.matches("select"):  # select(select(c, p, q), a, b) = select(c, select(p, a, b), ...)
        test, p, q = term.args
        return _select(make, test, _select(make, p, a, b), _select(make, q, a, b))
    if term := condition.matches("fle"):  # p <= q = not q < p
        return _select(make, make.of("flt", *term.args[::-1]), b, a)
    a, b = _assuming(make, a, condition, 1), _assuming(make, b, condition, 2)
    if a is b:
        return a
    if (term := condition.matches("flt")) and {a, b} == set(term.args):  # p < q ? p : q = min(p, q)
        return _extreme(make, "fmin" if a is term.args[0] else "fmax", (a, b))
    found = approximations.inlined(make, condition, a, b) or _unthreaded(make, condition, a, b)
    return found or _clamped(make, condition, a, b) or make.of("select", condition, a, b)


def _clamped(make: Formulas, condition: Formula, a: Formula, b: Formula) -> Formula | None:
    """c < x ? min(x, k) : c = max(min(x, k), c), if c < k. So too for the other order of a clamp's two ends."""
    if (test := bounded(condition)) is None or b is not test[1]:
        return None
    x, _, is_floor = test
    inner = a.matches("fmin" if is_floor else "fmax")
    if not inner or len(inner.args) != 2 or inner.args[0] is not x or inner.args[1].bits is None:
        return None
    is_beyond = b.bias < inner.args[1].bias if is_floor else b.bias > inner.args[1].bias
    return _extreme(make, "fmax" if is_floor else "fmin", (a, b)) if is_beyond else None


def _unthreaded(make: Formulas, condition: Formula, a: Formula, b: Formula) -> Formula | None:
    """c < x ? f(x) : f(c) = f(max(x, c)). A compiler may carry what follows a clamp into both of its branches."""
    if (test := bounded(condition)) is None:
        return None
    x, bound, is_floor = test
    for free, held, op in ((a, b, "fmax" if is_floor else "fmin"), (b, a, "fmin" if is_floor else "fmax")):
        if _replaced(make, free, x, bound) is held:
            return _replaced(make, free, x, _extreme(make, op, (x, bound)))
    return None


def _replaced(make: Formulas, formula: Formula, old: Formula, new: Formula, depth: int = 2) -> Formula:
    if formula is old or not depth or not 0 < len(formula.terms) <= FEW:
        return new if formula is old else formula
    changed = {}
    for term, _ in formula.terms:
        if term is old.term:  # in a sum, it is a term among the others
            changed[term] = new
            continue
        args = tuple([_replaced(make, arg, old, new, depth - 1) for arg in term.args])
        if args != term.args and term.op in ("shared", "fmul"):
            changed[term] = args[0] if term.op == "shared" else simplified(make, term.op, *args)
    if not changed:
        return formula
    kept = [pair for pair in formula.terms if pair[0] not in changed]
    rest = make.sum(formula.bias, kept, formula.addresses, formula.weights, formula.origins)
    return make.combined(0, [(rest, 1), *[(changed[term], own) for term, own in formula.terms if term in changed]])


def _is_float(formula: Formula) -> bool:
    term = formula.term
    if term is not None and term.op == "select":
        return any(arm.bits is None and _is_float(arm) for arm in term.args[1:])
    return term is None or term.op in REAL or term.op in ("shared", "itof", "gather")


def _on_bits(make: Formulas, op: str, *args: Formula) -> Formula | None:
    x, mask = args[0], args[-1].bits
    if mask is not None and (simpler := _masked(make, op, x, mask)):
        return simpler
    for signed, other in (args, args[::-1]) if op in ("and", "or") else ():  # (x | ~sign) & max(x, y) orders the zeros
        kind, masking, bits = ("fmax", "or", WORD ^ SIGN) if op == "and" else ("fmin", "and", SIGN)
        if (extreme := other.matches(kind)) and (term := signed.matches(masking)):
            inner = term.args[0].matches(kind)
            is_among = {*(inner.args if inner else term.args[:1])} <= {*extreme.args}
            if is_among and (term.args[1].bits or 0) & WORD == bits:
                return other
    if op == "or" and (halves := _halves(make, *args)):
        return halves
    choices = [cases for arg in args if (cases := _cases(make, arg))]
    for condition, a, b in choices:  # f(c ? a : b) = c ? f(a) : f(b), where that settles something
        if a.bits is not None or b.bits is not None or (mask is not None and op in ("zext", "sext")):
            arms = [simplified(make, op, *[_assuming(make, arg, condition, arm) for arg in args]) for arm in (1, 2)]
            return _select(make, condition, *arms)
    for signed, other in (args, args[::-1]) if op in ("or", "xor") else ():  # y | (x & sign) = copysign(y, x)
        if (term := signed.matches("and")) and term.args[1].bits is not None and term.args[1].bits & WORD == SIGN:
            return _select(make, make.of("flt", term.args[0], make.constant(0)), make.scaled(other, -1.0), other)
    return None


def _halves(make: Formulas, *args: Formula) -> Formula | None:
    """p max(x, 0) | q min(x, 0) = 0 < x ? p x : q x. Each masked arm of a leaky ReLU has become a clamp by itself."""
    zero, slopes, inputs = make.constant(0), dict[str, float](), set[Formula]()
    for slope, rest in (_factored(make, arg) for arg in args):
        if (clamp := rest.matches("fmax", "fmin")) and clamp.args[1:] == (zero,):
            slopes[clamp.op] = slope
            inputs.add(clamp.args[0])
    if len(slopes) != 2 or len(inputs) != 1:
        return None
    (x,) = inputs
    return make.of("select", make.of("flt", zero, x), *(make.scaled(x, slopes[op]) for op in ("fmax", "fmin")))


def _masked(make: Formulas, op: str, x: Formula, bits: int) -> Formula | None:
    word = bits & WORD
    if (op, word) in (("and", WORD), ("or", 0), ("xor", 0)) or (op, bits) == ("add", 0):
        return x
    if (op, word) in (("and", 0), ("or", WORD)):
        return make.constant(bits)
    if (op, bits) == ("lt", 0) and (term := x.matches("sext")) and term.args[1].bits == 32 and _is_float(term.args[0]):
        return make.of("flt", term.args[0], make.constant(0))
    if not _is_float(x):
        return None
    if (op, bits) == ("zext", 32):
        return x
    if (op, word) == ("and", WORD ^ SIGN):
        return make.of("fabs", x)
    if (op, word) == ("or", SIGN):
        return make.scaled(make.of("fabs", x), -1.0)
    return make.scaled(x, -1.0) if (op, word) == ("xor", SIGN) else None
