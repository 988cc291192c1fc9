"""An interpreter for the part of IREE's VM that a network of fixed shape uses."""

from __future__ import annotations

import operator
import re
import struct
from collections import defaultdict
from collections.abc import Callable, Iterator
from typing import Any

from btdsec.tracer import limits
from btdsec.tracer.errors import UnsupportedError
from btdsec.tracer.formats.iree.module import VmFunction, VmModule
from btdsec.tracer.formats.relocations import signed
from btdsec.tracer.reader import printable

REFERENCE, MOVE, IMPORT = 0x8000, 0x4000, 0x8000_0000
BRANCH, BRANCH_IF, CALL, CALL_VARIADIC, RETURN, FAIL, DISCARD = 0x56, 0x57, 0x58, 0x59, 0x5A, 0x5B, 0x85
YIELDING_CALL, YIELDING_CALL_VARIADIC = 0x87, 0x88
Row = tuple[str, str, Callable[..., Any]]  # operands, result, meaning. i, I, r: registers; 4, 8: immediate bytes


def _arithmetic(kind: str, add: int, bitwise: int, shift: int, compare: int) -> dict[int, Row]:
    pair, mask = kind * 2, (1 << (32 if kind == "i" else 64)) - 1
    return {
        add: (pair, kind, operator.add),
        add + 1: (pair, kind, operator.sub),
        add + 2: (pair, kind, operator.mul),
        add + 3: (pair, kind, lambda a, b: abs(a) // abs(b) * (1 if (a < 0) == (b < 0) else -1)),
        add + 4: (pair, kind, lambda a, b: (a & mask) // (b & mask)),
        add + 6: (pair, kind, lambda a, b: (a & mask) % (b & mask)),
        bitwise: (kind, kind, operator.invert),
        bitwise + 1: (pair, kind, operator.and_),
        bitwise + 2: (pair, kind, operator.or_),
        bitwise + 3: (pair, kind, operator.xor),
        shift: (kind + "i", kind, lambda a, b: a << (b & 63)),
        shift + 1: (kind + "i", kind, lambda a, b: a >> (b & 63)),
        shift + 2: (kind + "i", kind, lambda a, b: (a & mask) >> (b & 63)),
        compare: (pair, "i", operator.eq),
        compare + 1: (pair, "i", operator.ne),
        compare + 2: (pair, "i", operator.lt),
        compare + 3: (pair, "i", lambda a, b: a & mask < b & mask),
        compare + 4: (kind, "i", bool),
    }


OPERATIONS: dict[int, Row] = {
    0x0C: ("", "i", int),
    0x0D: ("4", "i", int),
    0x0E: ("", "I", int),
    0x0F: ("8", "I", int),
    0x10: ("", "r", lambda: None),
    0x1C: ("iii", "i", lambda condition, a, b: a if condition else b),
    0x1D: ("iII", "I", lambda condition, a, b: a if condition else b),
    0x1E: ("i4rr", "r", lambda condition, _type, a, b: a if condition else b),
    **_arithmetic("i", 0x22, 0x32, 0x3A, 0x49),
    **_arithmetic("I", 0x2A, 0x36, 0x3D, 0x4E),
    0x40: ("i", "i", lambda a: a & 0xFF),
    0x41: ("i", "i", lambda a: a & 0xFFFF),
    0x42: ("I", "i", int),
    0x43: ("i", "i", lambda a: signed(a & 0xFF, 8)),
    0x44: ("i", "i", lambda a: a & 0xFF),
    0x45: ("i", "i", lambda a: signed(a & 0xFFFF, 16)),
    0x46: ("i", "i", lambda a: a & 0xFFFF),
    0x47: ("i", "I", int),
    0x48: ("i", "I", lambda a: a & 0xFFFF_FFFF),
    0x53: ("rr", "i", operator.is_),
    0x54: ("rr", "i", operator.is_not),
    0x55: ("r", "i", lambda a: a is not None),
    0x5C: ("4", "i", lambda _import: 1),
    0x6E: ("r", "I", len),
    0x79: ("", "", lambda: None),  # the start of a block
}


class Activation:
    """One function's code and registers. A 64-bit integer lies in two neighbouring registers."""

    def __init__(self, code: bytes) -> None:
        self.code, self.counter = code, 0
        self.registers: dict[int, Any] = defaultdict(int)

    def fetch(self, layout: str) -> int:
        (value,) = struct.unpack_from(f"<{layout}", self.code, self.counter)
        self.counter += struct.calcsize(layout)
        return int(value)

    def words(self, per_entry: int = 1) -> list[int]:
        self.counter += self.counter % 2
        return [self.fetch("H") for _ in range(per_entry * self.fetch("H"))]

    def get(self, kind: str, register: int) -> Any:
        if kind == "r":
            return self.registers.get(register & ~MOVE)
        low = self.registers[register]
        return signed(low | self.registers[register + 1] << 32, 64) if kind == "I" else signed(low, 32)

    def put(self, kind: str, register: int, value: Any) -> None:
        self.registers[register & ~MOVE if kind == "r" else register] = value if kind == "r" else value & 0xFFFF_FFFF
        if kind == "I":
            self.registers[register + 1] = value >> 32 & 0xFFFF_FFFF

    def operand(self, kind: str) -> Any:
        return self.fetch({"4": "i", "8": "q"}[kind]) if kind.isdigit() else self.get(kind, self.fetch("H"))

    def receive(self, kinds: str, arguments: list[Any]) -> None:
        integer, reference = 0, REFERENCE
        for kind, value in zip(kinds, arguments, strict=True):
            integer += integer % 2 if kind == "I" else 0
            self.put(kind, reference if kind == "r" else integer, value)
            integer, reference = integer + {"r": 0, "I": 2}.get(kind, 1), reference + (kind == "r")

    def branch(self, target: int, moves: list[int]) -> None:
        self.counter = target
        for source, destination in zip(moves[::2], moves[1::2], strict=True):
            kind = "r" if source & REFERENCE else "i"
            self.put(kind, destination, self.get(kind, source))


def kinds_of(function: VmFunction) -> tuple[str, str]:
    arguments, _, results = function.convention.replace("v", "").partition("_")
    return arguments, results


class IreeMachine:
    def __init__(self, module: VmModule, imports: Callable[[str, list[Any]], Any]) -> None:
        self.module, self.imports, self.steps = module, imports, 0
        numbers: dict[int, int] = defaultdict(int)
        references: dict[int, Any] = {}
        self.operations: dict[int, Row] = OPERATIONS | {
            0x00: ("4", "i", numbers.__getitem__),
            0x01: ("4i", "", numbers.__setitem__),
            0x04: ("4", "I", numbers.__getitem__),
            0x05: ("4I", "", numbers.__setitem__),
            0x08: ("44", "r", lambda index, _type: references.get(index)),
            0x09: ("44r", "", lambda index, _type, value: references.update({index: value})),
            0x11: ("4", "r", module.rodata.__getitem__),
        }

    def invoke(self, function: VmFunction, arguments: list[Any], depth: int = 0) -> list[Any]:
        frame, (parameters, results) = Activation(function.code), kinds_of(function)
        frame.receive(parameters, arguments)
        while (opcode := frame.fetch("B")) != RETURN:
            self.steps = limits.GRAPH_STEPS.check(self.steps + 1)
            if opcode in self.operations:
                operands, result, meaning = self.operations[opcode]
                value = meaning(*map(frame.operand, operands))
                if result:
                    frame.put(result, frame.fetch("H"), value)
            elif opcode in (CALL, CALL_VARIADIC, YIELDING_CALL, YIELDING_CALL_VARIADIC):
                self._call(frame, opcode, depth)
            else:
                _control(frame, opcode)
        return [frame.get(*pair) for pair in zip(results, frame.words(), strict=True)]

    def _call(self, frame: Activation, opcode: int, depth: int) -> None:
        ordinal = frame.fetch("I")
        callee = self.module.imports[ordinal - IMPORT] if ordinal & IMPORT else self.module.functions[ordinal]
        counts = frame.words() if opcode in (CALL_VARIADIC, YIELDING_CALL_VARIADIC) else []
        parameters, kinds = kinds_of(callee)
        arguments = list(_arguments(frame, parameters, counts, iter(frame.words())))
        if ordinal & IMPORT:
            value = self.imports(callee.name, arguments)
            results = list(value) if len(kinds) > 1 else [value] * len(kinds)
        else:
            results = self.invoke(callee, arguments, limits.GRAPH_DEPTH.check(depth + 1))
        resume = frame.fetch("I") if opcode in (YIELDING_CALL, YIELDING_CALL_VARIADIC) else None
        for kind, register, value in zip(kinds, frame.words(), results, strict=True):
            frame.put(kind, register, value)
        frame.counter = frame.counter if resume is None else resume


def _arguments(frame: Activation, parameters: str, counts: list[int], registers: Iterator[int]) -> Iterator[Any]:
    """In a calling convention, C and D enclose the types of a tuple that is repeated."""
    for position, kinds in enumerate(re.findall(r"C\w*?D|\w", parameters)):
        if len(kinds) == 1:
            yield frame.get(kinds, next(registers))
        else:
            rows = [[frame.get(kind, next(registers)) for kind in kinds[1:-1]] for _ in range(counts[position])]
            yield [row[0] if len(row) == 1 else row for row in rows]


def _control(frame: Activation, opcode: int) -> None:
    if opcode == BRANCH:
        frame.branch(frame.fetch("I"), frame.words(2))
    elif opcode == BRANCH_IF:
        condition, arms = frame.operand("i"), [(frame.fetch("I"), frame.words(2)) for _ in range(2)]
        frame.branch(*arms[0 if condition else 1])
    elif opcode == DISCARD:
        frame.words()
    elif opcode == FAIL:
        _status, length = frame.operand("i"), frame.fetch("H")
        message = printable(frame.code[frame.counter :][:length].decode(errors="replace"))
        raise UnsupportedError(f'The module gave up with "{message}". Use a build for the llvm-cpu backend.')
    else:
        raise UnsupportedError(f"The module uses the VM operation {opcode:#x}, which is not interpreted.")
