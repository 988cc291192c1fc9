"""Shapes, and operators that only move elements."""

from __future__ import annotations

import numpy as np

from btdsec.interchange import moves
from btdsec.interchange.tflite.node import Node, Reader
from btdsec.interchange.values import Operand, UnreadableError, Value, cast, fixed, held_type, varying


def _reshape(node: Node) -> Operand:
    """Old files give the shape as an option, or only as that of the result."""
    if (given := node.optional(1)) is not None and given.ndim == 1 and given.dtype == np.int32:
        return moves.reshaped(node[0], node.numbers(1))
    stated = node.option("NewShapeAsNumpy")
    return moves.reshaped(node[0], stated[:32].tolist() if isinstance(stated, np.ndarray) else node.result.shape)


def _squeeze(node: Node) -> Operand:
    axes = node.option("SqueezeDimsAsNumpy")
    return moves.squeezed(node[0], axes[:32].tolist() if isinstance(axes, np.ndarray) else None)


def _parts(node: Node) -> list[Operand]:
    """Old uint8 files join tensors of different scales."""
    parts = []
    for index in range(len(node.inputs)):
        x = node[index]
        if node.is_quantised and (node.grid(index).scale, node.grid(index).zero) != (node.out.scale, node.out.zero):
            x = node.from_real(varying(node.real(index))) if isinstance(x, Value) else node.out.level(node.real(index))
        parts.append(x)
    return [cast(x, held_type(node.result.dtype)) for x in parts]


def _concatenate(node: Node) -> Operand:
    if node.option("FusedActivationFunction"):
        raise UnreadableError("has a fused activation")
    return moves.joined(_parts(node), node.option("Axis"))


def _pack(node: Node) -> Operand:
    return moves.joined([moves.unsqueezed(x, [node.option("Axis")]) for x in _parts(node)], node.option("Axis"))


def _unpack(node: Node) -> list[Operand]:
    axis = node.option("Axis")
    return [moves.squeezed(part, [axis]) for part in moves.split(node[0], axis, [1] * len(node.operator.outputs))]


def _split(node: Node) -> list[Operand]:
    (axis,), count = node.numbers(0), len(node.operator.outputs)
    return moves.split(node[1], axis, [node[1].shape[axis] // count] * count)


def _split_unevenly(node: Node) -> list[Operand]:
    lengths, (axis,) = node.numbers(1), node.numbers(2)
    rest = node[0].shape[axis] - sum(lengths) - 1
    return moves.split(node[0], axis, [rest if length == -1 else length for length in lengths])


def _pad(node: Node) -> Value:
    fill = node.out.zero if node.is_quantised else np.zeros(())
    fill = fill if node.optional(2) is None else fixed(node[2], "value")
    return moves.padded(node.x, node.numbers(1)[::2], node.numbers(1)[1::2], fill=float(fill.item()))


def _mirror(node: Node) -> Operand:
    x, repeats_edge = node[0], node.option("Mode")
    for axis, (before, after) in enumerate(np.reshape(node.numbers(1), (x.ndim, 2)).tolist()):
        if not 0 <= min(before, after) <= max(before, after) <= x.shape[axis]:
            raise ValueError("it mirrors more than there is")
        if before or after:
            places = np.pad(np.arange(x.shape[axis]), (before, after), "symmetric" if repeats_edge else "reflect")
            x = moves.gathered(x, places, axis)
    return x


def _slice(node: Node) -> Operand:
    bounds = enumerate(zip(node.numbers(1), node.numbers(2), strict=True))
    return moves.cut(node[0], {axis: slice(start, None if n == -1 else start + n) for axis, (start, n) in bounds})


def _strided_slice(node: Node) -> Operand:
    x, rows = node[0], list(zip(*map(node.numbers, (1, 2, 3)), strict=True))
    if node.option("Offset"):
        raise UnreadableError("gives its ends as offsets")

    def has(mask: str, place: int) -> bool:
        return bool(node.option(f"{mask}Mask") >> place & 1)

    axis, named = 0, sum(not (has("NewAxis", place) or has("Ellipsis", place)) for place in range(len(rows)))
    for place, (start, stop, step) in enumerate(rows):
        if has("Ellipsis", place):
            axis += node[0].ndim - named
        elif has("NewAxis", place):
            x, axis = moves.unsqueezed(x, [axis]), axis + 1
        elif has("ShrinkAxis", place):
            first = 0 if has("Begin", place) else start
            x = moves.squeezed(moves.cut(x, {axis: slice(first, first + 1 or None)}), [axis])
        else:
            part = slice(None if has("Begin", place) else start, None if has("End", place) else stop, step)
            x, axis = moves.cut(x, {axis: part}), axis + 1
    return x


def _gather(node: Node) -> Operand:
    if node.option("BatchDims"):
        raise UnreadableError("has batch axes")
    return moves.gathered(cast(node[0], held_type(node[0].dtype)), node[1], node.option("Axis"))


def _depth_to_space(node: Node) -> Operand:
    (n, h, w, _), block = node[0].shape, node.option("BlockSize")
    return moves.regrouped(node[0], (n, h, w, block, block, -1), (0, 1, 3, 2, 4, 5), (n, h * block, w * block, -1))


def _space_to_depth(node: Node) -> Operand:
    (n, h, w, c), block = node[0].shape, node.option("BlockSize")
    digits = (n, h // block, block, w // block, block, c)
    return moves.regrouped(node[0], digits, (0, 1, 3, 2, 4, 5), (n, h // block, w // block, -1))


OPERATORS: dict[str, Reader] = {
    "BROADCAST_TO": lambda n: moves.expanded(n[0], n.numbers(1)),
    "CONCATENATION": _concatenate,
    "DENSIFY": lambda n: n[0],  # a sparse constant is filled in as it is read
    "DEPTH_TO_SPACE": _depth_to_space,
    "EXPAND_DIMS": lambda n: moves.unsqueezed(n[0], n.numbers(1)),
    "FILL": lambda n: moves.expanded(n[1], n.numbers(0)),
    "GATHER": _gather,
    "MIRROR_PAD": _mirror,
    "PACK": _pack,
    "PAD": _pad,
    "PADV2": _pad,
    "RESHAPE": _reshape,
    "SHAPE": lambda n: np.array(n[0].shape, n.result.dtype),
    "SLICE": _slice,
    "SPACE_TO_DEPTH": _space_to_depth,
    "SPLIT": _split,
    "SPLIT_V": _split_unevenly,
    "SQUEEZE": _squeeze,
    "STRIDED_SLICE": _strided_slice,
    "TILE": lambda n: moves.tiled(n[0], n.numbers(1)),
    "TRANSPOSE": lambda n: moves.transposed(n[0], n.numbers(1)),
    "UNPACK": _unpack,
}
