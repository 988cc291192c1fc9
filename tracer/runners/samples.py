"""Runs one sample on a binary that was built for a fixed batch."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Self

import numpy as np

from btdsec.tracer.errors import UnsupportedError
from btdsec.tracer.program import Buffer, Call, Program, View
from btdsec.tracer.runners.calls import Calls, conformed
from btdsec.tracer.runners.placement import buffers_of

TOLERANCE = 1e-3  # of the largest output. A vector's last lanes may be summed in another order


class Samples:
    """A `Runner` that puts the sample in the first row. The other rows hold other data, which must not matter."""

    def __init__(self, program: Program, batched: Program) -> None:
        self._program, self._runner, self._is_checked = program, Calls(batched), False
        self._calls = dict(zip(program.calls, batched.calls, strict=True))
        self._rows: dict[Buffer, Buffer] = {}
        for call, whole in self._calls.items():
            self._rows.update(zip(buffers_of(whole), buffers_of(call), strict=True))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    @property
    def name(self) -> str:
        return self._runner.name

    def close(self) -> None:
        self._runner.close()

    def run(self, inputs: Sequence[np.ndarray]) -> list[np.ndarray]:
        return _first(self._program.outputs, self._runner.run(self._batches(inputs)))

    def trace(self, inputs: Sequence[np.ndarray]) -> dict[Buffer, np.ndarray]:
        batches = self._batches(inputs)
        if not self._is_checked:
            self._check_rows(batches)
        traced = ((self._rows[buffer], array) for buffer, array in self._runner.trace(batches).items())
        return {buffer: array[: buffer.size].copy() for buffer, array in traced}

    def constants(self) -> dict[Buffer, np.ndarray]:
        return self._runner.constants()

    def call(self, call: Call, inputs: Sequence[np.ndarray]) -> list[np.ndarray]:
        rows = zip(conformed(call.inputs, inputs), self._calls[call].inputs, strict=True)
        batches = [array if array.size == view.buffer.size else self._batch(array) for array, view in rows]
        return _first(call.outputs, self._runner.call(self._calls[call], batches))

    def _batch(self, sample: np.ndarray) -> np.ndarray:
        return np.stack([np.roll(sample, row) for row in range(self._program.batch)])

    def _batches(self, inputs: Sequence[np.ndarray]) -> list[np.ndarray]:
        return [self._batch(sample) for sample in conformed(self._program.inputs, inputs)]

    def _check_rows(self, batches: list[np.ndarray]) -> None:
        """If moving every sample on by a row moves its outputs along, each row is computed as the first is."""
        moved = self._runner.run([np.roll(batch, 1, axis=0) for batch in batches])
        for before, after in zip(self._runner.run(batches), moved, strict=True):
            expected = np.roll(before.astype(float), before.size // self._program.batch)
            largest = np.abs(expected[np.isfinite(expected)]).max(initial=0)
            if not np.allclose(after, expected, rtol=0, atol=TOLERANCE * largest, equal_nan=True):
                raise UnsupportedError(
                    f"The binary takes {self._program.batch} samples at once, and an answer depends on the sample's "
                    "place among them. It has no model of one sample. Use a build for a batch of 1."
                )
        self._is_checked = True


def _first(views: Sequence[View], arrays: Sequence[np.ndarray]) -> list[np.ndarray]:
    return [array[: view.buffer.size] for view, array in zip(views, arrays, strict=True)]
