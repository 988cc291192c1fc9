"""What each operation on machine values computes, over arrays of int64 bit patterns."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import numpy as np

Operation = Callable[..., Any]
FLOAT = np.dtype(np.float32)
FLOAT_SIZE = 4  # bytes
LOW_WORD = np.uint64(0xFFFF_FFFF)
QUIET_NAN_BIT = 1 << 22


def _unsigned(x: Any) -> np.ndarray:
    return np.asarray(x, np.int64).view(np.uint64)


def _signed(x: Any) -> np.ndarray:
    return np.asarray(x).astype(np.int64, copy=False)


def _multiply_high(a: Any, b: Any) -> np.ndarray:
    x, y = _unsigned(a), _unsigned(b)
    middle = (x >> 32) * (y & LOW_WORD) + ((x & LOW_WORD) * (y & LOW_WORD) >> 32)
    carry = (x & LOW_WORD) * (y >> 32) + (middle & LOW_WORD)
    return _signed((x >> 32) * (y >> 32) + (middle >> 32) + (carry >> 32))


def to_float(bits: Any) -> np.ndarray:
    return np.asarray(bits).astype(np.uint32).view(np.float32)


def to_bits(number: Any) -> np.ndarray:
    return np.asarray(number, np.float32).view(np.uint32).astype(np.int64)


def _from_half(bits: Any) -> np.ndarray:
    """Processors make a signalling NaN quiet as they widen it, and NumPy need not."""
    half = np.asarray(bits).astype(np.uint16).view(np.float16)
    return to_bits(half) | np.isnan(half) * QUIET_NAN_BIT


def _to_half(bits: Any) -> np.ndarray:
    """So they do as they narrow it."""
    quiet = to_float(bits | np.isnan(to_float(bits)) * QUIET_NAN_BIT)
    return _signed(quiet.astype(np.float16).view(np.uint16))


ONE = int(to_bits(1))
INTEGER: dict[str, Operation] = {
    "add": np.add,
    "mul": np.multiply,
    "and": np.bitwise_and,
    "or": np.bitwise_or,
    "xor": np.bitwise_xor,
    "shl": np.left_shift,
    "sar": np.right_shift,
    "shr": lambda a, n: np.asarray(_unsigned(a) >> _unsigned(n)).view(np.int64),
    "zext": lambda a, bits: a & (np.left_shift(1, bits) - 1),
    "sext": lambda a, bits: np.left_shift(a, 64 - bits) >> (64 - bits),
    "zero": lambda a: _signed(np.equal(a, 0)),
    "lt": lambda a, b: _signed(np.less(a, b)),
    "ltu": lambda a, b: _signed(_unsigned(a) < _unsigned(b)),
    "select": lambda c, a, b: np.where(np.not_equal(c, 0), a, b),
    "clip": lambda a, low, high: np.minimum(np.maximum(a, low), high),
    "sdiv": lambda a, b: np.abs(a) // np.maximum(np.abs(b), 1) * np.sign(a) * np.sign(b),
    "udiv": lambda a, b: _signed(_unsigned(a) // np.maximum(_unsigned(b), 1)),
    "mulhu": _multiply_high,
    "mulhs": lambda a, b: _multiply_high(a, b) - np.where(np.less(a, 0), b, 0) - np.where(np.less(b, 0), a, 0),
}

# On float32 numbers. NaN is taken never to occur, so comparisons have no unordered outcome.
REAL: dict[str, Operation] = {
    "fadd": np.add,
    "fsub": np.subtract,
    "fmul": np.multiply,
    "fdiv": np.divide,
    "fmax": np.maximum,
    "fmin": np.minimum,
    "fneg": np.negative,
    "fabs": np.abs,
    "sqrt": np.sqrt,
    "exp": np.exp,
    "log": np.log,
    "pow": np.power,
    "tanh": np.tanh,
    "erf": np.vectorize(math.erf, otypes=[np.float32]),
    "sin": np.sin,
    "cos": np.cos,
    "floor": np.floor,
    "ceil": np.ceil,
    "trunc": np.trunc,
    "rint": np.rint,
}
COMPARISONS: dict[str, Operation] = {"flt": np.less, "fle": np.less_equal, "feq": np.equal}


def _on_bits(operation: Operation, encode: Operation) -> Operation:
    return lambda *operands: encode(operation(*map(to_float, operands)))


OPERATIONS: dict[str, Operation] = {
    **INTEGER,
    **{name: _on_bits(operation, to_bits) for name, operation in REAL.items()},
    **{name: _on_bits(operation, _signed) for name, operation in COMPARISONS.items()},
    "itof": to_bits,
    "ftoi": lambda a: _signed(to_float(a)),
    "htof": _from_half,
    "ftoh": _to_half,
}


def compute(op: str, *operands: Any) -> Any:
    """Wrap-around, division by zero and the like are what the machine does too, so they raise no warning."""
    with np.errstate(all="ignore"):
        return OPERATIONS[op](*operands)
