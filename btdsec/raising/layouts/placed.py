"""A tensor together with the buffer that holds it."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass

from btdsec.graph.ir import Tensor, in_order
from btdsec.raising.layouts.layout import Layout
from btdsec.tracer.program import Buffer


@dataclass(frozen=True)
class Placed:
    """A tensor, and where in a buffer the binary keeps each of its elements."""

    buffer: Buffer
    tensor: Tensor
    layout: Layout


def sources_of(tensor: Tensor, earlier: Mapping[Tensor, Placed]) -> tuple[Placed, ...]:
    """The earlier results that it is computed from. A plain copy is its own source."""
    used = [tensor, *[x for step in in_order([tensor], earlier) for x in step.inputs]]
    return tuple(dict.fromkeys(earlier[x] for x in used if x in earlier))
