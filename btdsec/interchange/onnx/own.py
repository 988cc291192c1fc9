"""A model.onnx that btdsec wrote, whose quantised layers are spelt in int64 steps that no other tool writes."""

from __future__ import annotations

import onnx

from btdsec.graph import specification
from btdsec.graph.from_onnx import read_graph
from btdsec.graph.ir import Graph
from btdsec.graph.to_onnx import export


def own_graph(model: onnx.ModelProto) -> Graph | None:
    """Anybody can claim that origin, so the graph counts only if writing it gives the same nodes and weights."""
    if model.producer_name != "btdsec" or not any(node.doc_string for node in model.graph.node):
        return None
    try:
        specification.check(graph := read_graph(model))
        again = export(graph).model()
    except (ArithmeticError, AttributeError, LookupError, TypeError, ValueError):
        return None
    return graph if _meaning(again) == _meaning(model) else None


def _meaning(model: onnx.ModelProto) -> tuple:
    """Constants count by their contents, as one that several layers share may be named after any of them."""
    graph, constants = model.graph, dict[str, onnx.TensorProto]()
    for tensor in graph.initializer:
        (unnamed := constants.setdefault(tensor.name, onnx.TensorProto())).CopyFrom(tensor)
        unnamed.ClearField("name")
    nodes = [
        (node.domain, node.op_type, [constants.get(name, name) for name in node.input], node.output, node.attribute)
        for node in graph.node
    ]
    return nodes, graph.input, graph.output, graph.sparse_initializer, model.opset_import, model.functions
