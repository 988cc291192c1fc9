"""What every runner offers."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Protocol, Self

import numpy as np

from btdsec.tracer.program import Buffer, Call

# Under these, the system loads the file, so a mistake in btdsec's loader cannot be on both sides of a comparison.
INDEPENDENT_RUNNERS = SYSTEM, WHOLE = ("system loader, confined", "whole process, confined")


class Runner(Protocol):
    """The original binary as a function. All arrays are flat."""

    @property
    def name(self) -> str: ...

    def __enter__(self) -> Self: ...

    def __exit__(self, *_: object) -> None: ...

    def close(self) -> None:
        """Also stops a request that another thread has in flight. The next request starts the binary again."""

    def run(self, inputs: Sequence[np.ndarray]) -> list[np.ndarray]:
        """The outputs for one sample."""

    def trace(self, inputs: Sequence[np.ndarray]) -> dict[Buffer, np.ndarray]:
        """The contents of every buffer that is computed from the inputs."""

    def constants(self) -> dict[Buffer, np.ndarray]:
        """The read-only results of the calls that do not depend on the inputs."""

    def call(self, call: Call, inputs: Sequence[np.ndarray]) -> list[np.ndarray]:
        """The outputs of one kernel, run alone on the given contents."""
