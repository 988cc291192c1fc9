"""Follows glue code, such as constructors and compiled graphs, one instruction at a time.

Compilers fill argument records with AVX moves. Unicorn gets those wrong, so they are carried out here instead.
"""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Callable
from functools import cache

import numpy as np
import unicorn as uc
from unicorn import x86_const

from btdsec.tracer import limits
from btdsec.tracer.architectures import ARCHITECTURES
from btdsec.tracer.disassembly import Disassembled, decode, is_vex, target_of
from btdsec.tracer.errors import UnsupportedError
from btdsec.tracer.program import Image
from btdsec.tracer.runners.emulator import Emulator

SIZES = {"x": 16, "y": 32, "z": 64, "byte": 1, "word": 2, "dword": 4, "qword": 8}
SIZES |= {f"{name}mmword": SIZES[name] for name in "xyz"}
ELEMENTS = {"b": 1, "w": 2, "d": 4, "q": 8, "ss": 4, "sd": 8, "f128": 16, "i128": 16}
VECTOR = re.compile(r"([xyz])mm(\d+)")


class VectorMoves:
    def __init__(self, emulator: Emulator) -> None:
        self.emulator = emulator
        self.registers: dict[str, bytes] = defaultdict(lambda: bytes(64))

    def perform(self, row: Disassembled) -> None:
        self.next, name, operands = row.address + row.size, row.mnemonic, row.operands.split(", ")
        if name == "vzeroupper":
            self.registers.update({key: value[:16] + bytes(48) for key, value in self.registers.items()})
        elif re.fullmatch("vxorp.|vpxor.?", name) and operands[1] == operands[2]:
            self._write(operands[0], b"")
        elif re.fullmatch(r"vmov([au]p.|dq[au]\d*)", name):
            self._write(operands[0], self._read(operands[1]))
        elif (found := re.fullmatch("vmov(d|q|ss|sd)", name)) and len(operands) == 2:
            self._write(operands[0], self._read(operands[1])[: ELEMENTS[found[1]]])
        elif found := re.fullmatch("vp?broadcast(.|s.|.128)", name.replace("vmovddup", "vbroadcastsd")):
            self._write(operands[0], self._read(operands[1])[: ELEMENTS[found[1]]] * 64)
        elif found := re.fullmatch("vpmov([sz])x(.)(.)", name):
            narrow = np.frombuffer(self._read(operands[1]), f"<{'i' if found[1] == 's' else 'u'}{ELEMENTS[found[2]]}")
            self._write(operands[0], narrow.astype(f"<i{ELEMENTS[found[3]]}").tobytes())
        else:
            raise UnsupportedError(
                f"The graph's own code uses `{name}` at {row.address - self.emulator.image.base:#x}, "
                "which cannot be emulated. Use a build whose graph is bytecode."
            )

    def _value(self, term: str) -> int:
        if term[0].isdigit():
            return int(term, 0)
        return self.next if term == "rip" else int(self.emulator.cpu.reg_read(_register(term)))

    def _memory(self, operand: str) -> np.ndarray:
        terms = operand[operand.index("[") + 1 : -1].replace(" - ", " + -1*").split(" + ")
        products = [[-1 if factor == "-1" else self._value(factor) for factor in term.split("*")] for term in terms]
        address = sum(factors[0] * factors[-1] if len(factors) > 1 else factors[0] for factors in products)
        return self.emulator.space.view(address, SIZES[operand.split()[0]])

    def _read(self, operand: str) -> bytes:
        if found := VECTOR.fullmatch(operand):
            return self.registers[found[2]][: SIZES[found[1]]]
        return self._memory(operand).tobytes() if "[" in operand else self._value(operand).to_bytes(8, "little")

    def _write(self, operand: str, value: bytes) -> None:
        if found := VECTOR.fullmatch(operand):
            self.registers[found[2]] = value[: SIZES[found[1]]].ljust(64, b"\0")
        elif "[" in operand:
            memory = self._memory(operand)
            memory[:] = list(value[: len(memory)])
        else:
            self.emulator.cpu.reg_write(_register(operand), int.from_bytes(value, "little"))


def _register(name: str) -> int:
    return int(getattr(x86_const, f"UC_X86_REG_{name.upper()}"))


class Stepper:
    def __init__(self, image: Image) -> None:
        self.emulator, self.flow = Emulator.of(image), ARCHITECTURES[image.isa].flow
        self.moves, self.steps = VectorMoves(self.emulator), 0
        self.skips: Callable[[int], bool] = lambda target: False  # sees each direct call, and may stand in for it
        self.decoded = cache(lambda address: next(decode(image, address, window=16), None))
        for segment in (segment for segment in image.segments if segment.executable):
            self.emulator.cpu.hook_add(uc.UC_HOOK_CODE, self._step, None, segment.address, segment.end - 1)

    def close(self) -> None:
        self.emulator.close()

    def call(self, entry: int, arguments: tuple[int, ...] = ()) -> int:
        results: list[int] = []
        self.emulator.within(
            limits.EMULATED_PROBE_SECONDS, lambda: results.append(self.emulator.call(entry, arguments))
        )
        return results[0]

    def _step(self, _cpu: object, address: int, *_: object) -> None:
        self.steps = limits.TRACED_INSTRUCTIONS.check(self.steps + 1)
        row = self.decoded(address)
        if row is None:
            return
        if self.emulator.image.isa == "x86-64" and is_vex(row):
            self.moves.perform(row)
        elif self.flow.call.match(f"{row.mnemonic} ") and self.skips(target_of(row) or 0):
            self.emulator.set_result(0)
        else:
            return
        self.emulator.jump(address + row.size)
