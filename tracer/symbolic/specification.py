"""The one table of what each kind of `Node` takes and means, and a check of a value against it.

A value is a Python int, a `Linear` form over nodes, or a `Node`. Its type says how its bits are to be read. A *word*
has no type yet: moves make words, and the operation that uses one decides whether it is an integer or a float.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any, Literal

from btdsec.tracer.symbolic import numeric
from btdsec.tracer.symbolic.arithmetic import COMPARISONS, OPERATIONS, REAL
from btdsec.tracer.symbolic.loops import Loop
from btdsec.tracer.symbolic.memory import Memory, Site
from btdsec.tracer.symbolic.values import Linear, Node, Value

Type = Literal["word", "integer", "float", "boolean"]
VALUES = ("word", "integer", "float", "boolean")
# The other kinds of operand, and the Python types that they have.
_STATIC: dict[str, type | tuple[type, ...]] = {
    "number": int, "text": str, "loop": Loop, "site": Site, "memory": Memory, "object": object,
}  # fmt: skip


@dataclass(frozen=True)
class NodeSpecification:
    type: Type
    operands: dict[str, str]  # each one's name, to a `Type` or a kind in `_STATIC`
    meaning: str
    repeats: int = 0  # so many of the last operands come any number of times
    # Over arrays of bit patterns. A node without one needs a loop's history or memory, which `unfolding` supplies.
    evaluator: Callable[..., Any] | None = None

    def named(self, args: tuple[Any, ...]) -> Iterator[tuple[str, str, Any]]:
        """The name and the kind of each operand, with the operand."""
        rows, fixed = list(self.operands.items()), len(self.operands) - self.repeats
        for position, arg in enumerate(args):
            yield *rows[position if position < fixed else fixed + (position - fixed) % self.repeats], arg


def _row(op: str, result: Type, operands: str, meaning: str, repeats: int = 0) -> tuple[str, NodeSpecification]:
    kinds = dict(operand.split(":") for operand in operands.split())
    return op, NodeSpecification(result, kinds, meaning, repeats, OPERATIONS.get(op) or numeric.TABULATED.get(op))


_BINARY = ("fadd", "fsub", "fmul", "fdiv", "fmax", "fmin", "pow")
_INTEGER = ("add", "mul", "and", "or", "xor", "sdiv", "udiv", "mulhu", "mulhs")
NODES = dict(
    [
        *(_row(op, "float", "a:float b:float" if op in _BINARY else "a:float", "in float32") for op in REAL),
        *(_row(op, "boolean", "a:float b:float", "a comparison in which NaN never occurs") for op in COMPARISONS),
        *(_row(op, "integer", "a:integer b:integer", "in 64 bits, wrapping around") for op in _INTEGER),
        *(_row(op, "integer", "a:integer count:integer", "a shift") for op in ("shl", "shr", "sar")),
        *(_row(op, "integer", "a:integer bits:number", "the low bits, extended") for op in ("zext", "sext")),
        _row("lt", "boolean", "a:integer b:integer", "a < b, signed"),
        _row("ltu", "boolean", "a:integer b:integer", "a < b, unsigned"),
        _row("zero", "boolean", "a:integer", "a == 0"),
        _row("select", "integer", "test:boolean a:integer b:integer", "a where the test holds, else b"),
        _row("clip", "integer", "a:integer low:number high:number", "a, saturated"),
        _row("itof", "float", "a:integer", "the nearest float"),
        _row("ftoi", "integer", "a:float", "rounded towards zero"),
        _row("htof", "float", "a:integer", "the float16 in the low bits"),
        _row("ftoh", "integer", "a:float", "the bits of the nearest float16"),
        # Moves, which keep a word's type open.
        _row("choice", "word", "test:boolean a:word b:word", "a where the test holds, else b"),
        _row("bitwise", "word", "op:text a:word b:word", "and, or or xor, as on a float's sign or a mask"),
        _row("join", "word", "low:word high:word", "two words as 64 bits"),
        _row("high", "word", "pair:word", "bits 32 to 63"),
        _row("field", "word", "word:word shift:number bits:number", "some bits, zero-extended"),
        _row("deposit", "word", "word:word value:word shift:number bits:number", "the word with some bits replaced"),
        # Memory.
        _row("load", "word", "address:integer site:site size:number", "what the last earlier store left there"),
        _row("fetch", "integer", "address:integer site:site size:number", "a load, read as an integer"),
        _row("table", "integer", "address:integer memory:memory size:number", "a load from read-only memory"),
        _row("spill", "word", "loaded:word stored:word", "a load whose store is known, unless it is an array's"),
        # Loops.
        _row("counter", "integer", "loop:loop", "the iteration, from 0"),
        _row("phi", "word", "loop:loop location:object first:word", "what a location holds as an iteration begins"),
        _row("opaque", "integer", "phi:word", "a carried integer that depends on the data"),
        _row("exit", "word", "loop:loop value:word", "the value in the loop's last iteration"),
        _row("iteration", "word", "loop:loop number:number value:word", "the value in one iteration"),
        _row("bound", "integer", "", "a variable that `last` or `system` binds"),
        _row("last", "integer", "counter:integer repeats:boolean patience:object", "the first counter to end a loop"),
        _row("recurrence", "integer", "steps:integer system:word", "the system's first variable after so many steps"),
        _row("system", "word", "table:object counter:integer variable:integer start:integer step:integer", "", 3),
        # What no output may depend on.
        _row("flags", "word", "conditions:object", "the condition flags, which are computed when they are tested"),
        _row("argument", "word", "kind:text position:number", "an argument that nobody gave"),
        _row("undefined", "word", "", "a value that the processor, or btdsec's model of it, leaves open"),
    ]
)


def operands(node: Node) -> dict[str, Any]:
    """A node's operands by name."""
    return {name: arg for name, _, arg in NODES[node.op].named(node.args)}


def check(values: Iterable[Value]) -> int:
    """The number of nodes in the values, and in all that their loops carry. A malformed one is a ValueError."""
    seen, todo = set[Node](), list(values)
    while todo:
        value = todo.pop()
        if isinstance(value, Linear):
            todo += [node for node, _ in value.terms]
        elif isinstance(value, Node) and value not in seen:
            seen.add(value)
            todo += _checked_operands(value)
            todo += [operands(value)["loop"].following(value)] if value.op == "phi" else []
    return len(seen)


def _checked_operands(node: Node) -> list[Value]:
    if (row := NODES.get(node.op)) is None:
        raise ValueError(f"{node.op} is no operation")
    extra = len(node.args) - len(row.operands)
    if extra < 0 or (extra % row.repeats if row.repeats else extra):
        raise ValueError(f"{node.op} takes {', '.join(row.operands) or 'nothing'}, and has {len(node.args)} operands")
    for name, kind, arg in row.named(node.args):
        if not isinstance(arg, _STATIC.get(kind, (int, Node, Linear))):
            raise ValueError(f"the {name} of {node.op} is a {type(arg).__name__}, and must be a {kind}")
    return [arg for _, kind, arg in row.named(node.args) if kind in VALUES]
