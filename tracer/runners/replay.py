"""Runs the network of an executable inside that executable's own process, from a checkpoint."""

from __future__ import annotations

import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Self

import numpy as np

from btdsec.tracer import limits
from btdsec.tracer.errors import RunError
from btdsec.tracer.process import by_arguments, by_files
from btdsec.tracer.process.inference import Inference
from btdsec.tracer.process.tracee import Stop
from btdsec.tracer.process.words import Words
from btdsec.tracer.program import Buffer, Call, Program
from btdsec.tracer.runners.base import WHOLE
from btdsec.tracer.runners.calls import conformed

Watch = tuple[Stop, list[tuple[Buffer, Words]]]  # a place to pass, and the buffers that are complete there


class Replay:
    """A `Runner` whose executable starts on first use, and again after a failure."""

    name = WHOLE

    def __init__(self, program: Program) -> None:
        self.program, self._lock = program, threading.RLock()
        self._inference: Inference | None = None
        self.watches: list[Watch] = []  # they hold addresses, and so end with the process

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        inference, self._inference, self.watches = self._inference, None, []
        if inference is not None:
            inference.tracee.close()

    @contextmanager
    def running(self) -> Iterator[Inference]:
        launch = self.program.launch
        assert launch is not None
        with self._lock:
            try:
                if self._inference is None:
                    self._inference = (by_files if launch.entry is None else by_arguments).locate(launch)
                    self._inference.tracee.seconds = limits.NATIVE_SECONDS
                yield self._inference
            except BaseException as cause:
                self.close()
                if isinstance(cause, OSError):
                    raise RunError(f"The binary's memory could not be reached ({cause.strerror}).") from cause
                raise

    def run(self, inputs: Sequence[np.ndarray]) -> list[np.ndarray]:
        (values,) = conformed(self.program.inputs, inputs)
        with self.running() as inference:
            return inference.run(values)

    def trace(self, inputs: Sequence[np.ndarray]) -> dict[Buffer, np.ndarray]:
        """The outputs, and what is being watched."""
        (values,), contents = conformed(self.program.inputs, inputs), dict[Buffer, np.ndarray]()
        with self.running() as inference:
            inference.replay([(inference.input, values)], () if self.watches else inference.route)
            for stop, buffers in self.watches:
                inference.follow([stop])
                contents |= {buffer: words.read(inference.tracee.memory) for buffer, words in buffers}
            pairs = zip(self.program.outputs, inference.outputs, strict=True)
            return contents | {view.buffer: words.read(inference.tracee.memory) for view, words in pairs}

    def constants(self) -> dict[Buffer, np.ndarray]:
        return {}

    def call(self, call: Call, inputs: Sequence[np.ndarray]) -> list[np.ndarray]:
        """Its one call is the whole network."""
        return self.run(inputs)
