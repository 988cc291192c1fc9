"""Tensors as libtorch's C interface has them: an address, sizes and strides behind an opaque handle."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from btdsec.tracer.errors import UnsupportedError
from btdsec.tracer.formats.supplied.nests import Array
from btdsec.tracer.formats.tensors import FLOAT

# c10's ScalarType
DTYPES = {
    code: np.dtype(name)
    for code, name in enumerate(("uint8", "int8", "int16", "int32", "int64", "float16", "float32", "float64"))
} | {11: np.dtype("bool")}
CODES = {dtype: code for code, dtype in DTYPES.items()}
CHANNELS_LAST = (0, 2, 3, 1)


def dtype_of(code: int) -> np.dtype:
    if code & 0xFF not in DTYPES:
        raise UnsupportedError(f"The network has tensors of PyTorch's type {code & 0xFF}. Use a float32 build of it.")
    return DTYPES[code & 0xFF]


def strides_of(sizes: Sequence[int], order: Sequence[int] | None = None) -> tuple[int, ...]:
    """Of a dense tensor whose axes lie in this order, from the outermost."""
    order = list(order or range(len(sizes)))
    return tuple(math.prod(sizes[inner] for inner in order[order.index(axis) + 1 :]) for axis in range(len(sizes)))


@dataclass(frozen=True)
class Tensor:
    address: int
    sizes: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: np.dtype = FLOAT

    @property
    def extent(self) -> int:
        """In bytes."""
        last = sum((size - 1) * stride for size, stride in zip(self.sizes, self.strides, strict=True))
        return (last + 1) * self.dtype.itemsize

    @property
    def is_contiguous(self) -> bool:
        rows = zip(self.sizes, self.strides, strides_of(self.sizes), strict=True)
        return all(size == 1 or stride == dense for size, stride, dense in rows)

    @property
    def is_channels_last(self) -> bool:
        """As `suggest_memory_format` judges it, which decides how a convolution lays out its result."""
        if len(self.sizes) != 4 or not self.strides[1]:
            return False
        least = 0
        for axis in CHANNELS_LAST[::-1]:
            if self.strides[axis] < least or (axis == 0 and least == self.strides[1]):
                return False
            least = self.strides[axis] * self.sizes[axis]
        return True

    def array(self, sizes: Sequence[int] | None = None) -> Array:
        """Its floats, broadcast to some sizes."""
        if self.dtype != FLOAT:
            raise UnsupportedError(f"The network asks libtorch to work on {self.dtype}. Use a float32 build of it.")
        strides = [stride * (size > 1) for size, stride in zip(self.sizes, self.strides, strict=True)]
        sizes = self.sizes if sizes is None else sizes
        return Array(self.address, sizes, [0] * (len(sizes) - len(strides)) + strides)
