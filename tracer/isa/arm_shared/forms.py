"""The ways in which a vector instruction applies an operation to its operands' lanes."""

from __future__ import annotations

from collections.abc import Callable
from functools import reduce
from typing import Any

from btdsec.tracer.isa.base import Handler, Instruction
from btdsec.tracer.symbolic.machine import Machine
from btdsec.tracer.symbolic.values import Value

ArmLane = Callable[..., Value]
Extension = Callable[[Value, int], Value] | None


def _lanes(m: Machine, operand: Any, extend: Extension) -> list[Value]:
    lanes = operand.lanes(m)
    return [extend(lane, operand.bits) for lane in lanes] if extend else lanes


def lanewise(lane: ArmLane, *, extend: Extension = None, accumulates: bool = False, sized: bool = False) -> Handler:
    """`sized` passes the width of the target's lanes last.

    One lane is repeated. Where the counts differ otherwise, the longer operand takes part with its upper half.
    """

    def execute(m: Machine, i: Instruction) -> None:
        target = i.operands[0]
        count = min(target.count, i.operands[1].count)
        columns = [_lanes(m, operand, extend) for operand in i.operands[0 if accumulates else 1 :]]
        if sized:
            columns.append([target.bits])
        results = list(map(lane, *[column * count if len(column) == 1 else column[-count:] for column in columns]))
        target.assign(m, results if count == target.count else target.lanes(m)[:count] + results)

    return execute


def pairwise(lane: ArmLane, *, extend: Extension = None, accumulates: bool = False) -> Handler:
    def execute(m: Machine, i: Instruction) -> None:
        target, lanes = i.operands[0], [x for operand in i.operands[1:] for x in _lanes(m, operand, extend)]
        results = list(map(lane, lanes[::2], lanes[1::2]))
        target.assign(m, list(map(lane, target.lanes(m), results)) if accumulates else results)

    return execute


def across(lane: ArmLane, *, extend: Extension = None) -> Handler:
    return lambda m, i: i.operands[0].assign(m, [reduce(lane, _lanes(m, i.operands[1], extend))])
