"""Convolutions, matrix products and copies, as loop nests over arrays with any strides."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import ExitStack
from typing import NamedTuple

from btdsec.tracer.formats.supplied.assembly import FLOAT, Integer, Routine, combined

ONE = 0x3F80_0000  # the bits of the float


class Array(NamedTuple):
    address: Integer
    sizes: Sequence[Integer]
    strides: Sequence[Integer]  # in elements

    def at(self, *indices: Integer) -> Integer:
        offset: Integer = 0
        for index, stride in zip(indices, self.strides, strict=True):
            offset = offset + index * stride
        return offset * FLOAT + self.address


def dense(routine: Routine, address: Integer, sizes: Sequence[Integer], order: Sequence[int]) -> Array:
    """The array whose axes lie in memory in this order, from the outermost."""
    strides: list[Integer] = [1] * len(sizes)
    for inner, outer in zip(order[::-1], order[-2::-1], strict=False):
        strides[outer] = routine.let(strides[inner] * sizes[inner])
    return Array(address, sizes, strides)


class Window(NamedTuple):
    """Each is for rows, then columns."""

    strides: Sequence[Integer]
    pads: Sequence[Integer]  # before the first element
    dilations: Sequence[Integer]


def convolve(
    routine: Routine, y: Array, x: Array, weight: Array, window: Window, groups: Integer, bias: Array | None = None
) -> None:
    """The axes of the arrays are in the orders NCHW and OIHW."""
    filters, (_, channels, *kernel) = routine.let(combined("/", y.sizes[1], groups)), weight.sizes
    steps = [routine.let(array.strides[1] * FLOAT) for array in (x, weight)]
    with routine.loops(y.sizes[0], *y.sizes[2:], groups, filters) as (n, row, column, group, own):
        channel = group * filters + own
        routine.start_sum()
        with ExitStack() as stack:
            taps, places = list[Integer](), list[Integer]()
            for position, length, extent, stride, pad, dilation in zip(
                (row, column), kernel, x.sizes[2:], *window, strict=True
            ):
                taps.append(stack.enter_context(routine.loop(length)))
                places.append(position * stride + taps[-1] * dilation - pad)
                if pad != 0:  # without one before, the sizes that are known beforehand leave none after
                    stack.enter_context(routine.when(places[-1], "below", extent))
            source, factor = x.at(n, group * channels, *places), weight.at(channel, 0, *taps)
            routine.add_products(channels, (source, steps[0]), (factor, steps[1]))
        routine.end_sum()
        if bias is not None:
            routine.add_float(bias.at(channel))
        routine.store_float(y.at(n, channel, row, column))


def multiply(
    routine: Routine,
    y: Array,
    a: Array,
    b: Array,
    alpha: Integer = ONE,
    addend: Array | None = None,
    beta: Integer = ONE,
) -> None:
    """y = alpha * a @ b + beta * addend, over any leading axes. The factors are bits, and a zero beta reads nothing."""
    steps = [routine.let(stride * FLOAT) for stride in (a.strides[-1], b.strides[-2])]
    with routine.loops(*y.sizes) as (*batch, row, column):
        routine.start_sum()
        routine.add_products(a.sizes[-1], (a.at(*batch, row, 0), steps[0]), (b.at(*batch, 0, column), steps[1]))
        routine.end_sum()
        if alpha != ONE:
            routine.scale(alpha)
        if addend is not None:
            with routine.when(beta, "!=", 0):
                routine.add_float(addend.at(*batch, row, column), None if beta == ONE else beta)
        routine.store_float(y.at(*batch, row, column))


def copy(routine: Routine, target: Array, source: Array) -> None:
    with routine.loops(*target.sizes) as indices:
        routine.load_float(source.at(*indices))
        routine.store_float(target.at(*indices))
