"""Weights that the binary rearranges or converts when it is loaded, traced back to the stored ones.

The calls that do so are run on arrays whose elements spell out their own indices.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np

from btdsec.storage.places import Cells, Place
from btdsec.tracer.program import Buffer, Call, Program
from btdsec.tracer.reader import origin_of
from btdsec.tracer.runners import Runner

TOLERANCE = 1e-3  # of the largest weight; float16 rounds no better


def traced(place: Place, computed: Buffer, program: Program, runner: Runner) -> Place | None:
    """The place in a file of what lies at `place` in a computed buffer."""
    needed, calls = {computed}, list[Call]()
    for call in reversed(program.calls):
        if any(view.buffer in needed for view in call.outputs):
            calls.insert(0, call)
            needed |= {view.buffer for view in call.inputs}
    held = [view.buffer for call in calls for view in call.inputs if view.buffer.data is not None]
    source = max(held, key=lambda buffer: buffer.size, default=None)
    if source is None or source.data is None or (origin := origin_of(source.data)) is None:
        return None
    loading = _Loading(calls, source, computed, runner)

    def cells() -> Iterator[Cells]:
        if found := loading.sources():
            for own in place.cells():
                indices, gains = (column[own.offsets // computed.dtype.itemsize] for column in found)
                yield Cells(own.indices, origin[1].start + indices * source.dtype.itemsize, own.factors * gains)

    facts = {"layout": "computed", "factors": None, "strides": None}
    return replace(place, file=origin[0], dtype=source.dtype, spans=(origin[1],), cells=cells, **facts)  # type: ignore[arg-type]


@dataclass(frozen=True)
class _Loading:
    calls: list[Call]
    source: Buffer
    computed: Buffer
    runner: Runner

    def sources(self) -> tuple[np.ndarray, np.ndarray] | None:
        """For each computed element, the stored one that it is linear in, and the gain. None if some mix several."""
        size, base = self.source.size, 4096 if self.source.dtype == np.float32 else 100
        zero = self._run(np.zeros(size))
        gains, indices, unit = self._run(np.ones(size)) - zero, np.zeros(self.computed.size, np.int64), 1
        with np.errstate(all="ignore"):
            while unit < size:
                digits = (self._run(np.arange(size) // unit % base) - zero) / gains
                indices += unit * np.nan_to_num(digits, posinf=0, neginf=0).round().clip(0, base).astype(np.int64)
                unit *= base
        indices, actual = indices.clip(0, size - 1), self.runner.constants()[self.computed]
        assert self.source.data is not None
        error = np.abs(gains * self.source.data[indices] + zero - actual).max()
        return (indices, gains) if error <= TOLERANCE * np.abs(actual).max() else None

    def _run(self, contents: np.ndarray) -> np.ndarray:
        known = {self.source: contents.astype(self.source.dtype)}
        for call in self.calls:
            results = self.runner.call(call, [known.get(view.buffer, view.buffer.data) for view in call.inputs])  # type: ignore[misc]
            known |= {view.buffer: np.array(result) for view, result in zip(call.outputs, results, strict=True)}
        return known[self.computed].astype(np.float32)
