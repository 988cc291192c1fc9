"""The code's values as the unfolding sees them, and what each is computed from."""

from __future__ import annotations

from typing import Any

from btdsec.tracer.summary.accesses.copy_propagation import CopyPropagation
from btdsec.tracer.summary.accesses.reaching_stores import WORD, ReachingStores
from btdsec.tracer.symbolic.arithmetic import COMPARISONS, REAL
from btdsec.tracer.symbolic.memory import table_behind
from btdsec.tracer.symbolic.values import DATA, LOADS, Linear, Node, Value, free

_RAW = frozenset([*REAL, "htof", "ftoh", *COMPARISONS, *LOADS, "phi", "exit", "iteration", "choice", "bitwise"])


class Operands:
    def __init__(self, writers: ReachingStores, plain: CopyPropagation) -> None:
        self.writers, self._resolve, self._plain = writers, writers.schedule.resolve, plain
        self._known: dict[Value, tuple[Any, ...]] = {}

    def simple(self, value: Value) -> Any:
        """The value past spills and copies, and an integer in terms of counters."""
        value = self._plain(value)
        if type(value) is int or (type(value) is Node and (value.op in _RAW or value.reading is not value)):
            return value
        resolved = self._resolve(value)
        return self.simple(resolved) if type(resolved) is Node and resolved.op == "opaque" else resolved

    def of(self, value: Any) -> tuple[Any, ...]:
        """The operands of a simple value. A load's are those of its address."""
        found = self._known.get(value)
        if found is None:
            found = self._known[value] = tuple(map(self.simple, self._raw(value)))
        return found

    def stored(self, position: int) -> Any:
        """The simple value that the store at this position leaves."""
        value, size = self.writers.effect(position), self.writers.stores[position].size
        return self.simple(value if size == WORD else self._plain.part(value, 0, size))

    def _raw(self, value: Any) -> list[Any]:
        if type(value) is not Node:
            return [node for node, _ in value.terms if DATA in node.free or table_behind(node)]
        op, args = value.op, value.args
        if op in LOADS:
            args = (self._resolve.address(args[0]),)
        elif op == "phi":
            args = args[2], args[0].following(value)
        elif op in ("exit", "iteration"):
            args = args[-1:]
        elif op in ("choice", "select"):
            args = self._resolve(args[0]), *args[1:]
        return [arg for arg in args if isinstance(arg, (int, Node, Linear))]


def varies(value: Any) -> bool:
    """Whether a simple value is more than an expression in counters."""
    if type(value) is Node:
        return DATA in value.free or value.op == "phi"
    return DATA in free(value)
