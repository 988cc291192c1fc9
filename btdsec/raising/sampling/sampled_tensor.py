"""A tensor that is known by samples: the lines through its centre, a few random points, and more on request.

Where each element is dear, as a row of attention is, the lines are thinned. A thinned line is taken to be as regular as
its samples are, and is read in full if they are not.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, Generic, TypeVar

import numpy as np

from btdsec.graph.ir import FLOAT, Shape, Tensor, constant
from btdsec.tracer.summary.formulas.formula import nearly_equal

T = TypeVar("T")
U = TypeVar("U")
# (points, whether every term of long weighted sums is needed). None cuts a sum of many functions to one.
Depth = bool | None
Fetch = Callable[[np.ndarray, Depth], Sequence[T]]
RANDOM_POINTS = 6
THIN = 12  # samples on a thinned line
MAX_ENUMERATED = 1 << 20  # elements of a tensor that has to be read one by one
TOLERANCE = 1e-5  # between constants that the compiler may have rounded differently


class Mismatch(Exception):
    """A hypothesis does not explain the formulas. The message says why, and `details` why each of its rules failed."""

    def __init__(self, reason: str, details: Sequence[str] = ()) -> None:
        super().__init__(reason)
        self.details = tuple(details)


def require(condition: Any, reason: str) -> None:
    if not condition:
        raise Mismatch(reason)


def centre(shape: Shape) -> np.ndarray:
    return np.array(shape, int) // 2


def along(base: np.ndarray, axes: dict[int, Any]) -> np.ndarray:
    """The grid of points that leave `base` only along these axes, to these coordinates."""
    columns = np.meshgrid(*axes.values(), indexing="ij")
    points = np.tile(base, (columns[0].size if axes else 1, 1))
    for axis, column in zip(axes, columns, strict=True):
        points[:, axis] = column.ravel()
    return points


def thinned(length: int) -> np.ndarray:
    """Both ends, the centre, a neighbour of each, and a few coordinates between them."""
    if length <= 2 * THIN:
        return np.arange(length)
    fixed = [0, 1, length // 2, length // 2 + 1, length - 2, length - 1]
    others = np.random.default_rng(0).choice(np.delete(np.arange(length), fixed), THIN - len(fixed), replace=False)
    return np.union1d(fixed, others)


def extended(coordinates: np.ndarray, values: np.ndarray, length: int) -> np.ndarray | None:
    """A whole line of integers from its thinned samples, if those lie on a straight one."""
    if len(coordinates) == length:
        return values
    if len(coordinates) < THIN or (coordinates[0], coordinates[-1]) != (0, length - 1):
        return None
    line = values[0] + (values[-1] - values[0]) // (length - 1) * np.arange(length)
    return line if (line[coordinates] == values).all() else None


def flat(points: np.ndarray, shape: Shape) -> np.ndarray:
    return points @ np.array([math.prod(shape[axis + 1 :]) for axis in range(len(shape))], int)


def unflat(indices: np.ndarray, shape: Shape) -> np.ndarray:
    return np.stack(np.unravel_index(indices, shape), -1) if shape else np.zeros((len(indices), 0), int)


@dataclass(frozen=True)
class Sampled(Generic[T]):
    shape: Shape  # without the batch axis
    points: np.ndarray  # one row per sample; the first is the base
    values: Sequence[T]
    fetch: Fetch[T]
    _lines: dict[int, np.ndarray] = field(default_factory=dict)

    @staticmethod
    def of(shape: Shape, fetch: Fetch[T], *, thin: bool = False) -> Sampled[T]:
        base, rng = centre(shape), np.random.default_rng(0)
        lines = [
            along(base, {axis: thinned(length) if thin else np.arange(length)}) for axis, length in enumerate(shape)
        ]
        corners = np.array([[0] * len(shape), [length - 1 for length in shape]], int)
        others = np.concatenate([*lines, corners, rng.integers(0, shape, (RANDOM_POINTS, len(shape)))])
        others = unflat(np.setdiff1d(flat(others, shape), flat(base, shape)), shape)
        values = [*fetch(base[None], True), *fetch(np.concatenate([base[None], others]), False)[1:]]
        return Sampled(shape, np.concatenate([base[None], others]), values, fetch)

    @property
    def base(self) -> np.ndarray:
        return self.points[0]

    def map(self, function: Callable[[T], U]) -> Sampled[U]:
        def fetch(points: np.ndarray, deep: Depth) -> list[U]:
            try:
                return [function(value) for value in self.fetch(points, deep)]
            except (IndexError, ValueError) as error:
                raise Mismatch("its elements are not all computed alike") from error

        return Sampled(self.shape, self.points, [function(value) for value in self.values], fetch, self._lines)

    def spot_checks(self) -> np.ndarray:
        """Points that a hypothesis was not fitted to."""
        return np.concatenate(
            [np.array([self.shape], int) - 1, np.random.default_rng(1).integers(0, self.shape, (2, len(self.shape)))]
        )

    def line(self, axis: int) -> np.ndarray:
        """The samples that leave the base only along this axis, in order."""
        if axis not in self._lines:
            rows = np.flatnonzero(np.delete(self.points == self.base, axis, 1).all(1))
            self._lines[axis] = rows[np.unique(self.points[rows, axis], return_index=True)[1]]
        return self._lines[axis]

    def whole_line(self, axis: int) -> Sequence[T]:
        """Every element on the line through the base."""
        if len(rows := self.line(axis)) == self.shape[axis]:
            return [self.values[row] for row in rows.tolist()]
        return self.everywhere([axis])

    @property
    def is_thin(self) -> bool:
        return any(len(self.line(axis)) < length for axis, length in enumerate(self.shape))

    def narrowed(self) -> Sampled[T]:
        """With length 1 on each axis along which it is broadcast."""
        same = np.array([self._is_broadcast(axis) for axis in range(len(self.shape))], bool)
        if not same.any():
            return self
        points = np.where(same, 0, self.points)
        shape = tuple(1 if narrow else length for narrow, length in zip(same, self.shape, strict=True))
        kept = np.sort(np.unique(flat(points, shape), return_index=True)[1])
        values = [self.values[row] for row in kept]
        return Sampled(shape, points[kept], values, lambda at, deep: self.fetch(np.where(same, self.base, at), deep))

    def _is_broadcast(self, axis: int) -> bool:
        rows = self.line(axis)
        others = {self.values[row] for row in rows.tolist()} - {self.values[0]}
        if len(rows) < 2 or len(others) != 1:
            return len(rows) > 1 and not others
        if nearly_equal(next(iter(others)), self.values[0]):
            return True
        # The base has every term of a long sum, and the other samples only a few, so equal ones look different.
        if others != set(self.fetch(self.base[None], False)):
            return False
        return set(self.fetch(self.points[rows[[0, -1]]], True)) == {self.values[0]}

    def restricted(self, axis: int, indices: np.ndarray) -> Sampled[T]:
        def fetch(points: np.ndarray, deep: Depth) -> Sequence[T]:
            points = points.copy()
            points[:, axis] = indices[points[:, axis]]
            return self.fetch(points, deep)

        return Sampled.of((*self.shape[:axis], len(indices), *self.shape[axis + 1 :]), fetch, thin=self.is_thin)

    def everywhere(self, axes: Sequence[int]) -> Sequence[T]:
        require(math.prod(self.shape[a] for a in axes) <= MAX_ENUMERATED, "it is too irregular for its size")
        return self.fetch(along(self.base, {axis: np.arange(self.shape[axis]) for axis in axes}), False)


def close(a: Any, b: Any, tolerance: float = TOLERANCE) -> np.ndarray:
    return np.isclose(a, b, rtol=tolerance, atol=0)


def index_line(indices: Sampled[int], axis: int) -> np.ndarray:
    """The whole line through the base."""
    rows = indices.line(axis)
    line = extended(indices.points[rows, axis], np.array(indices.values)[rows], indices.shape[axis])
    return np.array(indices.whole_line(axis)) if line is None else line


def constant_of(numbers: Sampled[float], dtype: np.dtype = FLOAT) -> Tensor:
    """The smallest constant that broadcasts to these numbers. Integers must match exactly."""
    values, same = np.array(numbers.values, np.float64), close if dtype == FLOAT else np.equal
    if same(values, values[0]).all():
        return constant(values[0], dtype)
    rank = len(numbers.shape)
    axes = [axis for axis in range(rank) if not same(values[numbers.line(axis)], values[0]).all()]
    for varying in (axes, list(range(rank))):
        table = np.array(numbers.whole_line(varying[0]) if len(varying) == 1 else numbers.everywhere(varying))
        table = table.reshape([length if axis in varying else 1 for axis, length in enumerate(numbers.shape)])
        if same(np.broadcast_to(table, numbers.shape)[tuple(numbers.points.T)], values).all():
            return constant(table.reshape(table.shape[varying[0] :]), dtype)
    raise Mismatch("its constants follow no pattern")
