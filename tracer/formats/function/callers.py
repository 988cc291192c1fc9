"""The arguments that a program itself gives one of its functions, seen by running its main up to the first call."""

from __future__ import annotations

import struct
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass

import numpy as np

from btdsec.tracer.errors import BtdsecError
from btdsec.tracer.formats.elf import Elf
from btdsec.tracer.formats.supplied.session import Session, Stopped
from btdsec.tracer.memory import PAGE, segment_at
from btdsec.tracer.program import Image

START = "__libc_start_main"


@dataclass(frozen=True)
class Witness:
    """A call as the program made it."""

    image: Image  # with whatever the program has set up by then
    registers: tuple[int, ...]
    stack: range  # the part in use
    frames: np.ndarray  # its contents

    def is_pointer(self, word: int) -> bool:
        return word in self.stack or segment_at(self.image.segments, word) is not None

    def is_constant(self, word: int) -> bool:
        """Whether it is a number, or leads to what cannot change."""
        segment = segment_at(self.image.segments, word)
        return not self.is_pointer(word) or (segment is not None and not segment.writable)

    def words(self, address: int, count: int) -> list[int]:
        segment = segment_at(self.image.segments, address)
        start, data = (self.stack.start, self.frames) if segment is None else (segment.address, segment.data)
        held = data[address - start :][: 8 * count].tobytes() if address >= start else b""
        return list(struct.unpack(f"<{count}Q", held.ljust(8 * count, b"\0")))


class _Reached(Exception):
    def __init__(self, call: Stopped) -> None:
        self.call = call


def _stop(call: Stopped) -> None:
    raise _Reached(call)


def _until(run: Callable[[], object]) -> Stopped | None:
    try:
        with suppress(BtdsecError):  # it needs a file or the system, which only `target.args` gives it
            run()
    except _Reached as reached:
        return reached.call
    return None


def witness_of(elf: Elf, entry: int) -> Witness | None:
    start = next((address for address, name in elf.image.imports.items() if name == START), None)
    if elf.kind != "executable" or elf.image.isa != "x86-64" or start is None:
        return None
    with Session(elf.image, [entry], [start, entry]) as session:
        stops, name = dict.fromkeys((start, entry), _stop), session.stack.stop - PAGE // 2
        if (starting := _until(lambda: session.run(elf.entry, (), stops))) is None or (main := starting[0]) == entry:
            return None
        session.space.write(name, struct.pack("<3Q", name + 16, 0, ord("a")))  # argv
        if (call := _until(lambda: session.run(main, (1, name, name + 8), stops))) is None:
            return None
        stack = range(call.stack, session.stack.stop)
        frames = session.space.view(stack.start, len(stack)).copy()
        return Witness(session.snapshot(), tuple(call[i] for i in range(6)), stack, frames)
