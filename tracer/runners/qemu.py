"""ARM code under qemu-user, which passes system calls on to the host and so runs in the confined child."""

from __future__ import annotations

import struct
from collections.abc import Sequence
from pathlib import Path

from btdsec.tracer import limits
from btdsec.tracer.architectures import pointer_size
from btdsec.tracer.errors import RunError, UnconfinableError
from btdsec.tracer.linux import memory_file
from btdsec.tracer.memory import PAGE
from btdsec.tracer.runners.emulator import Workspace
from btdsec.tracer.runners.guest import GUESTS, assemble
from btdsec.tracer.runners.libc import Library
from btdsec.tracer.runners.machine import Invocation
from btdsec.tracer.runners.space import Space
from btdsec.tracer.sandbox.parent import SYSTEM_LIBRARIES, Process

MAP_SHARED_FIXED = 0x11
CODE_OFFSET = 0x100  # in the boot program, past its ELF headers
OWN_MEMORY = 6 * limits.GIB  # qemu reserves a 32-bit guest's whole address space, and a code cache


def boot_program(space: Space, address: int) -> bytes:
    """A static executable of one segment, which maps the space and reports to the parent."""
    guest, wide = GUESTS[space.image.isa], pointer_size(space.image.isa) == 8
    rows = [
        (r.address, r.size, r.protection, MAP_SHARED_FIXED, space.file.fileno(), r.offset // guest.offset_unit)
        for r in space.regions
    ]
    word = "Q" if wide else "I"
    body = (
        assemble(guest.boot) + assemble(guest.trap) + b"".join(struct.pack(f"<6{word}", *r) for r in [*rows, [0] * 6])
    )
    size, (header_size, row_size) = CODE_OFFSET + len(body), (64, 56) if wide else (52, 32)
    fields = (2, guest.machine, 1, address + CODE_OFFSET, header_size, 0, 0 if wide else 0x0500_0000)
    header = struct.pack(f"<4sBBB9xHHI3{word}I3H6x", b"\x7fELF", 1 + wide, 1, 1, *fields, header_size, row_size, 1)
    extent = (0, address, address, size, size)
    segment = struct.pack("<II6Q", 1, 5, *extent, PAGE) if wide else struct.pack("<8I", 1, *extent, 5, PAGE)
    return (header + segment).ljust(CODE_OFFSET, b"\0") + body


class Qemu:
    def __init__(self, command: str, space: Space, workspace: Workspace) -> None:
        self.space, self.workspace, self.library = space, workspace, Library(space, workspace.heap)
        self.guest, self.width = GUESTS[space.image.isa], pointer_size(space.image.isa)
        self.record = struct.Struct(f"<{self.guest.arguments + 3}{'Q' if self.width == 8 else 'I'}24s")
        self.counter, self.link, self.stack = range(self.guest.arguments, self.guest.arguments + 3)
        trap = workspace.boot + CODE_OFFSET + len(assemble(self.guest.boot))
        for address in (*space.stubs, space.exit):
            space.write(address, assemble(self.guest.stub) + trap.to_bytes(self.width, "little"))
        with open(memory_file("boot"), "wb", buffering=0) as boot:
            boot.write(boot_program(space, workspace.boot))
            plan = {
                "mode": "qemu",
                "command": [command, f"/proc/self/fd/{boot.fileno()}"],
                "readable": [command, *(path for path in SYSTEM_LIBRARIES if Path(path).is_dir())],
                "memory": len(space.bytes) + OWN_MEMORY,
            }
            self.process = Process(plan, (space.file.fileno(), boot.fileno()))
        try:
            self._receive()
        except RunError as cause:
            raise UnconfinableError(f"{command} does not start under confinement") from cause

    def abort(self) -> None:
        self.process.abort()

    def close(self) -> None:
        self.process.close()

    def execute(self, steps: Sequence[Invocation], seconds: limits.Limit = limits.EMULATED_SECONDS) -> int:
        self.process.start_clock(seconds)
        for entry, arguments, *_ in steps:
            count, top = self.guest.arguments, self.workspace.stack.stop - PAGE
            self.space.write(top, b"".join(word.to_bytes(self.width, "little") for word in arguments[count:]))
            self.words = [*(*arguments, *[0] * count)[:count], entry, self.space.exit, top]
            while (stop := self._resume()) != self.space.exit:
                self.jump(self.words[self.link])
                self.library.serve(self.space.stubs.get(stop, "an address between its imports"), self)
        return self.argument(0)

    def _resume(self) -> int:
        self.process.send(self.record.pack(*self.words, self.floats))
        return self._receive()

    def _receive(self) -> int:
        *self.words, floats = self.record.unpack(self.process.receive(self.record.size))
        self.floats = bytearray(floats)
        return int(self.words[self.counter])

    def argument(self, index: int) -> int:
        return int(self.words[index])

    def set_argument(self, index: int, value: int) -> None:
        self.words[index] = value

    def set_result(self, value: int) -> None:
        self.words[0] = value

    def _float_at(self, index: int, size: int) -> slice:
        start = index * max(size, self.width)  # on 32-bit ARM, two floats share a double's register
        return slice(start, start + size)

    def float_bits(self, index: int, size: int) -> int:
        return int.from_bytes(self.floats[self._float_at(index, size)], "little")

    def set_float_bits(self, index: int, size: int, bits: int) -> None:
        self.floats[self._float_at(index, size)] = bits.to_bytes(size, "little")

    def jump(self, address: int) -> None:
        self.words[self.counter] = address
