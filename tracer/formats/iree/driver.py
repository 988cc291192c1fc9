"""Machine code that does what IREE's runtime would: fill, copy, and call each kernel once per workgroup.

IREE's kernels share one arena, at offsets that only their code knows, and pad a tensor by writing into the middle
of a filled one. As one function, the whole module is a network like any that a C generator inlines.
"""

from __future__ import annotations

import struct
from collections.abc import Iterator, Sequence
from contextlib import contextmanager


class X86Writer:
    """rbx, r12 and r13 count the workgroups."""

    def __init__(self, address: int) -> None:
        self.address = address
        self.code = bytearray.fromhex("53 4154 4155 4883ec30")  # push rbx, r12, r13; sub rsp, 48

    def finish(self) -> bytes:
        return bytes(self.code) + bytes.fromhex("4883c430 415d 415c 5b c3")

    def call(self, target: int, arguments: Sequence[int | None]) -> None:
        """None stands for the address of the workgroup's state."""
        for opcode, value in zip((0xBF, 0xBE, 0xBA), arguments, strict=True):  # rdi, rsi, rdx
            self.code += bytes.fromhex("4889e2") if value is None else struct.pack("<BBQ", 0x48, opcode, value)
        self.code += struct.pack("<Bi", 0xE8, target - self.address - len(self.code) - 5)

    def set_state(self, local: int, size: int) -> None:
        self.code += bytes.fromhex("891c24 4489642404 44896c2408")  # mov [rsp], ebx; [rsp+4], r12d; [rsp+8], r13d
        for offset, word in ((12, 0), (16, local & 0xFFFF_FFFF), (20, local >> 32), (24, size)):
            self.code += struct.pack("<3sBI", b"\xc7\x44\x24", offset, word)  # mov dword [rsp+offset], word

    @contextmanager
    def loop(self, axis: int, count: int) -> Iterator[None]:
        clear, step_and_compare = (("31db", "48ffc3 4881fb"), ("4531e4", "49ffc4 4981fc"), ("4531ed", "49ffc5 4981fd"))[
            axis
        ]
        self.code += bytes.fromhex(clear)
        head = len(self.code)
        yield
        if count > 1:
            self.code += bytes.fromhex(step_and_compare) + struct.pack("<I", count)
            self.code += struct.pack("<2si", b"\x0f\x85", head - len(self.code) - 6)  # jne


class Aarch64Writer:
    """x19, x20 and x21 count the workgroups."""

    def __init__(self, address: int) -> None:
        self.address = address
        self.words = [
            0xD10143FF,
            0xA90353F3,
            0xA9047BF5,
        ]  # sub sp, sp, 80; stp x19, x20, [sp, 48]; stp x21, x30, [sp, 64]

    def finish(self) -> bytes:
        words = [*self.words, 0xA94353F3, 0xA9447BF5, 0x910143FF, 0xD65F03C0]
        return struct.pack(f"<{len(words)}I", *words)

    def _constant(self, register: int, value: int) -> None:
        self.words.append(0xD2800000 | (value & 0xFFFF) << 5 | register)  # movz
        parts = ((part, value >> 16 * part & 0xFFFF) for part in (1, 2, 3))
        self.words += [0xF2800000 | part << 21 | half << 5 | register for part, half in parts if half]  # movk

    def call(self, target: int, arguments: Sequence[int | None]) -> None:
        for register, value in enumerate(arguments):
            if value is None:
                self.words.append(0x910003E0 | register)  # mov x, sp
            else:
                self._constant(register, value)
        self.words.append(0x94000000 | (target - self.address >> 2) - len(self.words) & 0x3FF_FFFF)  # bl

    def set_state(self, local: int, size: int) -> None:
        self.words += [0x290053F3, 0x29017FF5]  # stp w19, w20, [sp]; stp w21, wzr, [sp, 8]
        self._constant(0, local)
        self._constant(1, size)
        self.words.append(0xA90107E0)  # stp x0, x1, [sp, 16]

    @contextmanager
    def loop(self, axis: int, count: int) -> Iterator[None]:
        counter = 19 + axis
        self._constant(counter, 0)
        head = len(self.words)
        yield
        if count > 1:
            self._constant(0, count)
            self.words += [0x91000400 | counter << 5 | counter, 0xEB00001F | counter << 5]  # add 1; cmp with x0
            self.words.append(0x54000001 | (head - len(self.words) & 0x7FFFF) << 5)  # b.ne


WRITERS: dict[str, type[X86Writer] | type[Aarch64Writer]] = {"x86-64": X86Writer, "aarch64": Aarch64Writer}
