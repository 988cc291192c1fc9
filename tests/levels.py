"""Quantised layers in the primitive form that raising emits, and the same arithmetic in Python's integers."""

import numpy as np
from graphs import add, op, rng, window

from btdsec.graph.ir import FLOAT, Tensor, constant

INT64 = np.dtype("int64")


def cast(x, dtype=FLOAT):
    return Tensor("Cast", (x,), x.shape, {}, np.dtype(dtype))


def rescale(x, scheme, bias=0, multiplier=1, shift=0):
    constants = (constant(value, INT64) for value in (bias, multiplier, shift))
    return Tensor("Rescale", (x, *constants), x.shape, {"scheme": scheme})


def saturate(x, zero=0, low=-128, high=127):
    return op("Min", op("Max", add(x, zero), low), high)


def grid(*shape):
    return rng.normal(0, 45, shape).round().clip(-127, 127)


def convolve(x, weight, **geometry):
    group = x.shape[1] // weight.shape[1]
    return window("Conv", (x, constant(weight)), len(weight), weight.shape[2:], group=group, **geometry)


def _away(a, divisor):
    return (abs(a) + divisor // 2) // divisor * (1 if a > 0 else -1)


def _rescaled(scheme, a, multiplier, shift):
    a, multiplier, shift = int(a), int(multiplier), int(shift)
    high = (a * multiplier + (1 << 30)) >> 31
    return {
        "double": _away(high, 1 << shift),
        "double_up": (high + (1 << shift >> 1)) >> shift,
        "single": (a * multiplier + (1 << shift >> 1)) >> shift,
        "floor": (a * multiplier) >> shift,
        "divide": _away(a, multiplier),
        "truncate": abs(a) // multiplier * (1 if a > 0 else -1),
    }[scheme]


rescaled = np.vectorize(_rescaled, otypes=[np.int64], excluded=[0])
