"""A part of a graph as plain values and bytes, to pass between processes without pickling it."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from btdsec.graph.ir import Tensor, in_order
from btdsec.graph.stored import Stored, WeightAddresses

Rows = list[list[Any]]  # which JSON can hold


def encoded(
    outputs: Sequence[Tensor], inputs: Sequence[Tensor], shared: Sequence[np.ndarray]
) -> tuple[Rows, list[int], list[bytes]]:
    """A row for each tensor, the numbers of the outputs, and the constants' bytes.

    Both sides hold the `shared` arrays, so a constant that is a view of one is only described.
    """
    numbers = {tensor: number for number, tensor in enumerate(inputs)}
    rows: list[Any] = []
    blobs: list[bytes] = []
    for tensor in in_order(outputs, inputs):
        numbers[tensor] = len(inputs) + len(rows)
        if tensor.op != "Constant":
            attrs = {key: np.asarray(value).tolist() for key, value in tensor.attrs.items()}
        elif (attrs := _view(tensor.value, shared)) == {}:
            attrs = {"axes": np.argsort(np.negative(tensor.value.strides), kind="stable").tolist()}
            blobs.append(tensor.value.transpose(attrs["axes"]).tobytes())  # a file is written by its order in memory
        shape, sources = [int(length) for length in tensor.shape], [numbers[x] for x in tensor.inputs]
        rows.append([tensor.op, sources, shape, attrs, tensor.dtype.str, [*map(_plain, tensor.stored)]])
    return rows, [numbers[tensor] for tensor in outputs], blobs


def decoded(rows: Rows, inputs: Sequence[Tensor], shared: Sequence[np.ndarray], blobs: list[bytes]) -> list[Tensor]:
    """The inputs, and then the tensor of each row."""
    tensors, unread = list(inputs), iter(blobs)
    for op, sources, shape, attrs, dtype, places in rows:
        if op != "Constant":
            attrs = {key: tuple(value) if isinstance(value, list) else value for key, value in attrs.items()}
        elif "base" in attrs:
            attrs = {"value": np.ndarray(shape, dtype, shared[attrs["base"]].data, attrs["offset"], attrs["strides"])}
        else:
            flat = np.frombuffer(next(unread), dtype).reshape([shape[axis] for axis in attrs["axes"]])
            attrs = {"value": flat.transpose(np.argsort(attrs["axes"]).tolist())}
        operands, stored = tuple(tensors[number] for number in sources), tuple(_stored(*place) for place in places)
        tensors.append(Tensor(op, operands, tuple(shape), attrs, np.dtype(dtype), stored))
    return tensors


def _plain(stored: Stored) -> list[Any]:
    moves = [[kind, list(map(int, argument))] for kind, argument in stored.moves]
    return [stored.addresses.first.tolist(), stored.addresses.relative.tolist(), moves]


def _stored(first: list[int], relative: list[list[int]], moves: list[Any]) -> Stored:
    addresses = WeightAddresses(np.array(first), np.array(relative))
    return Stored(addresses, tuple((kind, tuple(argument)) for kind, argument in moves))


def _view(value: np.ndarray, shared: Sequence[np.ndarray]) -> dict[str, Any]:
    """Where a value lies in one of the shared arrays. Empty if it lies in none."""
    for number, base in enumerate(shared):
        if value.size and 0 <= (offset := value.ctypes.data - base.ctypes.data) < base.nbytes:
            return {"base": number, "offset": offset, "strides": value.strides}
    return {}
