"""How a tensor in plain NCHW order lies in a buffer."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from btdsec.graph.ir import Shape, Tensor, reshape, transpose


@dataclass(frozen=True)
class Layout:
    """The tensor is `buffer.reshape(digits).transpose(order).reshape(shape)`. No batch axis appears here."""

    shape: Shape
    digits: Shape
    order: tuple[int, ...]

    @staticmethod
    def plain(shape: Shape) -> Layout:
        return Layout(shape, shape, tuple(range(len(shape))))

    @staticmethod
    def channels_last(shape: Shape) -> Layout:
        return Layout(shape, (*shape[1:], shape[0]), (2, 0, 1))

    @staticmethod
    def of(fields: Sequence[Sequence[int]]) -> Layout:
        """The inverse of `astuple`, also once JSON has made lists of the tuples."""
        return Layout(*map(tuple, fields))

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def is_plain(self) -> bool:
        moved = [axis for axis in self.order if self.digits[axis] > 1]
        return moved == sorted(moved)

    @property
    def _arranged(self) -> Shape:
        return tuple(self.digits[axis] for axis in self.order)

    @property
    def _inverse(self) -> tuple[int, ...]:
        return tuple(self.order.index(axis) for axis in range(len(self.order)))

    def read(self, contents: np.ndarray) -> np.ndarray:
        """The tensor's value, with a batch axis, from the buffer's contents."""
        return contents.reshape(self.digits).transpose(self.order).reshape(1, *self.shape)

    def offsets(self, indices: np.ndarray) -> np.ndarray:
        """Where the tensor's elements, given by flat index, lie in the buffer."""
        if self.is_plain:
            return indices
        digits = np.unravel_index(indices, self._arranged)
        return np.asarray(np.ravel_multi_index([digits[axis] for axis in self._inverse], self.digits))

    def indices(self, offsets: np.ndarray) -> np.ndarray:
        """The inverse of `offsets`."""
        if self.is_plain:
            return offsets
        digits = np.unravel_index(offsets, self.digits)
        return np.asarray(np.ravel_multi_index([digits[axis] for axis in self.order], self._arranged))

    def stored(self, tensor: Tensor) -> Tensor:
        """The operators that put the tensor's elements in the buffer's order."""
        if self.is_plain:
            return tensor
        return transpose(reshape(tensor, (1, *self._arranged)), (0, *(axis + 1 for axis in self._inverse)))

    def loaded(self, stored: Tensor) -> Tensor:
        """The inverse of `stored`."""
        if not self.is_plain:
            stored = transpose(reshape(stored, (1, *self.digits)), (0, *(axis + 1 for axis in self.order)))
        return reshape(stored, (1, *self.shape))
