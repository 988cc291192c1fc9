"""One node, as the function that reads its operator sees it."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper

from btdsec.graph.ir import FLOAT
from btdsec.interchange.result import Budget, Key
from btdsec.interchange.values import Operand, UnreadableError, Value, bounded, fixed, varying

_IGNORED = {"consumed_inputs", "is_test", "momentum"}  # hints for training and for memory


@dataclass(frozen=True)
class Levels:
    """A dequantised tensor: `counts * scale`. A product of two is taken on the counts, which is exact."""

    counts: Operand  # whole numbers, less the zero point
    scale: np.ndarray  # broadcasts against them
    origin: str  # the quantised tensor


@dataclass
class Scope:
    opset: int
    tensors: dict[str, Operand] = field(default_factory=dict)
    types: dict[str, np.dtype] = field(default_factory=dict)  # where the file's differs from the graph's
    levels: dict[str, Levels] = field(default_factory=dict)
    budget: Budget = field(default_factory=Budget)

    def type_of(self, name: str) -> np.dtype:
        return self.types.get(name, self.tensors[name].dtype)


class Node:
    def __init__(self, proto: onnx.NodeProto, scope: Scope) -> None:
        self.proto, self.scope, self.opset = proto, scope, scope.opset
        self.inputs = [scope.tensors[name] if name else None for name in proto.input]
        self._attributes = {attribute.name: attribute for attribute in proto.attribute}
        self.unread = self._attributes.keys() - _IGNORED
        self.rounds = False
        self.behind: dict[Key, Value] = {}  # tensors that it uses in place of its own inputs

    def __getitem__(self, index: int) -> Operand:
        if (operand := self.optional(index)) is None:
            raise ValueError(f"input {index + 1} is missing")
        return operand

    @property
    def x(self) -> Value:
        return varying(self[0])

    @property
    def operands(self) -> list[Operand]:
        return [self[index] for index in range(len(self.inputs))]

    def optional(self, index: int) -> Operand | None:
        return self.inputs[index] if index < len(self.inputs) else None

    def get(self, name: str, default: Any = None) -> Any:
        self.unread.discard(name)
        if name not in self._attributes:
            return default
        value = helper.get_attribute_value(self._attributes[name])
        return tuple(value) if isinstance(value, list) else value.decode() if isinstance(value, bytes) else value

    def argument(self, name: str, index: int, default: Any = None) -> Any:
        """Numbers that are an attribute in older opsets, and a constant input in newer ones."""
        operand = self.optional(index)
        if operand is None or not np.prod(operand.shape):
            return self.get(name, default)
        return fixed(operand, name).tolist()

    def require(self, name: str, *allowed: Any) -> None:
        """The first of `allowed` is the default."""
        if (value := self.get(name, allowed[0])) not in allowed:
            raise UnreadableError(f"has {name}={str(value)[:60]}")

    def gives(self, dtype: np.dtype) -> None:
        self.scope.types |= dict.fromkeys(self.proto.output, dtype)

    def input_type(self, index: int = 0) -> np.dtype:
        return self.scope.type_of(self.proto.input[index])


Reader = Callable[[Node], Operand | list[Operand]]


def array_of(tensor: onnx.TensorProto) -> np.ndarray:
    if tensor.data_location == onnx.TensorProto.EXTERNAL:
        raise UnreadableError("keeps weights in another file")
    bounded(tensor.dims)
    array = numpy_helper.to_array(tensor)
    return array.astype(FLOAT, copy=False) if array.dtype.kind == "f" else array


def keeping_type(reader: Reader) -> Reader:
    """For an operator that gives elements of its first input."""

    def read(node: Node) -> Operand | list[Operand]:
        node.gives(node.input_type())
        return reader(node)

    return read
