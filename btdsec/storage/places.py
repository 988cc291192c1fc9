"""The bytes of a file that hold some elements of a constant."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from btdsec.tracer.stored import Extent

MAX_SPANS = 16  # in a report; more are given by their bounds


class Cells(NamedTuple):
    """Element `indices[i]` of a constant moves by `factors[i]` when the number at `offsets[i]` moves by one."""

    indices: np.ndarray
    offsets: np.ndarray
    factors: np.ndarray  # NaN where the file does not tell


@dataclass(frozen=True)
class Place:
    file: Path
    dtype: np.dtype  # as stored
    spans: tuple[range, ...]
    layout: str  # contiguous, strided, blocked, scattered or computed (at load time)
    factors: tuple[float, float] | None  # the least and the greatest that is folded into a weight
    cells: Callable[[], Iterator[Cells]]  # in pieces of a bounded size; none if a change cannot be traced back
    strides: tuple[int, ...] | None = None  # in bytes, along each axis of the constant

    @staticmethod
    def listed(file: Path, dtype: np.dtype, cells: Cells) -> Place:
        """A place of a few elements, each with its own offset."""
        offsets = np.unique(cells.offsets)
        breaks = np.flatnonzero(np.diff(offsets) != dtype.itemsize)
        starts, stops = offsets[[0, *(breaks + 1)]], offsets[[*breaks, -1]] + dtype.itemsize
        in_order = (np.diff(cells.offsets) == dtype.itemsize).all() and (np.diff(cells.indices) == 1).all()
        spans, factors = tuple(map(range, starts.tolist(), stops.tolist())), extremes(cells.factors)
        return Place(file, dtype, spans, "contiguous" if in_order else "scattered", factors, lambda: iter([cells]))

    @property
    def extents(self) -> list[Extent]:
        return [(self.file, span) for span in self.spans]

    def record(self) -> dict[str, Any]:
        bounds = range(self.spans[0].start, self.spans[-1].stop)
        return {
            "file": str(self.file),
            "spans": [[span.start, len(span)] for span in (self.spans if len(self.spans) <= MAX_SPANS else [bounds])],
            "type": self.dtype.name,
            "layout": self.layout,
            "strides": self.strides,
            "factor": self.factors,
        }


def extremes(factors: np.ndarray) -> tuple[float, float] | None:
    known = factors[np.isfinite(factors)]
    return (float(known.min()), float(known.max())) if len(known) else None


def numbers(data: np.ndarray, dtype: np.dtype) -> np.ndarray:
    """A view of bytes in which index i is the number that starts at offset i."""
    return np.ndarray((max(len(data) - dtype.itemsize + 1, 0),), dtype, data.data, strides=(1,))


def elements(value: np.ndarray, indices: np.ndarray) -> np.ndarray:
    """Some elements by their flat indices, as float64. A strided view of a large file is not copied."""
    value = np.atleast_1d(value)
    return value[np.unravel_index(indices.ravel(), value.shape)].reshape(indices.shape).astype(np.float64)
