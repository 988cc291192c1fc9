"""Which layer of one network is which of the other. A wrong pair can only add differences: each is checked after."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence

from btdsec.comparison.forms import Layer
from btdsec.comparison.numbers import likeness

COMMUTATIVE = ("Sum", "Mul", "Max", "Min")
_SAME_WEIGHTS = 0.9  # a cosine. Unrelated layers stay far below it
_LOOK_AHEAD = 6  # layers that one side may have had inserted


def pair_layers(first: Sequence[Layer], second: Sequence[Layer]) -> dict[Layer, Layer]:
    readers: dict[Layer | None, list[Layer]] = defaultdict(list)
    for layer in second:
        sources: list[Layer | None] = [edge.layer for edge in layer.edges]
        for source in dict.fromkeys(sources or [None]):
            readers[source].append(layer)
    twins = _twins(first, second)
    taken, pairs, nearest = set(twins.values()), dict[Layer, Layer](), dict[Layer, Layer | None]()
    for layer in first:
        sources = [nearest[edge.layer] for edge in layer.edges] or [None]
        other = twins.get(layer) or next(_candidates(layer, sources, readers, taken), None)
        if other is not None:
            pairs[layer] = other
            taken.add(other)
        nearest[layer] = other or sources[0]
    return pairs


def _twins(first: Sequence[Layer], second: Sequence[Layer]) -> dict[Layer, Layer]:
    """Layers whose weights are like those of just one on the other side."""
    kinds = defaultdict(list)
    for layer in second:
        if "weight" in layer.numbers:
            kinds[layer.signature].append(layer)
    alike = {
        layer: [other for other in kinds[layer.signature] if _likeness(layer, other) > _SAME_WEIGHTS]
        for layer in first
        if "weight" in layer.numbers
    }
    claims = [other for others in alike.values() for other in others]
    return {layer: others[0] for layer, others in alike.items() if len(others) == 1 == claims.count(others[0])}


def _likeness(layer: Layer, other: Layer) -> float:
    pairs = [(numbers, other.numbers[role]) for role, numbers in layer.numbers.items()]
    return min((likeness(a, b) for a, b in pairs if a.values.size == b.values.size), default=0)


def _candidates(
    layer: Layer, sources: list[Layer | None], readers: dict[Layer | None, list[Layer]], taken: set[Layer]
) -> Iterator[Layer]:
    """The same kind on the same inputs; the same kind further on; and last, another kind in its place."""
    beside = [other for source in dict.fromkeys(sources) for other in readers[source] if other not in taken]
    alike = [other for other in beside if other.signature == layer.signature]
    yield from sorted(alike, key=lambda o: ({e.layer for e in o.edges} != set(sources), -_likeness(layer, o)))
    ahead = beside
    for _ in range(_LOOK_AHEAD):
        ahead = list(dict.fromkeys(other for source in ahead for other in readers[source] if other not in taken))
        yield from (other for other in ahead if other.signature == layer.signature)
    yield from (other for other in beside if other.op == layer.op)
    if layer.op not in ("Output", "Sum"):
        size = math.prod(layer.shape)
        yield from (other for other in beside if math.prod(other.shape) == size and other.op not in ("Output", "Sum"))
