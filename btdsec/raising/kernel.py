"""Raises one output of one kernel, trying each arrangement of its buffers until the formulas fit."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from typing import Any

import numpy as np

from btdsec.graph.ir import Tensor, in_order
from btdsec.raising.elements import Elements
from btdsec.raising.field import Mismatch, require
from btdsec.raising.layout import Layout
from btdsec.raising.lifting import Lifter
from btdsec.raising.scope import Region, Scope
from btdsec.raising.spellings import Spellings
from btdsec.raising.views import expanded
from btdsec.tracer.summary.formula import Formula, Formulas
from btdsec.tracer.summary.memory import Memory
from btdsec.tracer.summary.summary import Summary

AWKWARD = {"Transpose": 1, "Gather": 2}  # a sign that another layout may explain the kernel more simply
Hypothesis = tuple[tuple[Region, ...], Layout]


def _awkwardness(tensor: Tensor, known: Iterable[Tensor]) -> int:
    steps = in_order([tensor], known)
    return sum(AWKWARD.get(step.op, 0) for step in steps if step.inputs and step.inputs[0].op != "Constant")


class Output:
    """The formulas of what lies at an address when a kernel, or a stretch of one, has run."""

    def __init__(
        self, summary: Summary, address: int, regions: Sequence[Region], constants: Memory, **window: Any
    ) -> None:
        self.constants = constants
        make = Formulas(bound for region in regions for bound in (region.address, region.end))
        spellings = Spellings(make), Spellings(make)

        def query(expand: bool, addresses: np.ndarray, shallow: bool) -> list[Formula]:
            formulas = summary.formulas(addresses, constants, make, shallow=shallow, expand=expand, **window)
            return [spellings[expand](formula) for formula in formulas]

        # Winograd's transforms and interpolations share partial sums, and show their pattern only multiplied out.
        self.readings = [Elements(partial(query, expand), address) for expand in (False, True)]

    def lifted(self, elements: Elements, regions: tuple[Region, ...], layout: Layout) -> Tensor:
        tensor = Lifter(Scope(regions, self.constants)).formula(elements.field(layout))
        require(tensor.op != "Constant", "its result does not depend on its inputs")
        return expanded(tensor, (1, *layout.shape))

    def explain(self, rounds: Callable[[Elements], Iterator[list[Hypothesis]]]) -> tuple[Tensor, Layout]:
        """The simplest explanation in the first round of hypotheses that has one."""
        failure = None
        for elements in self.readings:
            for hypotheses in rounds(elements):
                found = []
                for regions, layout in hypotheses:
                    try:
                        tensor = self.lifted(elements, regions, layout)
                    except Mismatch as mismatch:
                        failure = failure or mismatch
                        continue
                    found.append((_awkwardness(tensor, [region.placed.tensor for region in regions]), tensor, layout))
                    if not found[-1][0]:
                        break
                if found:
                    return min(found, key=lambda entry: entry[0])[1:]
        raise failure or Mismatch("no shape fits its output")
