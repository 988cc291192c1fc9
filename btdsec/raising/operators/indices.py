"""Kernels whose inputs are all integers: an embedding's indices, or masks. They are identified by running them."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress

import numpy as np

from btdsec.graph.ir import Shape, Tensor, constant, elementwise, reshape
from btdsec.raising.operators.masks import on_mask
from btdsec.raising.sampling.sampled_tensor import Mismatch, require

BOOL = np.dtype(bool)
REACH = 1 << 24  # beyond any table's length
Candidate = tuple[np.ndarray, Callable[[], Tensor]]  # what it gives on the probe, and how to build it


def probe(dtype: np.dtype, size: int, rng: np.random.Generator) -> np.ndarray:
    if dtype == BOOL:
        return rng.random(size) < 0.5
    return rng.integers(-1, 2, size) * rng.integers(0, rng.choice([3, REACH], size))


def _unary(x: Tensor, values: np.ndarray, result: np.ndarray, dtype: np.dtype) -> Iterator[Candidate]:
    def number(value: int) -> Tensor:
        return constant(value, x.dtype)

    if dtype == BOOL:
        yield values < 0, lambda: elementwise("Less", x, number(0), dtype=BOOL)
        return
    yield values, lambda: x if x.dtype == dtype else elementwise("Cast", x, dtype=dtype)
    shift, low, high = int((result - values).max()), int(result.min()), int(result.max())
    yield values + shift, lambda: elementwise("Add", x, number(shift))
    negative = elementwise("Less", x, number(0), dtype=BOOL)
    yield values + shift * (values < 0), lambda: elementwise("Where", negative, elementwise("Add", x, number(shift)), x)
    yield values.clip(low, high), lambda: elementwise("Min", elementwise("Max", x, number(low)), number(high))


def on_integers(
    inputs: Sequence[Tensor], shape: Shape, dtype: np.dtype, run: Callable[[list[np.ndarray]], np.ndarray]
) -> Tensor:
    """The operators of a kernel whose result has this type and, without the batch axis, this shape."""
    if len(inputs) > 1:
        return on_indices(inputs, dtype, run)
    if dtype.kind != "f" and math.prod(inputs[0].shape) == math.prod(shape):
        with suppress(Mismatch):
            return on_indices(inputs, dtype, run)
    return on_mask(inputs[0], shape, lambda values: run([values]))


def on_indices(inputs: Sequence[Tensor], dtype: np.dtype, run: Callable[[list[np.ndarray]], np.ndarray]) -> Tensor:
    size, rng = int(np.prod(inputs[0].shape)), np.random.default_rng(0)
    require(all(np.prod(x.shape) == size for x in inputs), "it does integer arithmetic that is not element-wise")
    inputs = [reshape(x, inputs[0].shape) for x in inputs]
    trials = [[probe(x.dtype, size, rng).astype(x.dtype) for x in inputs] for _ in range(1 + 64 // size)]
    result = np.concatenate([run(trial) for trial in trials])
    require(len(result) == size * len(trials), "it does integer arithmetic that is not element-wise")
    operands = [(x, np.concatenate(column)) for x, column in zip(inputs, zip(*trials, strict=True), strict=True)]
    for x, values in operands:
        for expected, build in _unary(x, values, result, dtype) if x.dtype != BOOL else ():
            if np.array_equal(expected, result):
                return build()
    for (c, condition), (a, first), (b, second) in itertools.permutations(operands, 3):
        if c.dtype == BOOL and np.array_equal(np.where(condition, first, second), result):
            return elementwise("Where", c, a, b)
    if dtype == BOOL and [x.dtype for x in inputs] == [BOOL, BOOL]:
        for op, function in (("And", np.logical_and), ("Or", np.logical_or)):
            if np.array_equal(function(operands[0][1], operands[1][1]), result):
                return elementwise(op, *inputs)
    raise Mismatch("it does integer arithmetic on its data, as a quantised model does")
