"""A sparse constant: a tree with one level for each axis, and for each axis of a block, each dense or compressed."""

from __future__ import annotations

from typing import Any

import numpy as np
from ai_edge_litert import schema_py_generated as schema

from btdsec.graph.ir import Shape
from btdsec.interchange.values import bounded

_VECTORS = {1: schema.Int32Vector, 2: schema.Uint16Vector, 3: schema.Uint8Vector}


def _vector(kind: int, table: Any) -> np.ndarray:
    vector = _VECTORS[kind]()
    vector.Init(table.Bytes, table.Pos)
    return np.asarray(vector.ValuesAsNumpy(), np.int64)


def dense(stored: np.ndarray, shape: Shape, sparsity: Any) -> np.ndarray:
    rank, order = len(shape), sparsity.TraversalOrderAsNumpy()[: 2 * len(shape)].tolist()
    blocked = sparsity.BlockMapAsNumpy()[:rank].tolist() if sparsity.BlockMapLength() else []
    levels = [sparsity.DimMetadata(level) for level in range(len(order))]
    blocks = {axis: levels[order.index(rank + number)].DenseSize() for number, axis in enumerate(blocked)}
    lengths = bounded([*(length // blocks.get(axis, 1) for axis, length in enumerate(shape)), *blocks.values()])
    if sorted(order) != list(range(len(lengths))):
        raise ValueError("a sparse constant's axes are out of order")
    places = np.zeros(1, np.int64)  # of the nodes at one level, counted in the order of traversal
    for axis, level in zip(order, levels, strict=True):
        if level.Format() == schema.DimensionType.DENSE:
            places = np.add.outer(places * lengths[axis], np.arange(lengths[axis])).ravel()
            continue
        counts = np.diff(_vector(level.ArraySegmentsType(), level.ArraySegments()))
        if not ((counts >= 0) & (counts <= lengths[axis])).all():
            raise ValueError("a sparse row is longer than its axis")
        places = np.repeat(places * lengths[axis], counts) + _vector(level.ArrayIndicesType(), level.ArrayIndices())
    full = np.zeros([lengths[axis] for axis in order], stored.dtype)
    full.reshape(-1)[places] = stored[: len(places)]
    pairs = [[axis, *([rank + blocked.index(axis)] if axis in blocks else [])] for axis in range(rank)]
    return full.transpose([order.index(axis) for pair in pairs for axis in pair]).reshape(shape)
