"""Reshapes and transposes: merged, cancelled, and sunk towards the outputs, where they meet their inverses.

A chain of them reorders the digits of an element's offset. A digit is (length, stride in the chain's source).
"""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Iterator, Sequence

import numpy as np

from btdsec.graph.ir import Shape, Tensor, constant, elementwise, reshape, transpose
from btdsec.graph.ops import BROADCASTING, MOVES, aligned, compact, is_constant, variables
from btdsec.graph.rewrites.engine import Usage

AxisFactor = tuple[int, int]


def chain_of(t: Tensor) -> list[Tensor]:
    """The moves that end in `t`, in the order that they happen."""
    chain = []
    while t.op in MOVES:
        chain.append(t)
        t = t.inputs[0]
    return chain[::-1]


def _split(digits: Sequence[AxisFactor], shape: Shape) -> list[list[AxisFactor]] | None:
    """The digits of each axis, or None if an axis ends in the middle of a digit that does not divide there."""
    left, axes = list(digits), list[list[AxisFactor]]()
    for need in shape:
        axes.append([])
        while need > 1:
            length, stride = left.pop(0)
            if need % length and length % need:
                return None
            if length > need:
                left.insert(0, (length // need, stride))
                length, stride = need, stride * length // need
            axes[-1].append((length, stride))
            need //= length
    return axes


def _joined(digits: Sequence[AxisFactor]) -> list[AxisFactor]:
    joined: list[AxisFactor] = []
    for length, stride in digits:
        if joined and joined[-1][1] == length * stride:
            length *= joined.pop()[0]
        if length > 1:
            joined.append((length, stride))
    return joined


def _digits(chain: Sequence[Tensor]) -> list[AxisFactor] | None:
    digits = _joined([(math.prod(chain[0].shape), 1)])
    for move in chain:
        if move.op == "Transpose":
            axes = _split(digits, move.inputs[0].shape)
            if axes is None:
                return None
            digits = _joined([digit for axis in move.attrs["perm"] for digit in axes[axis]])
    return digits


def _by_axes(x: Tensor, digits: Sequence[AxisFactor], shape: Shape) -> Tensor | None:
    """The same order by transposing the axes that `x` has, if each digit is a run of those."""
    strides = [math.prod(x.shape[axis + 1 :]) for axis in range(len(x.shape))]
    if not {stride for _, stride in digits} <= set(strides):
        return None
    long = [a for length, low in digits for a, n in enumerate(x.shape) if n > 1 and low <= strides[a] < low * length]
    unit = [axis for axis, length in enumerate(x.shape) if length == 1]
    if len(shape) == len(x.shape) and [x.shape[axis] for axis in long] == [n for n in shape if n > 1]:
        return transpose(x, tuple((long if length > 1 else unit).pop(0) for length in shape))
    return reshape(transpose(x, (*unit, *long)), shape)


def _spellings(x: Tensor, digits: Sequence[AxisFactor], shape: Shape) -> Iterator[Tensor | None]:
    if len(digits) < 2:
        yield reshape(x, shape)
        return
    yield _by_axes(x, digits, shape)
    axes = _split(digits, shape)
    for pieces in ([digit for axis in axes or () for digit in axis] or digits, digits):
        lengths = tuple(length for length, _ in sorted(pieces, key=lambda digit: -digit[1]))
        units = max(1, len(shape) - len(lengths))
        yield _by_axes(reshape(x, (1,) * units + lengths), digits, shape)


def _cost(chain: Sequence[Tensor]) -> tuple[int, int]:
    return len(chain), sum(move.op == "Transpose" for move in chain)


def shorten_chain(t: Tensor, usage: Usage) -> Tensor | None:
    chain = chain_of(t)
    for start in range(len(chain)):
        if (digits := _digits(chain[start:])) is not None:
            spellings = filter(None, _spellings(chain[start].inputs[0], digits, t.shape))
            best = min(spellings, key=lambda other: _cost(chain_of(other)))
            if _cost(chain_of(best)) < _cost(chain):
                return best
    return None


def _worth_sinking(moves: list[Tensor], usage: Usage) -> bool:
    """Sinking a move that others still use would only add one, unless two become one."""
    return len(set(moves)) > 1 or (bool(moves) and usage.count[moves[0]] == len(moves))


def sink_reshape(t: Tensor, usage: Usage) -> Tensor | None:
    """f(reshape(x), c) = reshape(f(x, c')), where c' is no larger than c."""
    moves = variables(t)
    if t.op not in BROADCASTING or any((x.op, x.shape) != ("Reshape", t.shape) for x in moves):
        return None
    if not _worth_sinking(moves, usage) or len({move.inputs[0].shape for move in moves}) > 1:
        return None
    shape = moves[0].inputs[0].shape

    def lifted(x: Tensor) -> Tensor:
        if not is_constant(x):
            return x.inputs[0]
        return constant(compact(np.broadcast_to(x.value, t.shape).reshape(shape)), x.dtype) if x.shape else x

    inputs = tuple(map(lifted, t.inputs))
    if any(math.prod(new.shape) > math.prod(old.shape) for new, old in zip(inputs, t.inputs, strict=True)):
        return None
    return reshape(dataclasses.replace(t, inputs=inputs, shape=shape), t.shape)


def sink_transpose(t: Tensor, usage: Usage) -> Tensor | None:
    """f(transpose(x), transpose(y)) = transpose(f(x, y)), for element-wise operators and Concat."""
    moves = [x for x in t.inputs if x.op == "Transpose" and len(x.shape) == len(t.shape)]
    if (t.op not in BROADCASTING and t.op != "Concat") or not _worth_sinking(moves, usage):
        return None
    perm = tuple(moves[0].attrs["perm"])
    inverse = tuple(np.argsort(perm).tolist())
    inputs = []
    for x in t.inputs:
        if is_constant(x):
            inputs.append(constant(aligned(x.value, len(perm)).transpose(inverse), x.dtype))
        elif x in moves and tuple(x.attrs["perm"]) == perm:
            inputs.append(x.inputs[0])
        elif len(x.shape) == len(perm) and sum(length > 1 for length in x.shape) < 2:
            inputs.append(reshape(x, tuple(x.shape[axis] for axis in inverse)))
        else:
            return None
    if t.op in BROADCASTING:
        return transpose(elementwise(t.op, *inputs, dtype=t.dtype, **t.attrs), perm)
    shape = tuple(t.shape[axis] for axis in inverse)
    return transpose(Tensor("Concat", tuple(inputs), shape, {"axis": perm[t.attrs["axis"]]}, t.dtype), perm)


def name_shuffle(t: Tensor, usage: Usage) -> Tensor | None:
    """Swapping the two digits of the channel index is a channel shuffle."""
    chain = chain_of(t)
    if not chain or len(t.shape) < 3 or chain[0].inputs[0].shape != t.shape:
        return None
    digits, plane = _digits(chain), math.prod(t.shape[2:])
    if digits is None or len(digits) < 2:
        return None
    groups, size = digits[1][0], digits[0][0]
    if groups * size != t.shape[1] or digits != _joined([(size, plane), (groups, size * plane), (plane, 1)]):
        return None
    return Tensor("ChannelShuffle", chain[0].inputs, t.shape, {"groups": groups}, t.dtype)


RULES = (shorten_chain, sink_reshape, sink_transpose)
FINISH = (name_shuffle,)
