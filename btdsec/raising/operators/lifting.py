"""From the formulas of a tensor's elements to the operators that compute it, one level of nesting at a time."""

from __future__ import annotations

import math
from collections.abc import Callable, Hashable, Iterator
from contextlib import suppress
from functools import partial, reduce
from operator import itemgetter

import numpy as np

from btdsec.graph.ir import Tensor, elementwise
from btdsec.graph.ops import scalar
from btdsec.raising.operators import (
    fused_pools,
    integers,
    nested,
    pieces,
    pooling,
    products,
    quantisation,
    tables,
    weights,
)
from btdsec.raising.operators.convolution import convolution
from btdsec.raising.operators.embedding import embedding
from btdsec.raising.operators.nested import Group
from btdsec.raising.operators.resizing import linear_resize
from btdsec.raising.sampling.sampled_tensor import Mismatch, Sampled, constant_of, require
from btdsec.raising.sampling.scope import Scope
from btdsec.raising.sampling.taps import Reduction, rescaled, scaled
from btdsec.tracer.summary.formulas.formula import CONSTANT_KIND, Formula, Term

BOOL = np.dtype(bool)
OPERATORS = {
    **{name: name.capitalize() for name in ("sqrt", "exp", "log", "pow", "tanh", "erf", "sin", "cos", "floor", "ceil")},
    **{"fmul": "Mul", "fdiv": "Div", "fabs": "Abs", "rint": "Round", "select": "Where"},
}
COMPARISONS = {"flt": "Less", "fle": "LessOrEqual", "feq": "Equal"}
PENALTY = 100  # the least that a mask takes from a score
EXTREMES = {"fmax": "Max", "fmin": "Min"}


class Lifter:
    def __init__(self, scope: Scope) -> None:
        self.scope = scope
        self._done: dict[Hashable, Tensor] = {}
        self._whole: dict[Hashable, tuple[Sampled, Tensor]] = {}  # those that were sampled in full, by their base

    def _once(self, sampled: Sampled, build: Callable[[Sampled], Tensor]) -> Tensor:
        """A sum that an activation uses twice is one convolution."""
        sampled = sampled.narrowed()
        key = (sampled.shape, tuple(sampled.values))
        if key not in self._done:
            self._done[key] = tensor = build(sampled)
            if len(sampled.values) == math.prod(sampled.shape) > 1:
                self._whole[sampled.values[0]] = sampled, tensor
        return self._done[key]

    def _lifted_already(self, group: Group) -> Tensor | None:
        """The tensor whose elements are exactly these. Its own samples may be abridged."""
        items = {item for item, _ in group}
        for sampled, tensor in (self._whole[item] for item, _ in group if item in self._whole):
            if len(sampled.values) == len(items) and set(sampled.fetch(sampled.points, True)) == items:
                return tensor
        return None

    def formula(self, sampled: Sampled[Formula]) -> Tensor:
        """The operators that compute these formulas. The result broadcasts to their shape."""
        kinds = {formula.kind for formula in sampled.values}
        if len(kinds) > 1:
            return pieces.joined(sampled, self.formula)
        if kinds == {CONSTANT_KIND}:
            return constant_of(sampled.map(lambda formula: formula.bias))
        return self._once(sampled, self._sum)

    def _addends(self, sampled: Sampled[Formula]) -> tuple[list[Tensor], Sampled[float]]:
        """The tensors that the formulas add up, and their biases."""
        first, regions = sampled.values[0], self.scope.regions_read(sampled.values[0])
        zeros = {r: quantisation.zero_point(sampled, r, self.scope.zero_points) for r in regions if r.levels}
        reads = [
            quantisation.less_zero_point(Reduction("Sum", r.placed.tensor, sampled, r.taps), zeros.get(r, 0))
            for r in regions
        ]
        reads = reads if zeros else products.joined(reads)
        parts = [self._reduction(reduction) for reduction in sorted(reads, key=lambda r: -r.sample.counts[0])]
        biases, terms = quantisation.biases(sampled, zeros, parts), [term for term, _ in first.terms]
        if any(region.levels for region in self.scope.regions):  # an integer sum's terms come in no fixed order
            terms.sort(key=lambda term: term.anchor)
        kinds = dict.fromkeys(term.kind for term in terms)
        parts += _widest_first(
            partial(self._group, "Sum"), [sampled.map(partial(_terms_of_kind, kind)) for kind in kinds]
        )
        return parts, biases

    def _sum(self, sampled: Sampled[Formula]) -> Tensor:
        parts, biases = self._addends(sampled)
        bias = constant_of(biases)
        if (mask := next((part for part in parts if _cancels(part, bias)), None)) is not None:
            parts[parts.index(mask)] = elementwise("Add", mask, bias)
        elif bias.shape or bias.value:
            parts.insert(1, bias)
        return reduce(partial(elementwise, "Add"), parts)

    def _group(self, op: str, sampled: Sampled[Group]) -> Tensor:
        """Terms of one kind."""
        if all(len(group) == 2 and tables.is_table(group[0][0]) for group in sampled.values):  # an interpolation's step
            ordered = sampled.map(lambda group: tuple(sorted(group, key=itemgetter(1))))
            ends = ordered.map(itemgetter(slice(1, 2))), ordered.map(itemgetter(slice(1)))
            return elementwise("Add", *(self._group(op, end) for end in ends))
        if any(len(group) != 1 for group in sampled.values):
            return self._once(sampled, lambda narrow: self._first_of(self._nested(op, narrow)))
        items = sampled.map(lambda group: group[0][0])
        x = self._once(items, self._term) if op == "Sum" else self.formula(items)
        return scaled(x, sampled.map(lambda group: group[0][1]))

    def _nested(self, op: str, sampled: Sampled[Group]) -> Iterator[Callable[[], Tensor]]:
        first, lift = sampled.values[0][0][0], self._term if op == "Sum" else self.formula
        require(not (isinstance(first, Term) and first.op == "shared"), "it shares partial sums between elements")
        if len(sampled.values) == 1 and (known := self._lifted_already(sampled.values[0])):
            yield lambda: nested.over_all(op, known, sampled)
        if op == "Sum":
            yield lambda: products.of_activations(*nested.factors(sampled, self.scope))
        yield lambda: self._reduction(nested.anchored(op, sampled, self.scope, lift))
        yield lambda: pooling.over_windows(fused_pools.over_windows(op, sampled, lift))
        yield lambda: nested.stacked(op, sampled, lift)

    def _reduction(self, reduction: Reduction) -> Tensor:
        if (reduction.sample.counts == 1).all():
            return pooling.term_by_term(reduction)
        rules: list[Callable[[Reduction], Tensor]] = [pooling.over_axes, pooling.over_windows, pooling.over_pattern]
        if reduction.op == "Sum":
            rules += [linear_resize, *self._weighted(reduction)]
        return self._first_of(partial(rule, reduction) for rule in (*rules, pooling.term_by_term))

    def _weighted(self, reduction: Reduction) -> list[Callable[[Reduction], Tensor]]:
        conv, dense = (partial(rule, constants=self.scope.constants) for rule in (convolution, products.dense))
        coordinates = reduction.coordinates(reduction.sample)[: reduction.sample.counts[0]]
        one_row = len(coordinates) == reduction.source_shape[-1] and not np.ptp(coordinates[:, :-1], axis=0).any()
        rules: list[Callable[[Reduction], Tensor]] = [conv, partial(conv, transposed=True)]
        rules = [dense, *rules] if one_row else [*rules, dense]
        rules += [partial(rescaled, rule, partial(weights.factor, self.scope.constants)) for rule in rules]
        return [*rules, partial(rescaled, linear_resize, lambda taps: np.bincount(taps.owner, taps.weight))]

    @staticmethod
    def _first_of(rules: Iterator[Callable[[], Tensor]]) -> Tensor:
        reasons: dict[str, None] = {}
        for rule in rules:
            try:
                return rule()
            except Mismatch as mismatch:
                reasons |= dict.fromkeys(mismatch.details or [str(mismatch)])
        raise Mismatch("a sum or maximum in it matches no operator", list(reasons))

    def _term(self, sampled: Sampled[Term]) -> Tensor:
        first = sampled.values[0]
        if first.op in EXTREMES:
            return self._extreme(sampled)
        if first.op.startswith("rescale"):
            parts, biases = self._addends(sampled.map(partial(_argument, 0)))
            return quantisation.rescale(reduce(partial(elementwise, "Add"), parts), biases, sampled)
        if first.op in ("accumulator", "lookup"):
            x = self.formula(sampled.map(partial(_argument, 0)))
            return x if first.op == "accumulator" else quantisation.lookup(x, sampled)
        if first.op in ("gather", "itof") and integers.is_of_integers(first, self.scope):
            with suppress(Mismatch):
                return integers.number(sampled, self.scope)
        if tables.is_table(first):
            return tables.looked_up(sampled, self.scope.constants, self.formula)
        if first.op == "gather":
            return embedding(sampled, self.scope)
        if first.op == "select" and integers.is_of_integers(first.args[0], self.scope):
            test, *arms = (sampled.map(partial(_argument, i)) for i in range(3))
            return elementwise("Where", integers.condition(test, self.scope), *_widest_first(self.formula, arms))
        if first.op == "itof" and first.args[0].matches("ftoi", "sext"):
            return self._whole_number(sampled.map(lambda term: term.args[0].terms[0][0]))
        require(first.op != "unknown", "it uses a value that was never computed")
        known = first.op in OPERATORS or first.op in COMPARISONS or first.op in ("shared", "trunc")
        require(known, f"it does integer arithmetic ({first.op}) that is no step of a quantised layer")
        args = _widest_first(self.formula, [sampled.map(partial(_argument, i)) for i in range(len(first.args))])
        if first.op in COMPARISONS:
            return elementwise(COMPARISONS[first.op], *args, dtype=BOOL)
        if first.op in OPERATORS:
            return elementwise(OPERATORS[first.op], *args)
        return args[0] if first.op == "shared" else _truncated(args[0])

    def _whole_number(self, sampled: Sampled[Term]) -> Tensor:
        if sampled.values[0].op == "sext":
            require(sampled.values[0].args[0].matches("ftoi"), "it converts integers that are no levels")
            return self._whole_number(sampled.map(lambda term: term.args[0].terms[0][0]))
        return _truncated(self.formula(sampled.map(partial(_argument, 0))))

    def _extreme(self, sampled: Sampled[Term]) -> Tensor:
        op = EXTREMES[sampled.values[0].op]
        kinds = dict.fromkeys(arg.kind for arg in sampled.values[0].args if arg.kind != CONSTANT_KIND)
        parts = [self._group(op, sampled.map(partial(_arguments_of_kind, kind))) for kind in kinds]
        neutral = -np.inf if op == "Max" else np.inf
        bound = constant_of(sampled.map(lambda term: neutral if term.args[-1].bits is None else term.args[-1].bias))
        return reduce(partial(elementwise, op), parts if np.all(bound.value == neutral) else [*parts, bound])


def _cancels(part: Tensor, bias: Tensor) -> bool:
    """Whether the two are `(1 - mask) * -1e4` multiplied out. Added to anything else first, either would round it."""
    factor = scalar(part.inputs[1]) if part.op == "Mul" else None
    return factor is not None and abs(factor) >= PENALTY and scalar(bias) == -factor


def _widest_first(lift: Callable[[Sampled], Tensor], samplings: list[Sampled]) -> list[Tensor]:
    """A softmax's denominator is known for a sum of its numerators only once those have been lifted."""
    order = sorted(range(len(samplings)), key=lambda i: samplings[i].values[0] == samplings[i].values[-1])
    lifted = {i: lift(samplings[i]) for i in order}
    return [lifted[i] for i in range(len(samplings))]


def _truncated(x: Tensor) -> Tensor:
    return elementwise("Mul", elementwise("Sign", x), elementwise("Floor", elementwise("Abs", x)))


def _argument(position: int, term: Term) -> Formula:
    return term.args[position]


def _terms_of_kind(kind: int, formula: Formula) -> Group:
    return tuple([pair for pair in formula.terms if pair[0].kind == kind])


def _arguments_of_kind(kind: int, term: Term) -> Group:
    return tuple([(arg, 1.0) for arg in term.args if arg.kind == kind])
