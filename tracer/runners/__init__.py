"""Runs the original binary, in an emulator or in a confined child, and never in this process."""

from __future__ import annotations

from btdsec.tracer.program import Program
from btdsec.tracer.runners.runner import Runner

__all__ = ["Runner", "start"]


def start(program: Program) -> Runner:
    return Runner(program)
