"""The weight matrix of a convolution or a matrix product: one row per output channel."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass

import numpy as np
from ml_dtypes import bfloat16

from btdsec.graph.ir import Tensor, constant
from btdsec.graph.stored import Stored, WeightAddresses
from btdsec.raising.sampling.sampled_tensor import Mismatch, close, require
from btdsec.raising.sampling.taps import Reduction, Taps
from btdsec.tracer.arrays import distinct
from btdsec.tracer.symbolic.arithmetic import FLOAT_SIZE, to_float
from btdsec.tracer.symbolic.memory import Memory

BY_VALUE_BELOW = 8192  # weights; a larger layer's are located and then read in one piece
TOLERANCE = 2e-4  # of the largest weight; Winograd's transforms cancel no better
CHUNK = 1 << 22
STORED_TYPES = tuple(map(np.dtype, (np.float32, np.int8, np.float16, bfloat16, np.int16, np.uint8)))


@dataclass(frozen=True)
class Sharing:
    """A hypothesis about which terms share a weight."""

    rows: int
    width: int
    row_of: Callable[[np.ndarray], np.ndarray]  # per point
    column: Callable[[Taps], np.ndarray]  # of each term; raises Mismatch for one that has no place
    used: Callable[[np.ndarray], np.ndarray]  # per point, the columns that it should have terms for

    def values(self, taps: Taps) -> np.ndarray:
        cells = taps.owner * self.width + self.column(taps)
        return np.bincount(cells, taps.weight, len(taps.points) * self.width).reshape(-1, self.width)

    def check(self, taps: Taps, expected: np.ndarray) -> None:
        """`expected` has the weights of each point's output channel."""
        error = np.abs(self.values(taps) - expected * self.used(taps.points)).max()
        require(error <= TOLERANCE * np.abs(expected).max(), "its weights change from one position to the next")

    def row(self, taps: Taps) -> np.ndarray:
        """One channel's weights, from its terms at several positions."""
        row = self.values(taps)[self.used(taps.points).argmax(0), np.arange(self.width)]
        self.check(taps, row)
        return row


def matrix(reduction: Reduction, sharing: Sharing, cover: list[np.ndarray], base: int, constants: Memory) -> Tensor:
    """The constant of shape (rows, width), which knows where it is stored.

    `cover` has, for each of some positions that together use every column, the points of all rows there.
    """
    if sharing.rows * sharing.width >= BY_VALUE_BELOW:
        with suppress(Mismatch):
            return _checked(reduction, sharing, _by_address(reduction, sharing, cover, base, constants))
    return _checked(reduction, sharing, _by_value(reduction, sharing, cover))


def _checked(reduction: Reduction, sharing: Sharing, weights: Tensor) -> Tensor:
    others = reduction.sampled.spot_checks()
    sharing.check(reduction.at(others), weights.value[sharing.row_of(others)])
    return weights


def _by_value(reduction: Reduction, sharing: Sharing, cover: list[np.ndarray]) -> Tensor:
    weights = np.zeros((sharing.rows, sharing.width), np.float32)
    origins = np.full(weights.shape, -1)
    step = max(CHUNK // 8 // sharing.width, 1)
    for points in cover:
        used = sharing.used(points[:1])[0]
        for start in range(0, sharing.rows, step):
            taps = reduction.at(points[start : start + step])
            weights[start : start + step, used] = sharing.values(taps)[:, used]
            origins[start + taps.owner, sharing.column(taps)] = taps.origin
    # With fewer addresses than values, those are of a zero point or a scale that went into the weights.
    is_located = origins.min() >= 0 and len(distinct(origins[0])) >= len(distinct(weights[0]))
    return constant(weights, stored=(Stored(WeightAddresses.of(origins)),) if is_located else ())


def _by_address(
    reduction: Reduction, sharing: Sharing, cover: list[np.ndarray], base: int, constants: Memory
) -> Tensor:
    """Whatever the packing, a weight lies at first[row] + relative[column]."""
    whole, some = reduction.at(np.array([points[base] for points in cover])), reduction.at(cover[0], deep=False)
    require(min(whole.origin.min(), some.origin.min()) >= 0, "its weights are computed")
    relative = np.full(sharing.width, -1)
    relative[sharing.column(whole)] = whole.origin
    require(relative.min() >= 0 and (relative[sharing.column(whole)] == whole.origin).all(), "weights are missing")
    shifts = some.origin - relative[sharing.column(some)]
    first = shifts[some.starts]
    require((shifts == first[some.owner]).all(), "its weights are packed irregularly")
    weights = _read(constants, first + relative[0], relative - relative[0], _stored_type(constants, whole))
    stored = weights[some.owner, sharing.column(some)].astype(np.float64)
    energy = np.bincount(some.owner, stored * stored)
    scale = np.divide(np.bincount(some.owner, stored * some.weight), energy, np.ones(len(energy)), where=energy > 0)
    if not close(scale, 1, 1e-7).all():
        weights = weights * scale[:, None].astype(np.float32)
    return constant(weights, stored=(Stored(WeightAddresses(first + relative[0], relative[None] - relative[0])),))


def _stored_type(constants: Memory, taps: Taps) -> np.dtype:
    """The type under which the bytes at the weights' addresses are proportional to them."""
    own = taps.owner == 0
    for dtype in STORED_TYPES:
        with np.errstate(all="ignore"):
            stored = (
                constants.read(taps.origin[own], dtype.itemsize)[0]
                .astype(f"u{dtype.itemsize}")
                .view(dtype)
                .astype(float)
            )
            scale = stored @ taps.weight[own] / (stored @ stored) if stored.any() else 0
            if np.abs(stored * scale - taps.weight[own]).max() <= TOLERANCE * np.abs(taps.weight[own]).max():
                return dtype
    raise Mismatch("its weights are computed")


def _read(constants: Memory, first: np.ndarray, relative: np.ndarray, dtype: np.dtype) -> np.ndarray:
    lowest, highest = int(first.min() + relative.min()), int(first.max() + relative.max())
    segment, size = constants.segment(lowest), dtype.itemsize
    if segment is None or highest + size > segment.end or ((first - lowest) % size).any() or (relative % size).any():
        raise Mismatch("its weights are scattered")
    floats = (
        segment.data[lowest - segment.address : highest + size - segment.address]
        .view(dtype)
        .astype(np.float32, copy=False)
    )
    first, relative = (first - lowest) // size, relative // size
    steps = [distinct(np.diff(offsets)) if len(offsets) > 1 else np.ones(1, int) for offsets in (first, relative)]
    if all(len(step) == 1 and step[0] > 0 for step in steps):
        strides = [FLOAT_SIZE * int(step[0]) for step in steps]
        return np.lib.stride_tricks.as_strided(floats, (len(first), len(relative)), strides, writeable=False)
    weights, step = np.empty((len(first), len(relative)), np.float32), max(CHUNK // len(relative), 1)
    for start in range(0, len(first), step):
        weights[start : start + step] = floats[first[start : start + step, None] + relative]
    return weights


def factor(constants: Memory, taps: Taps) -> np.ndarray:
    """Per element, the ratio of its terms' weights to the stored ones."""
    with np.errstate(all="ignore"):
        stored = to_float(constants.read(taps.origin, FLOAT_SIZE)[0]).astype(np.float64)
        return np.bincount(taps.owner, stored * taps.weight) / np.bincount(taps.owner, stored * stored)
