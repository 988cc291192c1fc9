"""How a kernel answers impulses on one of its inputs.

The impulses are so large that a bias is lost in rounding, and that ReLU and its smooth relatives are max(z, 0).
Since max(z, 0) - max(-z, 0) = z, two runs then see through the activation.
"""

from __future__ import annotations

from functools import cached_property

import numpy as np

from btdsec.raising.probing.probe import Probe, agree, noise

GAIN = np.float32(2**32)  # a power of two, so that a weight comes back bit for bit
NEGLIGIBLE = 1e-5  # of the largest response; Winograd's transforms leave less where they should cancel


class Response:
    def __init__(self, probe: Probe, position: int) -> None:
        self.probe, self.source, self._position = probe, probe.sources[position], position
        self._zeros = [np.zeros(source.buffer.size, np.float32) for source in probe.sources]
        self._rest = probe.run(self._zeros)
        self._noise = noise(self.source.buffer.size, 0)
        self._up, self._down = self._raw(self._noise), self._raw(-self._noise)
        self._odd = bool(self._up.any()) and agree(self._up[None], -self._down[None])

    def _raw(self, values: np.ndarray) -> np.ndarray:
        inputs = [*self._zeros[: self._position], values * GAIN, *self._zeros[self._position + 1 :]]
        return (self.probe.run(inputs) - self._rest) / GAIN

    def __call__(self, values: np.ndarray) -> np.ndarray:
        return self._raw(values) if self._odd else self._raw(values) - self._raw(-values)

    @cached_property
    def example(self) -> tuple[np.ndarray, np.ndarray]:
        return self._noise, self._up if self._odd else self._up - self._down

    @cached_property
    def is_linear(self) -> bool:
        (x, y), other = self.example, noise(self.source.buffer.size, 1)
        return bool(np.abs(y).max() > 1e-8) and agree((y + self(other))[None], self(x + other)[None])

    def to(self, offsets: np.ndarray | int) -> np.ndarray:
        values = np.zeros(self.source.buffer.size, np.float32)
        values[offsets] = 1
        return self(values) if self.is_linear else self._raw(values)

    def reach(self, offset: int) -> np.ndarray:
        """The offsets of the outputs that one input affects."""
        size = np.abs(self.to(offset))
        return np.flatnonzero(size > max(NEGLIGIBLE * size.max(), 1e-12))
