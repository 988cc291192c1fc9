"""x86-64 with SSE, AVX2, FMA and AVX-512, under the System V ABI or Microsoft's."""

from __future__ import annotations

from collections.abc import Sequence
from functools import lru_cache
from typing import Any

import capstone

from btdsec.tracer.isa.base import Flow, Instruction, InstructionSet
from btdsec.tracer.isa.x86 import avx512, doubles, masks, scalar, shuffles, vector
from btdsec.tracer.isa.x86.operands import X86Immediate, X86Register, parse
from btdsec.tracer.program import Image
from btdsec.tracer.symbolic.machine import Machine
from btdsec.tracer.symbolic.values import Value, add

ARGUMENTS: tuple[str, ...] = ("rdi", "rsi", "rdx", "rcx", "r8", "r9")
WINDOWS_ARGUMENTS: tuple[str, ...] = ("rcx", "rdx", "r8", "r9")
HOME_WORDS = 4  # on Windows a caller leaves these on the stack, for the callee to keep its arguments in
_PACKED = shuffles.HANDLERS | vector.HANDLERS | doubles.HANDLERS
HANDLERS = scalar.HANDLERS | _PACKED | {f"v{name}": handler for name, handler in _PACKED.items()}
HANDLERS |= avx512.HANDLERS | masks.HANDLERS
_HINTS = ("bnd ", "notrack ", "repz ")
_TRAPS = ("ud2", "int3", "hlt")
WINDOW = 1024  # bytes decoded at once


def _trap(m: Machine, i: Instruction) -> None:
    m.guard = False


@lru_cache(maxsize=1 << 16)
def _operands(text: str, rip: int) -> tuple[tuple[Any, ...], Any, bool]:
    """An instruction's operands, its AVX-512 mask, and whether that zeroes."""
    plain, mask, zeroes = masks.undecorated(text)
    return tuple([parse(part, rip if "rip" in part else 0) for part in plain.split(", ") if part]), mask, zeroes


def _instruction(address: int, size: int, mnemonic: str, text: str) -> Instruction:
    following = address + size
    if mnemonic.startswith(_HINTS):
        mnemonic = mnemonic.partition(" ")[2]
    if mnemonic in _TRAPS:
        return Instruction(address, following, mnemonic, (), _trap, Flow.RETURN)
    try:
        operands, mask, zeroes = _operands(text, following if "rip" in text else 0)
        instruction = Instruction(address, following, mnemonic, operands, HANDLERS[mnemonic])
        if mnemonic[0] == "v":
            masks.apply_to(instruction, mask, zeroes)
    except (KeyError, ValueError):
        return Instruction.unknown(address, f"{mnemonic} {text}")
    if mnemonic == "ret":
        instruction.flow = Flow.RETURN
    elif mnemonic[0] == "j" and isinstance(operands[0], X86Immediate):
        instruction.flow, instruction.target = Flow.JUMP if mnemonic == "jmp" else Flow.BRANCH, operands[0].number
    elif mnemonic == "jmp":
        instruction.flow = Flow.INDIRECT
    elif (
        mnemonic in ("add", "sub", "inc", "dec") and isinstance(operands[0], X86Register) and operands[0].name != "rsp"
    ):
        instruction.steps = operands[0].name
    elif mnemonic in ("mov", "lea", "pop", "xor") and isinstance(operands[0], X86Register):
        instruction.sets = operands[0].name
    return instruction


class X86(InstructionSet):
    address_bits = 64
    arguments, result = ARGUMENTS, "rax"

    def __init__(self, image: Image) -> None:
        super().__init__(image)
        self._capstone = capstone.Cs(capstone.CS_ARCH_X86, capstone.CS_MODE_64)
        self._decoded: dict[int, tuple[int, int, str, str]] = {}
        self.arguments = WINDOWS_ARGUMENTS if image.windows else ARGUMENTS
        self._home = HOME_WORDS * image.windows

    def decode(self, address: int) -> Instruction:
        if address not in self._decoded:
            self._decoded |= {row[0]: row for row in self._capstone.disasm_lite(self.code(address, WINDOW), address)}
        row = self._decoded.get(address)
        return _instruction(*row) if row else Instruction.unknown(address, self.code(address, 8).hex(" "))

    def holds_pointers(self, register: str) -> bool:
        return register[0] == "r"

    def begin(self, machine: Machine, stack: int, arguments: Sequence[Value]) -> None:
        machine.state.update(zip(self.arguments, arguments, strict=False))
        spilled = [*[0] * self._home, *arguments[len(self.arguments) :]]
        machine.state["rsp"] = stack - 8 * (len(spilled) % 2)
        for value in (*reversed(spilled), 0):
            scalar.push(machine, value)

    def invoke(self, machine: Machine, function: Value, arguments: Sequence[Value]) -> None:
        machine.state.update(zip(self.arguments, arguments, strict=False))
        for _ in range(2 + self._home):  # the second word keeps the stack aligned
            scalar.push(machine, 0)
        machine.call(function)
        for _ in range(1 + self._home):
            scalar.pop(machine)

    def argument(self, machine: Machine, position: int) -> Value:
        if position < len(self.arguments):
            return machine.state[self.arguments[position]]
        return machine.load(add(machine.state["rsp"], 8 * (1 + self._home + position - len(self.arguments))), 8)

    def float_argument(self, machine: Machine, position: int) -> Value:
        return machine.state[f"v{position}.0"]

    def give(self, machine: Machine, result: Value) -> None:
        machine.state["rax"] = result

    def give_float(self, machine: Machine, result: Value) -> None:
        machine.state["v0.0"] = result

    def double_words(self, position: int) -> tuple[str, str]:
        return f"v{position}.0", f"v{position}.1"

    def leave(self, machine: Machine) -> None:
        scalar.pop(machine)
