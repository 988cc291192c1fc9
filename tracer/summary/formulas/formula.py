"""The formula of one element: a weighted sum of reads and of non-linear terms, which hold further sums.

Equal formulas are the same object. Formulas of the same `kind` differ only in addresses, constants and the
number of terms, as the elements of one tensor do.
"""

from __future__ import annotations

import math
from bisect import bisect_right
from collections.abc import Hashable, Iterable
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from btdsec.tracer.arrays import distinct
from btdsec.tracer.symbolic.arithmetic import to_bits, to_float

NO_ADDRESSES, NO_WEIGHTS = np.zeros(0, np.int64), np.zeros(0)
_UNIT, _NOWHERE = np.ones(1), np.full(1, -1)
CONSTANT_KIND = 0
FEW = 4  # reads, for which numpy is slower than a loop
_TESTS = ("select", "itof", "and", "fmax", "fmin")


# These two are never changed, but a frozen class takes three times as long to make.
@dataclass(eq=False, slots=True)
class Term:
    op: str  # from `arithmetic` or `levels`; or "shared" for a sum with other users, "gather" for a load, or "unknown"
    args: tuple[Formula, ...]
    kind: int
    anchor: int
    shares: bool


@dataclass(eq=False, slots=True)
class Formula:
    bias: float
    addresses: np.ndarray  # ascending
    weights: np.ndarray
    origins: np.ndarray  # where each weight was read from, or -1
    terms: Terms
    kind: int
    anchor: int  # an address that it reads; this orders operands of the same kind
    bits: int | None = None  # of a constant, which may be an integer
    shares: bool = False  # a shared sum occurs in it
    term: Term | None = None  # the term that it consists of, if that is all it is

    def matches(self, *ops: str) -> Term | None:
        term = self.term
        return term if term is not None and term.op in ops else None

    def __repr__(self) -> str:
        reads = [
            f"{weight:.3g}*[{address:#x}]" for address, weight in zip(self.addresses[:3], self.weights, strict=False)
        ]
        terms = [f"{weight:.3g}*{term.op}{term.args[:3]}" for term, weight in self.terms[:3]]
        more = len(self.addresses) + len(self.terms) - len(reads) - len(terms)
        return " + ".join([*reads, *terms, *[f"{more} more"] * (more > 0), f"{self.bias:.3g}"])


Terms = tuple[tuple[Term, float], ...]


def _term_order(pair: tuple[Term, float]) -> tuple[int, int]:
    return pair[0].kind, pair[0].anchor


def _shares(terms: Terms) -> bool:
    return any([term.shares for term, _ in terms])


def _ascending(addresses: np.ndarray, weights: np.ndarray, origins: np.ndarray) -> tuple[np.ndarray, ...]:
    """x + x becomes 2x. Terms whose weights come from memory stay apart, so that those can be located."""
    order = addresses.argsort(kind="stable")
    addresses, weights, origins = addresses[order], weights[order], origins[order]
    repeats = addresses[1:] == addresses[:-1]
    if not np.count_nonzero(repeats):
        return addresses, weights, origins
    starts = np.flatnonzero(np.append(True, ~repeats | (origins[1:] != origins[:-1])))
    weights = np.add.reduceat(weights, starts)
    kept = (weights != 0) | (origins[starts] >= 0)
    return addresses[starts[kept]], weights[kept], origins[starts[kept]]


def _without_filling(addresses: np.ndarray, weights: np.ndarray, origins: np.ndarray) -> tuple[np.ndarray, ...]:
    """Code that lacks a grouped convolution spreads its filter over a full one, among zeros that it writes."""
    kept = (weights != 0) | (origins >= 0)
    return (
        (addresses[kept], weights[kept], origins[kept])
        if 2 * np.count_nonzero(kept) <= len(kept)
        else (addresses, weights, origins)
    )


def nearly_equal(first: Any, second: Any) -> bool:
    """Whether formulas, terms or tuples of them differ only in the last bits of a double.

    Factors are multiplied out in an order that depends on what else a query asks for.
    """
    seen, todo = set(), [(first, second)]
    while todo:
        a, b = pair = todo.pop()
        if a == b or pair in seen:
            continue
        seen.add(pair)
        if type(a) is type(b) is Formula and a.kind == b.kind and np.array_equal(a.addresses, b.addresses):
            todo += [((a.bias, a.terms, *a.weights.tolist()), (b.bias, b.terms, *b.weights.tolist()))]
        elif type(a) is type(b) is Term and a.op == b.op:
            todo.append((a.args, b.args))
        elif type(a) is type(b) is tuple and len(a) == len(b):
            todo += zip(a, b, strict=True)
        elif not (isinstance(a, float) and isinstance(b, float) and math.isclose(a, b, rel_tol=1e-12)):
            return False
    return True


class Levels(NamedTuple):
    """A quantised tensor: its addresses, the bytes of an element, and the range of their values."""

    start: int
    stop: int
    size: int
    low: int
    high: int


class Formulas:
    """Makes formulas, each once. `bounds` are the addresses at which one tensor ends and another begins."""

    def __init__(self, bounds: Iterable[int], levels: Iterable[Levels] = (), *, has_halves: bool = False) -> None:
        self.levels, self.has_halves = tuple(levels), has_halves
        self.zero_points: set[int] = set()  # what sums were seen to take from those before they weigh them
        self.fitter: Any = None  # it keeps what has been found out about integer code
        self.bounds = np.array(sorted(bounds), np.int64)
        self._bounds = self.bounds.tolist()
        self.multiplied_out: dict[frozenset[Formula], dict[Formula, Formula]] = {}  # what `sharing` has rebuilt
        # Tests and functions that were computed and then had no effect. In another element they may have one.
        self.silenced: set[Term] = set()
        self.absorbed: set[float] = set()  # the sizes of what a recognised logarithm or tanh compares against
        self.filling = 0  # the most terms that a sum has lost as mere zeros. They cost as much to read as others
        self.is_abridging = False  # in this query, long sums keep only their last terms
        self._totals: dict[Term, tuple[Term, float]] = {}
        self._numbers: dict[float, Formula] = {}
        self._reads: dict[int, Formula] = {}
        self._known: dict[Hashable, Any] = {}
        self._kinds: dict[Hashable, int] = {frozenset(): CONSTANT_KIND}

    @property
    def revisions(self) -> int:
        """It grows when a rounding scheme shows that earlier formulas may have been fitted to the wrong one."""
        return self.fitter.revisions if self.fitter else 0

    def _kind(self, description: Hashable) -> int:
        return self._kinds.setdefault(description, len(self._kinds))

    def constant(self, bits: int) -> Formula:
        if bits not in self._known:
            number = float(to_float(bits))
            self._known[bits] = Formula(number, NO_ADDRESSES, NO_WEIGHTS, NO_ADDRESSES, (), CONSTANT_KIND, 0, bits)
        return self._known[bits]

    def number(self, value: float) -> Formula:
        if value not in self._numbers or not value:  # the two zeros are one key
            self._numbers[value] = self.constant(int(to_bits(value)))
        return self._numbers[value]

    def whole(self, number: int) -> Formula:
        """A constant with all its digits, which float32 may lack."""
        rounded = self.number(number)
        return (
            rounded
            if rounded.bias == number
            else self._known.setdefault(("whole", number), replace(rounded, bias=float(number)))
        )

    def combined(self, bias: float, parts: Iterable[tuple[Formula, float]]) -> Formula:
        """A weighted sum of formulas, multiplied out."""
        terms, columns = [], [(NO_ADDRESSES, NO_WEIGHTS, NO_ADDRESSES)]
        for part, weight in parts:
            bias += weight * part.bias
            terms += [(term, weight * own) for term, own in part.terms]
            columns.append((part.addresses, weight * part.weights, part.origins))
        return self.sum(float(bias), terms, *[np.concatenate(column) for column in zip(*columns, strict=True)])

    def read(self, address: int) -> Formula:
        if address not in self._reads:
            self._reads[address] = self.sum(0.0, (), np.array([address]), _UNIT, _NOWHERE)
        return self._reads[address]

    def sum(
        self,
        bias: float,
        terms: Iterable[tuple[Term, float]] = (),
        addresses: np.ndarray = NO_ADDRESSES,
        weights: np.ndarray = NO_WEIGHTS,
        origins: np.ndarray = NO_ADDRESSES,
    ) -> Formula:
        merged: dict[Term, float] = {}
        for term, weight in terms if len(addresses) != 1 else map(self._as_total, terms):
            merged[term] = merged.get(term, 0) + weight
        if not all(merged.values()):  # smooth terms cancel in the Newton steps of a reciprocal
            self.silenced.update(term for term, weight in merged.items() if not weight and term.op in _TESTS)
            merged = {term: weight for term, weight in merged.items() if weight}
        count = len(addresses)
        if count > 1:
            addresses, weights, origins = _ascending(addresses, weights, origins)
        if len(addresses) > FEW and not self.levels:
            count, (addresses, weights, origins) = len(addresses), _without_filling(addresses, weights, origins)
            self.filling = max(self.filling, count - len(addresses))
        if count >= FEW and not self.levels and (centred := self._centred(addresses, weights)):
            total, weight, addresses, weights, origins = *centred, _NOWHERE
            merged[total] = merged.get(total, 0) + weight
        ordered = tuple(sorted(merged.items(), key=_term_order) if len(merged) > 1 else merged.items())
        return (
            self._with_reads(bias, ordered, addresses, weights, origins)
            if len(addresses)
            else self._of_terms(bias, ordered)
        )

    def _of_terms(self, bias: float, terms: Terms) -> Formula:
        if not terms:
            return self.number(bias)
        first, weight = terms[0]
        alone = first if len(terms) == 1 and weight == 1 and not bias else None
        if alone and alone.op == "shared":
            return alone.args[0]
        found = self._known.get(key := (bias, terms))
        if found is None:
            kind, shares = self._kind(frozenset([term.kind for term, _ in terms])), _shares(terms)
            found = Formula(
                bias, NO_ADDRESSES, NO_WEIGHTS, NO_ADDRESSES, terms, kind, first.anchor, None, shares, alone
            )
            self._known[key] = found
        return found

    def _with_reads(
        self, bias: float, terms: Terms, addresses: np.ndarray, weights: np.ndarray, origins: np.ndarray
    ) -> Formula:
        found = self._known.get(key := (bias, terms, addresses.tobytes(), weights.tobytes(), b""))
        # Two channels may agree in their last few weights, or both be dead. Each must still say where its own lie.
        if found and (self.is_abridging or not weights.any()) and found.origins.tobytes() != origins.tobytes():
            found = self._known.get(key := (*key[:-1], origins.tobytes()))
        if found is None:
            ends = addresses[:: len(addresses) - 1 if len(addresses) > FEW else 1].tolist()
            tensors = {-1 - bisect_right(self._bounds, address) for address in ends}
            if len(tensors) > 1 and len(addresses) > FEW:
                tensors = set((-1 - distinct(np.searchsorted(self.bounds, addresses, "right"))).tolist())
            kind = self._kind(frozenset(tensors.union([term.kind for term, _ in terms])))
            found = Formula(bias, addresses, weights, origins, terms, kind, ends[0], None, _shares(terms))
            self._known[key] = found
        return found

    def _as_total(self, pair: tuple[Term, float]) -> tuple[Term, float]:
        """A mean as a plain sum and a weight. Which of the two is shared depends on the other elements of a query."""
        term, weight = pair
        if term.op != "shared" or (mean := term.args[0]).terms or mean.bias or len(mean.weights) <= FEW:
            return pair
        if term not in self._totals:
            self._totals[term] = term, 1.0
            if not np.ptp(mean.weights) and mean.origins.max() < 0:
                total = self.sum(0.0, (), mean.addresses, np.ones(len(mean.weights)), mean.origins)
                self._totals[term] = self.term("shared", (total,)), float(mean.weights[0])
        return self._totals[term][0], weight * self._totals[term][1]

    def _centred(self, addresses: np.ndarray, weights: np.ndarray) -> tuple[Term, float, np.ndarray, np.ndarray] | None:
        """x - mean(x) keeps its mean apart: the plain sum, its weight, and the read that is left."""
        if len(weights) < 4 or len(set(weights[:4].tolist())) > 2:
            return None
        common = sorted(weights[:3].tolist())[1]
        odd = np.flatnonzero(weights != common)
        if len(odd) != 1 or np.ptp(np.searchsorted(self.bounds, addresses[[0, -1]], "right")):
            return None
        read = distinct(addresses)
        total = self.sum(0.0, (), read, np.ones(len(read)), np.full(len(read), -1))
        own = weights[odd] - common * (len(read) == len(addresses))
        return self.term("shared", (total,)), common, addresses[odd], own

    def term(self, op: str, args: tuple[Formula, ...]) -> Term:
        found = self._known.get((op, args))
        if found is None:
            anchor, shares, kinds = 0, op == "shared", []
            for arg in args:
                anchor, shares = anchor or arg.anchor, shares or arg.shares
                kinds.append(arg.kind)
            operands: Hashable = tuple(kinds)
            if op in ("fmax", "fmin"):
                operands = frozenset(kinds) - {CONSTANT_KIND}
            elif op == "gather":  # an address is evaluated, so how it is spelt does not matter
                operands = bisect_right(self._bounds, anchor)
            found = self._known[op, args] = Term(op, args, self._kind((op, operands)), anchor, shares)
        return found

    def of(self, op: str, *args: Formula) -> Formula:
        return self._of_terms(0.0, ((self.term(op, args), 1.0),))

    def scaled(self, formula: Formula, factor: float) -> Formula:
        if formula.bits is not None:
            return self.number(formula.bias * factor)
        if self.levels and len(formula.addresses) == 1 and not formula.terms:  # a level less its zero point
            return self.combined(0.0, [(formula, factor)])
        return self.sum(0.0, self.as_terms(formula, factor))

    def as_terms(self, formula: Formula, factor: float) -> list[tuple[Term, float]]:
        if len(formula.terms) == 1 and not formula.bias and not len(formula.addresses):
            return [(formula.terms[0][0], factor * formula.terms[0][1])]
        return [(self.term("shared", (formula,)), factor)]
