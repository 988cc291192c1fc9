"""Concat and Pad: a tensor whose elements are computed in different ways along one axis."""

from __future__ import annotations

import math
from collections.abc import Callable

import numpy as np

from btdsec.graph.ir import Tensor, constant, elementwise
from btdsec.raising.operators.views import expanded, padded, resized, view
from btdsec.raising.sampling.sampled_tensor import Mismatch, Sampled, require
from btdsec.tracer.summary.formulas.formula import Formula

MAX_PIECES = 64
LiftPiece = Callable[[Sampled[Formula]], Tensor]


def joined(sampled: Sampled[Formula], lift: LiftPiece) -> Tensor:
    kinds = np.array([formula.kind for formula in sampled.values])
    axis = next((a for a in range(len(sampled.shape)) if np.ptp(kinds[sampled.line(a)])), None)
    if axis is None:
        raise Mismatch("its elements are not all computed alike")
    line = np.array([formula.kind for formula in sampled.whole_line(axis)])
    groups = np.split(np.arange(len(line)), np.flatnonzero(np.diff(line)) + 1)
    if len(groups) > 2 * len(set(line)):  # interleaved, as by a channel shuffle
        groups = [np.flatnonzero(line == kind) for kind in dict.fromkeys(line.tolist())]
    require(len(groups) <= MAX_PIECES, "its elements are not all computed alike")
    whole = _concatenated(sampled, axis, [(len(group), lift(sampled.restricted(axis, group))) for group in groups])
    steps = [np.arange(length) * math.prod(sampled.shape[a + 1 :]) for a, length in enumerate(sampled.shape)]
    steps[axis] = steps[axis][np.argsort(np.concatenate(groups))]
    return view(whole, 0, steps)


def _concatenated(sampled: Sampled[Formula], axis: int, pieces: list[tuple[int, Tensor]]) -> Tensor:
    """A constant piece has no batch axis to be joined along, so it becomes its neighbour's padding."""
    parts: list[Tensor] = []
    leading: list[tuple[int, float]] = []
    added, start = None, 0
    for length, piece in pieces:
        if piece.op != "Constant":
            part = expanded(piece, (1, *resized(sampled.shape, axis, length)))
            while leading:
                before, value = leading.pop()
                part = padded(part, axis + 1, before, 0, value)
            parts.append(part)
        else:
            value = 0.0 if piece.shape else float(piece.value)
            if piece.shape:
                added = np.zeros(sampled.shape, np.float32) if added is None else added
                added[(slice(None),) * axis + (slice(start, start + length),)] = piece.value
            if parts:
                parts[-1] = padded(parts[-1], axis + 1, 0, length, value)
            else:
                leading.append((length, value))
        start += length
    whole = parts[0] if len(parts) == 1 else Tensor("Concat", tuple(parts), (1, *sampled.shape), {"axis": axis + 1})
    return whole if added is None else elementwise("Add", whole, constant(added))
