"""The box that an element's reads span in a map, and how much it looks like a layer's window."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache

import numpy as np

from btdsec.raising.layouts.layout import Layout
from btdsec.raising.sampling.sampled_tensor import unflat


@dataclass(frozen=True)
class Reads:
    element: int  # an offset in the result
    reads: np.ndarray  # ascending offsets in one source


def boxes(layout: Layout, found: Sequence[Reads]) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Per element, the lowest and the highest coordinates that it reads, and how many reads it has."""
    counts = np.array([len(window.reads) for window in found])
    coordinates = unflat(layout.indices(np.concatenate([window.reads for window in found])), layout.shape)
    starts = np.cumsum(counts) - counts
    return np.minimum.reduceat(coordinates, starts), np.maximum.reduceat(coordinates, starts), counts


def looseness(maps: Sequence[Layout], found: Sequence[Reads]) -> np.ndarray:
    """`_looseness` under each of some plain or channels-last maps. There are thousands, and they share their axes."""
    reads, counts = np.concatenate([own.reads for own in found]), np.array([len(own.reads) for own in found])
    begins = np.append(True, np.diff(reads) != 1)  # a run of neighbours is known by its two ends
    begins[starts := np.cumsum(counts) - counts] = True
    ends, firsts = np.stack([reads[begins], reads[np.roll(begins, -1)]]), np.cumsum(begins)[starts] - 1

    @cache
    def extremes(stride: int, length: int) -> np.ndarray:
        steps = ends // stride
        laps = steps // length
        (low, high), wraps = steps - laps * length, laps[0] != laps[1]
        low[wraps], high[wraps] = 0, length - 1
        return np.array([np.minimum.reduceat(low, firsts), np.maximum.reduceat(high, firsts)])

    def strides(layout: Layout) -> tuple[int, int, int]:
        channels, height, width = layout.shape
        return (1, channels * width, channels) if layout.order[0] else (height * width, width, 1)

    spans = np.array([list(map(extremes, strides(layout), layout.shape)) for layout in maps])
    return _looseness(np.array([layout.shape for layout in maps]), spans[:, :, 0], spans[:, :, 1], counts)


def _looseness(shapes: np.ndarray, low: np.ndarray, high: np.ndarray, counts: np.ndarray) -> np.ndarray:
    """Per map, the area of the largest box, and a penalty for each one that no convolution or pool would read.

    A second row has the same where all windows must be of one size, but for those that an edge clips.
    The axes of `low` and `high` are the map, its own axis, and the element.
    """
    extent, shapes = high - low + 1, shapes[..., None]
    full = extent.max(2, keepdims=True)
    depth, sides = full[:, 0], full[:, 1:]
    stray = (counts % extent[:, 0] != 0) | (low[:, 0] // depth != high[:, 0] // depth) | (shapes[:, 0] % depth != 0)
    at_edge = (low[:, 1:] < sides // 2 + 1) | (high[:, 1:] >= shapes[:, 1:] - sides // 2 - 1)
    kinds = np.arange(len(shapes))[:, None] * shapes[0].prod() + (extent[:, 1] - 1) * shapes[:, 2] + extent[:, 2] - 1
    _, which, alike = np.unique(kinds, return_inverse=True, return_counts=True)
    usual = alike[which] > len(counts) // 8  # the branches of a concatenation have windows of different sizes
    clipped_inside = ((extent[:, 1:] < sides) & ~at_edge).any(1)
    return sides.prod((1, 2)) * (1 + 100 * (stray | [clipped_inside & ~usual, clipped_inside]).mean(2))


def raggedness(layout: Layout, found: Sequence[Reads]) -> float:
    """The share of elements whose reads are no product of some channels, some rows and some columns."""
    counts = np.array([len(window.reads) for window in found])
    coordinates = unflat(layout.indices(np.concatenate([window.reads for window in found])), layout.shape)
    owner, spanned = np.repeat(np.arange(len(found)), counts), np.ones(len(found), int)
    for column, length in zip(coordinates.T, layout.shape, strict=True):
        seen = np.zeros((len(found), length), bool)
        seen[owner, column] = True
        spanned *= seen.sum(1)
    return float((spanned != counts).mean())


def fits_tightly(layout: Layout, found: Sequence[Reads]) -> bool:
    """Whether each element reads a whole box, as a layer without dilation does. No other shape would do better."""
    if not found or len(layout.shape) != 3:
        return False
    low, high, counts = boxes(layout, found)
    extent = high - low + 1
    if (extent.prod(1) != counts).any():
        return False
    return _looseness(np.array([layout.shape]), low.T[None], high.T[None], counts)[0, 0] == extent[:, 1:].max(0).prod()
