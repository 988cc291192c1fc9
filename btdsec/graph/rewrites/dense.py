"""Products with a constant matrix become Linear layers, which take their input in its natural order."""

from __future__ import annotations

import math

import numpy as np

from btdsec.graph.ir import Tensor, reshape, reshaped_constant, transposed_constant
from btdsec.graph.ops import is_constant
from btdsec.graph.rewrites.engine import Usage, with_inputs
from btdsec.graph.rewrites.movement import chain_of


def name_linear(t: Tensor, usage: Usage) -> Tensor | None:
    if t.op != "MatMul" or not is_constant(t.inputs[1]):
        return None
    x, matrix = t.inputs
    if len(matrix.shape) < 2 or math.prod(matrix.shape[:-2]) > 1:
        return None
    weight = transposed_constant(reshaped_constant(matrix, matrix.shape[-2:]))
    if math.prod(x.shape[:-1]) == 1:
        x = reshape(x, (1, x.shape[-1]))
    return reshape(Tensor("Linear", (x, weight), (*x.shape[:-1], weight.shape[0])), t.shape)


def absorb_order(t: Tensor, usage: Usage) -> Tensor | None:
    """w @ flatten(transpose(x)) = w' @ flatten(x), where w' has the columns of w in the order of x."""
    chain = chain_of(t.inputs[0]) if t.op == "Linear" and len(t.shape) == 2 else []
    if not any(move.op == "Transpose" for move in chain):
        return None
    _, weight, *bias = t.inputs
    columns = weight
    for move in reversed(chain):
        columns = reshaped_constant(columns, (-1, *move.shape[1:]))
        if move.op == "Transpose":
            columns = transposed_constant(columns, tuple(np.argsort(move.attrs["perm"]).tolist()))
    flat = reshape(chain[0].inputs[0], t.inputs[0].shape)
    return with_inputs(t, flat, reshaped_constant(columns, weight.shape), *bias)


RULES = (name_linear, absorb_order)
