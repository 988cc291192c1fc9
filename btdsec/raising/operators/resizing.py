"""Linear resizing: each output mixes the inputs on both sides of its place on the input's grid."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from btdsec.graph.ir import Tensor
from btdsec.raising.sampling.sampled_tensor import Mismatch, require
from btdsec.raising.sampling.taps import Reduction

# From an output's coordinate, and the lengths of the input and the output, to that place
PLACES: dict[str, Callable[[np.ndarray, int, int], np.ndarray]] = {
    "half_pixel": lambda at, inputs, outputs: (at + 0.5) * inputs / outputs - 0.5,
    "align_corners": lambda at, inputs, outputs: at * (inputs - 1) / max(outputs - 1, 1),
    "asymmetric": lambda at, inputs, outputs: at * inputs / outputs,
}


def linear_resize(reduction: Reduction) -> Tensor:
    taps, shape, source = reduction.sample, reduction.shape, reduction.source_shape
    same_channels = len(shape) == len(source) > 1 and shape[0] == source[0] and shape != source
    require(same_channels and taps.counts.max() <= 2 ** len(shape), "it is no resizing")
    size = int(np.prod(source))
    cells, inverse = np.unique(taps.owner * size + taps.index, return_inverse=True)
    weights, owner = np.bincount(inverse, taps.weight), cells // size
    axes = list(zip(taps.points[owner].T, np.unravel_index(cells % size, source), source, shape, strict=True))
    for mode, place in PLACES.items():
        shares = [np.maximum(1 - abs(np.clip(place(at, n, m), 0, n - 1) - read), 0) for at, read, n, m in axes]
        if np.allclose(np.prod(shares, 0), weights, atol=1e-4) and np.allclose(
            np.bincount(owner, weights), 1, atol=1e-4
        ):
            attrs = {"mode": "linear", "coordinate_transformation_mode": mode}
            return Tensor("Resize", (reduction.source,), (1, *shape), attrs)
    raise Mismatch("it is no resizing")
