"""(x - mean) * (1 / deviation) * gamma, as four kernels of an unfused binary leave it, is a BatchNorm.

It is kept, not folded, since model inversion needs its statistics. `affine` then adds beta to it.
"""

from __future__ import annotations

import numpy as np

from btdsec.graph.ir import FLOAT, Tensor, constant
from btdsec.graph.ops import per_channel, with_constant
from btdsec.graph.rewrites.engine import Usage

# Only variance + epsilon is in the binary. This is the usual epsilon.
_EPSILON = 1e-5


def name_batch_norm(t: Tensor, usage: Usage) -> Tensor | None:
    x, vectors = t, []
    for op in ("Mul", "Mul", "Add"):
        found = with_constant(x, op)
        vector = per_channel(found[1], t.shape) if found else None
        if not found or vector is None or not (x is t or usage.is_private(x)):
            return None
        if x is not t and found[1].size < t.shape[1]:
            return None  # statistics differ between channels
        x = found[0]
        vectors.append(vector)
    gamma, inverse, shift = vectors
    if t.dtype != FLOAT or not 2 <= len(t.shape) <= 5 or not ((inverse > 1e-15) & (inverse < 1e15)).all():
        return None
    total = inverse.astype(float) ** -2
    epsilon = _EPSILON if total.min() > _EPSILON * (1 - 1e-6) else float(total.min()) / 2
    state = (gamma, np.zeros_like(gamma), -shift, np.maximum(total - epsilon, 0))
    return Tensor("BatchNormalization", (x, *map(constant, state)), t.shape, {"epsilon": epsilon})


RULES = (name_batch_norm,)
