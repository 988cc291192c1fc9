"""Runs the original binary, in an emulator or in a confined child, and never in this process."""

from __future__ import annotations

from btdsec.tracer.program import Program
from btdsec.tracer.runners.base import Runner
from btdsec.tracer.runners.calls import Calls
from btdsec.tracer.runners.interpreter import Interpreter
from btdsec.tracer.runners.samples import Samples

__all__ = ["Runner", "start"]


def start(program: Program) -> Runner:
    if program.embedded is not None:
        return Interpreter(program)
    if program.batched is not None:
        return Samples(program, program.batched)
    if program.launch is None:
        return Calls(program)
    from btdsec.tracer.runners.replay import Replay  # ptrace and SciPy, which most files do without

    return Replay(program)
