"""Operators that PyTorch users write as functions, methods and infix arithmetic. None works in place."""

from __future__ import annotations

import ast

import numpy as np

from btdsec.graph.ir import Tensor
from btdsec.graph.ops import is_constant, scalar, variables
from btdsec.graph.pytorch.layers import padded
from btdsec.graph.pytorch.scope import Lowering, Namespace, call, literal, torch_dtype

_INFIX = {"Sub": "-", "Mul": "*", "MatMul": "@", "And": "&", "Or": "|"}
_COMPARISONS = {"Less": "<", "LessOrEqual": "<=", "Equal": "=="}
_TORCH = ("Abs", "Ceil", "Cos", "Erf", "Exp", "Floor", "Log", "Round", "Sigmoid", "Sign", "Sin", "Sqrt", "Tanh")
_FUNCTIONAL = ("HardSigmoid", "HardSwish", "Mish", "Relu", "Silu", "Softplus")
_REDUCTIONS = {"ReduceSum": "sum", "ReduceMean": "mean", "ReduceMax": "amax", "ReduceMin": "amin"}
_PAD_MODES = {"edge": "replicate", "reflect": "reflect", "wrap": "circular"}


def _unary(function: str) -> Lowering:
    return lambda s, t: call(function, s.tensor(t.inputs[0]))


def _infix(symbol: str) -> Lowering:
    products, sums = (ast.Mult, ast.Div, ast.MatMult), (ast.Add, ast.Sub)
    left = (*products, *sums) if symbol in ("+", "-") else products if symbol in ("*", "/", "@") else ()
    right = products if symbol in ("+", "-") else ()
    return lambda s, t: f"{s.operand(t.inputs[0], left)} {symbol} {s.operand(t.inputs[1], right)}"


def _add(s: Namespace, t: Tensor) -> str:
    text = _infix("+")(s, t)
    return " - ".join(text.rsplit(" + -", 1)) if not t.inputs[1].shape and (scalar(t.inputs[1]) or 0) < 0 else text


def _divide(s: Namespace, t: Tensor) -> str:
    if t.dtype.kind == "f":
        return _infix("/")(s, t)
    return call("torch.div", *map(s.tensor, t.inputs), rounding_mode="trunc")


def _power(s: Namespace, t: Tensor) -> str:
    return call("torch.pow", *map(s.value, t.inputs))


def _extremum(s: Namespace, t: Tensor) -> str:
    bound = scalar(t.inputs[1])
    if bound is not None:
        return call("torch.clamp", s.tensor(t.inputs[0]), **{"min" if t.op == "Max" else "max": bound})
    return call("torch.maximum" if t.op == "Max" else "torch.minimum", *map(s.tensor, t.inputs))


def _clip(s: Namespace, t: Tensor) -> str:
    x, bounds = s.tensor(t.inputs[0]), (t.attrs["min"], t.attrs["max"])
    return call("F.relu6", x) if bounds == (0, 6) else call("torch.clamp", x, *map(literal, bounds))


def _gelu(s: Namespace, t: Tensor) -> str:
    return call("F.gelu", s.tensor(t.inputs[0]), approximate="tanh" if t.attrs.get("approximate") == "tanh" else None)


def _elu(s: Namespace, t: Tensor) -> str:
    return call("F.elu", s.tensor(t.inputs[0]), alpha=None if t.attrs["alpha"] == 1 else t.attrs["alpha"])


def _reduce(s: Namespace, t: Tensor) -> str:
    axes, method = tuple(t.attrs["axes"]), f"{s.operand(t.inputs[0])}.{_REDUCTIONS[t.op]}"
    return call(method, dim=axes if len(axes) > 1 else axes[0], keepdim=bool(t.attrs.get("keepdims", 1)) or None)


def _reshape(s: Namespace, t: Tensor) -> str:
    if len(t.shape) == 2 and len(t.inputs[0].shape) > 2:
        return call("torch.flatten", s.tensor(t.inputs[0]), "1")
    return call(f"{s.operand(t.inputs[0])}.reshape", "-1", *map(literal, t.shape[1:]))


def _transpose(s: Namespace, t: Tensor) -> str:
    perm = t.attrs["perm"]
    moved = [axis for axis, source in enumerate(perm) if axis != source]
    method, axes = ("transpose", moved) if len(moved) == 2 else ("permute", perm)
    return call(f"{s.operand(t.inputs[0])}.{method}", *map(literal, axes))


def _concat(s: Namespace, t: Tensor) -> str:
    parts = [s.rows(part, like=variables(t)[0]) for part in t.inputs]
    return call("torch.cat", f"[{', '.join(parts)}]", dim=t.attrs["axis"])


def _slice(s: Namespace, t: Tensor) -> str:
    text, shape = s.operand(t.inputs[0]), t.inputs[0].shape
    index = [":"] * len(shape)
    for start, end, axis, step in zip(*(t.attrs[key] for key in ("starts", "ends", "axes", "steps")), strict=True):
        kept = range(shape[axis])[start:end:step]
        if step < 0:  # PyTorch has no negative steps
            text = f"{text}.flip({literal(axis)})"
            kept = range(shape[axis] - 1 - kept[0], shape[axis] - kept[-1], -step)
        stop = "" if kept[-1] + kept.step >= shape[axis] else kept[-1] + 1
        index[axis] = f"{kept.start or ''}:{stop}{f':{kept.step}' if kept.step > 1 else ''}"
    while index and index[-1] == ":":
        index.pop()
    return f"{text}[{', '.join(index)}]" if index else text


def _pad(s: Namespace, t: Tensor) -> str:
    (before, after), mode = np.reshape(t.attrs["pads"], (2, -1)), t.attrs.get("mode", "constant")
    first = int(np.argmax((before != 0) | (after != 0)))
    if mode == "constant":
        return padded(s.tensor(t.inputs[0]), before[first:], after[first:], value=t.attrs.get("value") or None)
    first = min(first, 2)
    return padded(s.tensor(t.inputs[0]), before[first:], after[first:], mode=_PAD_MODES[mode])


def _where(s: Namespace, t: Tensor) -> str:
    condition, *choices = t.inputs
    numbers = not all(map(is_constant, choices)) or t.dtype.kind == "f"
    return call("torch.where", s.tensor(condition), *map(s.value if numbers else s.tensor, choices))


FUNCTIONS: dict[str, Lowering] = {
    **{op: _infix(symbol) for op, symbol in (_INFIX | _COMPARISONS).items()},
    **{op: _unary(f"torch.{op.lower()}") for op in _TORCH},
    **{op: _unary(f"F.{op.lower()}") for op in _FUNCTIONAL},
    **dict.fromkeys(_REDUCTIONS, _reduce),
    "Add": _add,
    "Cast": lambda s, t: f"{s.operand(t.inputs[0])}.to({torch_dtype(t.dtype)})",
    "Clip": _clip,
    "Concat": _concat,
    "Div": _divide,
    "Elu": _elu,
    "Expand": lambda s, t: call(f"{s.operand(t.inputs[0])}.expand", "-1", *map(literal, t.shape[1:])),
    "Gelu": _gelu,
    "LeakyRelu": lambda s, t: call("F.leaky_relu", s.tensor(t.inputs[0]), literal(t.attrs["alpha"])),
    "LogSoftmax": lambda s, t: call("F.log_softmax", s.tensor(t.inputs[0]), dim=t.attrs["axis"]),
    "Max": _extremum,
    "Min": _extremum,
    "Neg": lambda s, t: f"-{s.operand(t.inputs[0])}",
    "Not": lambda s, t: f"~{s.operand(t.inputs[0])}",
    "Pad": _pad,
    "Pow": _power,
    "Reshape": _reshape,
    "Slice": _slice,
    "Softmax": lambda s, t: call("F.softmax", s.tensor(t.inputs[0]), dim=t.attrs["axis"]),
    "Transpose": _transpose,
    "Where": _where,
}
