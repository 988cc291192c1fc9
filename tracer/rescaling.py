"""The ways in which fixed-point code scales an int32 sum back to a few bits. All work on int64 arrays."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np


def _half_up(x: Any, shift: Any) -> Any:
    return (x + (1 << shift >> 1)) >> shift


def _half_away(x: Any, divisor: Any) -> Any:
    return np.sign(x) * ((np.abs(x) + divisor // 2) // divisor)


# Of the sum, a multiplier and a shift.
SCHEMES: dict[str, Callable[[Any, Any, Any], Any]] = {
    "single": lambda x, multiplier, shift: _half_up(x * multiplier, shift),
    "double": lambda x, multiplier, shift: _half_away(_half_up(x * multiplier, 31), 1 << shift),
    "double_up": lambda x, multiplier, shift: _half_up(_half_up(x * multiplier, 31), shift),
    "floor": lambda x, multiplier, shift: x * multiplier >> shift,
    "divide": lambda x, divisor, _: _half_away(x, divisor),
    "truncate": lambda x, divisor, _: np.sign(x) * (np.abs(x) // divisor),
}


def slope(scheme: str, multiplier: int, shift: int) -> float:
    """The factor by which a scheme scales, but for its rounding."""
    if scheme in ("divide", "truncate"):
        return 1 / multiplier
    return multiplier / 2.0 ** (shift + 31 * scheme.startswith("double"))
