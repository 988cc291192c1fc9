"""The outputs of a quantised network, as real numbers and ahead of their last rounding.

Coarse outputs tie and saturate, and a loss that is taken from them would make that look like robustness.
"""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import numpy as np

from btdsec.attacks.encoding import PLAIN, Unit
from btdsec.graph.ir import FLOAT, Graph, Tensor, constant, elementwise, in_order
from btdsec.graph.levels import bounds, fits, gain
from btdsec.graph.ops import MOVES, QUANTISED, scalar, with_constant


def units(graph: Graph) -> tuple[Unit, ...]:
    """What each output's levels stand for, as far as the code shows. Empty if no output needs converting."""
    found = tuple(_unit(output) if output.dtype.kind in "iu" else PLAIN for output in graph.outputs)
    return found if set(found) != {PLAIN} else ()


def _unit(t: Tensor) -> Unit:
    while t.op in MOVES or t.op in ("Cast", "Slice", "MaxPool", "GlobalMaxPool"):
        t = t.inputs[0]
    if t.op == "Lookup":  # the middle of its range parts the two answers of a sigmoid or a tanh
        return 1.0, 128.0 * bool(t.inputs[1].value.max() > 127)
    if t.op not in ("Rescale", "Quantize"):
        return PLAIN
    # The factor on an integer sum holds the scales of the layer's input and weight too, and they cannot be told apart.
    is_real = t.op == "Quantize" and t.inputs[0].op not in QUANTISED and bounds(t.inputs[0]) is None
    factor = (scalar(t.inputs[1]) or 1.0) if is_real else 1.0
    return abs(factor if t.attrs.get("divide") else 1 / factor), float(t.attrs.get("zero_point", 0))


def as_real(output: Tensor, unit: Unit) -> Tensor:
    """An integer output as what its levels stand for, with a gradient. Any other stays as it is."""
    levels = _as_floats(output)
    return levels if unit == PLAIN else elementwise("Dequantize", levels, constant(unit[0]), zero_point=int(unit[1]))


def _as_floats(t: Tensor) -> Tensor:
    if t.dtype.kind not in "iu":
        return t
    if t.op in MOVES or t.op in ("Slice", "Concat"):
        return replace(t, inputs=tuple(map(_as_floats, t.inputs)), dtype=FLOAT)
    is_stored = t.op == "Cast" and t.inputs[0].dtype == FLOAT and fits(t.inputs[0], t.dtype)
    return t.inputs[0] if is_stored else elementwise("Cast", t, dtype=FLOAT)


def unrounded(t: Tensor) -> Tensor:
    """A rounding's argument, in the same units and with no clamp. A monotonic table gives way to its index."""
    if found := with_constant(t, "Mul") or with_constant(t, "Add"):
        source = unrounded(found[0])
        return t if source is found[0] else replace(t, inputs=(source, t.inputs[1]))
    if t.op not in ("Quantize", "Dequantize", "Rescale", "Lookup"):
        return t
    x, zero = t.inputs[0], t.attrs.get("zero_point", 0)
    x = x if x.dtype == FLOAT else elementwise("Cast", x, dtype=FLOAT)
    if t.op == "Quantize":
        return _scaled(x, 1 / t.inputs[1].value if t.attrs.get("divide") else t.inputs[1].value, zero)
    if t.op == "Rescale":
        return _scaled(_scaled(x, 1, t.inputs[1].value), gain(t), zero)
    if t.op == "Lookup":
        steps = np.diff(t.inputs[1].value)
        return x if (steps >= 0).all() else _scaled(x, -1) if (steps <= 0).all() else t
    return _scaled(_scaled(x, 1, -zero), *(each.value for each in t.inputs[1:]))


def _scaled(x: Tensor, scale: Any, shift: Any = 0) -> Tensor:
    x = elementwise("Mul", x, constant(scale)) if np.any(scale != 1) else x
    return elementwise("Add", x, constant(shift)) if np.any(shift) else x


def takes_levels(graph: Graph) -> bool:
    """Whether an integer input is only ever converted to floats, so that floats may be given in its place."""
    moved = set(graph.inputs)
    for tensor in in_order(graph.outputs):
        if moved.intersection(tensor.inputs) and not (tensor.op == "Cast" and tensor.dtype.kind == "f"):
            if tensor.op not in MOVES and tensor.op not in ("Slice", "Pad", "Concat", "MaxPool"):
                return False
            moved.add(tensor)
    return True
