"""Picks the one term that a brief query keeps of a sum of many functions, as a pool over activations is.

It is the term that reads furthest. That is the same one in every lane, where the order of the terms is not.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from btdsec.tracer.summary.formulas.dag import CONSTANT, READ, Dag
from btdsec.tracer.symbolic.loops import Resolver
from btdsec.tracer.symbolic.values import DATA, LOADS, Linear, Node, Value, parts

MANY = 12  # terms
MAX_DEPTH = 32  # of the operations between a term and a read


def leading_reads(dag: Dag, rows: np.ndarray) -> np.ndarray:
    """For each row, an address that it reads, or 0."""
    for _ in range(MAX_DEPTH):
        first, second = dag.args[0, rows], dag.args[1, rows]
        rows = np.where(first, np.where(dag.code[first] == CONSTANT, second, first), rows)
    return np.where(dag.code[rows] == READ, dag.payload[rows], 0)


def furthest_addend(total: Value, plain: Callable[[Value], Value], resolve: Resolver, seen: set[Node]) -> Value | None:
    """That term, if the code spells out a sum of many roundings. To unfold the others would take most of the time.

    `seen` gets the partial sums, which are not looked into again.
    """
    addends, todo = [], [total]
    while todo:
        if type(value := plain(todo.pop())) is Node and value.op == "fadd" and value not in seen:
            seen.update([] if value is total else [value])
            todo += value.args
        else:
            addends.append(value)
    if len(addends) <= MANY:
        return None
    offsets = {addend: _furthest_offset(addend, plain, resolve) for addend in addends}
    return max(
        (addend for addend in addends if offsets[addend] is not None), key=lambda a: offsets[a] or 0, default=None
    )


def _furthest_offset(term: Value, plain: Callable[[Value], Value], resolve: Resolver) -> int | None:
    """The largest constant in the addresses that a term reads. None unless it is a rounding of plain loads."""
    offsets, seen, todo = [], set[Node](), list[Any]([term])
    while todo:
        value = plain(todo.pop())
        if type(value) is Linear:
            todo += [node for node, _ in value.terms]
        elif type(value) is Node and value not in seen and DATA in value.free:
            seen.add(value)
            if value.op in LOADS:
                offsets.append(parts(resolve.address(value.args[0]))[1])
            elif value.op in ("phi", "exit"):
                return None
            else:
                todo += [arg for arg in value.args if isinstance(arg, Node | Linear)]
    return max(offsets, default=None) if any(node.op == "ftoi" for node in seen) else None
