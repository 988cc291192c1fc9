"""What a call does that no network can: each check raises the refusal that names it."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np

from btdsec.tracer.errors import BtdsecError, SpecialCaseError
from btdsec.tracer.memory import Spans
from btdsec.tracer.program import RESERVED
from btdsec.tracer.summary.accesses.dependences import Dependences
from btdsec.tracer.summary.accesses.reaching_stores import ReachingStores
from btdsec.tracer.summary.accesses.schedule import Schedule
from btdsec.tracer.summary.audit.special_cases import SIGNS, Wording, argument_in, nodes_behind, special_case
from btdsec.tracer.summary.interpreting.interpreter import Interpreter
from btdsec.tracer.symbolic.guards import as_value
from btdsec.tracer.symbolic.loops import Loop, Resolver
from btdsec.tracer.symbolic.values import DATA, Node, Value, free

_COMPARES = re.compile(r"v?u?comis|v?cmp\w+[ps][sd]$|fcm|vcmp|vceq")


class ZeroSkipError(SpecialCaseError):
    """A loop ends on a test against no constant but zero. It may only skip zeros, which running the kernel shows."""


def _tests(wording: Wording, nodes: Iterable[Node]) -> list[Node]:
    """Those that compare data, and not counters."""
    return [node for node in nodes if node.op in SIGNS and (node.op[0] == "f" or wording.is_equality(node))]


def _refusal(
    wording: Wording, values: Iterable[Any], address: str, elements: str, cause: str = ""
) -> BtdsecError | None:
    nodes = list(nodes_behind(values))
    tests = _tests(wording, nodes)
    tests = list(filter(wording.is_telling, tests)) or tests
    case = {"address": address, "condition": wording.condition(tests), "elements": elements}
    return argument_in(nodes) or (special_case([case], cause) if tests else None)


def cause_of(failure: BtdsecError, interpreter: Interpreter, wording: Wording, *, returned: bool) -> BtdsecError | None:
    """Why a function could not be summarised, if an argument or a test of the data is to blame.

    `returned` says whether its code was interpreted to the end.
    """
    machine, where, cause = interpreter.machine, interpreter.where, str(failure)
    if not returned:
        guards = [
            as_value(g) for g in (machine.guard, *[loop.guard for loop in machine.loops if loop.end == loop.start])
        ]
        nodes = list(nodes_behind(guards))
        blamed = any(node.op == "argument" or wording.is_telling(node) for node in nodes)
        return _refusal(wording, guards, where(machine.at), "the whole call", cause) if blamed else None
    resolve = Resolver(machine.memory.address_bits)
    for loop in machine.loops:
        if DATA in free(resolve(loop.last)):
            refusal = _refusal(wording, [loop.repeats], where(loop.address), "all that follows the loop", cause)
            tests = _tests(wording, nodes_behind([loop.repeats]))
            if not isinstance(refusal, SpecialCaseError) or any(any(wording.constants(node)) for node in tests):
                return refusal
            # Jump threading makes such a loop of an activation, whose test is for the sign of a computed value.
            is_odd = any(wording.is_equality(node) or wording.reads_input(node) for node in tests)
            return ZeroSkipError(str(refusal), refusal.cases) if is_odd else None
    return argument_in(nodes_behind(store.address for store in machine.stores))


def check_control(
    interpreter: Interpreter, schedule: Schedule, graph: Callable[[], Dependences], wording: Wording
) -> None:
    """Refuse a call that some inputs stop, or in which an equality decides whether whole loops of the graph run."""
    machine = interpreter.machine
    if DATA in free(schedule.resolve(ending := as_value(machine.guard))):
        where = interpreter.where((interpreter.stops or [machine.at])[-1])
        if refusal := _refusal(wording, [ending], where, "the whole call, which never returns"):
            raise refusal
    for loop, guard in gates(graph()) if _gated(schedule, {loop.nest[0] for loop in machine.loops}) else ():
        certain = any(node.op == "argument" or wording.is_equality(node) for node in nodes_behind([guard]))
        if certain and (refusal := _refusal(wording, [guard], interpreter.where(loop.address), "a whole loop")):
            raise refusal


def gates(graph: Dependences) -> list[tuple[Loop, Value]]:
    """The outermost loops with stores of the graph that run for some data only, and their guards."""
    sites = (graph.writers.stores[position].site for position in graph.stores)
    return _gated(graph.schedule, dict.fromkeys(site.nest[0] for site in sites if site.loop))


def _gated(schedule: Schedule, loops: Iterable[Loop]) -> list[tuple[Loop, Value]]:
    guards = ((loop, as_value(loop.guard)) for loop in loops)
    return [(loop, guard) for loop, guard in guards if DATA in free(schedule.resolve(guard))]


def check_strays(interpreter: Interpreter, writers: ReachingStores, ports: Sequence[range], wording: Wording) -> None:
    """Refuse a store behind one of the caller's pointers that no trial run made."""
    memory = interpreter.machine.memory
    known = Spans([RESERVED, *ports, *[range(segment.address, segment.end) for segment in memory.segments]])
    for family in writers.families:
        ends = np.array(family.span) if family.base != 0 else family.offsets
        if family.span[0] <= family.span[1] and not known.holds(ends).all():
            store = writers.stores[family.members[-1 if family.base != 0 else known.holds(ends).argmin()]]
            guards = writers.schedule.data_guards(store.site.loop, store.guard)
            if refusal := _refusal(wording, guards, interpreter.where(store.at), "memory outside the outputs"):
                raise refusal


def nan_tests(interpreter: Interpreter) -> list[str]:
    """The addresses of the instructions that test for NaN, by comparing a number with itself or for order."""
    found = (
        row.address
        for row in interpreter.instructions()
        if _COMPARES.match(row.mnemonic) and ("ord" in row.mnemonic or row.operands[-1:] == row.operands[-2:-1])
    )
    return [interpreter.where(address) for address in sorted(set(found))]
