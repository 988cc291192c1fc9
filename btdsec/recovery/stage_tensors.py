"""The tensors that the stages of one function have left so far, and how the next stage is raised over them."""

from __future__ import annotations

from functools import partial
from typing import NamedTuple

import numpy as np

from btdsec.graph.ir import Tensor
from btdsec.raising.audit import Audit, Effort
from btdsec.raising.layouts.layout import Layout
from btdsec.raising.layouts.placed import Placed
from btdsec.raising.sampling.scope import Region
from btdsec.raising.search import shapes
from btdsec.recovery.element_types import typed
from btdsec.tracer.program import Buffer, View
from btdsec.tracer.summary.accesses.stages import Stage
from btdsec.tracer.summary.formulas.dag import ALIASES
from btdsec.tracer.summary.summary import Summary

SUMS = np.dtype(np.int32)
SUM_BOUNDS = (-1 << 30, 1 << 30)  # 33,000 products of bytes stay within them, and adding a bias does not wrap


class RaisedStage(NamedTuple):
    tensor: Tensor
    layout: Layout
    dtype: np.dtype  # of its buffer
    reread: dict[int, Layout]  # by their numbers, the regions that it takes in another layout than they had
    method: str  # as `Kernel.method`
    special_cases: tuple[dict[str, str], ...]
    compared: set[float]  # as `Audit.compared`
    constants_read: list[range]


def raised_stage(audit: Audit, regions: list[Region], size: int) -> RaisedStage:
    found = audit.explain(partial(shapes.hypotheses, regions, size))
    pairs = enumerate(zip(regions, found.regions, strict=True))
    reread = {number: new.placed.layout for number, (old, new) in pairs if old.placed.layout != new.placed.layout}
    facts = "transcription" if audit.is_transcribed else "summary", (*audit.recovered,), audit.compared
    return RaisedStage(found.tensor, found.layout, audit.dtype, reread, *facts, audit.constants_read)


def placed_stage(stage: Stage, buffer: Buffer, tensor: Tensor, layout: Layout) -> Placed:
    return Placed(buffer, tensor, layout, SUM_BOUNDS if stage.holds_sums else None)


class StageTensors:
    """Stages share their memory, so each one's tensor is read at addresses of its own: its alias."""

    def __init__(self, summary: Summary, inputs: list[Region], effort: Effort) -> None:
        self._summary, self._effort, self.regions = summary, effort, [*inputs]
        self._aliases = np.zeros(len(summary.writers.stores), np.int64)

    def add(self, number: int, stage: Stage, placed: Placed) -> None:
        self._aliases[stage.stores] = alias = (number + 1) * ALIASES
        self.regions.append(Region(int(alias + stage.addresses[0]), placed, alias + stage.addresses))

    def audit(self, stage: Stage, dtype: np.dtype) -> Audit:
        window = {"dtype": dtype, "until": stage.time, "aliases": self._aliases.copy(), "effort": self._effort}
        window["seams"] = stage.seams
        return Audit(self._summary, stage.addresses, [*self.regions], self._summary.memory, **window)  # type: ignore[arg-type]

    def typed_audit(self, stage: Stage, port: View | None) -> Audit | None:
        """Under the type that fits best. None for weights that are packed as it runs, whose readers look through."""
        stated = port.buffer.dtype if port else SUMS if stage.holds_sums else None
        audit = typed(partial(self.audit, stage), stage.size, stated)
        return None if port is None and audit.is_constant else audit
