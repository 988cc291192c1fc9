"""Finds the registers that a loop only seems to change: some paths borrow them, and reload them from a spill."""

from __future__ import annotations

from typing import Any

from btdsec.tracer.symbolic.values import DATA, Node, Value, free, integer


def restored(copy: Value, nest: tuple[Any, ...]) -> Value | None:
    """What `copy` holds on every path, if that was computed outside the innermost loop of `nest`."""
    for depth in reversed(range(len(nest))):
        value = _only_source(copy, nest[:depth], seen := set[Value]())
        if value is not None and all(v is not DATA and v.args[0] in nest[:depth] for v in free(value)):
            for spill in (
                node for node in seen if isinstance(node, Node) and node.op == "spill" and node.reading is None
            ):
                spill.reading = value  # which has it checked, later, that no store to an array came in between
            return value
    return None


def _only_source(copy: Value, outside: tuple[Any, ...], seen: set[Value]) -> Value | None:
    sources: set[Value] = set()
    todo: list[Value] = [copy]
    while todo and len(sources) < 2:
        value = todo.pop()
        if value in seen:
            continue
        seen.add(value)
        if isinstance(value, Node) and value.op in ("spill", "exit", "choice"):
            todo += value.args[1:]
        elif isinstance(value, Node) and value.op == "phi" and (loop := value.args[0]) not in outside:
            if loop.end == loop.start:  # its body has not been interpreted to the end
                return None
            todo += [value.args[2], loop.following(value)]
        else:
            sources.add(integer(value))
    return sources.pop() if len(sources) == 1 else None
