"""The linear part of a kernel, seen through the activation that follows it."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from functools import partial

import numpy as np

from btdsec.raising.probing.probe import Probe, agree
from btdsec.tracer.noise import noise

GAIN = np.float32(2**32)  # a power of two, so that a weight comes back bit for bit
LADDER = np.array([0, *(sign * 2 ** (step / 2) for step in range(-12, 33) for sign in (1, -1))], np.float32)
NEGLIGIBLE = 1e-5  # of the largest response; Winograd's transforms leave less where they should cancel
Lens = Callable[[np.ndarray], np.ndarray]


class Response:
    """To one of its inputs, with the others at zero."""

    def __init__(self, probe: Probe, position: int) -> None:
        self.probe, self.source, self._position = probe, probe.sources[position], position
        self._zeros = [np.zeros(source.buffer.size, np.float32) for source in probe.sources]
        self._rest = probe.run(self._zeros)
        x, other = (noise(self.source.buffer.size, seed) for seed in (0, 1))
        self._lens: Lens = self._loud
        self.is_linear = False
        for lens, y in self._lenses(x):
            if np.abs(y).max() > 1e-8 and agree((y + lens(other))[None], lens(x + other)[None]):
                self._lens, self.is_linear, self.example = lens, True, (x, y)
                break

    def _run(self, values: np.ndarray) -> np.ndarray:
        return self.probe.run([*self._zeros[: self._position], values, *self._zeros[self._position + 1 :]])

    def _lenses(self, x: np.ndarray) -> Iterator[tuple[Lens, np.ndarray]]:
        """Each with what it shows for x."""
        ends = np.stack([self._run(x * GAIN), self._run(x * -GAIN)])
        up, down = (ends - self._rest) / GAIN
        low, high = float(ends.min()), float(ends.max())
        if max(-low, high) > GAIN**0.5:
            yield (self._loud, up) if agree(up[None], -down[None]) else (self._rectified, up - down)
        elif low < high and np.isin(ends, (low, high)).mean() > 0.5 and not np.isclose(ends.sum(1), 1).all():
            # It saturates, and is no softmax. Anything else would only waste the many runs that these take.
            for undo in (_unclamped, _logit):
                lens = partial(self._slopes, partial(undo, low, high))
                yield lens, lens(x)

    def _loud(self, values: np.ndarray) -> np.ndarray:
        """So loud that a bias is lost in rounding, and that ReLU's smooth relatives are ReLU."""
        return np.asarray((self._run(values * GAIN) - self._rest) / GAIN)

    def _rectified(self, values: np.ndarray) -> np.ndarray:
        """max(z, 0) - max(-z, 0) = z"""
        return np.asarray(self._loud(values) - self._loud(-values))

    def _slopes(self, undo: Lens, values: np.ndarray) -> np.ndarray:
        """A bounded activation shows its argument only at some gains, which differ from one output to the next."""
        sums = np.zeros((5, self.probe.size))
        for gain in LADDER.astype(np.float64):
            z = undo(self._run(values * np.float32(gain)).astype(np.float64))
            seen, z = np.isfinite(z), np.nan_to_num(z)
            sums += seen, seen * gain, seen * gain**2, z, z * gain
        count, gains, squares, total, moment = sums
        slopes = (count * moment - gains * total) / (count * squares - gains**2)
        return np.nan_to_num(slopes, posinf=0, neginf=0).astype(np.float32)

    def to(self, offsets: np.ndarray | int) -> np.ndarray:
        """To impulses."""
        values = np.zeros(self.source.buffer.size, np.float32)
        values[offsets] = 1
        return self._lens(values)

    def reach(self, offset: int) -> np.ndarray:
        """The offsets of the outputs that one input affects."""
        size = np.abs(self.to(offset))
        return np.flatnonzero(size > max(NEGLIGIBLE * size.max(), 1e-12))


def _unclamped(low: float, high: float, y: np.ndarray) -> np.ndarray:
    return np.where((y > low) & (y < high), y, np.nan)


def _logit(low: float, high: float, y: np.ndarray) -> np.ndarray:
    """It undoes a tanh as well, but for a factor."""
    return np.asarray(-np.log(1 / _unclamped(0.01, 0.99, (y - low) / (high - low)) - 1))
