"""A graph as standard ONNX operators, with a free batch axis."""

from __future__ import annotations

import json
import math
from collections.abc import Callable, Sequence
from typing import Any

import ml_dtypes
import numpy as np
import onnx
from onnx import helper, numpy_helper

from btdsec.graph.integer_steps import STEPS, Steps
from btdsec.graph.ir import FLOAT, Graph, Shape, Tensor, in_order
from btdsec.graph.names import name_tensors, numbered
from btdsec.graph.onnx_file import Export, element_type
from btdsec.graph.ops import REDUCTIONS, is_constant
from btdsec.graph.widening import widened
from btdsec.graph.windows import Window

OPSET, IR_VERSION = 20, 9
_INLINE_ELEMENTS = 1024
_HALVES = (np.float16, ml_dtypes.bfloat16)


def export(graph: Graph, *, free_batch: bool = True, narrow: bool = True) -> Export:
    """With `narrow`, a large weight whose values all fit in 16 bits is stored in 16 bits."""
    graph = widened(graph)
    writer = _Writer(graph, free_batch, narrow)
    for tensor in in_order(graph.outputs, graph.inputs):
        writer.add(tensor)
    return writer.finish()


class _Writer:
    def __init__(self, graph: Graph, free_batch: bool, narrow: bool) -> None:
        self.source, self.free_batch, self.narrow = graph, free_batch, narrow
        self.names = name_tensors(graph)
        self.batched = set(graph.inputs)
        self.proto = onnx.GraphProto(name="recovered")
        self.weights: dict[str, np.ndarray] = {}
        self.stored: set[str] = set()
        self.ports = numbered("output", len(graph.outputs))
        self.direct: dict[Tensor, str] = {}
        for tensor, port in zip(graph.outputs, self.ports, strict=True):
            if tensor not in graph.inputs and not is_constant(tensor):
                self.direct.setdefault(tensor, port)

    def add(self, tensor: Tensor) -> None:
        if is_constant(tensor):
            return
        if self.batched.intersection(tensor.inputs):
            self.batched.add(tensor)
        _SPECIAL.get(tensor.op, _plain)(self, tensor)

    def finish(self) -> Export:
        self.proto.input.extend(self._info(self.ref(tensor), tensor.shape, tensor) for tensor in self.source.inputs)
        for tensor, port in zip(self.source.outputs, self.ports, strict=True):
            if self.direct.get(tensor) != port:
                self.proto.node.append(helper.make_node("Identity", [self.rows(tensor, port)], [port]))
            self.proto.output.append(self._info(port, tensor.shape, tensor, batched=bool(self.source.inputs)))
        opsets = [helper.make_opsetid("", OPSET)]
        model = helper.make_model(self.proto, producer_name="btdsec", ir_version=IR_VERSION, opset_imports=opsets)
        return Export(model, self.weights)

    def ref(self, tensor: Tensor) -> str:
        if is_constant(tensor):
            return self.store(self.names[tensor], tensor.value)
        return self.direct.get(tensor, self.names[tensor])

    def store(self, name: str, value: np.ndarray) -> str:
        if name in self.stored:
            return name
        if self.narrow and (half := _as_half(value)) is not None:
            stored = self.store(f"{name}.half", half)
            self.proto.node.append(helper.make_node("Cast", [stored], [name], name, to=element_type(FLOAT)))
        elif value.size > _INLINE_ELEMENTS:
            self.weights[name] = value
        else:
            self.proto.initializer.append(numpy_helper.from_array(np.asarray(value), name))
        self.stored.add(name)
        return name

    def argument(self, tensor: Tensor, role: str, value: Any, dtype: Any = np.int64) -> str:
        return self.store(f"{self.names[tensor]}.{role}", np.array(value, dtype))

    def node(self, tensor: Tensor, op: str, inputs: Sequence[str], /, **attrs: Any) -> None:
        """The node that yields the tensor."""
        self.proto.node.append(helper.make_node(op, inputs, [self.ref(tensor)], self.names[tensor], **attrs))
        self.describe(tensor)

    def describe(self, tensor: Tensor) -> None:
        if tensor not in self.direct:
            self.proto.value_info.append(self._info(self.ref(tensor), tensor.shape, tensor))

    def step(self, tensor: Tensor, role: str, shape: Shape, op: str, inputs: Sequence[str], /, **attrs: Any) -> str:
        """A node on the way to the tensor."""
        name = f"{self.names[tensor]}.{role}"
        self.proto.node.append(helper.make_node(op, inputs, [name], name, **attrs))
        self.proto.value_info.append(self._info(name, shape, tensor))
        return name

    def rows(self, tensor: Tensor, user: str) -> str:
        """The tensor with one row per input of the batch, where ONNX would not broadcast it."""
        if tensor in self.batched or not (self.free_batch and self.source.inputs):
            return self.ref(tensor)
        batch, shape, rows = (f"{user}.{role}" for role in ("batch", "shape", "rows"))
        rest = self.store(f"{user}.rest", np.array(tensor.shape[1:], np.int64))
        self.proto.node.append(helper.make_node("Shape", [self.ref(self.source.inputs[0])], [batch], end=1))
        self.proto.node.append(helper.make_node("Concat", [batch, rest], [shape], axis=0))
        self.proto.node.append(helper.make_node("Expand", [self.ref(tensor), shape], [rows]))
        return rows

    def dimensions(self, tensor: Tensor, shape: Shape) -> Shape:
        return (-1, *shape[1:]) if self.free_batch and tensor in self.batched else shape

    def _info(self, name: str, shape: Shape, like: Tensor, batched: bool = False) -> onnx.ValueInfoProto:
        free = self.free_batch and (batched or like in self.batched)
        return helper.make_tensor_value_info(name, element_type(like.dtype), ["batch", *shape[1:]] if free else shape)


def _as_half(value: np.ndarray) -> np.ndarray | None:
    if value.dtype != FLOAT or value.size <= _INLINE_ELEMENTS or math.prod(value.shape[1:]) == 1:
        return None
    with np.errstate(over="ignore"):
        for kind in _HALVES:
            if all(np.array_equal(part.astype(kind).astype(FLOAT), part) for part in (value.flat[:64], value)):
                return value.astype(kind)
    return None


def _attributes(tensor: Tensor, *without: str) -> dict[str, Any]:
    return {key: np.asarray(value).tolist() for key, value in tensor.attrs.items() if key not in without}


def _plain(w: _Writer, t: Tensor) -> None:
    w.node(t, t.op, [w.ref(source) for source in t.inputs], **_attributes(t))


def _quantised(w: _Writer, t: Tensor) -> None:
    """The last node's doc_string says which operator the nodes spell, for people and for `from_onnx`."""
    steps = Steps(t, w.names[t], [w.names[x] if is_constant(x) else w.ref(x) for x in t.inputs], w.ref(t))
    read = {name for node in steps.nodes for name in node.input}
    inputs = [w.ref(x) if not is_constant(x) or w.names[x] in read else int(x.value.flat[0]) for x in t.inputs]
    for name, value in steps.arguments.items():
        w.store(name, value)
    steps.nodes[-1].doc_string = json.dumps({"op": t.op, "inputs": inputs, "attrs": _attributes(t)})
    w.proto.node.extend(steps.nodes)
    w.describe(t)


def _linear(w: _Writer, t: Tensor) -> None:
    x, weight, *bias = t.inputs
    flipped = len(t.shape) > 2 or not weight.value.flags.c_contiguous
    matrix = w.store(f"{w.names[t]}.weight_t", weight.value.T) if flipped else w.ref(weight)
    if len(t.shape) == 2:
        w.node(t, "Gemm", [w.ref(x), matrix, *map(w.ref, bias)], transB=int(not flipped))
    elif bias:
        w.node(t, "Add", [w.step(t, "product", t.shape, "MatMul", [w.ref(x), matrix]), w.ref(bias[0])])
    else:
        w.node(t, "MatMul", [w.ref(x), matrix])


def _silu(w: _Writer, t: Tensor) -> None:
    x = w.ref(t.inputs[0])
    w.node(t, "Mul", [x, w.step(t, "gate", t.shape, "Sigmoid", [x])])


def _shuffle(w: _Writer, t: Tensor) -> None:
    (_, channels, *rest), groups = t.shape, t.attrs["groups"]
    before, after = (1, groups, channels // groups, *rest), (1, channels // groups, groups, *rest)
    split = w.step(
        t, "split", before, "Reshape", [w.ref(t.inputs[0]), w.argument(t, "groups", w.dimensions(t, before))]
    )
    swapped = w.step(t, "swapped", after, "Transpose", [split], perm=[0, 2, 1, *range(3, len(after))])
    w.node(t, "Reshape", [swapped, w.argument(t, "shape", w.dimensions(t, t.shape))])


def _reshape(w: _Writer, t: Tensor) -> None:
    if len(t.shape) == 2 and t in w.batched:
        w.node(t, "Flatten", [w.ref(t.inputs[0])])
    else:
        w.node(t, "Reshape", [w.ref(t.inputs[0]), w.argument(t, "shape", w.dimensions(t, t.shape))])


def _expand(w: _Writer, t: Tensor) -> None:
    w.node(t, "Expand", [w.ref(t.inputs[0]), w.argument(t, "shape", t.shape)])


def _concat(w: _Writer, t: Tensor) -> None:
    parts = [w.rows(part, f"{w.names[t]}.{i}") if t in w.batched else w.ref(part) for i, part in enumerate(t.inputs)]
    w.node(t, "Concat", parts, **_attributes(t))


def _slice(w: _Writer, t: Tensor) -> None:
    bounds = [w.argument(t, role, t.attrs[role]) for role in ("starts", "ends", "axes", "steps")]
    w.node(t, "Slice", [w.ref(t.inputs[0]), *bounds])


def _pad(w: _Writer, t: Tensor) -> None:
    pads, value = w.argument(t, "pads", t.attrs["pads"]), w.argument(t, "value", t.attrs.get("value", 0), t.dtype)
    w.node(t, "Pad", [w.ref(t.inputs[0]), pads, value], mode=t.attrs.get("mode", "constant"))


def _reduce(w: _Writer, t: Tensor) -> None:
    w.node(t, t.op, [w.ref(t.inputs[0]), w.argument(t, "axes", t.attrs["axes"])], keepdims=t.attrs.get("keepdims", 1))


def _clip(w: _Writer, t: Tensor) -> None:
    w.node(t, "Clip", [w.ref(t.inputs[0]), *(w.argument(t, end, t.attrs[end], t.dtype) for end in ("min", "max"))])


def _cast(w: _Writer, t: Tensor) -> None:
    w.node(t, "Cast", [w.ref(t.inputs[0])], to=element_type(t.dtype))


def _resize(w: _Writer, t: Tensor) -> None:
    x = t.inputs[0]
    scales = np.divide(t.shape, x.shape)
    if (scales == scales.round()).all():
        w.node(t, "Resize", [w.ref(x), "", w.argument(t, "scales", scales, np.float32)], **_attributes(t))
    elif w.free_batch:
        sizes = w.argument(t, "sizes", t.shape[1:])
        w.node(t, "Resize", [w.ref(x), "", "", sizes], axes=list(range(1, len(t.shape))), **_attributes(t))
    else:
        w.node(t, "Resize", [w.ref(x), "", "", w.argument(t, "sizes", t.shape)], **_attributes(t))


def _convolution(w: _Writer, t: Tensor) -> None:
    attrs = _attributes(t) | {"kernel_shape": t.inputs[1].shape[2:]}
    if t.op == "Conv":
        attrs.pop("output_padding", None)
    w.node(t, t.op, [w.ref(source) for source in t.inputs], **attrs)


def _max_pool(w: _Writer, t: Tensor) -> None:
    w.node(t, t.op, [w.ref(t.inputs[0])], **_attributes(t, "count_include_pad"))


def _average_pool(w: _Writer, t: Tensor) -> None:
    """With count_include_pad, runtimes differ on a window that ceil_mode lets reach past the padding.

    onnxruntime 1.20 divides it by the whole kernel, and folds a separate Pad back into the same mistake. All agree
    on a mean that leaves the padding out, so that is written, with a factor for each window.
    """
    window = Window.of(t)
    if not (t.attrs.get("count_include_pad") and (window.overhang > window.after).any()):
        return _plain(w, t)
    x, attrs = w.ref(t.inputs[0]), _attributes(t, "count_include_pad")
    factors = window.counts(include_pad=False) / window.counts(include_pad=True)
    if (factors == 1).all():
        w.node(t, t.op, [x], **attrs)
    else:
        mean = w.step(t, "unpadded", t.shape, t.op, [x], **attrs)
        w.node(t, "Mul", [mean, w.argument(t, "edges", factors[None, None], t.dtype)])


_SPECIAL: dict[str, Callable[[_Writer, Tensor], None]] = {
    "AveragePool": _average_pool,
    "Cast": _cast,
    "ChannelShuffle": _shuffle,
    "Clip": _clip,
    "Concat": _concat,
    "Conv": _convolution,
    "ConvTranspose": _convolution,
    "Expand": _expand,
    "Linear": _linear,
    "MaxPool": _max_pool,
    "Pad": _pad,
    "Reshape": _reshape,
    "Resize": _resize,
    "Silu": _silu,
    "Slice": _slice,
    **dict.fromkeys(REDUCTIONS, _reduce),
    **dict.fromkeys(STEPS, _quantised),
}
