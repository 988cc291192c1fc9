"""Raises a function's later stages in a worker, before those that they read are known.

A few elements of each stage give a guess at its type and layout, which is all that its readers need of it.
"""

from __future__ import annotations

import json
from collections.abc import Sequence
from dataclasses import astuple
from functools import cached_property, partial
from typing import Any

import numpy as np

from btdsec.graph import wire
from btdsec.graph.ir import Tensor, unreshaped
from btdsec.raising.audit import Audit
from btdsec.raising.layouts.layout import Layout
from btdsec.raising.layouts.placed import sources_of
from btdsec.raising.sampling.sampled_tensor import Mismatch
from btdsec.raising.sampling.scope import Region
from btdsec.raising.search import shapes
from btdsec.recovery.stage_tensors import RaisedStage, StageTensors, placed_stage, raised_stage
from btdsec.recovery.workers import Answer
from btdsec.tracer.errors import BtdsecError
from btdsec.tracer.program import Buffer, Image, View
from btdsec.tracer.summary.accesses.stages import Stage


def _premises(regions: Sequence[Region], read: Sequence[int]) -> str:
    """All that raising a stage takes from the earlier ones: their places and types, and the layouts that it reads.

    It also matters whether one that it reads is a copy of another.
    """
    layouts = [(astuple(regions[n].placed.layout), shapes.is_flat_input(regions[n].placed.tensor)) for n in read]
    places = [(region.address, region.placed.buffer.dtype.str) for region in regions]
    return json.dumps([places, layouts, len({unreshaped(regions[n].placed.tensor) for n in read})], default=int)


class StagesAhead:
    def __init__(
        self, inputs: StageTensors, stages: Sequence[Stage], ports: Sequence[View | None], image: Image
    ) -> None:
        self._guessed, self._stages, self._ports = inputs, stages, ports
        self._shared = [segment.data for segment in image.segments]

    @cached_property
    def _surveyed(self) -> dict[int, tuple[Audit, list[Region]]]:
        """For each stage that is no constant, its audit over guesses at the tensors before it."""
        found = {}
        for number, (stage, port) in enumerate(zip(self._stages, self._ports, strict=True)):
            if audit := self._guessed.typed_audit(stage, port):
                regions, size = [*self._guessed.regions], len(stage.addresses)
                found[number] = audit, regions
                layout = audit.likeliest(partial(shapes.hypotheses, regions, size)) or Layout.plain((size,))
                unknown = Tensor("Unknown", (), (1, *layout.shape), {})
                self._guessed.add(number, stage, placed_stage(stage, Buffer(size, audit.dtype), unknown, layout))
        return found

    def answer(self, number: int) -> Answer | None:
        """In a worker: a stage's operators, and the guesses that they rest on."""
        try:
            audit, regions = self._surveyed.pop(number)
            own = raised_stage(audit, regions, len(self._stages[number].addresses))
        except (KeyError, Mismatch, BtdsecError):
            return None
        numbers = {region.placed.tensor: number for number, region in enumerate(regions)}
        sources = sources_of(own.tensor, {region.placed.tensor: region.placed for region in regions})
        read = [numbers[placed.tensor] for placed in sources]
        rows, (output,), blobs = wire.encoded([own.tensor], [placed.tensor for placed in sources], self._shared)
        facts: dict[str, Any] = {"read": read, "premises": _premises(regions, read), "rows": rows, "output": output}
        facts |= {"layout": astuple(own.layout), "dtype": own.dtype.str, "method": own.method}
        facts |= {"reread": [(n, astuple(layout)) for n, layout in own.reread.items()], "cases": own.special_cases}
        return facts | {"compared": [*own.compared], "spans": [(s.start, s.stop) for s in own.constants_read]}, blobs

    def adopted(self, answer: Answer | None, tensors: StageTensors) -> RaisedStage | None:
        """A worker's stage over the real tensors, if its guesses were right."""
        if answer is None:
            return None
        (facts, blobs), regions = answer, tensors.regions
        if max(facts["read"], default=0) >= len(regions) or facts["premises"] != _premises(regions, facts["read"]):
            return None
        sources = [regions[number].placed.tensor for number in facts["read"]]
        return RaisedStage(
            wire.decoded(facts["rows"], sources, self._shared, blobs)[facts["output"]],
            Layout.of(facts["layout"]),
            np.dtype(facts["dtype"]),
            {number: Layout.of(fields) for number, fields in facts["reread"]},
            facts["method"],
            tuple(facts["cases"]),
            set(facts["compared"]),
            [range(*span) for span in facts["spans"]],
        )
