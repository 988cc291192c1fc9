"""Raises one output of one kernel, trying each arrangement of its buffers until the formulas fit."""

from __future__ import annotations

import logging
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple, Protocol

import numpy as np

from btdsec.graph.ir import Tensor, in_order
from btdsec.graph.ops import PRODUCTS
from btdsec.raising.layouts.layout import Layout
from btdsec.raising.operators import pieces
from btdsec.raising.operators.lifting import Lifter
from btdsec.raising.operators.views import expanded
from btdsec.raising.sampling.canonical_activations import CanonicalActivations
from btdsec.raising.sampling.elements import LONG_SUM, LONG_SUM_OF_LEVELS, Elements
from btdsec.raising.sampling.sampled_tensor import Depth, Mismatch, require
from btdsec.raising.sampling.scope import Region, Scope
from btdsec.tracer.summary.formulas.formula import Formula, Formulas
from btdsec.tracer.symbolic.memory import Memory

log = logging.getLogger(__name__)
SPARSE = 0.05  # the share of zeros beyond which weights may have been inflated
Hypothesis = tuple[tuple[Region, ...], Layout]
Rounds = Callable[[Elements], Iterator[list[Hypothesis]]]


class Answering(Protocol):
    """A kernel's summary, or what stands in for one."""

    @property
    def formulas(self) -> Callable[..., list[Formula]]: ...


class Explanation(NamedTuple):
    tensor: Tensor
    layout: Layout
    regions: tuple[Region, ...]  # as it reads them


class _Awkwardness(NamedTuple):
    """Signs that another layout may explain a kernel more simply, the gravest first."""

    gathers: int
    sparse_weights: int  # under a wrong shape, a small kernel may still fit as a larger one with holes or repeats
    contrived: int  # transposed convolutions that stand for something plainer
    transposes: int


def _awkwardness(tensor: Tensor, known: Iterable[Tensor]) -> _Awkwardness:
    steps = [step for step in in_order([tensor], known) if step.inputs and step.inputs[0].op != "Constant"]
    weights = [step.inputs[1] for step in steps if step.op in PRODUCTS and step.inputs[1].op == "Constant"]
    # Zeros that the binary stores, as a pruned or quantised layer has many, are no holes.
    sparse = sum(own.value.size for own in weights if not own.stored and (own.value == 0).mean() > SPARSE)
    sparse += sum(own.value.size for own in weights if own.stored and own.stored[0].addresses.has_repeats)
    ops = [step.op for step in steps]
    contrived = sum(step.op == "ConvTranspose" and _is_contrived(step) for step in steps)
    # A gather that only puts constant channels back among the others is the same under any shape.
    gathers = sum(step.op == "Gather" and step.inputs[0].op != "Pad" for step in steps)
    return _Awkwardness(gathers, sparse, contrived, ops.count("Transpose"))


def _is_contrived(transposed: Tensor) -> bool:
    """A map with half the channels and twice the width fits as one that is strided one way. So does any dense layer."""
    source, weights = (math.prod(each.shape) for each in transposed.inputs[:2])
    shares_nothing = source > transposed.inputs[0].shape[1] and weights >= source * math.prod(transposed.shape)
    return shares_nothing or len({*transposed.attrs["strides"]}) > 1


class Output:
    """The formulas of a buffer's elements when a kernel, or a stretch of one, has run."""

    def __init__(
        self,
        summary: Answering,
        locate: Callable[[np.ndarray], np.ndarray],
        regions: Sequence[Region],
        constants: Memory,
        seams: Sequence[int] = (),
        **window: Any,
    ) -> None:
        """`seams` are the offsets at which other code takes over."""
        self.constants, self._seams = constants, seams
        bounds = (bound for region in regions for bound in (region.address, region.end))
        has_halves = any(region.placed.buffer.dtype == np.float16 for region in regions)
        make = Formulas(bounds, filter(None, (region.levels for region in regions)), has_halves=has_halves)
        self._zero_points, self.absorbed = make.zero_points, make.absorbed
        self.silenced, canonical = make.silenced, (CanonicalActivations(make), CanonicalActivations(make))

        def query(expand: bool, offsets: np.ndarray, deep: Depth) -> list[Formula]:
            silenced, cut = set(make.silenced), {"shallow": deep is False} | ({"brief": True} if deep is None else {})
            formulas = summary.formulas(locate(offsets), constants, make, expand=expand, **cut, **window)
            if not deep and make.levels:  # without most of its terms, a sum may be stuck at a clamp
                make.silenced.intersection_update(silenced)
            return [canonical[expand](formula) for formula in formulas]

        # Winograd's transforms and interpolations share partial sums, and show their pattern only multiplied out.
        long_sums = (LONG_SUM_OF_LEVELS, math.inf) if make.levels else (LONG_SUM, LONG_SUM)
        self.readings = [Elements(partial(query, expand), long_sums[expand], make) for expand in (False, True)]

    def lifted(self, elements: Elements, regions: tuple[Region, ...], layout: Layout) -> Tensor:
        lift, sampled = Lifter(Scope(regions, self.constants, self._zero_points)).formula, elements.sampled(layout)
        starts = pieces.other_layers(sampled, self._seams) if layout.is_plain else []
        tensor = pieces.by_channels(sampled, starts, lift) if starts else lift(sampled)
        require(tensor.op != "Constant", "its result does not depend on its inputs")
        return expanded(tensor, (1, *layout.shape))

    def explain(self, rounds: Rounds, holds: Callable[[Explanation], bool] = lambda _: True) -> Explanation:
        """The first of the simplest explanations. A later round is tried only to do without gathers or holes."""
        failure, found = None, []
        for elements in self.readings:
            for hypotheses in rounds(elements):
                for regions, layout in hypotheses:
                    try:
                        tensor = self.lifted(elements, regions, layout)
                        require(holds(Explanation(tensor, layout, regions)), "its elements are not all computed alike")
                    except Mismatch as mismatch:
                        log.debug("not %s: %s %s", layout, mismatch, mismatch.details)
                        failure = failure or mismatch
                        continue
                    awkwardness = _awkwardness(tensor, [region.placed.tensor for region in regions])
                    found.append((awkwardness, Explanation(tensor, layout, regions)))
                    if not any(awkwardness):
                        break
                if any(not (signs.gathers or signs.sparse_weights or signs.contrived) for signs, _ in found):
                    break
            if found:
                return min(found, key=lambda entry: entry[0])[1]
        raise failure or Mismatch("no shape fits its output")
