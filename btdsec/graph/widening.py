"""Gives the type float64 to the sums that a Rescale reads, since float32 holds whole numbers only up to 2^24."""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from btdsec.graph.ir import FLOAT, Graph, Tensor, in_order
from btdsec.graph.ops import MOVES, is_constant, variables

DOUBLE = np.dtype("float64")
_ARITHMETIC = ("Add", "Sub", "Mul", *MOVES)


def widened(graph: Graph) -> Graph:
    """The same graph, in which every Rescale gets its exact argument."""
    order = in_order(graph.outputs, graph.inputs)
    if not any(tensor.op == "Rescale" for tensor in order):
        return graph
    new, wide = {x: x for x in graph.inputs}, dict[Tensor, Tensor]()

    def double(x: Tensor) -> Tensor:
        if is_constant(x):
            return Tensor("Constant", (), x.shape, {"value": x.value.astype(DOUBLE)}, DOUBLE)
        return wide.get(x) or Tensor("Cast", (new[x],), x.shape, {}, DOUBLE)

    for old in order:
        inputs = tuple(new[x] for x in old.inputs)
        if old.op == "Rescale":
            inputs = (wide.get(old.inputs[0], inputs[0]), *inputs[1:])
        new[old] = old if inputs == old.inputs else replace(old, inputs=inputs)
        if old.dtype == FLOAT and is_unbounded(old):
            wide[old] = replace(new[old], dtype=DOUBLE)
        elif old.dtype == FLOAT and old.op in _ARITHMETIC and any(x in wide for x in variables(old)):
            wide[old] = replace(old, inputs=tuple(map(double, old.inputs)), dtype=DOUBLE)
    return Graph(graph.inputs, tuple(new[output] for output in graph.outputs))


def is_unbounded(t: Tensor) -> bool:
    if t.op == "Rescale":
        return max(-t.attrs.get("min", -np.inf), t.attrs.get("max", np.inf)) > 2**24
    return t.op in ("QuantConv", "QuantLinear") and "lowest" in t.attrs
