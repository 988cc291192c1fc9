"""AArch64 with NEON, under AAPCS64."""

from __future__ import annotations

import re
from typing import Any

import capstone

from btdsec.tracer.isa import conditions
from btdsec.tracer.isa.aarch64 import scalar
from btdsec.tracer.isa.aarch64.syntax import parse
from btdsec.tracer.isa.arm_shared import core, floats, integers, shuffles
from btdsec.tracer.isa.arm_shared.operands import Address, Immediate, Vector, as_floats
from btdsec.tracer.isa.base import Flow, Handler, Instruction
from btdsec.tracer.program import Image
from btdsec.tracer.symbolic.machine import Machine
from btdsec.tracer.symbolic.values import Value

FLOAT: dict[str, Handler] = {
    **floats.HANDLERS,
    **dict.fromkeys(("fccmp", "fccmpe"), scalar.compare_if(lambda a, b, bits: conditions.of_floats(a, b))),
}
VECTOR: dict[str, Handler] = {
    **integers.HANDLERS,
    **shuffles.HANDLERS,
    **{name: scalar.HANDLERS[name] for name in ("ldr", "ldur", "ldp", "ldnp", "str", "stur", "stp", "stnp")},
    "fcsel": scalar.HANDLERS["csel"],
}
# Their operands do not matter: hints, prefetches, pointer authentication, returns and traps
_BARE: dict[str, tuple[Handler, Flow]] = {
    **dict.fromkeys(("nop", "hint", "bti", "prfm", "prfum"), (lambda m, i: None, Flow.NEXT)),
    **dict.fromkeys(("paciasp", "pacibsp", "autiasp", "autibsp"), (lambda m, i: None, Flow.NEXT)),
    **dict.fromkeys(("ret", "retaa", "retab"), (lambda m, i: None, Flow.RETURN)),
    **dict.fromkeys(("brk", "udf"), (core.trap, Flow.RETURN)),
}
_MASKS = re.compile(r"fcm(eq|[gl])|fac")  # those of 64-bit lanes are not modelled
_INTEGER_OPERAND = {**{f"fcvt{mode}{sign}": 0 for mode in "nampz" for sign in "su"}, "scvtf": 1, "ucvtf": 1}
WINDOW = 1024  # bytes decoded at once


def _handler(mnemonic: str, operands: tuple[Any, ...]) -> Handler:
    if mnemonic in FLOAT:
        return FLOAT[mnemonic]
    if mnemonic == "fmov" and operands[0].bits == 16 and isinstance(operands[1], Immediate):
        raise ValueError("a half-precision immediate is not modelled")
    is_vector = any(isinstance(x, Vector | tuple) for x in operands[:2])
    return integers.checked(VECTOR[mnemonic], operands) if is_vector else scalar.HANDLERS[mnemonic]


def _instruction(address: int, size: int, mnemonic: str, text: str) -> Instruction:
    if mnemonic in _BARE:
        return Instruction(address, address + size, mnemonic, (), *_BARE[mnemonic])
    try:
        operands = parse(text)
        if mnemonic.startswith("ldr") and isinstance(operands[-1], Immediate):  # a literal
            operands = (operands[0], Address(operands[1]))
        if mnemonic in FLOAT:
            floats = as_floats(operands, allows_doubles=not _MASKS.match(mnemonic))
            operands = tuple([operands[n] if n == _INTEGER_OPERAND.get(mnemonic) else x for n, x in enumerate(floats)])
        instruction = Instruction(address, address + size, mnemonic, operands, _handler(mnemonic, operands))
    except (KeyError, ValueError, AttributeError):
        return Instruction.unknown(address, f"{mnemonic} {text}")
    if mnemonic == "br":
        instruction.flow = Flow.INDIRECT
    elif mnemonic in ("b", "cbz", "cbnz", "tbz", "tbnz") or mnemonic.startswith("b."):
        instruction.flow, instruction.target = Flow.JUMP if mnemonic == "b" else Flow.BRANCH, operands[-1].number
    else:
        core.note_registers(instruction)
    return instruction


class Aarch64(core.CallStandard):
    address_bits = 64
    arguments = tuple(f"x{n}" for n in range(8))
    result = "x0"

    def __init__(self, image: Image) -> None:
        super().__init__(image)
        self._capstone = capstone.Cs(capstone.CS_ARCH_ARM64, capstone.CS_MODE_ARM)
        self._decoded: dict[int, tuple[int, int, str, str]] = {}

    def decode(self, address: int) -> Instruction:
        if address not in self._decoded:
            self._decoded |= {row[0]: row for row in self._capstone.disasm_lite(self.code(address, WINDOW), address)}
        row = self._decoded.get(address)
        return _instruction(*row) if row else Instruction.unknown(address, self.code(address, 4).hex(" "))

    def holds_pointers(self, register: str) -> bool:
        return register[0] == "x" or register == "sp"

    def float_argument(self, machine: Machine, position: int) -> Value:
        return machine.state[f"v{position}.0"]

    def double_words(self, position: int) -> tuple[str, str]:
        return f"v{position}.0", f"v{position}.1"

    def give_float(self, machine: Machine, result: Value) -> None:
        machine.state["v0.0"] = result
