"""Operators that PyTorch users write as layers."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from btdsec.graph.ir import FLOAT, Graph, Tensor
from btdsec.graph.names import is_embedding, parameters
from btdsec.graph.ops import is_constant
from btdsec.graph.pytorch.scope import Lowering, Namespace, call, literal
from btdsec.graph.runtime import evaluate
from btdsec.graph.windows import Window

_EPSILON = np.float32(1e-5)


def short(values: Sequence[int], default: int | None = None) -> Any:
    """(3, 3) as 3, and the default as None."""
    if len(set(values)) > 1:
        return tuple(values)
    return None if values[0] == default else values[0]


def padded(x: str, before: Any, after: Any, **options: Any) -> str:
    """`before` and `after` cover the last axes. F.pad lists those backwards, and crops by a negative amount."""
    pairs = [(int(low), int(high)) for low, high in zip(before, after, strict=True)]
    if not np.any(pairs):
        return x
    return call("F.pad", x, literal([amount for pair in reversed(pairs) for amount in pair]), **options)


def convolve(s: Namespace, t: Tensor, x: str, **options: Any) -> str:
    window, groups, kind = Window.of(t), t.attrs.get("group", 1), f"{t.op}{len(t.shape) - 2}d"
    options = {"stride": short(window.strides, 1), **options, "dilation": short(window.dilations, 1)}
    options["groups"] = groups if groups != 1 else None
    if not parameters(t):
        function = f"F.{kind.replace('Transpose', '_transpose').lower()}"
        return call(function, x, *map(s.tensor, t.inputs[1:]), **options)
    sizes = map(literal, (t.inputs[0].shape[1], t.shape[1], short(window.kernel)))
    kind = kind if t.op == "QuantConv" else f"nn.{kind}"
    return s.layer(t, call(kind, *sizes, **options, bias=None if len(t.inputs) > 2 else False), x)


def _conv(s: Namespace, t: Tensor) -> str:
    window, x = Window.of(t), s.tensor(t.inputs[0])
    if window.fits_even_padding(ceil_mode=False):
        return convolve(s, t, x, padding=short(window.before, 0))
    return convolve(s, t, padded(x, window.before, window.after))


def _conv_transpose(s: Namespace, t: Tensor) -> str:
    window, x = Window.of(t), s.tensor(t.inputs[0])
    full = (np.array(window.source) - 1) * window.strides + window.span
    extra = np.array(window.target) - full + 2 * np.array(window.before)
    # Rows that no input reaches still get the bias, so they come from output_padding and not from F.pad.
    grown = np.maximum(extra, 0)
    if (grown < np.maximum(window.strides, window.dilations)).all() and (full - 2 * np.array(window.before) > 0).all():
        y = convolve(s, t, x, padding=short(window.before, 0), output_padding=short(grown.tolist(), 0))
        return padded(y, 0 * extra, extra - grown)
    beyond = extra - window.before
    grown = np.maximum(beyond, 0)
    y = convolve(s, t, x, output_padding=short(grown.tolist(), 0))
    return padded(y, -np.array(window.before), beyond - grown)


def _pool(s: Namespace, t: Tensor, window: Window, x: str, **options: Any) -> str:
    kind = "Max" if t.op == "MaxPool" else "Avg"
    stride = None if window.strides == window.kernel else short(window.strides)
    layer = call(f"nn.{kind}Pool{len(window.kernel)}d", literal(short(window.kernel)), stride=stride, **options)
    return s.layer(t, layer, x)


def _even_padding(window: Window) -> dict[str, Any] | None:
    """PyTorch's options for the same windows, if it has any."""
    if (2 * np.array(window.before) <= window.kernel).all():
        for ceil_mode in (False, True):
            if window.fits_even_padding(ceil_mode):
                return {"padding": short(window.before, 0), "ceil_mode": ceil_mode or None}
    return None


def _max_pool(s: Namespace, t: Tensor) -> str:
    window, x = Window.of(t), s.tensor(t.inputs[0])
    options = _even_padding(window)
    if options is None:
        x, options = padded(x, window.before, window.overhang, value=-math.inf), {}
    return _pool(s, t, window, x, **options, dilation=short(window.dilations, 1))


def _average_pool(s: Namespace, t: Tensor) -> str:
    window, x = Window.of(t), s.tensor(t.inputs[0])
    include_pad, dilated = bool(t.attrs.get("count_include_pad", 0)), max(window.dilations) > 1
    counts, options = window.counts(include_pad), _even_padding(window)
    even = Window(**vars(window) | {"after": window.before})
    if options is not None and not dilated and (even.counts(include_pad) == counts).all():
        return _pool(
            s, t, window, x, **options, count_include_pad=None if include_pad or not any(window.before) else False
        )
    x, taps, channels = padded(x, window.before, window.overhang), math.prod(window.kernel), t.shape[1]
    if dilated:
        box = s.buffer(f"{s.names[t]}_window", np.full((channels, 1, *window.kernel), 1 / taps, FLOAT))
        geometry = {"stride": window.strides, "dilation": window.dilations, "groups": channels}
        y = call(f"F.conv{len(window.kernel)}d", x, box, **geometry)
    else:
        y = _pool(s, t, window, x)
    return y if (counts == taps).all() else f"{y} * {s.buffer(f'{s.names[t]}_edges', (taps / counts).astype(FLOAT))}"


def _global_pool(s: Namespace, t: Tensor) -> str:
    kind = "Max" if t.op == "GlobalMaxPool" else "Avg"
    return s.layer(t, f"nn.Adaptive{kind}Pool{len(t.shape) - 2}d(1)", s.tensor(t.inputs[0]))


def _linear(s: Namespace, t: Tensor) -> str:
    sizes = map(literal, t.inputs[1].shape[::-1])
    return s.layer(t, call("nn.Linear", *sizes, bias=None if len(t.inputs) > 2 else False), s.tensor(t.inputs[0]))


def _epsilon(t: Tensor) -> float | None:
    epsilon = t.attrs.get("epsilon", _EPSILON)
    return None if np.float32(epsilon) == _EPSILON else epsilon


def _batch_norm(s: Namespace, t: Tensor) -> str:
    layer = call(f"nn.BatchNorm{max(len(t.shape) - 2, 1)}d", literal(t.shape[1]), eps=_epsilon(t))
    return s.layer(t, layer, s.tensor(t.inputs[0]), num_batches_tracked=np.zeros((), np.int64))


def _instance_norm(s: Namespace, t: Tensor) -> str:
    layer = call(f"nn.InstanceNorm{len(t.shape) - 2}d", literal(t.shape[1]), eps=_epsilon(t), affine=True)
    return s.layer(t, layer, s.tensor(t.inputs[0]))


def _layer_norm(s: Namespace, t: Tensor) -> str:
    shape = t.shape[t.attrs["axis"] :]
    layer = call("nn.LayerNorm", literal(shape if len(shape) > 1 else shape[0]), eps=_epsilon(t))
    return s.layer(t, layer, s.tensor(t.inputs[0]))


def _local_response_norm(s: Namespace, t: Tensor) -> str:
    options = {"alpha": t.attrs["alpha"], "beta": t.attrs["beta"], "k": t.attrs["bias"]}
    return s.layer(t, call("nn.LocalResponseNorm", literal(t.attrs["size"]), **options), s.tensor(t.inputs[0]))


def _prelu(s: Namespace, t: Tensor) -> str:
    slopes = t.inputs[1].value.reshape(-1)
    return s.layer(t, f"nn.PReLU({len(slopes)})", s.tensor(t.inputs[0]), weight=slopes)


def _gather(s: Namespace, t: Tensor) -> str:
    data, indices = t.inputs
    if is_embedding(t):
        index = s.operand(indices) if indices.dtype in (np.int32, np.int64) else f"{s.operand(indices)}.long()"
        return s.layer(t, call("nn.Embedding", *map(literal, data.shape)), index)
    source = s.tensor(data) if is_constant(data) else s.operand(data)
    return f"{source}[{':, ' * (t.attrs.get('axis', 0) % len(data.shape))}{s.value(indices)}]"


def _resize(s: Namespace, t: Tensor) -> str:
    x, mode = t.inputs[0], t.attrs.get("mode", "nearest")
    transform = t.attrs.get("coordinate_transformation_mode", "half_pixel")
    scales = np.divide(t.shape[2:], x.shape[2:])
    whole = (scales == scales.round()).all()
    size = {"scale_factor": short(scales.astype(int).tolist())} if whole else {"size": t.shape[2:]}
    weights = [_resampling(t, axis) for axis in range(2, len(t.shape))]
    repeats = all((w.argmax(0) == np.arange(w.shape[1]) * len(w) // w.shape[1]).all() for w in weights)
    if mode == "nearest" and whole and repeats:
        return s.layer(t, call("nn.Upsample", **size), s.tensor(x))
    if mode == "linear" and transform in ("half_pixel", "align_corners"):
        name, corners = ("linear", "bilinear", "trilinear")[len(scales) - 1], transform == "align_corners" or None
        return s.layer(t, call("nn.Upsample", **size, mode=name, align_corners=corners), s.tensor(x))
    text = s.operand(x)
    for axis, matrix in enumerate(weights, 2):
        name = f"{s.names[t]}_axis{axis}"
        if mode == "nearest":
            text = f"{text}.index_select({axis}, {s.buffer(name, matrix.argmax(0))})"
        else:
            text = f"({text}.movedim({axis}, -1) @ {s.buffer(name, matrix)}).movedim(-1, {axis})"
    return text


def _resampling(t: Tensor, axis: int) -> np.ndarray:
    """The matrix that resizes one axis, taken from onnxruntime, since PyTorch lacks most of ONNX's conventions."""
    source, target = t.inputs[0].shape[axis], t.shape[axis]
    line = Tensor("Input", (), (1, 1, 1, source))
    resized = Tensor("Resize", (line,), (1, 1, 1, target), t.attrs)
    return evaluate(Graph((line,), (resized,)), [np.eye(source)])[0].reshape(source, target)


LAYERS: dict[str, Lowering] = {
    "AveragePool": _average_pool,
    "BatchNormalization": _batch_norm,
    "ChannelShuffle": lambda s, t: s.layer(
        t, call("nn.ChannelShuffle", literal(t.attrs["groups"])), s.tensor(t.inputs[0])
    ),
    "Conv": _conv,
    "ConvTranspose": _conv_transpose,
    "Gather": _gather,
    "GlobalAveragePool": _global_pool,
    "GlobalMaxPool": _global_pool,
    "InstanceNormalization": _instance_norm,
    "LRN": _local_response_norm,
    "LayerNormalization": _layer_norm,
    "Linear": _linear,
    "MaxPool": _max_pool,
    "PRelu": _prelu,
    "Resize": _resize,
}
