"""TFLite's rescaling: a real factor as a 31-bit multiplier and a shift, with a rounding after each."""

from __future__ import annotations

from typing import Any

import numpy as np

from btdsec.graph.ir import FLOAT
from btdsec.interchange.values import Operand, UnreadableError, Value, pointwise

_WIDEST = 22  # bits of a left shift, so that the product with 8 bits stays within int64


def multiplier_of(factor: Any) -> tuple[np.ndarray, np.ndarray]:
    """(m, e) with factor = m * 2^(e - 31)."""
    if not np.isfinite(factor).all():
        raise ValueError("a scale is zero")
    fraction, exponent = np.frexp(np.asarray(factor, float))
    multiplier = np.floor(fraction * 2**31 + 0.5).astype(np.int64)
    carries = multiplier == 2**31
    multiplier, exponent = multiplier >> carries, exponent.astype(np.int64) + carries
    return np.where(exponent < -31, 0, multiplier), np.where(exponent < -31, 0, exponent)


def rescale(x: Value, multiplier: Any, shift: Any, bias: Any = 0, scheme: str = "double") -> Value:
    constants = (np.asarray(number, np.int64) for number in (bias, multiplier, shift))
    return pointwise("Rescale", x, *constants, dtype=FLOAT, scheme=scheme)


def shifted_right(x: np.ndarray, bits: Any) -> np.ndarray:
    """With ties away from zero."""
    return np.sign(x) * ((np.abs(x) + (np.int64(1) << bits >> 1)) >> bits)


def scaled(x: Operand, factor: Any, bias: Any = 0, headroom: int = 0) -> Operand:
    """(x + bias) * 2^headroom * factor. A constant comes back in int64, as float32 may not hold it."""
    return scaled_by(x, *multiplier_of(factor), bias, headroom)


def scaled_by(x: Operand, multiplier: Any, exponent: Any, bias: Any = 0, headroom: int = 0) -> Operand:
    left, right = np.maximum(exponent, 0) + headroom, np.maximum(-exponent, 0)
    if left.max() > _WIDEST:
        raise UnreadableError(f"scales its sums by 2^{left.max()}")
    if isinstance(x, Value):
        return rescale(x, multiplier << left, right, bias)
    return np.asarray(shifted_right(((x + bias).astype(np.int64) * (multiplier << left) + 2**30) >> 31, right))


def scaled_once(x: Value, factor: np.ndarray, bias: Any) -> Value:
    """(x + bias) * factor, with ties away from zero. In practice only a power of two meets a tie."""
    multiplier, exponent = multiplier_of(factor)
    if (exponent > _WIDEST).any():
        raise UnreadableError(f"scales its sums by 2^{exponent.max()}")
    if (exponent <= 0).all() and (multiplier == 2**30).all():
        return rescale(x, 2 ** (1 - exponent), 0, bias, "divide")
    return rescale(x, multiplier, 31 - exponent, bias, "single")


def hard_swish(counts: np.ndarray, scale: np.ndarray, output_scale: np.ndarray) -> np.ndarray:
    """x * clip(x / 3, -1, 1) / 2 + x / 2, in the 16-bit steps of the reference kernel, which truncate."""

    def narrowed(factor: np.ndarray) -> tuple[int, int]:
        multiplier, exponent = multiplier_of(factor)
        return min((int(multiplier) + 2**15) >> 16, 2**15 - 1), int(exponent)

    def saturated(x: np.ndarray) -> np.ndarray:
        return np.clip(x, -(2**15), 2**15 - 1)

    fine, fine_scale = counts.astype(np.int64) << 7, scale / np.float32(128)
    (to_output, down), (to_gate, up) = narrowed(fine_scale / output_scale), narrowed(fine_scale / np.float32(3 / 2**15))
    if down > 0:
        raise UnreadableError("has an output scale far below its input's")
    gate = (saturated(fine << max(up - 1, 0)) * to_gate + 2**14) >> 15
    gate = ((saturated(gate << 1) if up > 0 else shifted_right(gate, -up)) + 2**15) >> 1
    product = gate * ((fine * to_output + 2**14) >> 15)
    return shifted_right(np.sign(product) * (np.abs(product) >> 15), -down)
