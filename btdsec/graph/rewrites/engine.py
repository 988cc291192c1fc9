"""Applies rules to a graph, from its inputs to its outputs."""

from __future__ import annotations

import dataclasses
from collections import Counter
from collections.abc import Callable, Iterator, Sequence

from btdsec.graph.ir import Graph, Tensor, in_order
from btdsec.graph.ops import variables

# Every rule keeps the graph right, so stopping early only leaves it less tidy.
_MAX_SWEEPS, _MAX_STEPS, _MAX_REGION = 64, 16, 96


class Usage:
    """Who uses what, kept exact while the graph changes. A rule that misjudged it could duplicate a layer."""

    def __init__(self) -> None:
        self.count: Counter[Tensor] = Counter()
        self._depth: dict[Tensor, int] = {}

    def is_private(self, *tensors: Tensor) -> bool:
        """Whether each has one user only."""
        return all(self.count[tensor] == 1 for tensor in tensors)

    def hold(self, tensor: Tensor, times: int = 1) -> None:
        if not self.count[tensor]:
            for source in tensor.inputs:
                self.hold(source)
            self._depth[tensor] = 1 + max((self._depth[source] for source in tensor.inputs), default=0)
        self.count[tensor] += times

    def drop(self, tensor: Tensor, times: int = 1) -> None:
        self.count[tensor] -= times
        if not self.count[tensor]:
            for source in tensor.inputs:
                self.drop(source)

    def regions(self, root: Tensor, allowed: Callable[[Tensor], bool]) -> Iterator[tuple[Tensor, list[Tensor]]]:
        """Each tensor from which allowed operators alone compute `root`, nearest first, with those operators."""
        frontier, inside = {root: None}, list[Tensor]()
        while frontier and len(inside) < _MAX_REGION:
            latest = max(frontier, key=self._depth.__getitem__)
            if not latest.inputs or not allowed(latest):
                return
            del frontier[latest]
            frontier |= dict.fromkeys(variables(latest))
            inside.append(latest)
            if len(frontier) == 1:
                yield next(iter(frontier)), inside[::-1]


# Returns a tensor with the same value, or None if it has nothing to offer.
Rule = Callable[[Tensor, Usage], Tensor | None]


def with_inputs(tensor: Tensor, *inputs: Tensor) -> Tensor:
    return tensor if inputs == tensor.inputs else dataclasses.replace(tensor, inputs=inputs)


def with_attrs(tensor: Tensor, **attrs: object) -> Tensor:
    return dataclasses.replace(tensor, attrs=tensor.attrs | attrs)


def sweep(graph: Graph, rules: Sequence[Rule]) -> Graph:
    order = in_order(graph.outputs)
    users = Counter([source for tensor in order for source in tensor.inputs] + list(graph.outputs))
    usage, new = Usage(), dict[Tensor, Tensor]()
    for old in order:
        tensor = with_inputs(old, *(new[source] for source in old.inputs))
        usage.hold(tensor, users[old])
        for source in tensor.inputs:
            usage.drop(source)  # it was held in advance for this user
        for _ in range(_MAX_STEPS if tensor.inputs else 0):
            better = next(filter(None, (rule(tensor, usage) for rule in rules)), None)
            if better is None:
                break
            usage.hold(better, users[old])
            usage.drop(tensor, users[old])
            tensor = better
        new[old] = tensor
    return Graph(graph.inputs, tuple(new[output] for output in graph.outputs))


def rewrite(graph: Graph, rules: Sequence[Rule]) -> Graph:
    """Sweep until nothing changes."""
    for _ in range(_MAX_SWEEPS):
        graph, before = sweep(graph, rules), graph
        if graph == before:
            break
    return graph
