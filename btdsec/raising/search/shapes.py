"""Proposes shapes for buffers that have none, from where a sample of a result's elements read.

Under the right shapes the reads of one element form a small box, and that box moves in step with the element.
Proposals are only ranked here. Lifting accepts or rejects them.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cache

import numpy as np

from btdsec.graph.ir import Tensor
from btdsec.raising.layouts import candidates
from btdsec.raising.layouts.layout import Layout
from btdsec.raising.sampling.elements import Elements, is_dear
from btdsec.raising.sampling.scope import Region
from btdsec.raising.search.boxes import Reads, boxes, fits_tightly, looseness, raggedness
from btdsec.raising.search.explanation import Hypothesis
from btdsec.tracer.arrays import distinct
from btdsec.tracer.summary.formulas.formula import NO_ADDRESSES, Formula, Term

FEW_PROBES, FIRST_PROBES, PROBES = 5, 12, 96
DEAR_TERMS, PROBED_TERMS = 256, 60_000  # of one element, beyond which few are tried first; and of all
FINALISTS = 16  # shapes whose boxes are looked into
TINY_SIDE = 6
MAX_WINDOWS = 4  # per element


def probes(size: int) -> list[int]:
    """Offsets in a result. Whoever wants a few elements takes the first of these, so that they are read once."""
    drawn = np.random.default_rng(0).integers(0, size, PROBES).tolist()
    return list(dict.fromkeys([size // 2, 0, size - 1, *drawn]))


def _is_local(item: Formula | Term) -> bool:
    if isinstance(item, Term):
        return len(item.args) <= 3 and all(map(_is_local, item.args))
    return len(item.addresses) + len(item.terms) <= 2 and all(_is_local(term) for term, _ in item.terms)


def _read_sets(item: Formula | Term, seen: set[Formula | Term]) -> Iterator[np.ndarray]:
    if item in seen:
        return
    seen.add(item)
    inner = [term for term, _ in item.terms] if isinstance(item, Formula) else list(item.args)
    if isinstance(item, Formula) and len(item.addresses):
        yield item.addresses
    if len(inner) > 3 or (isinstance(item, Term) and item.op in ("fmax", "fmin")):
        yield np.array([part.anchor for part in inner if part.anchor and _is_local(part)], np.int64)
    for part in inner[:MAX_WINDOWS]:
        yield from _read_sets(part, seen)


def _windows(elements: Sequence[int], read: Sequence[list[np.ndarray]], region: Region) -> list[Reads]:
    """Per element, the largest set of reads that is not all of the source, if there is one."""
    found, size = [], region.placed.buffer.size
    start, end = region.address, region.end
    for element, read_sets in zip(elements, read, strict=True):
        sets = [distinct(own) for reads in read_sets if len(own := reads[(reads >= start) & (reads < end)])]
        reads = max([reads for reads in sets if len(reads) < size], key=len, default=NO_ADDRESSES)
        if len(reads):
            found.append(Reads(element, region.offsets(reads)))
    return found


def divisors(number: int) -> list[int]:
    small = [d for d in range(1, int(number**0.5) + 1) if number % d == 0]
    return sorted({*small, *[number // d for d in small]})


def maps(size: int) -> Iterator[Layout]:
    for channels in divisors(size):
        for height in divisors(size // channels):
            shape = (channels, height, size // channels // height)
            yield Layout.plain(shape)
            if 1 < channels < size:
                yield Layout.channels_last(shape)


def oddness(layout: Layout) -> tuple[bool, float, bool]:
    channels, height, width = layout.shape
    return channels not in (1, 3), abs(np.log(height / width)), not layout.is_plain


def _is_tiny(layout: Layout) -> bool:
    """Whether a map is so small that windows are clipped everywhere, and their boxes say little of its shape."""
    return len(layout.shape) == 3 and min(layout.shape[1:]) > 1 and max(layout.shape[1:]) <= TINY_SIDE


def _for_source(current: Layout, found: Sequence[Reads], *, settled: bool) -> list[Layout]:
    """The best first. The current one stays, unless the reads speak against it."""
    if not found or (settled and (len(current.shape) == 1 or max(len(window.reads) for window in found) == 1)):
        return [current]
    few = found[:: 1 + len(found[0].reads) // 400]
    options = list(maps(current.size))
    scored, strictly = (dict(zip(options, row, strict=True)) for row in looseness(options, few).tolist())
    ragged = cache(lambda layout: raggedness(layout, few))
    for rank, layout in enumerate(sorted(scored, key=scored.__getitem__)):
        scored[layout] *= 1 + 2 * (ragged(layout) if rank < FINALISTS else 1)
    if current in scored and (scored[current] <= 4 * min(scored.values()) or scored[current] == len(found[0].reads)):
        scored[current] = 0
    channels = current.shape[0] if len(current.shape) == 3 else None
    ranked = sorted(scored, key=lambda layout: (scored[layout], layout.shape[0] != channels, *oddness(layout)))
    # Pointwise layers show the channels, and leave the sides open.
    other_sides = [layout for layout in ranked if (layout.shape[0], layout.is_plain) == (channels, current.is_plain)]
    # A window may also lie in a smaller box of many channels, which it does not fill.
    tight = itertools.islice((layout for layout in ranked[:FINALISTS] if fits_tightly(layout, few)), 1)
    # A dilated window lies in a smaller box of a narrower map. Only where it is clipped shows the true width.
    by_edges = sorted(options, key=lambda layout: (strictly[layout], *oddness(layout)))[:FINALISTS]
    by_edges.sort(key=ragged)
    # If the dilation divides the width, the map's foldings are clipped at the same places, and their boxes are smaller.
    usual = min(by_edges, key=lambda layout: (ragged(layout), *oddness(layout)))
    return list(dict.fromkeys([*ranked[:3], current, *other_sides[:3], *tight, *by_edges[:2], usual]))


def _like_maps(size: int, sources: Sequence[Layout]) -> list[Layout]:
    """The maps that a padded layer with a stride of 1 or 2 gives. A window that covers a small map shows no motion."""
    found = []
    for source, stride in itertools.product([each for each in sources if len(each.shape) == 3], (1, 2)):
        sides = tuple(-(-side // stride) for side in source.shape[1:])
        channels, rest = divmod(size, math.prod(sides))
        if not rest and channels < size:
            found.append((Layout.plain if source.is_plain else Layout.channels_last)((channels, *sides)))
    return found


def _for_result(
    size: int, sources: Sequence[tuple[Layout, Sequence[Reads]]], covered: Sequence[Layout]
) -> list[Layout]:
    """The layouts that a stage's result may have, the likeliest first. `covered` are those of all that it reads."""
    spatial = [(layout, found) for layout, found in sources if found and len(layout.shape) == 3]
    same = [
        layout for layout, found in sources if layout.size == size and found and max(len(w.reads) for w in found) == 1
    ]
    if not spatial:
        return [*same[:1], *_like_maps(size, [layout for layout in covered if not same]), Layout.plain((size,))]
    ranked = [layout for layout, _ in _ranked_maps(size, spatial)[:4]]
    return list(dict.fromkeys([*ranked, *_like_maps(size, covered), Layout.plain((size,))]))


def _ranked_maps(size: int, sources: Sequence[tuple[Layout, Sequence[Reads]]]) -> list[tuple[Layout, bool]]:
    """All maps of a result, each with whether its boxes slide as a window does. Those come first, then the nearest."""
    options = list(maps(size))
    channels, *sides = np.array([layout.shape for layout in options]).T[..., None]
    inside = np.where([[layout.is_plain] for layout in options], 1, channels)
    lag, slides = np.zeros(len(options)), np.ones(len(options), bool)
    for layout, found in sources:
        low, high, _ = boxes(layout, found)
        pixels = np.array([window.element for window in found]) // inside
        for axis, own in enumerate((pixels // sides[1] % sides[0], pixels % sides[1]), 1):
            first, last, scale = low[:, axis], high[:, axis], layout.shape[axis] / sides[axis - 1]
            lag += np.abs((own + 0.5) * scale - (first + last + 1) / 2).mean(1)
            start = own * np.maximum(np.floor(scale + 0.25), 1)
            before, after = (start - first).max(1, keepdims=True), (last - start).max(1, keepdims=True)
            slides &= (np.maximum(start - before, 0) == first).all(1)
            slides &= (np.minimum(start + after, layout.shape[axis] - 1) == last).all(1)
    turns = [layout.is_plain != sources[0][0].is_plain for layout in options]
    return [(options[n], bool(slides[n])) for n in np.lexsort((np.array(turns), lag.round(6), ~slides))]


def is_flat_input(tensor: Tensor) -> bool:
    """Whether it is the network's input, whose shape no layer has settled."""
    return (tensor.inputs[0] if tensor.op == "Cast" else tensor).op == "Input"


def _for_sources(regions: Sequence[Region], found: Sequence[Sequence[Reads]]) -> Iterator[tuple[Layout, ...]]:
    """A shape for each source, the likeliest choice first. Ranking all shapes is slow, so it is put off."""
    current = [region.placed.layout for region in regions]
    settled = [not is_flat_input(region.placed.tensor) for region in regions]
    ranked = cache(lambda n: _for_source(current[n], found[n], settled=settled[n]))
    first = tuple(
        layout if settled[n] and (_is_tiny(layout) or fits_tightly(layout, found[n])) else ranked(n)[0]
        for n, layout in enumerate(current)
    )
    yield first
    options = [ranked(n) for n in range(len(regions))]
    for choice in range(max(map(len, options))):
        if (layouts := tuple(own[min(choice, len(own) - 1)] for own in options)) != first:
            yield layouts


def _sampled_reads(regions: Sequence[Region], offsets: list[int], elements: Elements) -> list[list[Reads] | None]:
    """For each region, the windows that these elements read in it, or None if they read nothing there."""
    read = [list(_read_sets(formula, set())) for formula in elements.at(offsets, True)]
    every = np.concatenate([NO_ADDRESSES, *[reads for read_sets in read for reads in read_sets]])
    used = (((every >= region.address) & (every < region.end)).any() for region in regions)
    return [_windows(offsets, read, region) if own else None for region, own in zip(regions, used, strict=True)]


def _obvious(regions: Sequence[Region], size: int, found: Sequence[Sequence[Reads] | None]) -> Layout | None:
    """The result's layout, if the sources keep theirs and it is the only one whose boxes slide."""
    read = [(region.placed, own) for region, own in zip(regions, found, strict=True) if own is not None]
    if not read or not all(fits_tightly(x.layout, own) and not is_flat_input(x.tensor) for x, own in read):
        return None
    sliding = [layout for layout, slides in _ranked_maps(size, [(x.layout, own) for x, own in read]) if slides]
    return sliding[0] if len(sliding) == 1 else None


def hypotheses(regions: list[Region], size: int, elements: Elements) -> Iterator[list[Hypothesis]]:
    """Hypotheses about the shapes of one stage's sources and result, the likeliest first."""
    offsets = probes(size)
    (first,) = elements.at(offsets[:1], True)
    offsets = offsets[: max(8, PROBED_TERMS // (1 + elements.longest))]
    counts = [FEW_PROBES] * (elements.longest > DEAR_TERMS or is_dear(first)) + [FIRST_PROBES]
    guesses = (_obvious(regions, size, _sampled_reads(regions, offsets[:count], elements)) for count in counts)
    if obvious := next(filter(None, guesses), None):
        yield [(tuple(regions), obvious)]
    reads = _sampled_reads(regions, offsets, elements)
    used, found = [own is not None for own in reads], [own or [] for own in reads]
    for layouts in _for_sources(regions, found):
        readings = tuple(
            replace(region, placed=candidates.reread(region.placed, layout))
            for region, layout in zip(regions, layouts, strict=True)
        )
        for layout in _for_result(size, list(zip(layouts, found, strict=True)), [*itertools.compress(layouts, used)]):
            yield [(readings, layout)]
