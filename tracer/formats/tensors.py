"""Buffers and views made from sizes that a file states."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np

from btdsec.tracer import limits
from btdsec.tracer.errors import InputError, UnsupportedError
from btdsec.tracer.program import Buffer, View
from btdsec.tracer.reader import printable

FLOAT = np.dtype(np.float32)
DTYPES = {"float32", "float64", "float16", "bool"} | {f"{u}int{bits}" for u in ("", "u") for bits in (8, 16, 32, 64)}


def dtype_named(name: str) -> np.dtype:
    if name not in DTYPES:
        raise UnsupportedError(f"The network has {printable(name)} tensors. Use a float32 build of it.")
    return np.dtype(name)


def checked_shape(shape: Sequence[int], dtype: np.dtype) -> tuple[int, ...]:
    limits.TENSOR_RANK.check(len(shape))
    if not all(isinstance(length, int) and length > 0 for length in shape):
        raise InputError(f"A tensor has the shape {printable(str(list(shape)))}. Only fixed, positive sizes work.")
    limits.TENSOR_SIZE.check(math.prod(shape) * dtype.itemsize)
    return tuple(shape)


def new_view(shape: Sequence[int], dtype: np.dtype = FLOAT) -> View:
    shape = checked_shape(shape, dtype)
    return View(Buffer(math.prod(shape), dtype), shape)


def constant_view(array: np.ndarray) -> View:
    return View(Buffer(array.size, array.dtype, array.reshape(-1)), array.shape)


def reshaped(view: View, shape: Sequence[int]) -> View:
    shape = checked_shape(shape, view.buffer.dtype)
    if math.prod(shape) != view.buffer.size:
        raise InputError(f"The graph is damaged: it gives {view.buffer.size} elements the shape {list(shape)}.")
    return View(view.buffer, shape)
