"""Reads the integer rows of a DAG as formulas over real numbers.

Code that is no weighted sum is kept as an expression in the sums beneath it. Where a second sum joins in, or the value
leaves for memory or a float, the expression is replaced by the rescaling, clamp or table that has its values.
"""

from __future__ import annotations

import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import cached_property, partial, reduce
from typing import NamedTuple

import numpy as np

from btdsec.tracer.errors import UnsupportedError
from btdsec.tracer.rescaling import SCHEMES
from btdsec.tracer.summary.formulas.dag import ALIASES, CONSTANT, Dag
from btdsec.tracer.summary.formulas.formula import Formula, Formulas
from btdsec.tracer.summary.formulas.identities import simplified
from btdsec.tracer.summary.formulas.reading import FormulaReader
from btdsec.tracer.summary.formulas.sums import Sums
from btdsec.tracer.summary.levels.accumulators import EXACT, Accumulators, low_signed
from btdsec.tracer.summary.levels.expressions import Expressions
from btdsec.tracer.summary.levels.fitting import ENUMERATED, WIDTHS, Domain, Fitter, Width
from btdsec.tracer.summary.levels.guarded import unwrapped
from btdsec.tracer.summary.levels.wholes import INT32, LARGE_FLOATS, Whole, Wholes, widened
from btdsec.tracer.symbolic.arithmetic import COMPARISONS, INTEGER
from btdsec.tracer.symbolic.memory import Memory

log = logging.getLogger(__name__)

MAX_COMPARED = 64  # levels in one tangle of comparisons, which is what a compiler may make of a pool
_COMPARING = frozenset(["select", "clip", "lt", "ltu", "zero", "zext", "sext", "and", "or", "xor"])
LIVE_BIAS = 1 << 18  # a larger one is a dead channel's
JUNK = 0x5B3C_9E37_79B9_7F4B


class NoLevelsError(UnsupportedError):
    """Some integer code is no arithmetic on a quantised tensor that btdsec knows."""


class Pending(NamedTuple):
    expression: int
    variables: tuple[Whole, ...]


class LevelReader:
    """`real` reads a row that holds a float."""

    def __init__(self, dag: Dag, make: Formulas, constants: Memory, real: Callable[[int], Formula]) -> None:
        self._dag, self._make, self._real = dag, make, real
        if make.fitter is None:
            make.fitter = Fitter(Expressions(constants))
        self._fitter: Fitter = make.fitter
        self._expressions = self._fitter.expressions
        self._done: dict[int, Pending | str] = {}  # or why the row is no level
        self._by_weights: dict[bytes, Whole] = {}
        self._wholes, self._stored_sums = Wholes(make), [own for own in make.levels if own.size == 4]
        self._idle: list[int] = []  # the conditions that chose between equal values
        self._seen: set[int] = set()

    @cached_property
    def _sums(self) -> Accumulators:
        sums = Accumulators(self._dag, self._make.levels)
        self._make.zero_points.update(sums.zero_points)
        return sums

    def stored(self, row: int, dtype: np.dtype) -> Formula:
        """The level that the row's low bytes hold."""
        whole, _ = self._closed(self._pending(row), [Width(8 * dtype.itemsize, dtype.kind == "i")])
        self._note_idle_tests()
        return whole.formula

    def converted(self, row: int) -> Formula | None:
        """The float that a row makes of a level. An accumulator is kept whole, as the code rounds it before scaling."""
        if self._dag.op(row) == "or":
            return self._in_mantissa(row)
        formula = self._closed(self._pending(self._dag.operands(row)[0]), WIDTHS[:1])[0].formula
        self._note_idle_tests()
        is_stored = any(own.start <= formula.anchor < own.stop for own in self._stored_sums)
        is_accumulator = is_stored or len(formula.addresses) > 1 or (formula.origins >= 0).any()
        return self._make.of("accumulator", formula) if is_accumulator else formula

    def _in_mantissa(self, row: int) -> Formula | None:
        """Without an instruction for unsigned integers, code writes each half into the last bits of a large float."""
        dag = self._dag
        given = [dag.number(x) & 0xFFFF_FFFF for x in dag.operands(row) if dag.op(x) == "constant"]
        if not given or given[0] not in LARGE_FLOATS:
            return None
        (formula, domain), _ = self._closed(self._pending(row), [Width(32)], tables=False)
        if not given[0] <= domain.low <= domain.high < given[0] + (1 << 23):
            return None
        unit = LARGE_FLOATS[given[0]]
        return self._make.combined(unit * ((1 << 23) - given[0]), [(formula, unit)])

    def _variable(self, whole: Whole, bits: int) -> Pending:
        return Pending(self._expressions.of("variable", 0, bits), (whole,))

    def _pending(self, row: int) -> Pending:
        found = self._done.get(row)
        if found is None:
            try:
                found = self._done[row] = self._read(row)
            except NoLevelsError as failure:  # it is kept, as each choice above the row asks for it twice
                found = self._done[row] = str(failure)
        if isinstance(found, str):
            raise NoLevelsError(found)
        return found

    def _read(self, row: int) -> Pending:
        dag, op = self._dag, self._dag.op(row)
        if op == "constant":
            return Pending(self._expressions.of("constant", dag.number(row)), ())
        if op == "ftoi":
            return self._variable(self._wholes.truncated(self._real(dag.operands(row)[0])), EXACT)
        if op != "read" and op != "gather" and op not in INTEGER:
            raise NoLevelsError(f"it treats the result of {op} as an integer")
        if row in self._sums:
            return self._accumulator([row])
        if op == "add":
            return self._added(row)
        if op == "read":
            where = f"{dag.size[row]} byte(s) at {dag.payload[row] % ALIASES:#x}"
            raise NoLevelsError(f"it reads {where} as an integer, and no level lies there")
        rows = dag.operands(row)
        return self._selected(*rows) if op == "select" else self._applied(op, list(map(self._pending, rows)))

    def _added(self, row: int) -> Pending:
        """A tree of additions, with all that depends on one sum brought together. A compiler orders them freely."""
        dag, todo, linear, groups = self._dag, [row], list[int](), dict[tuple[Whole, ...], int]()
        others: list[int] = []
        while todo:
            if (own := todo.pop()) in self._sums:
                linear.append(own)
            elif dag.op(own) == "add":
                todo += dag.operands(own)
            else:
                others.append(own)
        addends = [*([self._accumulator(linear)] if linear else []), *map(self._pending, others)]
        first = next((own.variables for own in addends if own.variables), ())
        for expression, variables in addends:
            key = variables or first
            groups[key] = self._expressions.of("add", groups[key], expression) if key in groups else expression
        parts = [Pending(expression, variables) for variables, expression in groups.items()]
        return self._combined(parts, self._wholes.sum) or reduce(lambda a, b: self._applied("add", [a, b]), parts)

    def _combined(self, parts: list[Pending], combine: Callable[..., Whole]) -> Pending | None:
        """The sum or the product, if each part is a rescaling of its own sum that fits a word."""
        if len(parts) > 1 and all(len(part.variables) == 1 for part in parts):
            with self._attempt():
                wholes, bits = zip(*(self._closed(part, tables=False) for part in parts), strict=True)
                if not all(-INT32 <= end <= INT32 for own in wholes for end in own.domain[:2]):
                    raise NoLevelsError("a part of it needs more than a word")
                return self._variable(combine(*wholes), min(bits))
        return None

    @contextmanager
    def _attempt(self) -> Iterator[None]:
        """A reading that may fail. What it took for code without effect then counts for nothing."""
        silenced = set(self._make.silenced)
        try:
            yield
        except NoLevelsError:
            self._make.silenced.intersection_update(silenced)

    def _selected(self, condition: int, first: int, second: int) -> Pending:
        with suppress(NoLevelsError):
            if self._pending(first) == self._pending(second):  # copies of one piece of code, or a test to no effect
                self._idle.append(condition)
                return self._pending(first)
        if (comparison := self._test(condition)) is not None:
            (a, own), (b, other) = (self._closed(self._pending(arm)) for arm in (first, second))
            if a.formula.bits is not None and b.formula.bits is not None:
                raise NoLevelsError("it computes with the outcome of a test")
            return self._variable(self._wholes.chosen(comparison, a, b), min(own, other))
        if not (test := self._pending(condition)).variables:
            return self._pending(first if self._constant(test) else second)
        return self._applied("select", [test, self._arm(first, test), self._arm(second, test)])

    def _constant(self, pending: Pending) -> np.ndarray:
        return self._expressions.evaluate(pending.expression, [np.zeros(1, np.int64)])

    def _arm(self, row: int, test: Pending) -> Pending:
        """Under a branch on the data, a store may seem to keep what lay there before. If it does, nothing will fit."""
        with suppress(NoLevelsError):
            arm = self._pending(row)
            if not arm.variables or not set(arm.variables).isdisjoint(test.variables):
                return arm
        return Pending(self._expressions.of("constant", JUNK), ())

    def _note_idle_tests(self) -> None:
        """A test that changed nothing may change another element, unless it is only some neighbour's clamp."""
        dag, seen = self._dag, self._seen
        while self._idle:
            if (row := self._idle.pop()) in seen:
                continue
            seen.add(row)
            op, operands = dag.op(row), dag.args[:, row]
            if op in ("lt", "ltu"):
                bounds = low_signed(dag.payload[operands[dag.code[operands] == CONSTANT]], 32).tolist()
                if not self._fitter.bounds.issuperset(bounds):
                    self._wholes.silence()
            elif op in COMPARISONS or (op == "zero" and operands[0] in self._sums):
                self._wholes.silence()
            elif op in INTEGER and row not in self._sums:
                self._idle += operands[operands > 0].tolist()

    def _test(self, row: int) -> Formula | None:
        """The comparison of floats that a row is, perhaps among others."""
        dag, test = self._dag, row
        while dag.op(test) in ("select", "zero", "zext", "sext", "clip", "lt", "and"):
            test = next(operand for operand in dag.operands(test) if dag.op(operand) != "constant")
        if dag.op(test) not in COMPARISONS:
            return None
        formula = self._real(row)
        term = formula.matches("select")
        is_test = formula.matches(*COMPARISONS) or (term and all(arm.bits is not None for arm in term.args[1:]))
        return formula if is_test else None

    def _applied(self, op: str, operands: list[Pending]) -> Pending:
        variables = tuple({whole: None for operand in operands for whole in operand.variables})
        if len(variables) < 2:
            return Pending(self._expressions.of(op, *[operand.expression for operand in operands]), variables)
        if op == "mul" and (product := self._combined(operands, self._wholes.product)):
            return product
        if len(variables) > (MAX_COMPARED if op in _COMPARING else 2):
            raise NoLevelsError("it combines the levels of several elements by no sum, product or maximum")
        places = [tuple(variables.index(whole) for whole in operand.variables) for operand in operands]
        number = self._expressions.of(op, *map(self._expressions.renumbered, [x.expression for x in operands], places))
        if len(variables) == 2 and (tied := self._tied(number, *variables)):
            return tied
        domains = tuple(x.domain for x in variables)
        if found := self._fitter.extreme(number, domains) or self._extreme_of_maxima(number, variables):
            pick = max if found[0] == "fmax" else min
            domain = Domain(pick(own.low for own in domains), pick(own.high for own in domains))
            formula = simplified(self._make, found[0], *[x.formula for x in variables])
            return self._variable(Whole(formula, domain), found[1])
        if len(variables) == 2 and op in ("add", "shr", "sar") and (parts := self._fitter.addends(number, domains)):
            with self._attempt():
                a, b = (
                    self._closed(Pending(own, (x,)), [Width(32)], tables=False)[0]
                    for own, x in zip((parts.first, parts.second), variables, strict=True)
                )
                return self._variable(self._wholes.sum(a, b, self._wholes.number(parts.constant)), parts.bits)
        return Pending(number, variables)

    def _extreme_of_maxima(self, number: int, variables: tuple[Whole, ...]) -> tuple[str, int] | None:
        """Jump threading compares a level with a pool's maximum so far, and with the next one, which includes it."""
        members = [term.args if (term := x.formula.matches("fmax")) else (x.formula,) for x in variables]
        levels = [*dict.fromkeys(level for own in members for level in own)]
        if len(levels) == sum(map(len, members)) or not all(map(_is_one_level, levels)):
            return None
        maxima = tuple(tuple(map(levels.index, own)) for own in members)
        return self._fitter.extreme(number, tuple(map(self._wholes.reach, levels)), maxima)

    def _tied(self, number: int, *pair: Whole) -> Pending | None:
        """With one variable, if one is the other shifted left. A compiler may form a product's low bits apart."""
        if any(len(x.formula.addresses) != 1 or x.formula.terms for x in pair):
            return None
        position = int(abs(pair[1].formula.weights[0]) > abs(pair[0].formula.weights[0]))
        own, level = pair[position].formula, pair[1 - position].formula
        shift = int(own.weights[0]).bit_length() - 1
        if own.addresses[0] != level.addresses[0] or level.weights[0] != 1 or own.weights[0] != 2.0**shift:
            return None
        tied = self._expressions.tied(number, position, (int(level.bias) << shift) - int(own.bias), shift)
        return Pending(tied, (pair[position],))

    def _accumulator(self, rows: list[int]) -> Pending:
        reads, weights, origins, bias, bits = self._sums.total(rows)
        ends = weights * self._sums.low[reads], weights * self._sums.high[reads]
        low, high = bias + int(np.minimum(*ends).sum()), bias + int(np.maximum(*ends).sum())
        is_weighted = len(reads) > 1 and origins.max() >= 0
        step = abs(int(weights[0])) if len(weights) == 1 and origins[0] < 0 and weights[0] else 1
        if not len(reads):
            return Pending(self._expressions.of("constant", bias if bits == EXACT else bias % (1 << bits)), ())
        # A rounding's negative constant, added in a 16-bit lane, is no part of a pool's sum.
        given, bias = bias, 0 if len(reads) > 1 and not is_weighted and 0 < (1 << 16) - bias < ENUMERATED else bias
        low, high = low + bias - given, high + bias - given
        formula = self._make.sum(float(bias), (), self._dag.payload[reads], weights.astype(float), origins)
        if is_weighted:  # a dead channel's weights are zeros, and it is a sum all the same
            # Nor may a corner's few taps be left at one side of a ReLU, or they would pass for a constant.
            centres = (bias, 0 if abs(bias) < LIVE_BIAS else bias)
            low, high = min(low, min(centres) - ENUMERATED), max(high, max(centres) + ENUMERATED)
        whole = Whole(formula, widened(Domain(low, high, step)))
        if (
            len(reads) > 1 and abs(bias) <= INT32
        ):  # a dead channel's bias is saturated, and its scale hides the overflow
            whole = Whole(formula, Domain(max(whole.domain.low, -INT32), min(whole.domain.high, INT32 - 1)))
        if len(reads) > 1:  # `s > 0 ? s + 4 : s - 4` has one variable
            columns = (formula.addresses, formula.weights, formula.origins)
            whole = self._by_weights.setdefault(b"".join(column.tobytes() for column in columns), whole)
        own, of = self._variable(whole, bits), self._expressions.of
        moved = given - int(whole.formula.bias)
        return own._replace(expression=of("add", own.expression, of("constant", moved))) if moved else own

    def _closed(
        self, pending: Pending, widths: tuple[Width, ...] | list[Width] = WIDTHS, tables: bool = True
    ) -> tuple[Whole, int]:
        """The value as a formula, under the first of these widths that gives one, and that width's bits."""
        fitter, number = self._fitter, pending.expression
        if not pending.variables:
            value = self._constant(pending)
            width = widths[len(widths) > 1 and int(value[0]) >> 31 == 1]  # a negative 32-bit constant
            return self._wholes.number(int(width(value)[0])), width.bits
        if len(pending.variables) > 1:
            raise NoLevelsError("it combines the levels of several elements by no sum, product or maximum")
        (x,) = pending.variables
        for find in (fitter.fit, fitter.table)[: 1 + (tables and len(widths) == 1)]:
            for width in widths:
                if fit := find(number, x.domain, width):
                    is_addend = fit.scheme in SCHEMES and width.bits > 8 and _is_one_level(x.formula)
                    fit = fit.within(x.domain) if is_addend else fit.saturating(width)
                    return self._wholes.fitted(fit, x), width.bits
        # A compiler leaves out a clamp that no sum can reach, so the code may wrap around just beyond them.
        is_plain = len(x.formula.addresses) > 1 and not x.formula.terms
        if (reach := self._wholes.reach(x.formula) if is_plain else self._wholes.reaches.get(x, x.domain)) != x.domain:
            return self._closed(pending._replace(variables=(Whole(x.formula, reach),)), widths, tables)
        nearest = fitter.nearest[1]
        raise NoLevelsError(f"it rescales its sums by no known scheme{nearest and f': {nearest}'}")


def _is_one_level(formula: Formula) -> bool:
    return len(formula.addresses) == 1 and not formula.terms and formula.origins[0] < 0


@contextmanager
def reader_of(
    dag: Dag, sums: Sums, make: Formulas, constants: Memory, dtype: np.dtype, *, brief: bool = False
) -> Iterator[Callable[[int], Formula]]:
    """The function from a root to its formula, where the roots are elements of this type."""
    floats = FormulaReader(dag, sums, make, brief=brief)
    levels = LevelReader(dag, make, constants, floats.formula)

    def converted(row: int) -> Formula | None:
        try:
            return levels.converted(row)
        except NoLevelsError as cause:  # it may be an index or a mask
            log.debug("no level: %s", cause)
            if make.levels:
                raise
            return None

    floats.converted, floats.chosen = converted, partial(unwrapped, make)
    try:
        yield floats.formula if dtype.kind == "f" else partial(levels.stored, dtype=dtype)
    finally:
        del floats.converted  # or the two readers would hold each other, and the DAG's arrays wait for the collector
