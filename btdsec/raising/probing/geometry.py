"""The shapes and the window of a convolution or a pool, from which outputs a few impulses reach.

Under any pair of shapes, some window joins each impulse to all that it reaches. Only under the right pair does that
window reach nothing else.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np

from btdsec.raising.layouts.layout import Layout
from btdsec.raising.operators import windows
from btdsec.raising.operators.windows import AxisWindow
from btdsec.raising.probing.response import Response
from btdsec.raising.sampling.sampled_tensor import along, flat, require
from btdsec.raising.search import shapes

IMPULSES, BLIND_IMPULSES = 8, 24  # that reach something, with and without a shape for the input
MAX_IMPULSES = 256
PAIRS = 24  # kept of each impulse for ranking
MAX_PADDING = 24
RANKED, TRIED = 20_000, 3  # pairs of shapes


class Geometry(NamedTuple):
    source: Layout
    result: Layout
    windows: tuple[AxisWindow, ...]
    groups: int

    @property
    def is_channelwise(self) -> bool:
        return self.groups == self.source.shape[0] == self.result.shape[0]


class Reaches:
    """Impulses, and the outputs that each of them affects."""

    def __init__(self, response: Response) -> None:
        self._response, self._tried = response, set[int]()
        self.source = response.source.layout
        self.found: dict[int, np.ndarray] = {}

    def add(self, offsets: Iterable[int], enough: float = math.inf) -> None:
        for offset in map(int, offsets):
            if offset not in self._tried and len(self.found) < enough:
                self._tried.add(offset)
                self.found |= {offset: outputs} if len(outputs := self._response.reach(offset)) else {}

    def scatter(self, enough: int) -> None:
        size = self._response.source.buffer.size
        self.add([0, size - 1, *np.random.default_rng(0).integers(0, size, MAX_IMPULSES)], enough)
        require(self.found, "its result does not depend on its inputs")

    def pairs(self, most: int) -> tuple[np.ndarray, np.ndarray]:
        """Which impulse, and which output."""
        rng = np.random.default_rng(0)
        kept = [r if len(r) <= most else np.append(r[[0, -1]], rng.choice(r, most)) for r in self.found.values()]
        return np.repeat(np.arange(len(kept)), list(map(len, kept))), np.concatenate(kept)

    def volume(self, layout: Layout) -> int:
        """Of the grids that hold the outputs of the impulses that reach most."""
        total = 0
        for outputs in sorted(self.found.values(), key=len)[-2:]:
            channels, *places = _coordinates(layout, np.append(outputs[:300], outputs[-300:]))
            total += (int(np.ptp(channels)) + 1) * math.prod(_progression(place)[1] for place in places)
        return total


def _coordinates(layout: Layout, offsets: Iterable[int]) -> tuple[np.ndarray, ...]:
    indices = layout.indices(offsets if isinstance(offsets, np.ndarray) else np.fromiter(offsets, int))
    return np.unravel_index(indices, layout.shape)


def _progression(numbers: np.ndarray) -> tuple[int, int]:
    """The step and the length of the shortest one that holds them."""
    spread = numbers - numbers.min()
    step = int(np.gcd.reduce(spread)) or 1
    return step, int(spread.max()) // step + 1


def _groups(source: Layout, result: Layout, inputs: np.ndarray, outputs: np.ndarray) -> int:
    wide, deep = source.shape[0], result.shape[0]
    options = reversed(shapes.divisors(math.gcd(wide, deep)))
    return next(g for g in options if (inputs // (wide // g) == outputs // (deep // g)).all())


def _reached(impulses: np.ndarray, owner: np.ndarray, outputs: np.ndarray, n: int, m: int) -> tuple[np.ndarray, int]:
    """Along one axis: how many outputs the tightest window gives each impulse, and how far it spans."""
    strides = np.array([1, 2, 3, 4, max(n // m, 1), n // m + 1])
    offsets = impulses[owner] - strides[:, None] * outputs
    best = int(np.ptp(offsets, axis=1).argmin())
    dilation, taps = _progression(offsets[best])
    tap, rest = np.divmod(impulses[:, None] - strides[best] * np.arange(m) - offsets[best].min(), dilation)
    return ((rest == 0) & (tap >= 0) & (tap < taps)).sum(1), (taps - 1) * dilation + 1


def _ranked(reaches: Reaches, sources: Sequence[Layout], results: Sequence[Layout]) -> list[tuple[Layout, Layout]]:
    (owner, outputs), counts = reaches.pairs(PAIRS), np.array([len(found) for found in reaches.found.values()])
    usual = reaches.source.shape[:1] if len(reaches.source.shape) == 3 else (1, 3)  # numbers of channels
    located, scores = {result: _coordinates(result, outputs) for result in results}, {}
    for source in sources:
        own = _coordinates(source, reaches.found)
        for result, theirs in located.items():
            lengths = list(zip(source.shape[1:], result.shape[1:], strict=True))
            if any(m > min(n + MAX_PADDING, 3 * n) or n > windows.MAX_STRIDE * m for n, m in lengths):
                continue
            groups = _groups(source, result, own[0][owner], theirs[0])
            if groups > 1 or result.size > result.shape[0]:  # or else it is a matrix product
                (down, rows), (across, columns) = (
                    _reached(own[axis], owner, theirs[axis], *pair) for axis, pair in enumerate(lengths, 1)
                )
                reached = np.maximum(result.shape[0] // groups * down * across, counts).sum()
                oddness = shapes.oddness(source), source.is_plain != result.is_plain, shapes.oddness(result)
                scores[source, result] = (int(reached), source.shape[0] not in usual, rows * columns, *oddness)
    best = min(scores.values(), default=(0,))[0]
    return sorted((pair for pair in scores if scores[pair][0] <= 1.5 * best), key=scores.__getitem__)[:TRIED]


def _fitted(reaches: Reaches, source: Layout, result: Layout) -> Geometry:
    """More impulses go along each axis from one that is known to reach something: its ends, and every phase."""
    base = np.array(_coordinates(source, [max(reaches.found, key=lambda offset: len(reaches.found[offset]))]))[:, 0]
    for axis in (1, 2):
        length, phases = source.shape[axis], source.shape[axis] // result.shape[axis] + 1
        places = range(length) if length < 4 * phases else [0, length - 1, *range(length // 2, length // 2 + phases)]
        reaches.add(source.offsets(flat(along(base, {axis: list(places)}), source.shape)))
    owner, outputs = reaches.pairs(4096)
    own, theirs = [column[owner] for column in _coordinates(source, reaches.found)], _coordinates(result, outputs)
    options = [windows.fit(theirs[axis], own[axis], source.shape[axis], result.shape[axis]) for axis in (1, 2)]
    tightest = [min(fits, key=partial(_slack, own[axis])) for axis, fits in enumerate(options, 1)]
    return Geometry(source, result, tuple(tightest), _groups(source, result, own[0], theirs[0]))


def _slack(impulses: np.ndarray, window: AxisWindow) -> tuple[int, int]:
    """On a small map, windows of one size fit under several strides. The true one reaches least."""
    taps = window.tap(np.arange(window.outputs)[:, None], np.unique(impulses))
    return int((taps >= 0).sum()), window.size


def under_its_shape(response: Response, reaches: Reaches) -> Iterator[Geometry]:
    source, probe = response.source.layout, response.probe
    if len(source.shape) == 3:
        reaches.scatter(IMPULSES)
        layouts = dict.fromkeys([*probe.layouts, *shapes.maps(probe.size)])
        for _, result in _ranked(reaches, [source], [layout for layout in layouts if len(layout.shape) == 3]):
            yield _fitted(reaches, source, result)


def under_any_shape(response: Response, reaches: Reaches) -> Iterator[Geometry]:
    reaches.scatter(BLIND_IMPULSES)
    volumes = {layout: reaches.volume(layout) for layout in shapes.maps(response.probe.size)}
    results = sorted(volumes, key=lambda layout: (volumes[layout], *shapes.oddness(layout)[1:]))
    sources = [layout for layout in shapes.maps(response.source.buffer.size) if layout != response.source.layout]
    tight = [result for result in results if volumes[result] <= 1.5 * volumes[results[0]]]
    # A 1x1 convolution shows how many channels there are, and nothing of the rows and columns.
    alike = [
        layout for layout in sources if len(reaches.source.shape) == 3 and layout.shape[0] == reaches.source.shape[0]
    ]
    for group in filter(None, (alike, sources)):
        for source, result in _ranked(reaches, group, tight[: max(6, RANKED // len(group))]):
            yield _fitted(reaches, source, result)
