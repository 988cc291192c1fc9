"""Puts values in place of an integer's variables."""

from __future__ import annotations

from typing import Any

from btdsec.tracer.symbolic import numeric
from btdsec.tracer.symbolic.values import Linear, Node, Value, apply, interned, weighted


def rebuilt(op: str, args: list[Any]) -> Value:
    """An integer node over new operands, simplified."""
    if op == "system":
        return interned(op, numeric.Steps(), *args[1:], bound=(args[1], *args[2::3]))
    if op == "fetch":
        return args[1].memory.integer_at(*args)
    if op not in ("last", "recurrence", "table"):
        return apply(op, *args)
    node = interned(op, *args, bound=(args[0],) if op == "last" else ())
    return node if node.free else int(numeric.evaluate(node, {}))


def substitute(value: Value, forms: dict[Any, Any], variables: frozenset[Node] | None = None) -> Value:
    """Replace variables. `forms` also keeps each result, so a caller who passes it again saves the work."""
    return _substituted(value, forms, frozenset(forms) if variables is None else variables)


def _substituted(item: Any, forms: dict[Any, Any], wanted: frozenset[Node]) -> Any:
    if isinstance(item, Linear):
        return weighted([(_substituted(node, forms, wanted), factor) for node, factor in item.terms], item.const)
    if not isinstance(item, Node) or wanted.isdisjoint(item.free):
        return item
    if item not in forms:
        forms[item] = rebuilt(item.op, [_substituted(arg, forms, wanted) for arg in item.args])
    return forms[item]
