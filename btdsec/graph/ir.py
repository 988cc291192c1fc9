"""Tensors that know how they are computed.

Operators and attributes have their ONNX (opset 20) names and meanings. What ONNX passes as a constant
input but PyTorch as a plain argument (a shape, axes, pads) is an attribute here.

Axis 0 of every tensor that depends on the input is the batch. It has length 1 in `shape`, and no
operator moves or mixes it. Constants broadcast against such tensors as in numpy.
"""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from btdsec.graph.stored import Stored

FLOAT = np.dtype("float32")
Shape = tuple[int, ...]


@dataclass(frozen=True, eq=False, repr=False)
class Tensor:
    op: str
    inputs: tuple[Tensor, ...]
    shape: Shape
    attrs: dict[str, Any] = field(default_factory=dict)
    dtype: np.dtype = FLOAT
    stored: tuple[Stored, ...] = ()  # of a Constant that is a matrix of weights: each place that holds it

    @property
    def value(self) -> np.ndarray:
        """The contents of a Constant: perhaps a read-only, strided view of the binary's own bytes."""
        return self.attrs["value"]

    def __repr__(self) -> str:
        return f"{self.op}{list(self.shape)}"


@dataclass(frozen=True)
class Graph:
    inputs: tuple[Tensor, ...]
    outputs: tuple[Tensor, ...]


def constant(value: Any, dtype: np.dtype = FLOAT, stored: tuple[Stored, ...] = ()) -> Tensor:
    """Pass on `stored` from a constant whose elements stay in place, each row scaled or shifted as a whole."""
    array = np.asarray(value, dtype)
    return Tensor("Constant", (), array.shape, {"value": array}, array.dtype, stored)


def reshaped_constant(tensor: Tensor, shape: Shape) -> Tensor:
    value = tensor.value.reshape(shape)
    return constant(value, tensor.dtype, tuple(each.moved(("reshape", value.shape)) for each in tensor.stored))


def transposed_constant(tensor: Tensor, perm: tuple[int, ...] = (1, 0)) -> Tensor:
    stored = tuple(each.moved(("transpose", perm)) for each in tensor.stored)
    return constant(tensor.value.transpose(perm), tensor.dtype, stored)


def elementwise(op: str, *inputs: Tensor, dtype: np.dtype | None = None, **attrs: Any) -> Tensor:
    shape = np.broadcast_shapes(*(tensor.shape for tensor in inputs))
    return Tensor(op, inputs, shape, attrs, inputs[-1].dtype if dtype is None else dtype)


def reshape(tensor: Tensor, shape: Shape) -> Tensor:
    return tensor if tensor.shape == shape else Tensor("Reshape", (tensor,), shape, {}, tensor.dtype)


def unreshaped(tensor: Tensor) -> Tensor:
    return unreshaped(tensor.inputs[0]) if tensor.op == "Reshape" else tensor


def transpose(tensor: Tensor, perm: tuple[int, ...]) -> Tensor:
    if perm == tuple(range(len(perm))):
        return tensor
    return Tensor("Transpose", (tensor,), tuple(tensor.shape[axis] for axis in perm), {"perm": perm}, tensor.dtype)


def in_order(outputs: Iterable[Tensor], known: Iterable[Tensor] = ()) -> list[Tensor]:
    """Everything that `outputs` need beyond `known`, each tensor after its inputs."""
    seen, order = set(known), []
    stack = [(tensor, False) for tensor in reversed(list(outputs))]
    while stack:
        tensor, ready = stack.pop()
        if ready:
            order.append(tensor)
        elif tensor not in seen:
            seen.add(tensor)
            stack.append((tensor, True))
            stack.extend((source, False) for source in reversed(tensor.inputs))
    return order


def detached(graph: Graph) -> Graph:
    """A copy of a part of a graph, whose inputs are plain inputs."""
    copies = {tensor: Tensor("Input", (), tensor.shape, {}, tensor.dtype) for tensor in graph.inputs}
    for tensor in in_order(graph.outputs, graph.inputs):
        copies[tensor] = replace(tensor, inputs=tuple(copies[source] for source in tensor.inputs))
    return Graph(*(tuple(copies[tensor] for tensor in side) for side in (graph.inputs, graph.outputs)))
