"""Kernels that turn a mask into another mask, or into what is added to attention's scores.

Each element of the result depends on one element of the mask at most. Compilers pack such code into bit tricks that
differ from lane to lane, so the kernel is identified by running it.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator

import numpy as np

from btdsec.graph.ir import Graph, Shape, Tensor, constant, elementwise
from btdsec.graph.ops import compact
from btdsec.graph.runtime import Session
from btdsec.raising.operators.views import expanded, view_of
from btdsec.raising.sampling.sampled_tensor import Mismatch, Sampled, require

BOOL = np.dtype(bool)
TRIALS = 8
_OTHER = "it computes with integers in a way that is neither an index nor a mask, as a quantised model does"


def on_mask(mask: Tensor, shape: Shape, run: Callable[[np.ndarray], np.ndarray]) -> Tensor:
    """The operators of a kernel whose one input is `mask`. `shape` is its result's, without the batch axis."""
    size = math.prod(mask.shape)

    def answer(values: np.ndarray) -> np.ndarray:
        return run(values.astype(mask.dtype)).reshape(shape).copy()

    off, on = answer(np.zeros(size)), answer(np.ones(size))
    require((on != off).any(), _OTHER)
    # With bit b of each element's own index for a mask, the answers spell out which element each result follows.
    sources = np.zeros(shape, int)
    for bit in range((size - 1).bit_length()):
        sources |= (answer(np.arange(size) >> bit & 1) != off).astype(int) << bit
    require(sources.max() < size, _OTHER)
    sources = _filled(sources, on != off)
    moved = view_of(mask, Sampled.of(sources.shape, lambda at, _: sources[tuple(at.T)].tolist()))

    rng = np.random.default_rng(0)
    trials = [rng.random(size) < share for share in np.linspace(0.1, 0.9, TRIALS)]
    trials += [] if mask.dtype == BOOL else [rng.integers(-reach, reach, size) for reach in (3, 100, 1 << 20)]
    expected = np.stack([answer(trial) for trial in trials])
    for candidate in functions_of(moved, off, on):
        whole = expanded(candidate, (1, *shape))
        actual = Session(Graph((mask,), (whole,)))([np.stack(trials)])[0]
        if np.allclose(actual, expected, 1e-6, 0):
            return whole
    raise Mismatch(_OTHER)


def _filled(sources: np.ndarray, follows: np.ndarray) -> np.ndarray:
    """The table with length 1 on each axis along which it does not change, where only `follows` marks real entries."""
    for axis in range(sources.ndim):
        common = np.where(follows, sources, 0).max(axis, keepdims=True)
        if ((sources == common) | ~follows).all():
            sources, follows = common, np.asarray(follows.any(axis, keepdims=True))
    return sources


def functions_of(x: Tensor, off: np.ndarray, on: np.ndarray) -> Iterator[Tensor]:
    """Functions of `x` that give `off` at 0 and `on` at 1."""

    def table(values: np.ndarray) -> Tensor:
        return constant(compact(values), values.dtype)

    test = x if x.dtype == BOOL else elementwise("Cast", x, dtype=BOOL)
    if on.dtype == BOOL:
        yield _logic(test, off, on)
    else:
        yield elementwise("Where", test, table(on), table(off))
    if x.dtype == BOOL:
        return
    is_one = elementwise("Equal", x, constant(1, x.dtype), dtype=BOOL)
    if on.dtype == BOOL:
        yield _logic(is_one, off, on)
        return
    yield elementwise("Where", is_one, table(on), table(off))
    number = x if x.dtype == on.dtype else elementwise("Cast", x, dtype=on.dtype)
    yield elementwise("Add", elementwise("Mul", number, table(on - off)), table(off))
    rest = elementwise("Add", elementwise("Mul", number, constant(-1, on.dtype)), constant(1, on.dtype))
    yield elementwise("Add", elementwise("Mul", rest, table(off - on)), table(on))  # (1 - x) * -3.4e38 overflows later


def _logic(test: Tensor, off: np.ndarray, on: np.ndarray) -> Tensor:
    """`test ? on : off` on booleans, which onnxruntime's Where does not take."""
    arms = [
        x if where.all() else elementwise("And", x, constant(compact(where), BOOL))
        for x, where in ((test, on), (elementwise("Not", test), off))
        if where.any()
    ]
    return arms[0] if len(arms) == 1 else elementwise("Or", *arms)
