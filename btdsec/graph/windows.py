"""The geometry that convolutions and pools share."""

from __future__ import annotations

import functools
from dataclasses import dataclass

import numpy as np

from btdsec.graph.ir import Shape, Tensor


@dataclass(frozen=True)
class Window:
    """Each field has one entry per spatial axis."""

    source: Shape
    target: Shape
    kernel: Shape
    strides: Shape
    dilations: Shape
    before: Shape
    after: Shape

    @staticmethod
    def of(tensor: Tensor) -> Window:
        rank, attrs = len(tensor.shape) - 2, tensor.attrs
        kernel = tensor.inputs[1].shape[2:] if len(tensor.inputs) > 1 else tuple(attrs["kernel_shape"])
        pads = tuple(attrs.get("pads", (0,) * 2 * rank))
        strides, dilations = (tuple(attrs.get(key, (1,) * rank)) for key in ("strides", "dilations"))
        return Window(
            tensor.inputs[0].shape[2:], tensor.shape[2:], kernel, strides, dilations, pads[:rank], pads[rank:]
        )

    @property
    def span(self) -> np.ndarray:
        return (np.array(self.kernel) - 1) * self.dilations + 1

    @property
    def overhang(self) -> np.ndarray:
        """How far the last window reaches past the input. It is negative where the input's end goes unread."""
        return (np.array(self.target) - 1) * self.strides + self.span - self.before - self.source

    def fits_even_padding(self, ceil_mode: bool) -> bool:
        """Whether padding both ends by `before` gives the same windows."""
        spare = np.array(self.before) - self.overhang
        if not ceil_mode:
            return bool(((spare >= 0) & (spare < self.strides)).all())
        # Runtimes differ on a last window that starts in the padding.
        return bool(((spare <= 0) & (-spare < self.strides) & (self.overhang < self.span)).all())

    def counts(self, include_pad: bool) -> np.ndarray:
        """What an average pool divides each window's sum by."""
        counts = []
        for axis, length in enumerate(self.source):
            starts = np.arange(self.target[axis]) * self.strides[axis] - self.before[axis]
            taps = starts[:, None] + np.arange(self.kernel[axis]) * self.dilations[axis]
            low, high = (-self.before[axis], length + self.after[axis]) if include_pad else (0, length)
            counts.append(((taps >= low) & (taps < high)).sum(axis=1))
        return functools.reduce(np.multiply.outer, counts)
