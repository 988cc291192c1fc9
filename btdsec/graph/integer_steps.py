"""The standard ONNX nodes that compute one quantised operator, bit for bit, under any optimisation.

There is no QuantizeLinear or DequantizeLinear, as onnxruntime fuses those into kernels that saturate in 16 bits. So do
its products of a signed and an unsigned operand, and so both operands here are unsigned.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import onnx
from onnx import helper

from btdsec.graph.ir import FLOAT, Tensor
from btdsec.graph.onnx_file import element_type
from btdsec.graph.ops import scalar

_WINDOW = ("strides", "pads", "dilations", "group")


class Steps:
    """The nodes from `inputs` to `output`, and the small constants that they need besides."""

    def __init__(self, tensor: Tensor, name: str, inputs: Sequence[str], output: str) -> None:
        self.name, self.nodes, self.arguments = name, list[onnx.NodeProto](), dict[str, np.ndarray]()
        STEPS[tensor.op](self, tensor, *inputs)
        self.nodes[-1].output[0], self.nodes[-1].name = output, name

    def __call__(self, op: str, *inputs: str, **attrs: Any) -> str:
        name = f"{self.name}.step{len(self.nodes) + 1}"
        self.nodes.append(helper.make_node(op, inputs, [name], name, **attrs))
        return name

    def number(self, role: str, value: Any, dtype: Any) -> str:
        self.arguments[f"{self.name}.{role}"] = np.array(value, dtype)
        return f"{self.name}.{role}"

    def cast(self, x: str, dtype: Any) -> str:
        return self("Cast", x, to=element_type(np.dtype(dtype)))

    def plus(self, x: str, role: str, value: float, dtype: Any = FLOAT) -> str:
        return self("Add", x, self.number(role, value, dtype)) if value else x


def _product(s: Steps, t: Tensor, x: str, weight: str, bias: str | None = None) -> None:
    zero, weight_zero, is_conv = t.attrs.get("zero_point", 0), t.attrs.get("weight_zero_point", 0), t.op == "QuantConv"
    window = {key: np.asarray(t.attrs[key]).tolist() for key in _WINDOW if key in t.attrs}
    window |= {"kernel_shape": t.inputs[1].shape[2:]} if is_conv else {}
    weight = weight if is_conv else s("Transpose", weight, perm=[1, 0])
    if (lowest := t.attrs.get("lowest")) is None:
        weight = s.plus(s.cast(weight, FLOAT), "weight_offset", -weight_zero)
        sums = s("Conv" if is_conv else "MatMul", s.plus(x, "offset", -zero), weight, **window)
        bias = bias and s.cast(bias, FLOAT)
    else:
        x = s.cast(s.plus(x, "offset", -lowest), np.uint8)
        weight = s.cast(s.plus(s.cast(weight, np.int32), "weight_offset", 128, np.int32), np.uint8)
        zeros = s.number("zero_point", zero - lowest, np.uint8), s.number("weight_zero", weight_zero + 128, np.uint8)
        sums = s("ConvInteger" if is_conv else "MatMulInteger", x, weight, *zeros, **window)
    if bias and is_conv:
        bias = s("Unsqueeze", bias, s.number("axes", range(1, len(t.shape) - 1), np.int64))
    s.cast(s("Add", sums, bias) if bias else sums, t.dtype)


def _floored(s: Steps, a: str, divisor: str) -> str:
    """ONNX's Div truncates, and its BitShift takes no sign."""
    return s("Div", s("Sub", a, s("Mod", a, divisor)), divisor)


def _ties_up(s: Steps, a: str, divisor: str) -> str:
    return _floored(s, s("Add", a, s("Div", divisor, s.number("two", 2, np.int64))), divisor)


def _ties_away(s: Steps, a: str, divisor: str) -> str:
    """round(q) = trunc(2 q) - trunc(q)."""
    return s("Sub", s("Div", s("Add", a, a), divisor), s("Div", a, divisor))


def _rescale(s: Steps, t: Tensor, x: str, bias: str, multiplier: str, shift: str) -> None:
    a, scheme = s.cast(s("Round", x), np.int64), t.attrs["scheme"]
    a = a if scalar(t.inputs[1]) == 0 else s("Add", a, bias)
    if scheme in ("divide", "truncate"):
        y = _ties_away(s, a, multiplier) if scheme == "divide" else s("Div", a, multiplier)
    else:
        a = a if scalar(t.inputs[2]) == 1 else s("Mul", a, multiplier)
        if scheme in ("double", "double_up"):
            a = _floored(s, s.plus(a, "half", 2**30, np.int64), s.number("unit", 2**31, np.int64))
        power = s("BitShift", s.number("one", 1, np.uint64), s.cast(shift, np.uint64), direction="LEFT")
        y = {"double": _ties_away, "floor": _floored}.get(scheme, _ties_up)(s, a, s.cast(power, np.int64))
    _clamped(s, t, s.plus(s.cast(y, t.dtype), "zero_point", t.attrs.get("zero_point", 0), t.dtype))


def _clamped(s: Steps, t: Tensor, x: str) -> None:
    if "min" in t.attrs or "max" in t.attrs:
        s("Clip", x, *(s.number(end, t.attrs[end], t.dtype) if end in t.attrs else "" for end in ("min", "max")))


def _rounded(s: Steps, x: str, rounding: str) -> str:
    if rounding == "even":
        return s("Round", x)
    size = s("Abs", x) if rounding in ("away", "truncate") else x
    whole = s("Floor", s.plus(size, "half", 0.5 * (rounding in ("away", "up"))))
    return whole if size is x else s("Mul", whole, s("Sign", x))


def _quantize(s: Steps, t: Tensor, x: str, scale: str) -> None:
    zero, first = t.attrs.get("zero_point", 0), t.attrs.get("zero_first", 0)
    x = s("Div" if t.attrs.get("divide") else "Mul", x, scale)
    x = _rounded(s, s.plus(x, "zero_point", zero * first), t.attrs["rounding"])
    _clamped(s, t, s.plus(x, "zero_point", zero * (not first)))


def _dequantize(s: Steps, t: Tensor, x: str, scale: str, bias: str | None = None) -> None:
    y = s("Mul", s.plus(x, "offset", -t.attrs.get("zero_point", 0)), scale)
    if bias:
        s("Add", y, bias)


def _lookup(s: Steps, t: Tensor, x: str, table: str) -> None:
    ends = s.number("first", 0, FLOAT), s.number("last", t.inputs[1].shape[0] - 1, FLOAT)
    index = s.cast(s("Clip", s.plus(x, "offset", -t.attrs["first"]), *ends), np.int64)
    s.cast(s("Gather", table, index), t.dtype)


STEPS: dict[str, Callable[..., None]] = {
    "Dequantize": _dequantize,
    "Lookup": _lookup,
    "QuantConv": _product,
    "QuantLinear": _product,
    "Quantize": _quantize,
    "Rescale": _rescale,
}
