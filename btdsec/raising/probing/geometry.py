"""The shapes and the window of a convolution or a pool, from which outputs a few impulses reach.

Under the right shapes, output * stride - input stays within a small window. Under wrong ones it roams the map.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from itertools import islice
from typing import NamedTuple

import numpy as np

from btdsec.raising import shapes, windows
from btdsec.raising.field import flat, require
from btdsec.raising.layout import Layout
from btdsec.raising.probing.response import Response
from btdsec.raising.windows import Window

IMPULSES, BLIND_IMPULSES = 10, 32  # with and without a shape for the input
PAIRS = 24  # kept of each impulse for ranking
MAX_PADDING = 24
TRIED = 3  # pairs of shapes


class Geometry(NamedTuple):
    source: Layout
    result: Layout
    windows: tuple[Window, ...]
    groups: int

    @property
    def is_channelwise(self) -> bool:
        return self.groups == self.source.shape[0] == self.result.shape[0]


def _coordinates(layout: Layout, offsets: np.ndarray) -> tuple[np.ndarray, ...]:
    return np.unravel_index(layout.indices(offsets), layout.shape)


def _groups(source: Layout, result: Layout, inputs: np.ndarray, outputs: np.ndarray) -> int:
    wide, deep = source.shape[0], result.shape[0]
    options = reversed(shapes.divisors(math.gcd(wide, deep)))
    return next(g for g in options if (inputs // (wide // g) == outputs // (deep // g)).all())


def _extent(inputs: np.ndarray, outputs: np.ndarray, ratio: int) -> int:
    strides = np.array([1, 2, 3, 4, max(ratio, 1), ratio + 1])[:, None]
    return int(np.ptp(inputs - strides * outputs, axis=1).min()) + 1


class Reaches:
    """Impulses, and the outputs that each of them affects."""

    def __init__(self, response: Response) -> None:
        self._response, self._found = response, dict[int, np.ndarray]()

    def add(self, offsets: Sequence[int] | np.ndarray) -> None:
        for offset in map(int, offsets):
            if offset not in self._found:
                self._found[offset] = self._response.reach(offset)

    @property
    def density(self) -> float:
        return float(np.mean([len(outputs) for outputs in self._found.values()])) / self._response.probe.size

    def pairs(self, most: int) -> tuple[np.ndarray, np.ndarray]:
        rng = np.random.default_rng(0)
        kept = [r if len(r) <= most else np.append(r[[0, -1]], rng.choice(r, most)) for r in self._found.values()]
        return np.repeat(list(self._found), list(map(len, kept))), np.concatenate(kept)

    def volume(self, layout: Layout) -> int:
        """Of the boxes around the outputs of the impulses that reach most."""
        largest = sorted(self._found.values(), key=len)[-2:]
        few = [outputs if len(outputs) < 600 else np.append(outputs[:300], outputs[-300:]) for outputs in largest]
        return sum(math.prod(int(np.ptp(c)) + 1 for c in _coordinates(layout, own)) for own in few if len(own))


def _scattered(layout: Layout) -> np.ndarray:
    """Half of them on every fourth row and column, which any common stride meets."""
    points = np.random.default_rng(0).integers(0, layout.shape, (IMPULSES, 3))
    points[::2, 1:] &= ~3
    points[0], points[-1] = 0, np.array(layout.shape) - 1
    return layout.offsets(flat(points, layout.shape))


def _diagonal(source: Layout, result: Layout) -> np.ndarray:
    """Both ends of each axis, and every phase of its stride."""
    lengths = np.array(source.shape[1:])
    phases = min(int(np.max(-(-lengths // result.shape[1:]))) + 1, windows.MAX_STRIDE)
    places = [lengths // 2 - phases // 2 + step for step in range(phases)]
    places = [*places, 0 * lengths, 0 * lengths + 1, lengths - 2, lengths - 1]
    points = np.column_stack([np.arange(len(places)) % source.shape[0], np.clip(places, 0, lengths - 1)])
    return source.offsets(flat(points, source.shape))


def _ranked(reaches: Reaches, sources: Sequence[Layout], results: Sequence[Layout]) -> list[tuple[Layout, Layout]]:
    """By the number of weights that they would take. A result of one position is a matrix product instead."""
    inputs, outputs = reaches.pairs(PAIRS)
    require(len(inputs), "its result does not depend on its inputs")
    located, scores = {result: _coordinates(result, outputs) for result in results}, {}
    for source in sources:
        own = _coordinates(source, inputs)
        for result, theirs in located.items():
            lengths = list(zip(source.shape[1:], result.shape[1:], strict=True))
            if math.prod(result.shape[1:]) > 1 and all(m <= min(n + MAX_PADDING, 3 * n) for n, m in lengths):
                area = math.prod(_extent(own[a], theirs[a], n // m) for a, (n, m) in enumerate(lengths, 1))
                if area <= 4 * windows.MAX_STRIDE**2:
                    depth = source.shape[0] // _groups(source, result, own[0], theirs[0])
                    oddness = shapes.oddness(source), source.is_plain != result.is_plain, shapes.oddness(result)
                    scores[source, result] = (result.shape[0] * depth * area, *oddness)
    best = min(scores.values(), default=(0,))[0]
    return sorted((pair for pair in scores if scores[pair][0] <= 4 * best), key=scores.__getitem__)[:TRIED]


def _windows(reaches: Reaches, source: Layout, result: Layout) -> Iterator[Geometry]:
    reaches.add(_diagonal(source, result))
    inputs, outputs = reaches.pairs(4096)
    own, theirs = _coordinates(source, inputs), _coordinates(result, outputs)
    options = [windows.fit(theirs[axis], own[axis], source.shape[axis], result.shape[axis]) for axis in (1, 2)]
    for geometry in islice(windows.combinations(options), 1):
        yield Geometry(source, result, geometry, _groups(source, result, own[0], theirs[0]))


def under_its_shape(response: Response, reaches: Reaches) -> Iterator[Geometry]:
    source, probe = response.source.layout, response.probe
    if len(source.shape) == 3:
        reaches.add(_scattered(source))
        results = [
            layout for layout in dict.fromkeys([*probe.layouts, *shapes.maps(probe.size)]) if len(layout.shape) == 3
        ]
        for _, result in _ranked(reaches, [source], results):
            yield from _windows(reaches, source, result)


def under_any_shape(response: Response, reaches: Reaches) -> Iterator[Geometry]:
    size = response.source.buffer.size
    reaches.add([0, size - 1, *np.random.default_rng(1).integers(0, size, BLIND_IMPULSES)])
    volumes = {layout: reaches.volume(layout) for layout in shapes.maps(response.probe.size)}
    results = sorted(volumes, key=lambda layout: (volumes[layout], *shapes.oddness(layout)[1:]))
    sources = [layout for layout in shapes.maps(size) if layout != response.source.layout]
    for source, result in _ranked(reaches, sources, results[: 6 + 4000 // len(sources) if sources else 0]):
        yield from _windows(reaches, source, result)
