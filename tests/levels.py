"""Quantised layers in the primitive form that raising emits, and the same arithmetic in Python's integers."""

import numpy as np
import torch
from graphs import add, graph_of, mul, op, pad, pool, rng, source, window
from torch.nn import functional

from btdsec.graph.ir import FLOAT, Tensor, constant, reshape, transpose

INT64 = np.dtype("int64")


def cast(x, dtype=FLOAT):
    return Tensor("Cast", (x,), x.shape, {}, np.dtype(dtype))


def rescale(x, scheme, bias=0, multiplier=1, shift=0):
    constants = (constant(value, INT64) for value in (bias, multiplier, shift))
    return Tensor("Rescale", (x, *constants), x.shape, {"scheme": scheme})


def saturate(x, zero=0, low=-128, high=127):
    return op("Min", op("Max", add(x, zero), low), high)


def grid(*shape, rng=rng):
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


def fixed_point_network(scheme, classes=6):
    """A graph on int8 with channels last: two convolutions, a residual sum, a table, two pools and a dense layer.

    With it comes the same network as a function of an array.
    """
    rng = np.random.default_rng(0)
    extra, table = 31 * (scheme == "single"), np.round(100 * np.tanh(np.arange(-128, 128) / 70))
    kernels = [grid(*shape, rng=rng) for shape in ((8, 3, 3, 3), (8, 1, 3, 3), (72, classes))]
    first, second, last = (
        (rng.integers(-900, 900, shape), rng.integers(2**30, 2**31, shape), np.full(shape, shift + extra))
        for shape, shift in (((8, 1, 1), 8), ((8, 1, 1), 7), ((classes,), 8))
    )
    left, right, both = (0, 1234567891, extra), (0, 1934567891, extra + 1), (0, 1534567891, extra + 19)

    x = cast(transpose(source(12, 12, 3, dtype="int8"), (0, 3, 1, 2)))
    a = convolve(pad(add(x, -9), (0, 0, 0, 1), (0, 0, 2, 1)), kernels[0])
    a = add(saturate(rescale(a, scheme, *first), -100, -100), 100)
    b = saturate(rescale(convolve(a, kernels[1], pads=(1, 1, 1, 1)), scheme, *second))
    y = add(rescale(mul(a, 2**20), scheme, *left), rescale(mul(b, 2**20), scheme, *right))
    y = Tensor("Lookup", (saturate(rescale(y, scheme, *both), -50), constant(table)), y.shape, {"first": -128})
    y = rescale(mul(pool("AveragePool", y, (2, 2), stride=2), 4), "divide", 0, 4)
    y = saturate(pool("MaxPool", y, (2, 2), stride=2))
    y = Tensor("MatMul", (reshape(transpose(y, (0, 2, 3, 1)), (1, 72)), constant(kernels[2])), (1, classes))

    def scaled(sums, bias, multiplier, shift):
        return rescaled(scheme, np.asarray(sums) + bias, multiplier, shift)

    def reference(x):
        x = torch.tensor(x, dtype=torch.float64).permute(0, 3, 1, 2) - 9
        a = scaled(functional.conv2d(functional.pad(x, (1, 1, 0, 2)), torch.tensor(kernels[0])), *first).clip(0, 227)
        b = functional.conv2d(torch.tensor(a).double(), torch.tensor(kernels[1]), padding=1, groups=8)
        y = scaled(a << 20, *left) + scaled(scaled(b, *second).clip(-128, 127) << 20, *right)
        y = table[(scaled(y, *both) - 50).clip(-128, 127) + 128]
        y = rescaled("divide", y.reshape(-1, 8, 6, 2, 6, 2).sum((3, 5)), 4, 0).reshape(-1, 8, 3, 2, 3, 2).max((3, 5))
        return scaled(y.transpose(0, 2, 3, 1).reshape(-1, 72) @ kernels[2], *last).clip(-128, 127).astype(np.int8)

    return graph_of(cast(saturate(rescale(y, scheme, *last)), "int8")), reference
