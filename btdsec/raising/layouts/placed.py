"""A tensor together with the buffer that holds it."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from btdsec.graph.ir import FLOAT, Tensor, elementwise, in_order
from btdsec.raising.layouts.layout import Layout
from btdsec.tracer.program import Buffer

NARROW = tuple(map(np.dtype, ("int8", "uint8", "int16", "float16")))


@dataclass(frozen=True)
class Placed:
    """A tensor, and where in a buffer the binary keeps each of its elements.

    The tensor of a quantised or half-precision buffer is float32, and has the same values.
    """

    buffer: Buffer
    tensor: Tensor
    layout: Layout
    bounds: tuple[int, int] | None = None  # of its levels, where they fill less than their type


def as_float(tensor: Tensor) -> Tensor:
    """An input as the tensor that its buffer is taken for."""
    return elementwise("Cast", tensor, dtype=FLOAT) if tensor.dtype in NARROW else tensor


def as_type(tensor: Tensor, dtype: np.dtype) -> Tensor:
    return tensor if tensor.dtype == dtype else elementwise("Cast", tensor, dtype=dtype)


def sources_of(tensor: Tensor, earlier: Mapping[Tensor, Placed]) -> tuple[Placed, ...]:
    """The earlier results that it is computed from. A plain copy is its own source."""
    used = [tensor, *[x for step in in_order([tensor], earlier) for x in step.inputs]]
    return tuple(dict.fromkeys(earlier[x] for x in used if x in earlier))
