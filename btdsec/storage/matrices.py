"""From the addresses at which a kernel read a matrix to its place in a file.

Only addresses are carried through raising and the rewrites. The stored type, and the factor and zero point of each row,
are fitted to the bytes that lie there. Wrong addresses fit nothing, so they never give a place.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from btdsec.graph.stored import Stored
from btdsec.storage.places import Cells, Place, elements, extremes, numbers
from btdsec.tracer.memory import merge

TYPES = tuple(map(np.dtype, ("float32", "float16", "int8", "uint8", "int16", "int32")))
TOLERANCE = 1e-5  # of a row's largest weight
SAMPLED = 48  # rows, and columns
LISTED = 1 << 14  # weights, up to which the spans are exact; those of more are their bounds
CHUNK = 1 << 20


@dataclass(frozen=True)
class Matrix:
    value: np.ndarray  # the constant
    stored: Stored
    data: np.ndarray  # the bytes that hold it
    shift: int  # from an address to an offset in `data`

    def place(self, file: Path) -> Place | None:
        """None if the bytes are not these weights."""
        rows, columns = map(_some, self.stored.addresses.shape)
        fits = ((dtype, self._factors(dtype, rows, columns)) for dtype in TYPES)
        dtype, factors = next((fit for fit in fits if fit[1] is not None), (TYPES[0], None))
        if factors is None or (bounds := extremes(factors)) is None:
            return None
        common = bounds[0] if np.isclose(*bounds, TOLERANCE, 0) else np.nan
        strides = self._strides(rows, columns)
        layout = "blocked" if len(self.stored.addresses.relative) == 1 else "scattered"
        if strides is not None:
            steps = dtype.itemsize * np.cumprod([1, *self.value.shape[:0:-1]])[::-1]
            is_plain = all(stride in (0, step) for stride, step in zip(strides, steps, strict=True))
            layout = "contiguous" if is_plain else "strided"
        return Place(file, dtype, self._spans(dtype), layout, bounds, lambda: self._cells(dtype, common), strides)

    def _offsets(self, rows: np.ndarray, columns: np.ndarray) -> np.ndarray:
        return self.stored.addresses.at(rows, columns) + self.shift

    def _factors(self, dtype: np.dtype, rows: np.ndarray, columns: np.ndarray) -> np.ndarray | None:
        """Each row's weights over the stored numbers, or NaN for a row of zeros. None if some row has no such ratio."""
        offsets, held = self._offsets(rows, columns), numbers(self.data, dtype)
        if offsets.max() >= len(held):
            return None
        with np.errstate(all="ignore"):
            x, y = held[offsets].astype(np.float64), elements(self.value, self.stored.positions(rows, columns))
            slack = TOLERANCE * np.abs(y).max(1, keepdims=True)
            if dtype.kind != "f" and len(columns) > 3:  # less a zero point
                x, y = x - x.mean(1, keepdims=True), y - y.mean(1, keepdims=True)
            factors = (x * y).sum(1) / (x * x).sum(1)
            fits = (np.abs(np.nan_to_num(factors)[:, None] * x - y) <= slack).all()
        return np.where(np.abs(factors - 1) < 1e-7, 1, factors) if fits else None

    def _cells(self, dtype: np.dtype, common: float) -> Iterator[Cells]:
        """`common` is the factor of a row that does not show its own."""
        count, width = self.stored.addresses.shape
        columns, step = np.arange(width), max(CHUNK // width, 1)
        for rows in (np.arange(start, min(start + step, count)) for start in range(0, count, step)):
            if (factors := self._factors(dtype, rows, columns)) is not None:
                factors = np.where(np.isnan(factors), common, factors).repeat(width)
                yield Cells(self.stored.positions(rows, columns).ravel(), self._offsets(rows, columns).ravel(), factors)

    def _strides(self, rows: np.ndarray, columns: np.ndarray) -> tuple[int, ...] | None:
        points = np.stack(np.unravel_index(self.stored.positions(rows, columns).ravel(), self.value.shape), 1)
        points, offsets = points - points[0], self._offsets(rows, columns).ravel()
        strides = np.linalg.lstsq(points, offsets - offsets[0])[0].round().astype(int)
        return tuple(strides.tolist()) if (points @ strides == offsets - offsets[0]).all() else None

    def _spans(self, dtype: np.dtype) -> tuple[range, ...]:
        lowest, highest = (address + self.shift for address in self.stored.addresses.bounds)
        if self.value.size > LISTED or highest - lowest < self.value.size * dtype.itemsize:
            return (range(lowest, highest + dtype.itemsize),)
        offsets = self._offsets(*map(np.arange, self.stored.addresses.shape)).ravel().tolist()
        return tuple(merge((range(offset, offset + dtype.itemsize) for offset in offsets), 1))


def _some(length: int) -> np.ndarray:
    return np.sort(np.random.default_rng(0).choice(length, min(length, SAMPLED), replace=False))
