"""Chooses elements that stand for all others, and compares their own formulas with the recovered operators."""

from __future__ import annotations

import math
from collections.abc import Collection, Hashable, Iterable, Sequence
from functools import reduce
from typing import Any

import numpy as np

from btdsec.graph.ir import FLOAT, Graph, Tensor, in_order
from btdsec.graph.runtime import evaluate
from btdsec.raising.layouts.layout import Layout
from btdsec.raising.operators.lifting import COMPARISONS, EXTREMES, OPERATORS
from btdsec.raising.sampling.elements import Elements
from btdsec.raising.sampling.sampled_tensor import close
from btdsec.raising.sampling.scope import Region
from btdsec.raising.search.explanation import Explanation
from btdsec.tracer.arrays import distinct
from btdsec.tracer.rescaling import SCHEMES
from btdsec.tracer.summary.formulas import curves
from btdsec.tracer.summary.formulas.formula import NO_ADDRESSES, Formula, Term
from btdsec.tracer.summary.formulas.identities import HUGE
from btdsec.tracer.summary.levels.bounds import ROUNDINGS

Part = Formula | Term
OPS = OPERATORS | COMPARISONS | EXTREMES
OPS |= {"lookup": "Lookup", **{f"rescale {scheme}": "Rescale" for scheme in SCHEMES}}
FUNCTIONS: dict[str, Any] = curves.FUNCTIONS | {
    "accumulator": lambda x: x,
    "lookup": lambda x, first, *table: np.take(table, np.int64(x - first), mode="clip"),
    **{f"rescale {name}": lambda *args, f=f: f(*map(np.int64, args)) for name, f in SCHEMES.items()},
}
PIECEWISE_LINEAR = frozenset([*COMPARISONS, *EXTREMES, "select", "fabs", "shared"])
# Of the random inputs. The larger ones would leave a smooth function ill-conditioned, and are used only without one.
SCALES, LARGE_SCALES = (1, 1, 1, 0.2), (30, 30, 1000)
TOLERANCE = 2e-3  # of the signal
MAX_TERMS = 1 << 15  # in the formulas of all boxes
PERIOD = 65_537  # a prime, so that it is no multiple of a tensor's stride
BATCH = 256  # elements whose formulas are asked for at once


def chosen(variants: np.ndarray, layout: Layout, terms: int) -> np.ndarray:
    """An offset for each box of elements of one variant. Slices along an axis that look alike belong to one box.

    Where each element has many `terms`, there is one for each variant and one in each of those slices.
    """
    offsets = layout.offsets(np.arange(layout.size)).reshape(layout.shape)
    for axis in range(offsets.ndim):
        slices = np.moveaxis(variants[offsets], axis, 0)
        last = {row.tobytes(): index for index, row in enumerate(slices)}
        offsets = offsets.take(sorted(last.values()), axis)
    if offsets.size * terms > MAX_TERMS:
        diagonal = offsets[tuple(np.arange(max(offsets.shape)) % length for length in offsets.shape)]
        offsets = np.append(diagonal, offsets.ravel()[np.unique(variants[offsets], return_index=True)[1]])
        offsets = offsets[np.unique(variants[offsets], return_index=True)[1]] if len(offsets) > BATCH else offsets
    elif offsets.size > BATCH:  # irregular: the first and the last of each variant
        own = variants[offsets := offsets.ravel()]
        ends = [np.unique(own, return_index=True)[1], len(own) - 1 - np.unique(own[::-1], return_index=True)[1]]
        offsets = offsets[np.concatenate([*ends, np.linspace(0, len(own) - 1, BATCH // 4, dtype=int)])]
    return distinct(offsets)


def parts(formulas: Iterable[Formula]) -> list[Part]:
    """The formulas and all that they consist of, each after its operands."""
    seen: set[Part] = set()
    order, todo = list[Part](), list[tuple[Part, bool]]((formula, False) for formula in formulas)
    while todo:
        part, ready = todo.pop()
        if ready:
            order.append(part)
        elif part not in seen:
            seen.add(part)
            inner = part.args if isinstance(part, Term) else [term for term, _ in part.terms]
            todo += [(part, True), *[(operand, False) for operand in inner]]
    return order


def reads(found: Sequence[Part]) -> np.ndarray:
    return distinct(np.concatenate([NO_ADDRESSES, *[part.addresses for part in found if isinstance(part, Formula)]]))


def has_unknown(found: Sequence[Part]) -> bool:
    return any(isinstance(part, Term) and part.op == "unknown" for part in found)


def unseen(terms: Collection[Term], readings: Sequence[Elements]) -> bool:
    """Whether the terms take a constant, or test a kind of value, that no formula so far has.

    The activation that a pruned weight silences does not, nor a neighbour's that jump threading has put in the way.
    Nor does a test against the extreme float with which a maximum starts.
    """

    def likeness(formula: Formula) -> Hashable:
        return formula.kind if formula.bits is None else (abs(formula.bias),)

    seen = parts(formula for elements in readings for formula in elements.seen)
    known = {likeness(part) for part in seen if isinstance(part, Formula)}
    steps = [*terms, *parts(arg for term in terms for arg in term.args)]
    telling = (step for step in steps if isinstance(step, Term) and step.op not in ("select", "shared"))
    return any(
        likeness(arg) not in known
        for step in telling
        if not any(other.bits is not None and abs(other.bias) >= HUGE for other in step.args)
        for arg in step.args
    )


def is_absorbed(test: Term, absorbed: Collection[float]) -> bool:
    """Whether it is the test of an inlined maths function that was recognised, as made for a neighbouring lane."""
    comparison = test.args[0].matches("flt") if test.op == "select" else None
    bounds = [abs(arg.bias) for arg in comparison.args if arg.bits is not None] if comparison else []
    return any(bound in absorbed and bound not in (0, 1) for bound in bounds)  # anyone may test for those two


def disagreeing(elements: Elements, offsets: np.ndarray, found: Explanation) -> np.ndarray:
    """The offsets whose formula has a step that the operators lack, or gives other numbers on random inputs."""
    operators, wrong = _Operators(found), []
    for start in range(0, len(offsets), BATCH):
        own = offsets[start : start + BATCH]
        formulas = elements.at(own.tolist(), True)
        order = parts(formulas)
        foreign: set[Part] = set()
        for part in order:
            inner = part.args if isinstance(part, Term) else [term for term, _ in part.terms]
            if foreign.intersection(inner) or not operators.have(part):
                foreign.add(part)
        differs = operators.differ([part for part in order if part not in foreign], formulas, own)
        wrong += [
            offset for offset, formula, bad in zip(own, formulas, differs, strict=True) if bad or formula in foreign
        ]
    return np.array(wrong, int)


class _Operators:
    def __init__(self, found: Explanation) -> None:
        self._found, known = found, [region.placed.tensor for region in found.regions]
        self._steps = in_order([found.tensor], known)
        used = {found.tensor, *[source for step in self._steps for source in step.inputs]}
        self._regions = [region for region in found.regions if region.placed.tensor in used]
        self._draws: tuple[list[np.ndarray], np.ndarray] | None = None

    def have(self, part: Part) -> bool:
        """Whether some operator does this step, with the same constants."""
        if isinstance(part, Formula):
            return sum(len(_inside(region, part.addresses)) for region in self._regions) == len(part.addresses)
        if part.op not in OPS or part.op in ("fmul", "fdiv") or _wraps_index(part):
            integers = any(step.op in ("Gather", "Sign") for step in self._steps)  # an embedding, or a truncation
            return part.op in ("shared", "accumulator", "fmul", "fdiv") or (integers and part.op != "unknown")
        name = OPS[part.op]
        steps = [step for step in self._steps if name in step.op or (part.op in EXTREMES and step.op == "Pad")]
        constants = [_constants(step) for step in steps]
        wanted = [arg.bias for arg in part.args[: 1 if name == "Lookup" else None] if arg.bits is not None]
        return bool(steps) and all(any(close(own, number).any() for own in constants) for number in wanted)

    def differ(self, order: list[Part], formulas: Sequence[Formula], offsets: np.ndarray) -> np.ndarray:
        ops = {part.op for part in order if isinstance(part, Term)}
        if not ops <= FUNCTIONS.keys() or any(region.placed.tensor.dtype != FLOAT for region in self._regions):
            return np.zeros(len(offsets), bool)
        inputs, results = self._drawn()
        count = len(results) if ops <= PIECEWISE_LINEAR else len(SCALES)
        values: dict[Part, Any] = {}
        with np.errstate(all="ignore"):
            for part in order:
                values[part] = self._value(part, values, inputs)
            own = np.array([np.broadcast_to(values.get(formula, np.nan), len(results)) for formula in formulas]).T
            theirs = results[:, self._found.layout.indices(offsets)]
            ordinary = np.abs(results) < 1e30
            signal = np.abs(theirs) + (np.abs(results).sum(1, where=ordinary) / ordinary.sum(1))[:, None]
            differs = (np.abs(own - theirs) > TOLERANCE * signal)[:count]
        return differs.sum(0) > (not ops.isdisjoint(ROUNDINGS))  # once, a tie may have been rounded the other way

    def _value(self, part: Part, values: dict[Part, Any], inputs: list[np.ndarray]) -> Any:
        if isinstance(part, Term):
            function, args = FUNCTIONS[part.op], [values[arg] for arg in part.args]
            return reduce(function, args) if part.op in EXTREMES else function(*args)
        total = part.bias + sum(weight * values[term] for term, weight in part.terms)
        for region, drawn in zip(self._regions, inputs, strict=True):
            own = _inside(region, part.addresses)
            total = total + drawn[:, region.indices(part.addresses[own])] @ part.weights[own]
        return total

    def _drawn(self) -> tuple[list[np.ndarray], np.ndarray]:
        if self._draws is None:
            rng, scales = np.random.default_rng(0), np.array([*SCALES, *LARGE_SCALES], np.float32)[:, None]
            tensors = dict.fromkeys(region.placed.tensor for region in self._regions)  # a copy is its source's tensor
            drawn = {x: _noise(rng, scales, math.prod(x.shape)) for x in tensors}
            for values in drawn.values():
                values[2] = np.abs(values[2])  # for a logarithm or a root
            for tensor, levels in ((region.placed.tensor, region.levels) for region in self._regions):
                if levels:  # around the lowest, where a ReLU leaves most, and anywhere
                    drawn[tensor] = np.minimum(levels.low + np.abs(64 * drawn[tensor]).round(), levels.high)
                    drawn[tensor][1::2] = rng.integers(levels.low, levels.high + 1, drawn[tensor][1::2].shape)
            (results,) = evaluate(Graph(tuple(drawn), (self._found.tensor,)), list(drawn.values()))
            self._draws = [drawn[region.placed.tensor] for region in self._regions], results.reshape(len(scales), -1)
        return self._draws


def _noise(rng: np.random.Generator, scales: np.ndarray, size: int) -> np.ndarray:
    """A row for each scale. A long one repeats, at a distance that no window spans."""
    rows = scales * rng.standard_normal((len(scales), min(size, PERIOD)), FLOAT)
    return np.pad(rows, ((0, 0), (0, size - rows.shape[1])), "wrap")


def _wraps_index(term: Term) -> bool:
    """Whether it chooses by an integer's sign, as ONNX's Gather does to count a negative index from the end."""
    test = term.op == "select" and term.args[0].matches("lt")
    return bool(test and test.args[1].bits == 0)


def _inside(region: Region, addresses: np.ndarray) -> np.ndarray:
    return np.flatnonzero((addresses >= region.address) & (addresses < region.end))


def _constants(step: Tensor) -> np.ndarray:
    given = [source.value.ravel() for source in step.inputs if source.op == "Constant"]
    return np.concatenate([*given, np.array([step.attrs.get("value", 0.0)] * (step.op == "Pad"), FLOAT)])
