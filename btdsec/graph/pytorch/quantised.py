"""Quantised operators as layers of model.py, which carries the definitions that it needs of them."""

from __future__ import annotations

import ast
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from btdsec.graph.ir import FLOAT, Tensor
from btdsec.graph.levels import fits
from btdsec.graph.names import parameters
from btdsec.graph.ops import MOVES, scalar
from btdsec.graph.pytorch.layers import convolve, padded, short
from btdsec.graph.pytorch.scope import Lowering, Namespace, call, literal, torch_dtype
from btdsec.graph.widening import is_unbounded
from btdsec.graph.windows import Window

_NEUTRAL = {"bias": 0, "multiplier": 1, "shift": 0, "gain": 1}


def definitions(members: list[str]) -> str:
    """The text of what the lines use from integer_layers.py, and of what that uses."""
    text = Path(__file__).with_name("integer_layers.py").read_text()
    wanted, parts = _names(ast.parse("\n".join(members))), []
    for node in reversed(ast.parse(text).body):
        name = node.targets[0] if isinstance(node, ast.Assign) else node
        if getattr(name, "id", getattr(name, "name", None)) in wanted:
            wanted |= _names(node)
            parts.append(f"{ast.get_source_segment(text, node)}\n\n\n")
    return "".join(reversed(parts))


def _names(tree: ast.AST) -> set[str]:
    return {node.id for node in ast.walk(tree) if isinstance(node, ast.Name)}


def as_levels(output: Tensor) -> Tensor:
    """The output without its last Cast to integers, which changes no value and has no gradient."""
    if output.op in MOVES or output.op in ("Slice", "Concat"):
        sources = tuple(map(as_levels, output.inputs))
        changed = all(new is not old for new, old in zip(sources, output.inputs, strict=True))
        return replace(output, inputs=sources, dtype=sources[0].dtype) if changed else output
    is_cast = output.op == "Cast" and output.inputs[0].dtype == FLOAT
    return output.inputs[0] if is_cast and fits(output.inputs[0], output.dtype) else output


def _typed(s: Namespace, t: Tensor, text: str) -> str:
    """A layer that may compute in float64 gives what is exact, which its user may not take."""
    if not is_unbounded(t) or s.users[t] <= {"Rescale", "Quantize", "Dequantize"}:
        return text
    return f"{text}.float()" if t.dtype == FLOAT else text if t.op == "Rescale" else f"{text}.double()"


def _operands(t: Tensor) -> dict[str, Any]:
    zeros = {key: t.attrs.get(key) or None for key in ("zero_point", "weight_zero_point")}
    return zeros | {"real_input": "lowest" not in t.attrs or None}


def _conv(s: Namespace, t: Tensor) -> str:
    window, x = Window.of(t), s.tensor(t.inputs[0])
    if window.fits_even_padding(ceil_mode=False):
        return _typed(s, t, convolve(s, t, x, padding=short(window.before, 0), **_operands(t)))
    x = padded(x, window.before, window.after, value=t.attrs.get("zero_point") or None)
    return _typed(s, t, convolve(s, t, x, **_operands(t)))


def _linear(s: Namespace, t: Tensor) -> str:
    sizes = map(literal, t.inputs[1].shape[::-1])
    layer = call("QuantLinear", *sizes, bias=None if len(t.inputs) > 2 else False, **_operands(t))
    return _typed(s, t, s.layer(t, layer, s.tensor(t.inputs[0])))


def _layer(s: Namespace, t: Tensor, constants: dict[str, Tensor], *first: str, **options: Any) -> str:
    """A single number stands in the text, and an array in model.safetensors."""
    name, arguments = s.names[t], list(first)
    for role, source in constants.items():
        if role == "table" or (number := scalar(source)) is None:
            s.weights[f"{name}.{role}"] = source.value
            dtype = [] if source.dtype == FLOAT else [f"dtype={torch_dtype(source.dtype)}"]
            arguments.append(f"{role}={call('stored', *map(literal, source.shape), *dtype)}")
        elif number != _NEUTRAL.get(role, np.nan):
            arguments.append(f"{role}={literal(number)}")
    s.members.append(f"self.{name} = {call(t.op, *arguments, **options)}")
    return f"self.{name}({s.tensor(t.inputs[0])})"


def _levels(t: Tensor) -> dict[str, Any]:
    return {"zero_point": t.attrs.get("zero_point"), "low": t.attrs.get("min"), "high": t.attrs.get("max")}


def _quantize(s: Namespace, t: Tensor) -> str:
    rounding, zero_first = t.attrs["rounding"], bool(t.attrs.get("zero_first")) or None
    options = {"rounding": None if rounding == "even" else rounding, "zero_first": zero_first}
    return _layer(s, t, {"scale" if t.attrs.get("divide") else "gain": t.inputs[1]}, **_levels(t), **options)


QUANTISED_LAYERS: dict[str, Lowering] = {
    "Dequantize": lambda s, t: _layer(s, t, parameters(t), zero_point=t.attrs.get("zero_point")),
    "Lookup": lambda s, t: _layer(s, t, parameters(t), first=t.attrs["first"]),
    "QuantConv": _conv,
    "QuantLinear": _linear,
    "Quantize": _quantize,
    "Rescale": lambda s, t: _typed(s, t, _layer(s, t, parameters(t), literal(t.attrs["scheme"]), **_levels(t))),
}
