"""Constants, shapes, and operators that only move elements."""

from __future__ import annotations

import math

import numpy as np

from btdsec.graph.ir import FLOAT
from btdsec.interchange import layers, moves
from btdsec.interchange.onnx.node import Node, Reader, array_of, keeping_type
from btdsec.interchange.values import Operand, UnreadableError, Value, bounded, cast, fixed, held_type

_LITERALS = {"value_float": "f4", "value_floats": "f4", "value_int": "i8", "value_ints": "i8"}


def _constant(node: Node) -> np.ndarray:
    for name, dtype in _LITERALS.items():
        if (literal := node.get(name)) is not None:
            return np.array(literal, dtype)
    return array_of(node.get("value"))


def _filled(node: Node) -> np.ndarray:
    fill = np.zeros((), FLOAT) if node.get("value") is None else array_of(node.get("value")).reshape(())
    return np.broadcast_to(fill, bounded(fixed(node[0], "shape")))


def _range(node: Node) -> np.ndarray:
    start, stop, step = (fixed(operand, "bounds").item() for operand in node.operands)
    bounded([(stop - start) / step])
    return np.arange(start, stop, step, dtype=node[0].dtype)


def _reshape(node: Node) -> Operand:
    x, copies = node[0], not node.get("allowzero")
    lengths = enumerate(node.argument("shape", 1, ()))
    return moves.reshaped(x, [x.shape[axis] if copies and not length else length for axis, length in lengths])


def _slice(node: Node) -> Operand:
    starts, ends = node.argument("starts", 1), node.argument("ends", 2)
    axes, steps = node.argument("axes", 3, range(len(starts))), node.argument("steps", 4, [1] * len(starts))
    return moves.cut(node[0], {axis: slice(*part) for axis, *part in zip(axes, starts, ends, steps, strict=True)})


def _split(node: Node) -> list[Operand]:
    axis, count = node.get("axis", 0), len(node.proto.output)
    node.require("num_outputs", count)
    total = node[0].shape[axis]
    part = -(-total // count)
    return moves.split(node[0], axis, node.argument("split", 1, [part] * (count - 1) + [total - part * (count - 1)]))


def _concat(node: Node) -> Operand:
    varies = any(isinstance(x, Value) for x in node.operands)
    return moves.joined([cast(x, held_type(x.dtype)) if varies else x for x in node.operands], node.get("axis", 1))


def _pad(node: Node) -> Operand:
    node.require("mode", "constant", "reflect", "edge", "wrap")
    pads = np.zeros((2, node.x.ndim), int)
    pads[:, list(node.argument("axes", 3, range(node.x.ndim)))] = np.reshape(node.argument("pads", 1), (2, -1))
    fill = np.ravel(node.argument("value", 2, 0.0)).item()
    return moves.padded(node.x, pads[0], pads[1], node.get("mode", "constant"), fill)


def _gather(node: Node) -> Operand:
    table = cast(node[0], held_type(node[0].dtype)) if isinstance(node[1], Value) else node[0]
    return moves.gathered(table, node[1], node.get("axis", 0))


def _gather_elements(node: Node) -> np.ndarray:
    return np.take_along_axis(fixed(node[0], "table"), fixed(node[1], "indices"), node.get("axis", 0))


def _gather_nd(node: Node) -> Operand:
    node.require("batch_dims", 0)
    x, places = node[0], np.moveaxis(fixed(node[1], "indices"), -1, 0)
    leading, rest = x.shape[: len(places)], x.shape[len(places) :]
    flat = np.asarray(np.ravel_multi_index(tuple(places), leading, "wrap"))
    return moves.gathered(moves.reshaped(x, (math.prod(leading), *rest)), flat, 0)


def _depth_to_space(node: Node) -> Operand:
    (n, c, h, w), block = node[0].shape, node.get("blocksize")
    shape = (n, c // block**2, h * block, w * block)
    if node.get("mode") == "CRD":
        return moves.regrouped(node[0], (n, -1, block, block, h, w), (0, 1, 4, 2, 5, 3), shape)
    return moves.regrouped(node[0], (n, block, block, -1, h, w), (0, 3, 4, 1, 5, 2), shape)


def _space_to_depth(node: Node) -> Operand:
    (n, c, h, w), block = node[0].shape, node.get("blocksize")
    digits = (n, c, h // block, block, w // block, block)
    return moves.regrouped(node[0], digits, (0, 3, 5, 1, 2, 4), (n, -1, h // block, w // block))


def _triangle(node: Node) -> np.ndarray:
    if isinstance(x := node[0], Value):
        raise UnreadableError("is applied to what depends on the input")
    return (np.triu if node.get("upper", 1) else np.tril)(x, node.argument("k", 1, 0))


_MOVES: dict[str, Reader] = {
    "Concat": _concat,
    "DepthToSpace": _depth_to_space,
    "Expand": lambda n: moves.expanded(n[0], n.argument("shape", 1, ())),
    "Flatten": lambda n: layers.flattened(n[0], n.get("axis", 1)),
    "Gather": _gather,
    "GatherElements": _gather_elements,
    "GatherND": _gather_nd,
    "Identity": lambda n: n[0],
    "Pad": _pad,
    "Reshape": _reshape,
    "Slice": _slice,
    "SpaceToDepth": _space_to_depth,
    "Split": _split,
    "Squeeze": lambda n: moves.squeezed(n[0], n.argument("axes", 1)),
    "Tile": lambda n: moves.tiled(n[0], n.argument("repeats", 1)),
    "Transpose": lambda n: moves.transposed(n[0], n.get("perm", range(n[0].ndim)[::-1])),
    "Trilu": _triangle,
    "Unsqueeze": lambda n: moves.unsqueezed(n[0], np.ravel(n.argument("axes", 1)).tolist()),
}
OPERATORS: dict[str, Reader] = {
    **{op: keeping_type(reader) for op, reader in _MOVES.items()},
    "Constant": _constant,
    "ConstantOfShape": _filled,
    "Range": _range,
    "Shape": lambda n: np.array(n[0].shape[n.get("start", 0) : n.get("end")], np.int64),
    "Size": lambda n: np.array(math.prod(n[0].shape), np.int64),
}
