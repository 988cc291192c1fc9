"""The geometry of a sliding window along one axis: input = output * stride + tap * dilation - padding."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from btdsec.tracer.arrays import distinct

MAX_STRIDE = 64
HYPOTHESES = 3  # per axis; a map hardly larger than its window fits several strides


@dataclass(frozen=True)
class AxisWindow:
    """In a transposed convolution the input and the output swap roles."""

    inputs: int
    outputs: int
    size: int
    stride: int
    dilation: int
    before: int  # negative where the first inputs are skipped
    transposed: bool = False

    def tap(self, output: np.ndarray, source: np.ndarray) -> np.ndarray:
        """Which tap joins each pair, or -1."""
        near, far = (source, output) if self.transposed else (output, source)
        tap, rest = np.divmod(far - near * self.stride + self.before, self.dilation)
        return np.where((rest == 0) & (tap >= 0) & (tap < self.size), tap, -1)

    def used(self, output: np.ndarray) -> np.ndarray:
        """Per output, which taps meet an input and not padding."""
        offsets = np.arange(self.size) * self.dilation - self.before
        if self.transposed:
            source, rest = np.divmod(output[:, None] - offsets, self.stride)
            return (rest == 0) & (source >= 0) & (source < self.inputs)
        source = output[:, None] * self.stride + offsets
        return (source >= 0) & (source < self.inputs)

    @property
    def overhang(self) -> int:
        """How far the last window reaches past the end; negative where the last inputs are skipped."""
        near, far = (self.inputs, self.outputs) if self.transposed else (self.outputs, self.inputs)
        return (near - 1) * self.stride + (self.size - 1) * self.dilation - self.before - (far - 1)

    @property
    def after(self) -> int:
        """The padding at the end, equal to that at the start where that gives the same outputs."""
        return (
            self.before if 0 <= self.before - self.overhang < self.stride and self.before > 0 else max(self.overhang, 0)
        )

    @property
    def is_identity(self) -> bool:
        return self.size == 1 and self.inputs == self.outputs and not self.before and self.stride == 1


def fit(
    output: np.ndarray, source: np.ndarray, inputs: int, outputs: int, *, transposed: bool = False
) -> list[AxisWindow]:
    """The windows that join all these pairs, the smallest first."""
    output, source = np.divmod(distinct(output * inputs + source), inputs)
    near, far = (source, output) if transposed else (output, source)
    reach, steps = (outputs, inputs) if transposed else (inputs, outputs)
    windows = []
    for stride in range(1, min(reach, MAX_STRIDE) + 1 if steps > 1 else 2):
        offsets = distinct(far - near * stride)
        dilation = max(int(np.gcd.reduce(np.diff(offsets))), 1)
        size = int(offsets[-1] - offsets[0]) // dilation + 1
        windows.append(AxisWindow(inputs, outputs, size, stride, dilation, -int(offsets[0]), transposed))
    return sorted(windows, key=lambda window: (window.size, window.dilation))[:HYPOTHESES]


def combinations(options: Sequence[list[AxisWindow]]) -> Iterator[tuple[AxisWindow, ...]]:
    return iter(sorted(itertools.product(*options), key=lambda windows: sum(window.size for window in windows)))


def attributes(windows: Sequence[AxisWindow], after: Sequence[int] | None = None) -> dict[str, Any]:
    return {
        "strides": tuple(window.stride for window in windows),
        "dilations": tuple(window.dilation for window in windows),
        "pads": (*[max(window.before, 0) for window in windows], *(after or [window.after for window in windows])),
    }
