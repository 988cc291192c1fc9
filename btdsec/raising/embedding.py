"""Embedding: a load from a constant table, at an address that is linear in one element of a tensor."""

from __future__ import annotations

import numpy as np

from btdsec.graph.ir import Tensor, constant
from btdsec.raising.field import Field, Mismatch, require
from btdsec.raising.scope import Region, Scope
from btdsec.raising.views import INDEX, arranged, view_of
from btdsec.tracer.summary.arithmetic import OPERATIONS, compute, to_bits, to_float
from btdsec.tracer.summary.formula import Formula, Term

TOKENS = np.arange(3)


def _bits(formula: Formula, region: Region, read: set[int]) -> np.ndarray:
    """The formula's value when every element of the region is 0, 1 and 2."""
    if formula.bits is not None:
        return np.full(len(TOKENS), formula.bits)
    dtype = region.placed.buffer.dtype
    parts = []
    for address in formula.addresses.tolist():
        element, byte = divmod(address - region.address, dtype.itemsize)
        read.add(region.address + element * dtype.itemsize)
        parts.append(to_bits(TOKENS) if dtype.kind == "f" else TOKENS * (byte == 0))
    for term, _ in formula.terms:
        require(term.op in OPERATIONS or term.op == "shared", "it computes an index in an unknown way")
        operands = [_bits(arg, region, read) for arg in term.args]
        parts.append(
            operands[0] if len(operands) == 1 and term.op in ("shared", "fmax", "fmin") else compute(term.op, *operands)
        )
    weights = [*formula.weights, *[weight for _, weight in formula.terms]]
    if weights == [1] and not formula.bias:
        return parts[0]
    return to_bits(formula.bias + sum(weight * to_float(part) for weight, part in zip(weights, parts, strict=True)))


def embedding(field: Field[Term], scope: Scope) -> Tensor:
    region = scope.region(field.values[0].anchor)

    def locate(term: Term) -> tuple[int, int, int]:
        read: set[int] = set()
        first, second, third = (_bits(term.args[0], region, read) & scope.constants.mask).tolist()
        require(len(read) == 1 and third - second == second - first > 0, "it computes an index in an unknown way")
        return int(region.indices(np.array([read.pop()]))[0]), first, second - first

    places = field.map(locate)
    tokens = view_of(region.placed.tensor, places.map(lambda place: place[0]))
    token_axes = [axis for axis, length in enumerate(tokens.shape[1:]) if length > 1]
    own = [axis for axis in range(len(field.shape)) if axis not in token_axes]
    columns, stride = np.array(places.map(lambda place: place[1]).everywhere(own)), places.values[0][2]
    segment = scope.constants.segment(int(columns.min()))
    if segment is None:
        raise Mismatch("it looks values up in a tensor that is not constant")
    rows = (segment.end - 4 - int(columns.max())) // stride + 1
    table = segment.data[int(columns.min()) - segment.address :]
    floats = table[: len(table) // 4 * 4].view(np.float32)
    matrix = floats[np.arange(rows)[:, None] * (stride // 4) + (columns - columns.min()) // 4]
    indices = arranged(tokens, range(len(token_axes)), tuple(field.shape[axis] for axis in token_axes))
    if indices.dtype != INDEX:
        indices = Tensor("Cast", (indices,), indices.shape, {}, INDEX)
    looked_up = Tensor("Gather", (constant(matrix), indices), (*indices.shape, len(columns)), {"axis": 0})
    return arranged(looked_up, [*token_axes, *own], field.shape)
