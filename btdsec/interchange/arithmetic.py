"""Element-wise operators, folded where all their operands are constants."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from btdsec.interchange.values import Operand, UnreadableError, Value, bounded, cast, held_type, pointwise


def _divide(x: np.ndarray, y: np.ndarray) -> np.ndarray:
    return x / y if x.dtype.kind == "f" else np.sign(x) * np.sign(y) * (np.abs(x) // np.abs(y))


FOLDED: dict[str, Callable[..., Any]] = {
    "Add": np.add, "Sub": np.subtract, "Mul": np.multiply, "Div": _divide, "Pow": np.power, "Mod": np.mod,
    "Max": np.maximum, "Min": np.minimum, "Neg": np.negative, "Abs": np.abs, "Sqrt": np.sqrt, "Exp": np.exp,
    "Log": np.log, "Floor": np.floor, "Ceil": np.ceil, "Round": np.round, "Sin": np.sin, "Cos": np.cos,
    "Sign": np.sign, "Tanh": np.tanh, "Less": np.less, "LessOrEqual": np.less_equal, "Equal": np.equal,
    "Not": np.logical_not, "And": np.logical_and, "Or": np.logical_or, "Where": np.where,
}  # fmt: skip
TESTS = ("Less", "LessOrEqual", "Equal")


def applied(op: str, *operands: Operand) -> Operand:
    if any(isinstance(x, Value) for x in operands) or op not in FOLDED:
        if op == "Mod":
            raise UnreadableError("is applied to what depends on the input")
        operands = tuple(cast(x, held_type(x.dtype)) for x in operands)
        return pointwise(op, *operands, dtype=bool if op in TESTS else None)
    bounded(np.broadcast_shapes(*(x.shape for x in operands)))
    return np.asarray(FOLDED[op](*operands))
