"""How far a result may move because a value lay on the edge between two levels.

Two float32 computations of one sum differ in their last bits, and where that straddles a half, they round to different
levels. So each rounding is tried with its argument a little higher and a little lower. An element that this does not
move has no excuse.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property

import numpy as np

from btdsec.graph.ir import Graph, Tensor, constant, elementwise, in_order
from btdsec.graph.runtime import Session

ROUNDINGS = ("Round", "Floor", "Ceil")
# In levels. A sum of some thousand terms that reaches a hundred levels is off by the largest of these.
NUDGES = (1e-4, 4e-4, 1.6e-3)


def _nudged(graph: Graph, amount: float) -> Graph:
    new = {tensor: tensor for tensor in graph.inputs}
    for tensor in in_order(graph.outputs, graph.inputs):
        inputs: tuple[Tensor, ...] = tuple(new[source] for source in tensor.inputs)
        if tensor.op in ROUNDINGS:
            inputs = (elementwise("Add", inputs[0], constant(amount)),)
        new[tensor] = replace(tensor, inputs=inputs)
    return Graph(graph.inputs, tuple(new[output] for output in graph.outputs))


def rounds(graph: Graph) -> bool:
    return any(tensor.op in ROUNDINGS for tensor in in_order(graph.outputs, graph.inputs))


class Ties:
    def __init__(self, graph: Graph, nudges: Sequence[float] = NUDGES) -> None:
        self._graph, self._amounts = graph, [0.0, *[sign * amount for amount in nudges for sign in (1, -1)]]

    @cached_property
    def _sessions(self) -> list[Session]:
        return [Session(_nudged(self._graph, amount)) for amount in self._amounts]

    def spread(self, inputs: Sequence[np.ndarray]) -> list[np.ndarray]:
        """For each element of each output, the most that ties can move it."""
        columns = zip(*[session(inputs) for session in self._sessions], strict=True)
        return [np.abs(np.array(moved, np.float32) - plain).max(0) for plain, *moved in columns]
