"""The helper functions of Arm's run-time ABI: floating point without an FPU, division, and 64-bit integers.

Their operands and results travel in core registers, whatever the file's convention for floats is.
"""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

TYPES = {"f": "<f4", "d": "<f8", "i": "<i4", "u": "<u4", "l": "<i8", "q": "<u8"}


class Helper(NamedTuple):
    operands: str  # a letter of TYPES for each
    results: str
    compute: Callable[..., Any]

    def __call__(self, words: Sequence[int]) -> list[int]:
        """The registers after a call, from r0 on, given r0 to r3 before it."""
        data, operands = np.array(words, "<u4").tobytes(), []
        for dtype in (np.dtype(TYPES[kind]) for kind in self.operands):
            value, data = np.frombuffer(data, dtype, 1)[0], data[dtype.itemsize :]
            operands.append(value if dtype.kind == "f" else int(value))
        with np.errstate(all="ignore"):
            values = self.compute(*operands)
            pairs = zip(self.results, values if isinstance(values, tuple) else (values,), strict=False)
            return np.frombuffer(b"".join(_encoded(*pair) for pair in pairs), "<u4").tolist()


def _encoded(kind: str, value: Any) -> bytes:
    dtype = np.dtype(TYPES[kind])
    if dtype.kind == "f":
        return np.array(value).astype(dtype).tobytes()
    return (int(value) % (1 << 8 * dtype.itemsize)).to_bytes(dtype.itemsize, "little")


def _divided(a: int, b: int) -> tuple[int, int]:
    quotient = abs(a) // abs(b) * (-1 if (a < 0) != (b < 0) else 1) if b else 0
    return quotient, a - quotient * b


def _truncation(kind: str) -> Callable[[Any], int]:
    limits = np.iinfo(TYPES[kind])
    return lambda x: min(max(int(np.nan_to_num(x)), limits.min), limits.max)


_ARITHMETIC = {"add": operator.add, "sub": operator.sub, "rsub": lambda a, b: b - a}
_ARITHMETIC |= {"mul": operator.mul, "div": operator.truediv}
_COMPARISONS = {name: getattr(operator, name) for name in ("eq", "lt", "le", "ge", "gt")}
_COMPARISONS["un"] = lambda a, b: np.isnan(a) or np.isnan(b)
INTEGERS = {"i": "i", "ui": "u", "l": "l", "ul": "q"}  # as a conversion's name spells each type
HELPERS = {
    f"aeabi_{name}": Helper(*row)
    for name, row in {
        **{real + op: (2 * real, real, compute) for real in "fd" for op, compute in _ARITHMETIC.items()},
        **{f"{real}cmp{op}": (2 * real, "i", compute) for real in "fd" for op, compute in _COMPARISONS.items()},
        **{f"{name}2{real}": (kind, real, lambda x: x) for real in "fd" for name, kind in INTEGERS.items()},
        **{f"{real}2{name}z": (real, kind, _truncation(kind)) for real in "fd" for name, kind in INTEGERS.items()},
        "f2d": ("f", "d", float),
        "d2f": ("d", "f", float),
        "idivmod": ("ii", "ii", _divided),
        "uidivmod": ("uu", "uu", _divided),
        "idiv": ("ii", "i", _divided),
        "uidiv": ("uu", "u", _divided),
        "ldivmod": ("ll", "ll", _divided),
        "uldivmod": ("qq", "qq", _divided),
        "lmul": ("ll", "l", operator.mul),
        "llsl": ("lu", "l", lambda a, n: a << (n & 0xFF)),
        "llsr": ("qu", "q", lambda a, n: a >> (n & 0xFF)),
        "lasr": ("lu", "l", lambda a, n: a >> (n & 0xFF)),
    }.items()
}
