"""One operator, as the function that reads it sees it. An 8-bit tensor that varies is held as whole floats."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from btdsec.graph.ir import FLOAT
from btdsec.interchange.values import Operand, UnreadableError, Value, cast, clamped, fixed, pointwise, varying
from btdsec.tracer.formats.embedded.tflite import Operator, TensorRecord

_FUSED = {0: (-math.inf, math.inf), 1: (0, math.inf), 2: (-1, 1), 3: (0, 6)}  # none, ReLU, ReLU1, ReLU6


@dataclass(frozen=True)
class Grid:
    """real = scale * (level - zero)."""

    scale: np.ndarray  # float32; it broadcasts against the tensor
    zero: np.ndarray
    low: int
    high: int

    @staticmethod
    def of(record: TensorRecord) -> Grid:
        if not len(record.scale) or not (np.isfinite(record.scale) & (record.scale >= 0)).all():
            raise UnreadableError(f"computes in {record.type.lower()} with no scale")
        limits, rest = np.iinfo(record.dtype), len(record.shape) - 1 - record.axis
        shape = (-1, *(1,) * rest) if len(record.scale) > 1 else ()
        zero = record.zero[: len(record.scale)] if len(record.zero) else np.zeros(1)
        zero = zero.reshape(shape) if np.ptp(zero) else zero[0]
        return Grid(record.scale.reshape(shape), np.asarray(zero, FLOAT), int(limits.min), int(limits.max))

    def counts(self, x: Operand) -> Operand:
        if isinstance(x, np.ndarray):
            return np.asarray(x.astype(FLOAT) - self.zero)
        return pointwise("Add", x, -self.zero) if self.zero.any() else x

    def real(self, x: Operand) -> Operand:
        counts = self.counts(x)
        return (
            np.asarray(counts * self.scale) if isinstance(counts, np.ndarray) else pointwise("Mul", counts, self.scale)
        )

    def level(self, real: Any) -> np.ndarray:
        """The nearest, with ties away from zero."""
        steps = np.asarray(real, FLOAT) / self.scale
        return np.clip(np.trunc(steps + np.copysign(0.5, steps, dtype=float)) + self.zero, self.low, self.high)


class Node:
    def __init__(self, operator: Operator, records: Sequence[TensorRecord], inputs: list[Operand | None]) -> None:
        self.operator, self.inputs = operator, inputs
        self.records, self.result = [records[index] for index in operator.inputs], records[operator.outputs[0]]
        self.rounds, self.slack = False, 0.0

    def __getitem__(self, index: int) -> Operand:
        if (operand := self.optional(index)) is None:
            raise ValueError(f"input {index + 1} is missing")
        return operand

    @property
    def x(self) -> Value:
        return varying(self[0])

    @property
    def is_quantised(self) -> bool:
        if self.result.type == "INT16":
            raise UnreadableError("computes in int16")
        return self.result.type in ("INT8", "UINT8")

    @property
    def out(self) -> Grid:
        return Grid.of(self.result)

    def grid(self, index: int = 0) -> Grid:
        return Grid.of(self.records[index])

    def optional(self, index: int) -> Operand | None:
        return self.inputs[index] if index < len(self.inputs) else None

    def numbers(self, index: int) -> list[int]:
        return list(fixed(self[index], "shape or axes").ravel().tolist())

    def option(self, name: str, default: Any = 0) -> Any:
        return default if self.operator.options is None else getattr(self.operator.options, name)()

    def real(self, index: int = 0) -> Operand:
        x, record = self[index], self.records[index]
        if record.dtype.kind in "iu" and (len(record.scale) or record.dtype.itemsize == 1):
            return self.grid(index).real(x)
        return cast(x, FLOAT) if x.dtype.kind == "f" else x

    def bounds(self) -> tuple[float, float]:
        """Of the fused activation, as reals or as levels."""
        kind = getattr(self.operator.options, "FusedActivationFunction", int)()
        if kind not in _FUSED:
            raise UnreadableError("has a fused activation that is no clamp")
        low, high = self.out.level(_FUSED[kind]).tolist() if self.is_quantised else _FUSED[kind]
        return low, high

    def activated(self, y: Value) -> Value:
        """From floats, or from levels less the zero point."""
        return clamped(pointwise("Add", y, self.out.zero) if self.is_quantised else y, *self.bounds())

    def from_real(self, y: Value) -> Value:
        """For an operator that is computed in floats, where the interpreter may use fixed point."""
        if not self.is_quantised:
            return self.activated(y)
        self.rounds, (low, high) = True, self.bounds()
        tail = {"zero_point": int(self.out.zero), "min": int(low), "max": int(high)}
        return pointwise("Quantize", y, self.out.scale, rounding="away", divide=1, **tail)


Reader = Callable[[Node], Operand | list[Operand]]
