"""An ONNX model of any origin as a graph."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
import onnx
from onnx import helper

from btdsec.graph import specification
from btdsec.graph.ir import FLOAT, Graph, Shape
from btdsec.interchange import values
from btdsec.interchange.onnx import arithmetic, layers, moves, quantised
from btdsec.interchange.onnx.node import Node, Scope, array_of
from btdsec.interchange.result import Imported, Key, Step, reading, refuse_operators
from btdsec.interchange.values import UnreadableError, Value, held_type
from btdsec.tracer.errors import InputError, UnsupportedError
from btdsec.tracer.limits import KERNEL_CALLS

OPERATORS = arithmetic.OPERATORS | moves.OPERATORS | layers.OPERATORS | quantised.OPERATORS


def read_onnx(model: onnx.ModelProto, input_shape: Sequence[int] | None = None) -> Imported:
    """`input_shape` is that of the first input, for a model that leaves its lengths open."""
    nodes = _needed(model.graph)
    refuse_operators(_name(node) for _, node in nodes if _name(node) not in OPERATORS)
    with reading("list of tensors"):
        scope = Scope(max(entry.version for entry in model.opset_import if entry.domain in ("", "ai.onnx")))
        scope.tensors |= {tensor.name: array_of(tensor) for tensor in model.graph.initializer}
        sources = {name: values.source(*port) for name, port in input_ports(model, input_shape).items()}
        for name, source in sources.items():
            scope.tensors[name], scope.types[name] = values.cast(source, held_type(source.dtype)), source.dtype
    steps = [_read_node(proto, number, scope) for number, proto in nodes]
    with reading("output"):
        outputs = tuple(values.port(_output(port, scope)) for port in model.graph.output)
        specification.check(graph := Graph(tuple(source.tensor for source in sources.values()), outputs))
    types: dict[Key, np.dtype] = {key: scope.type_of(str(key)) for step in steps for key in step.outputs}
    return Imported(graph, tuple(step for step in steps if step.outputs), types)


def input_ports(model: onnx.ModelProto, first_shape: Sequence[int] | None) -> dict[str, tuple[Shape, np.dtype]]:
    """Older files list their weights among the inputs. An open first length is the batch."""
    weights, ports = {tensor.name for tensor in model.graph.initializer}, dict[str, tuple[Shape, np.dtype]]()
    for port in model.graph.input:
        if port.name not in weights:
            kind = port.type.tensor_type
            shape = _settled(port.name, [max(dim.dim_value, 0) for dim in kind.shape.dim], first_shape, not ports)
            ports[port.name] = shape, helper.tensor_dtype_to_np_dtype(kind.elem_type)
    return ports


def _settled(name: str, lengths: list[int], given: Sequence[int] | None, is_first: bool) -> Shape:
    applies = is_first or not all(lengths[1:])  # as to a mask beside its tokens
    fits = given and all(n in (0, m) for n, m in zip(lengths, given, strict=False))
    if given and applies and fits and len(lengths) in (0, len(given)):
        return values.bounded(given)
    if not all(lengths[1:]):
        shown = [length or "?" for length in lengths]
        raise InputError(f"The model's input {name[:60]!r} has the open shape {shown}. Give target.input_shape.")
    return values.bounded(length or 1 for length in lengths)


def _name(node: onnx.NodeProto) -> str:
    return str(node.op_type) if node.domain in ("", "ai.onnx") else f"{node.domain}.{node.op_type}"


def _needed(graph: onnx.GraphProto) -> list[tuple[int, onnx.NodeProto]]:
    KERNEL_CALLS.check(len(graph.node))
    wanted, nodes = {port.name for port in graph.output}, []
    for number, node in reversed(list(enumerate(graph.node, 1))):
        if wanted.intersection(node.output):
            wanted.update(filter(None, node.input))
            nodes.append((number, node))
    return nodes[::-1]


def _read_node(proto: onnx.NodeProto, number: int, scope: Scope) -> Step:
    with reading(f"operator {number}, {_name(proto)},"):
        node = Node(proto, scope)
        result = OPERATORS[_name(proto)](node)
        if node.unread:  # it may change what the operator computes
            raise UnreadableError(f"has the attribute {min(node.unread)[:60]}")
        results = dict(zip(proto.output, result if isinstance(result, list) else [result], strict=False))
        if scope.tensors.keys() & results.keys():
            raise ValueError("it writes a tensor that exists")
        scope.tensors |= {name: scope.budget.spent(x) for name, x in results.items()}
    inputs: dict[Key, Value] = {name: x for name in proto.input if isinstance(x := scope.tensors.get(name), Value)}
    outputs: dict[Key, Value] = {name: x for name, x in results.items() if isinstance(x, Value)}
    return Step(_name(proto), number, inputs | node.behind, outputs, node.rounds)


def _output(port: onnx.ValueInfoProto, scope: Scope) -> Value:
    if not isinstance(value := scope.tensors[port.name], Value):
        raise UnsupportedError(f"The model's output {port.name[:60]!r} does not depend on its input.")
    dtype = scope.type_of(port.name)
    return values.varying(values.cast(value, FLOAT if dtype.kind == "f" else dtype))
