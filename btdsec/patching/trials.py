"""Finds what moves a vector that is stored nowhere as it is, such as a bias that a BatchNorm was folded into.

One stored vector of each kernel is nudged, and the copy is decompiled. That is done twice, the second time with each
nudge multiplied by a code of its own. A constant that is linear in a stored vector then moves by the same codes.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import NamedTuple

import numpy as np

from btdsec.graph.ir import Tensor
from btdsec.patching.copies import Copies
from btdsec.patching.edits import Weights
from btdsec.storage import Storage
from btdsec.storage.places import Cells, Place, numbers
from btdsec.storage.vectors import without

MAX_ROUNDS = 6  # for each type; a convolution with a BatchNorm has five vectors
STEP = 64  # of an integer
TOLERANCE = 5e-3  # of a code


class _Vector(NamedTuple):
    file: Path
    dtype: np.dtype
    offsets: np.ndarray


class _Lever(NamedTuple):
    others: int  # how many more constants it moves
    distance: float  # of its factors from 1
    place: Place


def places_by_trial(
    storage: Storage,
    missing: Mapping[str, Tensor],
    original: Weights,
    fresh: Callable[[], Copies],
    decompiled: Callable[[Copies], Weights],
) -> dict[Tensor, Place]:
    """A place for some of the `missing` constants. `decompiled` gives no weights if it fails."""
    best: dict[str, _Lever] = {}
    sizes = {tensor.value.size for tensor in missing.values()}
    has_integers = any(value.dtype.itemsize == 1 for value in original.values())
    for dtype in map(np.dtype, ("int32", "float32") if has_integers else ("float32",)):
        by_kernel = list(_candidates(storage, sizes, dtype))
        for group in itertools.islice(itertools.zip_longest(*by_kernel), MAX_ROUNDS):
            for keys, factors, vector in _effects(list(filter(None, group)), original, fresh, decompiled):
                for key in keys if set(keys) <= set(missing) else ():
                    cells = Cells(np.arange(len(vector.offsets)), vector.offsets, factors[key])
                    distance = float(np.abs(np.abs(factors[key]) - 1).max())
                    lever = _Lever(len(keys) - 1, distance, Place.listed(vector.file, dtype, cells))
                    if missing[key].value.size == len(vector.offsets):
                        best[key] = min(best.get(key, lever), lever, key=lambda each: each[:2])
            if all(key in best and not best[key].others for key in missing):
                return {missing[key]: lever.place for key, lever in best.items()}
    return {missing[key]: lever.place for key, lever in best.items()}


def _candidates(storage: Storage, sizes: set[int], dtype: np.dtype) -> Iterator[list[_Vector]]:
    """For each kernel, the unclaimed vectors that are as long as an axis of its output, from its last to its first."""
    taken, seen = storage.claimed(), set()
    for kernel in storage.raised.kernels:
        found = []
        for size in sizes.intersection(kernel.outputs[0].tensor.shape[1:]):
            length = size * dtype.itemsize
            for file, span in kernel.stored:
                for part in without([span], taken.get(file, [])):
                    for start in range(part.start, part.stop, length) if len(part) % length == 0 else ():
                        if (file, start) not in seen:
                            seen.add((file, start))
                            found.append(_Vector(file, dtype, start + dtype.itemsize * np.arange(size)))
        yield found[::-1]


def _effects(
    vectors: list[_Vector], original: Weights, fresh: Callable[[], Copies], decompiled: Callable[[Copies], Weights]
) -> Iterator[tuple[list[str], dict[str, np.ndarray], _Vector]]:
    """For each vector: the constants that are linear in it, row by row, and by what factors."""
    rng = np.random.default_rng(0)
    codes = [rng.integers(3 * STEP // 2, 3 * STEP, len(vector.offsets)) / STEP for vector in vectors]
    nudges, moves = [], []
    for gains in ([np.ones_like(code) for code in codes], codes):
        copies = fresh()
        nudges.append([_nudge(vector, gain, copies) for vector, gain in zip(vectors, gains, strict=True)])
        if not (weights := decompiled(copies)):
            return
        alike = (key for key, old in original.items() if key in weights and weights[key].shape == old.shape)
        moves.append({key: weights[key] - original[key].astype(np.float64) for key in alike})
    moved = [key for key in moves[0] if key in moves[1] and moves[0][key].any()]
    for vector, code, nudge in zip(vectors, codes, nudges[0], strict=True):
        factors = {}
        for key in (key for key in moved if len(code) in (original[key].size, *original[key].shape[:1])):
            first, second = (each[key].reshape(len(code), -1) for each in moves)
            if (np.abs(second - code[:, None] * first).max(1) < TOLERANCE * np.abs(first).max(1)).all():
                ratios = first[:, 0] / nudge
                factors[key] = np.where(np.abs(ratios - ratios.round()) < 1e-4 * np.abs(ratios), ratios.round(), ratios)
        yield list(factors), factors, vector


def _nudge(vector: _Vector, gain: float | np.ndarray, copies: Copies) -> np.ndarray:
    """How far each stored number was moved."""
    held = numbers(copies.contents(vector.file), vector.dtype)
    with np.errstate(all="ignore"):
        before = held[vector.offsets].astype(np.float64)
        held[vector.offsets] = before + gain * (0.1 * (np.abs(before) + 0.5) if vector.dtype.kind == "f" else STEP)
        return held[vector.offsets] - before
