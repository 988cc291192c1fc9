"""Conditional execution, as choices between the new and the old contents of whatever an instruction writes."""

from __future__ import annotations

from typing import Any

from btdsec.tracer.isa.base import Handler, Instruction
from btdsec.tracer.symbolic.loops import State
from btdsec.tracer.symbolic.machine import Machine
from btdsec.tracer.symbolic.values import Node, Value, negation
from btdsec.tracer.symbolic.words import choice


def _assuming(value: Any, holds: Value, fails: Value) -> Value:
    """Earlier instructions under the same condition are settled, or what they replaced would seem still to matter."""
    if type(value) is Node and value.op == "choice" and value.args[0] in (holds, fails):
        return value.args[1 if value.args[0] == holds else 2]
    return value


def predicated(handler: Handler, condition: str) -> Handler:
    def execute(m: Machine, i: Instruction) -> None:
        holds = m.flags()(condition)
        state, guard = m.state, m.guard
        taken = m.guards.both(guard, m.guards.of(holds))
        if taken is guard:
            handler(m, i)
        elif taken is not False:
            fails = negation(holds)
            m.state, m.guard = State(lambda location: _assuming(state[location], holds, fails)), taken
            handler(m, i)
            for location, value in m.state.items():
                state[location] = choice(holds, value, _assuming(state[location], fails, holds))
            m.state, m.guard = state, guard

    return execute
