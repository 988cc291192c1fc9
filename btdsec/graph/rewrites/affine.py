"""A constant factor or term after a layer goes into that layer's weight and bias."""

from __future__ import annotations

import numpy as np

from btdsec.graph.ir import Tensor, constant, elementwise
from btdsec.graph.names import parameters
from btdsec.graph.ops import along, per_channel, with_constant
from btdsec.graph.rewrites.arithmetic import merge_constants
from btdsec.graph.rewrites.engine import Usage, with_inputs

_LAYERS = ("Conv", "ConvTranspose", "Linear", "BatchNormalization", "InstanceNormalization", "LayerNormalization")


def _per_output(layer: Tensor, value: np.ndarray, usage: Usage) -> np.ndarray | None:
    """The constant in the shape of the layer's bias, if the layer can take it."""
    if layer.op not in _LAYERS or not parameters(layer) or not usage.is_private(layer):
        return None
    if layer.op in ("Linear", "LayerNormalization"):
        rank = len(layer.shape)
        return along(value, layer.shape, range(layer.attrs.get("axis", -1) % rank, rank))
    return per_channel(value, layer.shape)


def _scaled_weight(layer: Tensor, scale: np.ndarray) -> np.ndarray:
    weight = layer.inputs[1].value
    if layer.op == "ConvTranspose":  # its weight is [in, out / groups, ...]
        groups = layer.attrs.get("group", 1)
        scale = np.repeat(scale.reshape(groups, -1), len(weight) // groups, axis=0)
    return weight * scale.reshape(scale.shape + (1,) * (weight.ndim - scale.ndim))


def absorb_scale(t: Tensor, usage: Usage) -> Tensor | None:
    found = with_constant(t, "Mul")
    if not found or (scale := _per_output(*found, usage)) is None:
        return None
    layer = found[0]
    x, weight, *rest = layer.inputs
    bias = [constant(rest[0].value * scale)] if rest else []
    return with_inputs(layer, x, constant(_scaled_weight(layer, scale), stored=weight.stored), *bias, *rest[1:])


def _with_bias(x: Tensor, value: np.ndarray, usage: Usage, depth: int = 8) -> Tensor | None:
    """x + value, where x is a layer or a sum that holds one: (conv + residual) + b = (conv + b) + residual."""
    if (bias := _per_output(x, value, usage)) is not None:
        source, weight, *rest = x.inputs
        return with_inputs(x, source, weight, constant(rest[0].value + bias if rest else bias.copy()), *rest[1:])
    if x.op == "Add" and depth and usage.is_private(x):
        for index in sorted((0, 1), key=lambda index: len(x.inputs[index].inputs)):  # first a layer with no bias yet
            if x.inputs[index].shape == x.shape and (biased := _with_bias(x.inputs[index], value, usage, depth - 1)):
                return with_inputs(x, *x.inputs[:index], biased, *x.inputs[index + 1 :])
    return None


def absorb_bias(t: Tensor, usage: Usage) -> Tensor | None:
    found = with_constant(t, "Add")
    return _with_bias(*found, usage) if found else None


def absorb_inner_bias(t: Tensor, usage: Usage) -> Tensor | None:
    """conv + (residual + b) = (conv + b) + residual."""
    for x, other in (t.inputs, t.inputs[::-1]) if t.op == "Add" else ():
        found = with_constant(other, "Add")
        if found and x.shape == t.shape and usage.is_private(other) and (biased := _with_bias(x, found[1], usage)):
            return elementwise("Add", biased, found[0])
    return None


RULES = (absorb_scale, absorb_bias, absorb_inner_bias, merge_constants)
