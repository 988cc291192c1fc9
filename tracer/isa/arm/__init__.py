"""32-bit ARM, both A32 and Thumb-2, with VFP and NEON, under AAPCS32. An odd address is in Thumb code."""

from __future__ import annotations

import re
from typing import Any

import capstone

from btdsec.tracer.isa.arm import scalar, vector
from btdsec.tracer.isa.arm.predication import predicated
from btdsec.tracer.isa.arm.syntax import REGISTERS, parse
from btdsec.tracer.isa.arm_shared import core
from btdsec.tracer.isa.arm_shared.core import CONDITIONS
from btdsec.tracer.isa.arm_shared.operands import SHIFTS, Address, Immediate, Shifted
from btdsec.tracer.isa.base import Flow, Handler, Instruction
from btdsec.tracer.program import Image
from btdsec.tracer.symbolic.machine import Machine
from btdsec.tracer.symbolic.values import Value

TAKEN = 1 << 32  # added to the address of a conditional call or return: the same instruction, once its condition holds
WINDOW = 256  # bytes decoded at once
_SHIFTS = {op + s: f"mov{s}" for op in ("lsl", "lsr", "asr", "ror") for s in ("", "s")}
_SYNONYMS = {"addw": "add", "subw": "sub", "movw": "mov", "adr": "add"}
_HINTS = ("nop", "pld", "pldw", "pli", "dmb", "dsb", "isb")
_TRAPS = ("udf", "bkpt", "trap")
_NAMES = {*scalar.HANDLERS, *vector.NAMES, *_SHIFTS, *_SYNONYMS, *_HINTS, *_TRAPS}
_TWO_SOURCES = {name + s for name in (*core.ARITHMETIC, *core.LOGIC, "mul") for s in ("", "s")} | set(_SHIFTS)
_ROTATING = _TWO_SOURCES | {"mov", "movs", "mvn", "mvns", "cmp", "cmn", "tst", "teq"}  # they take "#byte, #rotation"
_MAY_NAME_PC = _ROTATING | {"ldr", "addw", "subw"}
_IT = re.compile("it[te]*")
_LEAVES = re.compile(r"(b|bl|bx|blx|tb[bh])(\.w)? |(pop|ldm)(\.w)? .*pc|(ldr|mov|add)(\.w)? pc")
_RETURNS = re.compile(r"bx lr|mov pc, lr|ldr pc, \[sp\], .*|(pop|ldm\w*) .*pc\}")
_PC = REGISTERS["pc"]


def _general(name: str, text: str, pc: int) -> tuple[str, tuple[Any, ...]]:
    """An instruction's usual name and its operands in full."""
    operands = parse(text, (32,), pc if "pc" in text else 0)
    if name == "adr":
        operands = (operands[0], Immediate(pc & -4), operands[1])
    elif name in ("addw", "subw") and isinstance(operands[1], Immediate):
        operands = (operands[0], Immediate(pc & -4), operands[2])
    elif name in _TWO_SOURCES and len(operands) == 2:
        operands = (operands[0], *operands)
    elif name in _ROTATING and text.count("#") == 2:
        rotated: Any = SHIFTS["ror"](operands[-2].number, operands[-1].number, 32)
        operands = (*operands[:-2], Immediate(rotated))
    if name in _SHIFTS:
        name, operands = _SHIFTS[name], (operands[0], Shifted(operands[1], name[:3], operands[2]))
    if text.startswith("pc,") and name not in ("cmp", "cmn", "tst", "teq"):
        operands = (_PC, *operands[1:])
    return _SYNONYMS.get(name, name), operands


def _jumping(handler: Handler) -> Handler:
    def execute(m: Machine, i: Instruction) -> Value:
        handler(m, i)
        return m.state.pop("pc")

    return execute


def _unconditional(address: int, size: int, name: str, suffix: str, text: str) -> Instruction:
    thumb, following = address & 1, address + size
    if name in _HINTS or _IT.fullmatch(name):
        return Instruction(address, following, name, (), lambda m, i: None)
    if name in _TRAPS:
        return Instruction(address, following, name, (), core.trap, Flow.RETURN)
    if name not in _MAY_NAME_PC and "pc" in text and "pc" in re.sub(r"\[.*\]|\{.*\}", "", text):
        raise ValueError("the manual leaves this use of the program counter open")
    pc = address + (3 if thumb else 8)
    if name in vector.NAMES:
        handler, operands = vector.decode(name, suffix, text, pc if "pc" in text else 0)
        i = Instruction(address, following, name, operands, handler)
    else:
        usual, operands = _general(name, text, pc)
        i = Instruction(address, following, usual, operands, scalar.HANDLERS[usual])
    if name in ("b", "bl", "blx", "cbz", "cbnz") and "#" in text:
        i.target = operands[-1].number % TAKEN | thumb ^ (name == "blx")
        i.operands = (*operands[:-1], Immediate(i.target))
        i.flow = {"b": Flow.JUMP, "cbz": Flow.BRANCH, "cbnz": Flow.BRANCH}.get(name, Flow.NEXT)
    elif _RETURNS.fullmatch(f"{name} {text}"):
        i.flow = Flow.RETURN
    elif name == "bx":
        i.flow = Flow.INDIRECT
    elif operands and operands[0] is _PC:
        i.flow, i.execute = Flow.INDIRECT, _jumping(i.execute)
    elif operands:
        core.note_registers(i)
        if isinstance(operands[0], Address) and operands[0].base.name != "sp":
            i.steps = operands[0].base.name
    return i


def _instruction(address: int, size: int, mnemonic: str, text: str, *, taken: bool) -> Instruction:
    name, _, suffix = mnemonic.partition(".")
    condition = None
    if name not in _NAMES and name[:-2] in _NAMES and name[-2:] in CONDITIONS:
        name, condition = name[:-2], CONDITIONS[name[-2:]]
    try:
        i = _unconditional(address, size, name, suffix, text)
    except (KeyError, ValueError, AttributeError):
        i = Instruction.unknown(address, f"{mnemonic} {text}")
    if condition is None or taken:
        return i
    if i.flow is Flow.NEXT and name not in ("bl", "blx"):
        i.execute = predicated(i.execute, condition)
        return i
    target = i.target if i.flow is Flow.JUMP else address + TAKEN
    return Instruction(address, address + size, name, (), lambda m, i: m.flags()(condition), Flow.BRANCH, target)


class Arm(core.CallStandard):
    address_bits = 32
    arguments = ("r0", "r1", "r2", "r3")
    result = "r0"

    def __init__(self, image: Image) -> None:
        super().__init__(image)
        modes = (capstone.CS_MODE_ARM, capstone.CS_MODE_THUMB)
        self._capstones = [capstone.Cs(capstone.CS_ARCH_ARM, mode | capstone.CS_MODE_V8) for mode in modes]
        self._decoded: dict[int, tuple[int, int, str, str]] = {}
        self._floats = self.arguments if image.soft_float else ("f0", "f1", "f2", "f3")
        self.float_registers = () if image.soft_float else tuple((f"f{n}",) for n in range(16))

    def _read_ahead(self, address: int) -> None:
        """Capstone tracks an IT block only within one call, and data that follows a jump could open a false one."""
        thumb, rows = address & 1, []
        code = self.code(address - thumb, WINDOW)
        for at, size, mnemonic, text in self._capstones[thumb].disasm_lite(code, address - thumb):
            if at > address + WINDOW - 24 and _IT.fullmatch(mnemonic):
                break
            rows.append((at + thumb, size, mnemonic, text))
            if _LEAVES.match(f"{mnemonic} {text}"):
                break
        self._decoded |= {row[0]: row for row in rows}

    def decode(self, address: int) -> Instruction:
        taken, address = divmod(address, TAKEN)
        if address not in self._decoded:
            self._read_ahead(address)
        if row := self._decoded.get(address):
            return _instruction(*row, taken=bool(taken))
        return Instruction.unknown(address, self.code(self.shown(address), 4).hex(" "))

    def shown(self, address: int) -> int:
        return address % TAKEN & -2

    def holds_pointers(self, register: str) -> bool:
        return register[0] == "r" or register == "sp"

    def float_argument(self, machine: Machine, position: int) -> Value:
        return machine.state[self._floats[position]]

    def double_words(self, position: int) -> tuple[str, str]:
        return self._floats[2 * position], self._floats[2 * position + 1]

    def give_float(self, machine: Machine, result: Value) -> None:
        machine.state[self._floats[0]] = result
