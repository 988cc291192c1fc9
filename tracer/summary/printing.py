"""A summary as text: its loops, its stores, and the formula of an element."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator
from typing import Any

from btdsec.tracer.summary.formulas.formula import Formula
from btdsec.tracer.summary.summary import Summary
from btdsec.tracer.symbolic.arithmetic import to_float
from btdsec.tracer.symbolic.guards import as_value
from btdsec.tracer.symbolic.loops import Loop
from btdsec.tracer.symbolic.memory import HEAP, STACK
from btdsec.tracer.symbolic.specification import NODES, VALUES, operands
from btdsec.tracer.symbolic.values import Linear, Node, Value

MAX_NODES = 40  # in one line
SHOWN_TERMS = 3  # of one sum
SIGNS = {
    "fadd": "+", "fsub": "-", "fmul": "*", "fdiv": "/", "flt": "<", "fle": "<=", "feq": "==", "lt": "<", "mul": "*",
}  # fmt: skip
Namer = Callable[[int], str | None]  # the name of an address, if it has one


class Printer:
    """For the stores at some positions, and the loops around and among them."""

    def __init__(self, summary: Summary, positions: list[int], namer: Namer) -> None:
        self._summary, self._namer = summary, namer
        self._stores = [summary.writers.stores[position] for position in positions]
        nests = {store.site.nest[0] for store in self._stores if store.site.loop}
        loops = (loop for loop in summary.schedule.trips if loop.nest[0] in nests)
        self._loops = sorted(loops, key=lambda loop: (loop.start, len(loop.nest)))
        self._numbers = {loop: number for number, loop in enumerate(self._loops, 1)}
        self._carried: dict[Node, str] = {}
        self._left = 0

    def loops(self) -> Iterator[str]:
        for loop in self._loops:
            trips, where = self._summary.schedule.trips[loop], self._summary.where(loop.address)
            yield f"{'  ' * (len(loop.nest) - 1)}for {self._counter(loop)} in range({trips})  # at {where}"

    def lines(self) -> Iterator[str]:
        """The first lane of each store, and after it the values that loops carry into it."""
        shown = 0
        for _, (store, *lanes) in itertools.groupby(self._stores, lambda store: store.at):
            address = self._line(self._summary.schedule.resolve.address(store.address), "address")
            guard = "" if store.guard is True else f" if {self._line(as_value(store.guard), 'boolean')}"
            where = self._summary.where(store.at) + f", and {len(lanes)} more lanes" * bool(lanes)
            yield f"[{address}] = {self._line(store.value, 'float')}{guard}  # at {where}"
            while shown < len(self._carried):  # one carried value may bring up the next
                phi = next(itertools.islice(self._carried, shown, None))
                loop, shown = operands(phi)["loop"], shown + 1
                first, following = self._line(operands(phi)["first"], "float"), self._line(loop.following(phi), "float")
                yield f"  {self._carried[phi]} = {first}, and after each {self._counter(loop)}: {following}"

    def _counter(self, loop: Loop) -> str:
        return f"i{self._numbers.setdefault(loop, len(self._numbers) + 1)}"

    def _line(self, value: Value, kind: str) -> str:
        self._left = MAX_NODES
        return self._bare(value, kind)

    def _bare(self, value: Value, kind: str) -> str:
        """A value without the brackets that it would need as an operand."""
        text, simple = self._value(value, kind), self._summary.operands.simple(value)
        return text[1:-1] if isinstance(simple, Node) and text.startswith("(") else text

    def _value(self, value: Any, kind: str) -> str:
        value, self._left = self._summary.operands.simple(value), self._left - 1
        if isinstance(value, int):
            return self._number(value, kind)
        if self._left < 0:
            return "…"
        if isinstance(value, Linear):
            terms = sorted(value.terms, key=lambda term: -abs(term[1]))
            texts = [f"{factor}*" * (factor != 1) + self._value(node, "integer") for node, factor in terms]
            return " + ".join([self._number(value.const, kind)] * bool(value.const) + texts).replace("+ -", "- ")
        return self._node(value, kind)

    def _node(self, node: Node, kind: str) -> str:
        named = operands(node)
        if node.op == "counter":
            return self._counter(named["loop"])
        if node.op == "phi":
            return self._carried.setdefault(node, f"v{len(self._carried) + 1}")
        if node.op in ("load", "fetch", "table"):
            if kind == "float" and (number := self._summary.wording.literal(node)) is not None:
                return f"{number:.7g}"
            return f"[{self._value(self._summary.schedule.resolve.address(named['address']), 'address')}]"
        if node.op == "exit":
            return f"after({self._counter(named['loop'])}, {self._bare(named['value'], kind)})"
        texts = [
            self._value(arg, kind if own == "word" else own) if own in VALUES else str(arg)
            for _, own, arg in NODES[node.op].named(node.args)
            if own in (*VALUES, "number", "text")
        ]
        if node.op in ("choice", "select"):
            return f"not {texts[0]}" if node.args[1:] == (0, 1) else "({} ? {} : {})".format(*texts)
        return f"({f' {SIGNS[node.op]} '.join(texts)})" if node.op in SIGNS else f"{node.op}({', '.join(texts)})"

    def _number(self, number: int, kind: str) -> str:
        if kind == "float":
            return f"{float(to_float(number & 0xFFFF_FFFF)):.7g}"
        if kind != "address":
            return str(number)
        address = number & self._summary.memory.mask
        if address in STACK or address in HEAP:
            return f"stack-{STACK.stop - address:#x}" if address in STACK else f"heap+{address - HEAP.start:#x}"
        return self._namer(address) or f"{address:#x}"


def formula_text(formula: Formula, namer: Namer, depth: int = 8) -> str:
    """The first terms of each sum, and how many more there are."""
    if formula.bits is not None:
        return f"{formula.bias:.4g}"
    if not depth:
        return "…"
    reads = zip(formula.addresses[:SHOWN_TERMS].tolist(), formula.weights, strict=False)
    parts = [(weight, namer(address) or f"[{address:#x}]") for address, weight in reads]
    for term, weight in formula.terms[:SHOWN_TERMS]:
        args = [formula_text(arg, namer, depth - 1) for arg in term.args[:SHOWN_TERMS]]
        args += [f"{len(term.args) - SHOWN_TERMS} more"] * (len(term.args) > SHOWN_TERMS)
        parts.append((weight, f"{'' if term.op == 'shared' else term.op}({', '.join(args)})"))
    texts, more = [f"{w:.4g}*" * bool(w != 1) + text for w, text in parts], len(formula.addresses) + len(formula.terms)
    texts += [f"({more - len(parts):,} more terms)"] * (more > len(parts)) + [f"{formula.bias:.4g}"] * bool(
        formula.bias
    )
    return " + ".join(texts).replace("+ -", "- ")
