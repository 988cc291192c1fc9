"""A TFLite flatbuffer, read through LiteRT's schema.

A flatbuffer states no length, and its tables may share their parts, so a small one can describe a huge model. Every
count is therefore checked before it is followed, no name is read, and every array is a view of the file.
"""

from __future__ import annotations

import math
import re
import struct
from dataclasses import dataclass
from typing import Any

import numpy as np
from ai_edge_litert import schema_py_generated as schema

from btdsec.tracer import limits

DAMAGE = (ArithmeticError, AssertionError, AttributeError, LookupError, TypeError, ValueError, struct.error)
DECODER = "TFLite_Detection_PostProcess"
VERSION = 3
_OPERANDS = 1024  # of one operator
TAIL = 1 << 16  # past the start of the last table: more than it and the names behind it take
_QUANTISED_AXIS = 16  # the place of that field in its table's vtable


def _names(enumeration: type) -> dict[int, str]:
    return {number: name for name, number in vars(enumeration).items() if name[0] != "_"}


_OPERATORS, _TYPES, _OPTIONS = map(_names, (schema.BuiltinOperator, schema.TensorType, schema.BuiltinOptions))
_NUMERIC = re.compile(r"FLOAT(16|32)|U?INT(8|16|32|64)|BOOL")


@dataclass(frozen=True, eq=False)
class TensorRecord:
    shape: tuple[int, ...]
    type: str
    data: np.ndarray | None  # its bytes
    scale: np.ndarray  # empty unless it is quantised
    zero: np.ndarray
    axis: int  # along which those two vary
    is_open: bool  # a length besides the batch may be chosen
    oddity: str | None  # what keeps it from being a plain array
    sparsity: Any  # the schema's reader of where its elements belong, if not all are stored

    @property
    def dtype(self) -> np.dtype:
        return np.dtype(self.type.lower())


@dataclass(frozen=True, eq=False)
class Operator:
    name: str
    inputs: tuple[int, ...]  # -1 for one that is left out
    outputs: tuple[int, ...]
    options: Any  # the schema's reader of them, if there are any


@dataclass(frozen=True, eq=False)
class Model:
    tensors: tuple[TensorRecord, ...]
    operators: tuple[Operator, ...]
    inputs: tuple[int, ...]
    outputs: tuple[int, ...]
    length: int  # up to its last weight or table. The rest lies within TAIL
    weights: range  # from its first constant to its last
    misplaced_axes: tuple[int, ...]  # the offsets of quantised axes that a vector does not have
    decodes: bool  # it ends in a detector's decoder, which is left out


def parse(data: np.ndarray) -> Model:
    """The first subgraph of the model that starts `data`. Raises one of DAMAGE if there is none."""
    root = schema.Model.GetRootAs(data.data)
    if root.Version() != VERSION or not root.SubgraphsLength():
        raise ValueError("it has no graph of version 3")
    graph = root.Subgraphs(0)
    codes, buffers = _tables(root, "OperatorCodes"), _tables(root, "Buffers")
    tensors, operators = _tables(graph, "Tensors"), _tables(graph, "Operators")
    names, contents = [_operator_name(code) for code in codes], [_contents(buffer, data) for buffer in buffers]
    records = tuple(_tensor(tensor, contents) for tensor in tensors)
    steps = [_operator(operator, names, len(records)) for operator in operators]
    inputs, outputs = (_indices(side, len(records)) for side in (graph.InputsAsNumpy(), graph.OutputsAsNumpy()))
    if decodes := steps[-1].name == DECODER and set(outputs) <= set(steps[-1].outputs):
        outputs = tuple(index for index in steps.pop().inputs if records[index].data is None)
    if min(inputs) < 0 or min(outputs) < 0:
        raise ValueError("a port is no tensor")
    spans = [(x.ctypes.data - data.ctypes.data, len(x)) for x in contents if x is not None] or [(0, 0)]
    weights = range(min(spans)[0], max(map(sum, spans)))
    last = max(weights.stop, *(table._tab.Pos for table in (*codes, *buffers, *tensors, *operators)))
    misplaced = tuple(offset for tensor in tensors for offset in _misplaced_axis(tensor))
    return Model(records, tuple(steps), inputs, outputs, last, weights, misplaced, decodes)


def _tables(parent: Any, field: str) -> list[Any]:
    count = getattr(parent, f"{field}Length")()
    if count > 4 * limits.KERNEL_CALLS.maximum:
        raise ValueError(f"it claims {count:,} {field}")
    return [getattr(parent, field)(index) for index in range(count)]


def _array(vector: Any) -> np.ndarray:
    """The schema gives 0 for a vector that is absent."""
    return vector if isinstance(vector, np.ndarray) else np.zeros(0, int)


def _indices(vector: Any, count: int) -> tuple[int, ...]:
    indices = _array(vector)
    if len(indices) > _OPERANDS or not ((indices >= -1) & (indices < count)).all():
        raise ValueError("a tensor's index is out of range")
    return tuple(indices.tolist())


def _operator_name(code: Any) -> str:
    number = max(code.BuiltinCode(), code.DeprecatedBuiltinCode())
    if number == schema.BuiltinOperator.CUSTOM and (field := code._tab.Offset(6)):
        start = code._tab.Vector(field)
        return bytes(code._tab.Bytes[start : start + min(code._tab.VectorLen(field), 60)]).decode("ascii", "replace")
    return _OPERATORS.get(number, f"operator {number}")


def _contents(buffer: Any, data: np.ndarray) -> np.ndarray | None:
    if buffer.Offset() <= 1:
        return buffer.DataAsNumpy() if buffer.DataLength() else None
    if buffer.Offset() + buffer.Size() > len(data):
        raise ValueError("a weight lies beyond the end of the file")
    return data[buffer.Offset() : buffer.Offset() + buffer.Size()] if buffer.Size() else None


def _tensor(tensor: Any, contents: list[np.ndarray | None]) -> TensorRecord:
    kind, quantisation, lengths = _TYPES[tensor.Type()], tensor.Quantization(), _array(tensor.ShapeAsNumpy())
    if len(lengths) > limits.TENSOR_RANK.maximum:
        raise ValueError(f"a tensor has {len(lengths):,} axes")
    oddities = {
        "state that is kept between calls": tensor.IsVariable() or kind == "RESOURCE",
        "weights in blocks": quantisation is not None and quantisation.DetailsType(),
        f"the type {kind.lower()}": not _NUMERIC.fullmatch(kind),
    }
    oddity, shape = next((what for what, holds in oddities.items() if holds), None), tuple(lengths.tolist())
    data = contents[tensor.Buffer()] if tensor.Buffer() or contents else None
    if (
        data is not None
        and not (oddity or tensor.Sparsity())
        and len(data) < math.prod(shape) * np.dtype(kind.lower()).itemsize
    ):
        raise ValueError("a constant is shorter than its shape")
    is_open = bool((_array(tensor.ShapeSignatureAsNumpy())[1:16] < 0).any())
    if quantisation is None:
        return TensorRecord(shape, kind, data, _array(0), _array(0), 0, is_open, oddity, tensor.Sparsity())
    scale, zero = _array(quantisation.ScaleAsNumpy()), _array(quantisation.ZeroPointAsNumpy())
    axis = quantisation.QuantizedDimension() if len(shape) > 1 else 0
    return TensorRecord(shape, kind, data, scale, zero, axis, is_open, oddity, tensor.Sparsity())


def _misplaced_axis(tensor: Any) -> list[int]:
    """Early converters gave a bias the axis of its filter. TFLite Micro never looks, and LiteRT now refuses it."""
    quantisation = tensor.Quantization()
    if tensor.ShapeLength() == 1 and quantisation is not None and quantisation.QuantizedDimension():
        return [quantisation._tab.Pos + quantisation._tab.Offset(_QUANTISED_AXIS)]
    return []


def _operator(operator: Any, names: list[str], count: int) -> Operator:
    table, options = operator.BuiltinOptions(), None
    if table is not None and operator.BuiltinOptionsType():
        options = getattr(schema, _OPTIONS[operator.BuiltinOptionsType()])()
        options.Init(table.Bytes, table.Pos)
    inputs, outputs = (_indices(side, count) for side in (operator.InputsAsNumpy(), operator.OutputsAsNumpy()))
    return Operator(names[operator.OpcodeIndex()], inputs, outputs, options)
