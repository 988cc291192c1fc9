"""Words for code that belongs to no operator: what it tests, where, and what it touches."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np

from btdsec.tracer.errors import InputError, SpecialCaseError, StateError
from btdsec.tracer.summary.formulas.identities import HUGE
from btdsec.tracer.symbolic.arithmetic import to_float
from btdsec.tracer.symbolic.memory import Memory
from btdsec.tracer.symbolic.values import LOADS, Linear, Node, Value, parts

SIGNS = {"feq": "==", "flt": "<", "fle": "<=", "zero": "==", "lt": "<", "ltu": "<", "fmax": ">", "fmin": "<"}
SHOWN = 6  # tests or elements in one message
Case = dict[str, str]  # as in SpecialCaseError


def special_case(cases: list[Case], cause: str = "") -> SpecialCaseError:
    listed = "; ".join(f"at {c['address']}, on the condition {c['condition']}, for {c['elements']}" for c in cases[:3])
    more = f"; and {len(cases) - 3} more" if len(cases) > 3 else ""
    return SpecialCaseError(
        f"The code has a special case that is part of no layer: {listed}{more}{cause and f' ({cause})'}. "
        "It may be a hidden trigger: read the code there.",
        cases,
    )


def state_between_calls(addresses: Iterable[int], base: int) -> StateError:
    places = [f"{address - base:#x}" for address in sorted(addresses)]
    return StateError(
        f"The binary keeps state between calls: it reads what an earlier call left at {listing(places)}. "
        "No function of one input describes it. Assess an entry that keeps no state, or use a query attack."
    )


def missing_argument(which: str) -> InputError:
    return InputError(
        f"The function reads {which}, which nobody gave. List all of its arguments, as in "
        "target.call=[@input,64,@output,0.5]. A number with a point is a float, and 0.5d is a double."
    )


def argument_in(nodes: Iterable[Node]) -> InputError | None:
    found = next((node for node in nodes if node.op == "argument"), None)
    return missing_argument(f"its {found.args[0]} argument number {found.args[1]}") if found else None


def listing(words: list[str]) -> str:
    return ", ".join(words[:SHOWN]) + (f" and {len(words) - SHOWN:,} more" if len(words) > SHOWN else "")


def nodes_behind(values: Iterable[Any]) -> Iterator[Node]:
    """Every node from which the values are computed, without looking into memory."""
    seen, todo = set(), list(values)
    while todo:
        value = todo.pop()
        if isinstance(value, Linear):
            todo += [node for node, _ in value.terms]
        elif isinstance(value, Node) and value not in seen:
            seen.add(value)
            yield value
            todo += [value.args[2], value.args[0].following(value)] if value.op == "phi" else value.args


class Wording:
    """`source` names the input's element that a load reads, if it reads one."""

    def __init__(self, memory: Memory, source: Callable[[Node], str | None]) -> None:
        self._memory, self._source = memory, source

    def literal(self, value: Any) -> float | None:
        """The float that a value is in every call and every iteration."""
        value = _bare(value)
        if isinstance(value, Node) and value.op == "load" and isinstance(value.args[0], int):
            bits, known = self._memory.read(np.array([value.args[0]]), 4)
            value = int(bits[0]) if known[0] and self._source(value) is None else value
        return float(to_float(value & 0xFFFF_FFFF)) if isinstance(value, int) else None

    def is_equality(self, node: Node) -> bool:
        return node.op == "feq" or (node.op == "zero" and _compared_bits(node) is not None)

    def is_telling(self, node: Node) -> bool:
        """Whether it is a test other than an activation's of a sign, or a pool's of two elements or of its start."""
        if self.is_equality(node) or node.op not in SIGNS or node.op[0] != "f":
            return self.is_equality(node)
        return any(number and not number < -HUGE for number in self.constants(node))

    def reads_input(self, test: Node) -> bool:
        return any(self._operand(arg).startswith("input") for arg in test.args)

    def constants(self, node: Node) -> list[float]:
        """What a test compares against."""
        if node.op == "zero":
            return [] if (found := _compared_bits(node)) is None else [float(to_float(found[1]))]
        return [number for arg in node.args if (number := self.literal(arg)) is not None]

    def condition(self, tests: Iterable[Node]) -> str:
        texts = sorted({self._test(node) for node in tests}, key=lambda text: (len(text), text))
        return listing(texts) if texts else "that the loop reaches a certain index"

    def _test(self, node: Node) -> str:
        if node.op not in SIGNS:
            return f"that {node.op} is applied to {self._operand(node.args[-1])}"
        if node.op == "zero" and (found := _compared_bits(node)):
            return f"{self._operand(found[0])} == {float(to_float(found[1])):.7g}"
        left, right, sign = node.args[0], node.args[1] if len(node.args) > 1 else 0, SIGNS[node.op]
        if self.literal(left) is not None and node.op[0] == "f":
            left, right, sign = right, left, sign if node.op in ("fmax", "fmin") else sign.replace("<", ">")
        return f"{self._operand(left)} {sign} {self._operand(right)}"

    def _operand(self, value: Any) -> str:
        if (number := self.literal(value)) is not None:
            return f"{number:.7g}"
        value = _bare(value)
        is_load = isinstance(value, Node) and value.op in LOADS
        return (is_load and self._source(value)) or "a computed value"


def _bare(value: Any) -> Any:
    """Past spills, and past the loops that carry it unchanged."""
    while isinstance(value, Node):
        if value.op in ("spill", "exit") or (value.op == "phi" and value.args[0].following(value) is value):
            value = value.args[-1]
        elif value.op in ("join", "zext", "sext"):
            value = value.args[0]
        else:
            break
    return value


def _compared_bits(node: Node) -> tuple[Node, int] | None:
    """The load and the bits, if an integer test is for one value of a word in memory."""
    terms, const = parts(_bare(node.args[0]))
    load: Value | None = _bare(next(iter(terms))) if len(terms) == 1 else None
    is_word = isinstance(load, Node) and load.op in LOADS and load.args[2] == 4
    return (load, -const * next(iter(terms.values())) & 0xFFFF_FFFF) if is_word and isinstance(load, Node) else None
