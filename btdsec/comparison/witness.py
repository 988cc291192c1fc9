"""A search for an input on which two networks disagree. It can show a difference, and never the lack of one."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from btdsec.graph.ir import Graph, Tensor
from btdsec.graph.runtime import Session
from btdsec.verification.tolerance import sensitivity

_ROWS = 4  # of each kind of input
_MARGIN = 10  # over what jitter in the input's last bits does
_ROUNDING = 2e-5  # of the outputs' size


@dataclass(frozen=True)
class Witness:
    inputs: tuple[np.ndarray, ...]  # one row each
    outputs: tuple[np.ndarray, np.ndarray]  # of each network, flattened and joined
    distance: float
    share: float  # of how far inputs of its kind move the outputs
    is_clear: bool  # beyond what float32 rounding explains


def have_same_ports(first: Graph, second: Graph) -> bool:
    sizes = [[(math.prod(t.shape), t.dtype) for t in (*graph.inputs, *graph.outputs)] for graph in (first, second)]
    return sizes[0] == sizes[1] and len(first.inputs) == len(second.inputs)


def _draw(port: Tensor, kind: int, rng: np.random.Generator) -> np.ndarray:
    shape = (_ROWS, *port.shape[1:])
    if port.dtype.kind == "f":
        return (rng.random(shape) * (1, 255)[kind] if kind < 2 else rng.normal(0, (1, 8)[kind - 2], shape)).astype("f4")
    return rng.integers(256 if port.dtype.itemsize == 1 else 2, size=shape).astype(port.dtype)


def witnesses(first: Graph, second: Graph) -> Iterator[Witness]:
    """Of each kind of input, the one on which they lie furthest apart. Pixels from 0 to 1 come first."""
    sessions, rng = (Session(first), Session(second)), np.random.default_rng(0)

    def joined(session: Session, inputs: Sequence[np.ndarray]) -> np.ndarray:
        return np.concatenate([y.reshape(len(y), -1) for y in session(inputs)], axis=1, dtype=float)

    for kind in (0, 2, 3, 1):
        inputs = [_draw(port, kind, rng) for port in first.inputs]
        one, other = (joined(session, inputs) for session in sessions)
        with np.errstate(all="ignore"):
            distances = np.nan_to_num(np.abs(one - other), posinf=0).max(axis=1)
            row, distance = distances.argmax(), float(distances.max())
            chosen = tuple(x[row : row + 1] for x in inputs)
            is_clear = bool(distance > _ROUNDING * np.abs(one[row]).max())
            is_clear = is_clear and distance > _MARGIN * sensitivity(lambda x: [joined(sessions[0], x)], chosen, 0)
            share = float(distance / np.ptp(one, axis=0).max()) if distance else 0.0
        yield Witness(chosen, (one[row], other[row]), distance, share, is_clear)
