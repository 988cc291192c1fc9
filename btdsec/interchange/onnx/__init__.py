"""An ONNX model of any origin as a graph."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
import onnx

from btdsec.graph import specification
from btdsec.graph.ir import FLOAT, Graph
from btdsec.interchange import values
from btdsec.interchange.onnx import arithmetic, layers, moves, quantised
from btdsec.interchange.onnx.node import Node, Scope, array_of
from btdsec.interchange.onnx.own import own_graph
from btdsec.interchange.result import Imported, Key, Step, reading, refuse_operators
from btdsec.interchange.values import UnreadableError, Value, held_type
from btdsec.tracer.errors import UnsupportedError
from btdsec.tracer.formats.embedded.onnx_model import input_ports
from btdsec.tracer.limits import KERNEL_CALLS

OPERATORS = arithmetic.OPERATORS | moves.OPERATORS | layers.OPERATORS | quantised.OPERATORS


def read_onnx(model: onnx.ModelProto, input_shape: Sequence[int] | None = None) -> Imported:
    """`input_shape` is that of the first input, for a model that leaves its lengths open."""
    if (own := own_graph(model)) is not None:
        return Imported(own, (), {})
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
    types: dict[Key, np.dtype] = {
        name: scope.type_of(name) for name, x in scope.tensors.items() if isinstance(x, Value)
    }
    return Imported(graph, tuple(step for step in steps if step.outputs), types)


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
        widths = [scope.type_of(name) for name in proto.input if name and scope.type_of(name).kind == "f"]
        for name in (name for name in results if widths and scope.tensors[name].dtype.kind == "f"):
            scope.types.setdefault(name, next((dtype for dtype in widths if dtype != FLOAT), FLOAT))
    inputs: dict[Key, Value] = {name: x for name in proto.input if isinstance(x := scope.tensors.get(name), Value)}
    outputs: dict[Key, Value] = {name: x for name, x in results.items() if isinstance(x, Value)}
    return Step(_name(proto), number, inputs | node.behind, outputs, node.rounds)


def _output(port: onnx.ValueInfoProto, scope: Scope) -> Value:
    if not isinstance(value := scope.tensors[port.name], Value):
        raise UnsupportedError(f"The model's output {port.name[:60]!r} does not depend on its input.")
    dtype = scope.type_of(port.name)
    return values.varying(values.cast(value, FLOAT if dtype.kind == "f" else dtype))
