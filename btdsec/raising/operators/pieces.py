"""Concat and Pad: a tensor whose elements are computed in different ways along one axis."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence

import numpy as np

from btdsec.graph.ir import Tensor, constant, elementwise
from btdsec.raising.operators.views import expanded, padded, resized, view
from btdsec.raising.sampling.sampled_tensor import Mismatch, Sampled, along, require
from btdsec.tracer.summary.formulas.formula import FEW, Formula

MAX_PIECES = 64
UNLIKE = 0.8  # the ratio of two windows. Unrolled code may leave out a few weights that are zero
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


def other_layers(sampled: Sampled[Formula], seams: Sequence[int]) -> list[int]:
    """The channels that begin at a seam, and have another window, scale or array of weights than those before.

    Two layers whose results lie side by side are of one kind if they end in the same activation.
    """
    size, last = math.prod(sampled.shape[1:]), sampled.shape[0] - 1
    starts = [seam // size for seam in seams if len(sampled.shape) == 3 and size > 1 and not seam % size]
    around = (along(sampled.base, {0: np.clip(np.arange(start - 2, start + 2), 0, last)}) for start in starts)
    return [start for start, points in zip(starts, around, strict=True) if _are_unlike(*sampled.fetch(points, True))]


def _are_unlike(*formulas: Formula) -> bool:
    """Whether the first two of four channels are of another layer than the last two."""
    fewer, more = sorted(max(len(part.addresses) for part in _spine(formula)) for formula in formulas[1:3])
    a, b, c, d = ([weight for part in _spine(formula) for _, weight in part.terms] for formula in formulas)
    has_other_scale = len({*formulas}) == len(formulas) and a == b != c == d
    return formulas[1].kind == formulas[2].kind and (fewer < UNLIKE * more or has_other_scale or _jump(formulas))


def _jump(formulas: Sequence[Formula]) -> bool:
    """Whether the weights of four channels lie row after row, but for the middle. Packed ones jump at each block."""
    rows = [max((part.origins for part in _spine(formula)), key=len) for formula in formulas]
    if any(len(row) < 2 or row.min() < 0 for row in rows):
        return False
    first, middle, last = np.diff([row.min() for row in rows])
    return bool(np.ptp(rows[0]) < first == last != middle)


def _spine(formula: Formula) -> Iterator[Formula]:
    """The formula and those inside it, but only the first few of a reduction's."""
    yield formula
    for term, _ in formula.terms[:FEW]:
        for arg in term.args[:FEW]:
            yield from _spine(arg)


def by_channels(sampled: Sampled[Formula], starts: Sequence[int], lift: LiftPiece) -> Tensor:
    """The concatenation of the pieces that begin at these channels."""
    groups = np.split(np.arange(sampled.shape[0]), starts)
    return _concatenated(sampled, 0, [(len(group), lift(sampled.restricted(0, group))) for group in groups])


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
