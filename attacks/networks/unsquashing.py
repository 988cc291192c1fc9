"""Outputs as they were ahead of any monotonic last layers.

Such a layer changes no answer, but where it saturates its gradient is zero, and that would pass for robustness.
"""

from __future__ import annotations

from dataclasses import replace

import numpy as np
import torch

from btdsec.attacks.networks.ends import REARRANGEMENTS, is_written_out_softmax
from btdsec.attacks.networks.unrounding import unrounded
from btdsec.graph.ir import Graph, Tensor, elementwise, in_order
from btdsec.graph.ops import ELEMENTWISE, is_constant, scalar, variables
from btdsec.graph.pytorch import lower

LONGEST_CURVE = 24  # operators
_MAGNITUDES = np.geomspace(1e-3, 60, 200)
GRID = np.concatenate([-_MAGNITUDES[::-1], _MAGNITUDES])[None].astype(np.float32)


def unsquashed(tensor: Tensor) -> Tensor:
    """A tensor of the same shape, each of whose elements rises with the same element of `tensor`."""
    if (real := unrounded(tensor)) is not tensor:
        return unsquashed(real)
    if tensor.op in REARRANGEMENTS:
        sources = tuple(map(unsquashed, tensor.inputs))
        return tensor if sources == tensor.inputs else replace(tensor, inputs=sources, dtype=sources[0].dtype)
    if tensor.op in ("Softmax", "LogSoftmax") or is_written_out_softmax(tensor) or _is_normalised(tensor):
        return unsquashed(tensor.inputs[0])
    for source in reversed(_curve_inputs(tensor)):
        if direction := _direction(source, tensor):
            inner = unsquashed(source)
            if inner is source:
                inner, direction = _past_scaling(source, tensor, direction)
            return inner if direction > 0 else elementwise("Neg", inner)
    return tensor


def stretched(values: np.ndarray, clean: np.ndarray) -> np.ndarray:
    """For an attacker with no graph: the inverse of a sigmoid or of tanh, if the `clean` output lies in its range.

    It rises everywhere, so a wrong guess changes no answer.
    """
    values = values.astype(np.float64)
    if np.abs(clean).max() > 1:
        return values.astype(np.float32)
    share = values if clean.min() >= 0 else (values + 1) / 2
    inside = share.clip(1e-45, 1 - 1e-9)
    return (np.log(inside) - np.log1p(-inside) + share - inside).astype(np.float32)


def _is_normalised(tensor: Tensor) -> bool:
    """Whether all elements are divided by one length or one positive sum, or have one number taken from them."""
    if tensor.op not in ("Div", "Sub") or tensor.inputs[0].shape != tensor.shape:
        return False
    values, total = tensor.inputs
    if is_constant(values) or is_constant(total) or max(total.shape) > 1 or max(tensor.shape) == 1:
        return False
    while total.op in ("Reshape", "Clip", "Max", "Add") and len(variables(total)) == 1:  # a guard against zero
        (total,) = variables(total)
    positive = total.op == "Sqrt" or values.op in ("Exp", "Sigmoid", "Relu", "Softplus")
    return tensor.op == "Sub" or positive


def _curve_inputs(tensor: Tensor) -> list[Tensor]:
    """The tensors of which `tensor` is one function, the same for every element. The nearest comes first."""
    rank = {each: index for index, each in enumerate(in_order([tensor]))}
    frontier, found = {tensor}, []
    for _ in range(LONGEST_CURVE):
        last = max(frontier, key=rank.__getitem__)
        uniform = all(scalar(s) is not None if is_constant(s) else s.shape == last.shape for s in last.inputs)
        if last.op not in ELEMENTWISE or not uniform or not variables(last):
            break
        frontier = (frontier - {last}) | set(variables(last))
        if len(frontier) == 1:
            found += [each for each in frontier if each.dtype.kind == "f"]
    return found


def _direction(source: Tensor, tensor: Tensor) -> int:
    """1 if `tensor` never falls as `source` rises, -1 if it never rises, and otherwise 0."""
    copies = {source: Tensor("Input", (), GRID.shape)}
    for each in in_order([tensor], [source]):
        inputs = tuple(copies[s] for s in each.inputs)
        copies[each] = each if is_constant(each) else replace(each, inputs=inputs, shape=GRID.shape)
    curve = lower(Graph((copies[source],), (copies[tensor],))).module()(torch.from_numpy(GRID))
    values = curve.double().numpy().ravel()
    values = values[np.isfinite(values)]
    steps = np.diff(values)
    steps = steps[np.abs(steps) > 1e-6 * np.abs(values[1:])]  # smaller ones are rounding
    return int((steps > 0).any()) - int((steps < 0).any())


def _past_scaling(source: Tensor, tensor: Tensor, direction: int) -> tuple[Tensor, int]:
    """A gain or an offset ahead of the curve saturates nothing, and gives the logits their size, so it stays."""
    for later in reversed([tensor, *_curve_inputs(tensor)]):
        if later.op in ("Mul", "Add") and variables(later) == [source]:
            source, direction = later, direction * _direction(source, later)
    return source, direction
