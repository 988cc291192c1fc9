"""What a network's first layers show of the range of pixels that it takes."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from btdsec.graph.ir import Graph, Tensor, in_order
from btdsec.graph.ops import is_constant, variables

MOVES = ("Reshape", "Transpose", "Pad", "Cast", "Gather", "Slice", "Resize", "AveragePool", "Clip")
# A layer is trained to give values of about 1. Between what that takes for a white of 1 and of 255 lies this factor.
BETWEEN = 16.0


@dataclass(frozen=True)
class Expectation:
    white: int  # 1 or 255
    reason: str
    stated: bool  # by arithmetic on the input itself, and not only by the size of some weights

    def contradicts(self, width: float) -> bool:
        """Whether pixels that span `width` from black to white are on the wrong side."""
        return (width > BETWEEN) != (self.white == 255)


def expectation(graph: Graph) -> Expectation | None:
    """None unless the network normalises its input itself, by arithmetic or folded into its first weights."""
    order = in_order(graph.outputs)
    tensor, gain, offset = graph.inputs[0], 1.0, 0.0
    while True:
        users = [each for each in order if tensor in each.inputs]
        if not users or len(variables(users[0])) > 1:
            break
        if users[0].op == "Quantize":
            return _from_arithmetic(gain, offset) or _from_levels(users[0], gain)
        if (step := _affine(users[0])) is None:
            return _from_arithmetic(gain, offset) or _from_weights(users[0], gain)
        tensor, gain, offset = users[0], gain * step[0], offset * step[0] + step[1]
    return _from_arithmetic(gain, offset)


def _affine(tensor: Tensor) -> tuple[float, float] | None:
    """The gain and the offset of a layer that only scales, shifts or moves its input, averaged over channels."""
    if tensor.op in MOVES or tensor.op == "Concat":
        return 1, 0
    if tensor.op == "BatchNormalization":
        scale, shift, mean, variance = (each.value for each in tensor.inputs[1:])
        factor = scale / np.sqrt(variance + tensor.attrs.get("epsilon", 1e-5))
        return float(factor.mean()), float((shift - mean * factor).mean())
    if tensor.op not in ("Add", "Sub", "Mul", "Div") or is_constant(tensor.inputs[0]):
        return None
    value = float(tensor.inputs[1].value.mean())
    return {"Add": (1, value), "Sub": (1, -value), "Mul": (value, 0), "Div": (1 / (value or 1), 0)}[tensor.op]


def _from_arithmetic(gain: float, offset: float) -> Expectation | None:
    if gain <= 0:
        return None
    centre, formula = -offset / gain, f"the network begins with x * {gain:.3g} {'-+'[offset >= 0]} {abs(offset):.3g}"
    if BETWEEN < centre < 255 or (1 / 1024 < gain < 1 / BETWEEN / 2 and abs(centre) < 255):
        return Expectation(255, formula, True)
    if (0.05 < centre < 0.95 and gain > 1.5) or (abs(gain - 255) < 2 and centre >= 0):
        return Expectation(1, formula, True)
    return None


def _from_levels(quantize: Tensor, gain: float) -> Expectation | None:
    """A quantiser's range was fitted to the inputs that the network takes."""
    factor = float(np.abs(quantize.inputs[1].value).mean())
    step = (factor if quantize.attrs.get("divide") else 1 / factor) / abs(gain or 1)
    reason = f"the network rounds its input to steps of {step:.3g}"
    return Expectation(255, reason, True) if 0.25 < step < 4 else None


def _from_weights(layer: Tensor, gain: float) -> Expectation | None:
    """Weights that were divided by about 128 are small, both in themselves and beside their biases."""
    if layer.op not in ("Conv", "Linear") or not is_constant(layer.inputs[1]):
        return None
    weights = layer.inputs[1].value
    lengths = abs(gain) * np.linalg.norm(weights.reshape(len(weights), -1).astype(np.float32), axis=1)
    alive = lengths > 1e-2 * lengths.max()
    if not alive.any():
        return None
    length = float(np.median(lengths[alive]))
    bias = float(np.median(np.abs(layer.inputs[2].value.ravel()[alive]))) if len(layer.inputs) > 2 else 0
    if length < 1 / BETWEEN / 6 or (length < 1 / BETWEEN and bias > BETWEEN / 2 * length):
        return Expectation(255, f"the first layer's weights are small (a filter's length is {length:.2g})", False)
    return None
