"""Embedding: a load from a constant table, at an address that is linear in one element of a tensor."""

from __future__ import annotations

import numpy as np

from btdsec.graph.ir import Tensor, constant
from btdsec.graph.stored import Stored, WeightAddresses
from btdsec.raising.operators.integers import tabulated
from btdsec.raising.operators.views import INDEX, arranged, view_of
from btdsec.raising.sampling.sampled_tensor import Mismatch, Sampled, require
from btdsec.raising.sampling.scope import Scope
from btdsec.tracer.summary.formulas.formula import Term
from btdsec.tracer.symbolic.arithmetic import FLOAT_SIZE

TOKENS = np.arange(3)


def embedding(sampled: Sampled[Term], scope: Scope) -> Tensor:
    region = scope.region(sampled.values[0].anchor)

    def locate(term: Term) -> tuple[int, int, int]:
        element, addresses = tabulated(term.args[0], scope, TOKENS)
        first, second, third = (addresses & scope.constants.mask).tolist()
        require(third - second == second - first > 0, "it computes an index in an unknown way")
        return element, first, second - first

    places = sampled.map(locate)
    tokens = view_of(region.placed.tensor, places.map(lambda place: place[0]))
    token_axes = [axis for axis, length in enumerate(tokens.shape[1:]) if length > 1]
    own = [axis for axis in range(len(sampled.shape)) if axis not in token_axes]
    columns, stride = np.array(places.map(lambda place: place[1]).everywhere(own)), places.values[0][2]
    segment = scope.constants.segment(int(columns.min()))
    if segment is None:
        raise Mismatch("it looks values up in a tensor that is not constant")
    rows = (segment.end - FLOAT_SIZE - int(columns.max())) // stride + 1
    table = segment.data[int(columns.min()) - segment.address :]
    floats = table[: len(table) // FLOAT_SIZE * FLOAT_SIZE].view(np.float32)
    matrix = floats[np.arange(rows)[:, None] * (stride // FLOAT_SIZE) + (columns - columns.min()) // FLOAT_SIZE]
    indices = arranged(tokens, range(len(token_axes)), tuple(sampled.shape[axis] for axis in token_axes))
    if indices.dtype != INDEX:
        indices = Tensor("Cast", (indices,), indices.shape, {}, INDEX)
    stored = Stored(WeightAddresses(columns[0] + np.arange(rows) * stride, columns[None] - columns[0]))
    looked_up = Tensor(
        "Gather", (constant(matrix, stored=(stored,)), indices), (*indices.shape, len(columns)), {"axis": 0}
    )
    return arranged(looked_up, [*token_axes, *own], sampled.shape)
