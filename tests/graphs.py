"""Raw graphs written by hand, in the primitive operators that raising emits."""

import numpy as np
import onnx
import onnxruntime
import torch

from btdsec.graph.from_onnx import read_graph
from btdsec.graph.ir import FLOAT, Graph, Tensor, constant, elementwise, in_order
from btdsec.graph.pytorch import lower
from btdsec.graph.rewrites import simplify
from btdsec.graph.runtime import evaluate
from btdsec.graph.to_onnx import export

rng = np.random.default_rng(0)


def source(*shape, dtype=FLOAT):
    return Tensor("Input", (), (1, *shape), {}, np.dtype(dtype))


def weights(*shape):
    return constant(rng.normal(0, 0.4, shape))


def op(name, *inputs, **attrs):
    dtype = next(x.dtype for x in reversed(inputs) if isinstance(x, Tensor))
    dtype = FLOAT if dtype.kind == "b" else dtype
    tensors = [x if isinstance(x, Tensor) else constant(x, dtype) for x in inputs]
    return elementwise(
        name, *tensors, dtype=np.dtype(bool) if name.startswith(("Less", "Equal", "And")) else None, **attrs
    )


def add(x, y):
    return op("Add", x, y)


def mul(x, y):
    return op("Mul", x, y)


def sub(x, y):
    return add(x, mul(y, -1))


def reduce(name, x, *axes):
    return Tensor(name, (x,), tuple(1 if a in axes else n for a, n in enumerate(x.shape)), {"axes": axes})


def mean(x, *axes):
    return mul(reduce("ReduceSum", x, *axes), 1 / np.prod([x.shape[axis] for axis in axes]))


def window(name, inputs, channels, kernel, stride=1, pads=None, dilation=1, **attrs):
    rank = len(kernel)
    pads = pads or (0,) * 2 * rank
    room = np.add(inputs[0].shape[2:], pads[:rank]) + pads[rank:] - (np.array(kernel) - 1) * dilation - 1
    size = (-(-room // stride) if attrs.get("ceil_mode") else room // stride) + 1
    attrs |= {"strides": (stride,) * rank, "pads": pads, "dilations": (dilation,) * rank}
    return Tensor(name, inputs, (1, channels, *size.tolist()), attrs)


def conv(x, channels, kernel=(3, 3), group=1, **geometry):
    weight = weights(channels, x.shape[1] // group, *kernel)
    return window("Conv", (x, weight), channels, kernel, group=group, **geometry)


def pool(name, x, kernel, **geometry):
    return window(name, (x,), x.shape[1], kernel, kernel_shape=kernel, **geometry)


def matmul(x, width):
    return Tensor("MatMul", (x, weights(x.shape[-1], width)), (*x.shape[:-1], width))


def pad(x, before, after, value=0.0, mode="constant"):
    shape = tuple((np.add(x.shape, before) + after).tolist())
    return Tensor("Pad", (x,), shape, {"pads": (*before, *after), "mode": mode, "value": value})


def cut(x, axis, start, end, step=1):
    shape = tuple(len(range(n)[start:end:step]) if a == axis else n for a, n in enumerate(x.shape))
    return Tensor("Slice", (x,), shape, {"starts": (start,), "ends": (end,), "axes": (axis,), "steps": (step,)})


def concat(axis, *parts):
    shape = tuple(sum(p.shape[a] for p in parts) if a == axis else n for a, n in enumerate(parts[0].shape))
    return Tensor("Concat", parts, shape, {"axis": axis})


def graph_of(*outputs):
    return Graph(tuple(t for t in in_order(outputs) if t.op == "Input"), outputs)


def operators(graph):
    return [t.op for t in in_order(graph.outputs) if t.inputs]


def batch_for(graph):
    (x,) = graph.inputs
    if x.dtype != FLOAT:
        return rng.integers(0, 5, (3, *x.shape[1:])).astype(x.dtype)
    return np.stack([rng.normal(0, scale, x.shape[1:]) for scale in (0.1, 1, 5)]).astype(FLOAT)


def assert_lowerings_agree(graph, x, expected):
    """The ONNX file, the PyTorch module, and the module rebuilt from that file."""
    model = export(graph).model()
    onnx.checker.check_model(model, full_check=True)
    results = [onnxruntime.InferenceSession(model.SerializeToString()).run(None, {"input": x})]
    for form in (graph, simplify(read_graph(model))):
        outputs = lower(form).module()(torch.from_numpy(x))
        results.append([y.numpy() for y in (outputs if isinstance(outputs, tuple) else [outputs])])
    for result in results:
        for actual, wanted in zip(result, expected, strict=True):
            assert actual.shape == wanted.shape
            np.testing.assert_allclose(actual, wanted, rtol=2e-4, atol=2e-5 * max(1, np.abs(wanted).max()))


def simplified(*outputs):
    """The simplified graph, once every form of it has given the raw graph's numbers."""
    raw = graph_of(*outputs)
    x, result = batch_for(raw), simplify(raw)
    assert_lowerings_agree(result, x, evaluate(raw, [x]))
    return result
