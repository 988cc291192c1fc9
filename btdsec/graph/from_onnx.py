"""Read back an ONNX model that `to_onnx` wrote."""

from __future__ import annotations

import json
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper

from btdsec.graph.integer_steps import Steps
from btdsec.graph.ir import Graph, Shape, Tensor, constant
from btdsec.graph.ops import REDUCTIONS

# Inputs after the first that are attributes in a graph. None marks one that the tensor's shape implies.
_ARGUMENTS: dict[str, tuple[str | None, ...]] = {
    "Clip": ("min", "max"),
    "Expand": (None,),
    "Pad": ("pads", "value"),
    "Reshape": (None,),
    "Resize": (None, None, None),
    "Slice": ("starts", "ends", "axes", "steps"),
    **dict.fromkeys(REDUCTIONS, ("axes",)),
}
_IMPLIED = {"Cast": "to", "Conv": "kernel_shape", "ConvTranspose": "kernel_shape", "Resize": "axes"}


def read_graph(model: onnx.ModelProto) -> Graph:
    """Raises KeyError or ValueError on a model of another origin."""
    proto = model.graph
    types = {info.name: _type_of(info) for info in (*proto.input, *proto.value_info, *proto.output)}
    tensors = {port.name: Tensor("Input", (), types[port.name][0], {}, types[port.name][1]) for port in proto.input}
    for initializer in proto.initializer:
        if initializer.data_location == onnx.TensorProto.EXTERNAL:
            raise ValueError("a weight lies in another file")
        value = numpy_helper.to_array(initializer)
        tensors[initializer.name] = constant(value, value.dtype)
    for place, node in enumerate(proto.node):
        (name,) = node.output
        if node.doc_string.startswith('{"op"'):
            tensors[name] = _read_quantised(proto, place, tensors, *types[name])
        elif node.op_type == "Cast" and node.input[0] == f"{name}.half":
            tensors[name] = constant(tensors[node.input[0]].value)
        elif node.op_type == "Identity" or (node.op_type == "Expand" and name not in types):
            tensors[name] = tensors[node.input[0]]
        elif name in types:  # the others compute the batch size, or are steps of a quantised operator
            tensors[name] = _read_node(node, tensors, *types[name])
    return Graph(tuple(tensors[port.name] for port in proto.input), tuple(tensors[port.name] for port in proto.output))


def _type_of(info: onnx.ValueInfoProto) -> tuple[Shape, np.dtype]:
    kind = info.type.tensor_type
    return tuple(dim.dim_value or 1 for dim in kind.shape.dim), helper.tensor_dtype_to_np_dtype(kind.elem_type)


def _plain(value: Any) -> Any:
    return tuple(value) if isinstance(value, list) else value.decode() if isinstance(value, bytes) else value


def _read_quantised(
    proto: onnx.GraphProto, place: int, tensors: dict[str, Tensor], shape: Shape, dtype: np.dtype
) -> Tensor:
    """The operator that a node's doc_string names, if the nodes up to it are that operator's."""
    last = proto.node[place]
    said = json.loads(last.doc_string)
    inputs = tuple(tensors[x] if isinstance(x, str) else constant(x, np.dtype(np.int64)) for x in said["inputs"])
    tensor = Tensor(said["op"], inputs, shape, {key: _plain(value) for key, value in said["attrs"].items()}, dtype)
    steps = Steps(tensor, last.name, [str(x) for x in said["inputs"]], last.output[0])
    steps.nodes[-1].doc_string = last.doc_string
    same = all(np.array_equal(tensors[name].value, value) for name, value in steps.arguments.items())
    if not same or proto.node[place + 1 - len(steps.nodes) : place + 1] != steps.nodes:
        raise ValueError(f"the nodes of {last.name} are not the {tensor.op} that they claim to be")
    return tensor


def _read_node(node: onnx.NodeProto, tensors: dict[str, Tensor], shape: Shape, dtype: np.dtype) -> Tensor:
    op = "Reshape" if node.op_type == "Flatten" else node.op_type
    attrs = {a.name: _plain(helper.get_attribute_value(a)) for a in node.attribute if a.name != _IMPLIED.get(op)}
    if op in _ARGUMENTS:
        pairs = zip(_ARGUMENTS[op], node.input[1:], strict=False)
        attrs |= {role: _plain(tensors[name].value.tolist()) for role, name in pairs if role}
        return Tensor(op, (tensors[node.input[0]],), shape, attrs, dtype)
    inputs = tuple(tensors[name] for name in node.input)
    if op == "Gemm":
        x, weight, *bias = inputs
        return Tensor("Linear", (x, weight if attrs["transB"] else constant(weight.value.T), *bias), shape)
    return Tensor(op, inputs, shape, attrs, dtype)
