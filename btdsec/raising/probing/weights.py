"""The weights of a convolution or a matrix product, read off its answers to impulses."""

from __future__ import annotations

import itertools
from typing import NamedTuple

import numpy as np

from btdsec.raising.operators.windows import AxisWindow
from btdsec.raising.probing.geometry import Geometry
from btdsec.raising.probing.probe import agree
from btdsec.raising.probing.response import Response
from btdsec.raising.sampling.sampled_tensor import flat, require

LOCATED_FROM = 1 << 18  # weights of a matrix, from which it is looked for in memory
MAX_PROBED = 1 << 25  # weights of one layer that are read by impulses
MAX_PLACES = 64


class _Phase(NamedTuple):
    """Positions along one axis that meet the same taps, and share no output."""

    taps: np.ndarray
    positions: np.ndarray
    outputs: np.ndarray  # [position, tap]


def _phases(window: AxisWindow) -> list[_Phase]:
    """Together they meet every tap that any input does."""
    shifted = np.arange(window.inputs)[:, None] + window.before - np.arange(window.size) * window.dilation
    outputs, rest = np.divmod(shifted, window.stride)
    meets, phases = (rest == 0) & (outputs >= 0) & (outputs < window.outputs), []
    while meets.any():
        taps, positions = np.flatnonzero(meets[meets.sum(1).argmax()]), list[int]()
        for position in np.flatnonzero(meets[:, taps].all(1)).tolist():
            if not positions or position - positions[-1] > (window.size - 1) * window.dilation:
                positions.append(position)
        phases.append(_Phase(taps, np.array(positions), outputs[positions][:, taps]))
        meets[:, taps] = False
    return phases


def kernel(response: Response, geometry: Geometry) -> np.ndarray:
    """Each run has impulses on many channels, so far apart that no output sees two."""
    source, result, groups = geometry.source, geometry.result, geometry.groups
    width, sizes = source.shape[0] // groups, [window.size for window in geometry.windows]
    require(result.shape[0] * width * np.prod(sizes) <= MAX_PROBED, "it has too many weights to probe")
    weights = np.zeros((result.shape[0], width, *sizes), np.float32)
    for down, across in itertools.product(*map(_phases, geometry.windows)):
        slots = len(down.positions) * len(across.positions)
        for first in range(0, width, slots):
            channels = np.arange(first, min(first + slots, width))
            row, column = np.divmod(channels - first, len(across.positions))
            points = np.stack([channels, down.positions[row], across.positions[column]], 1)
            indices = flat(points, source.shape) + np.arange(groups)[:, None] * (source.size // groups)
            (answer,) = result.read(response.to(source.offsets(indices.ravel())))
            seen = answer[:, down.outputs[row][:, :, None], across.outputs[column][:, None, :]]
            weights[:, channels[:, None, None], down.taps[:, None], across.taps] = seen
    return weights


def matrix(response: Response) -> np.ndarray:
    """As [input, output], both in their buffers' order."""
    shape = (response.source.buffer.size, response.probe.size)
    if shape[0] * shape[1] >= LOCATED_FROM and (found := _located(response, shape)) is not None:
        return found
    require(shape[0] * shape[1] <= MAX_PROBED, "its weights are packed, and too many to probe")
    return np.stack([response.to(offset) for offset in range(shape[0])])


def _located(response: Response, shape: tuple[int, int]) -> np.ndarray | None:
    """A library takes its matrix by rows or by columns. One weight, found in memory, then gives all the others."""
    (inputs, outputs), (x, y) = shape, response.example
    row = int(np.random.default_rng(0).integers(inputs))
    answer = response.to(row)
    column, count = int(np.abs(answer).argmax()), inputs * outputs
    for memory in response.probe.constants(count) if answer.any() else ():
        for place in np.flatnonzero(memory == answer[column])[:MAX_PLACES].tolist():
            for order, start in (("C", place - row * outputs - column), ("F", place - column * inputs - row)):
                if 0 <= start <= len(memory) - count:
                    found = memory[start : start + count].reshape(shape, order=order)  # type: ignore[call-overload]
                    if agree(answer[None], found[row][None]) and agree(y[None], (x @ found)[None]):
                        return found if 2 * count > len(memory) else found.copy(order="K")
    return None
