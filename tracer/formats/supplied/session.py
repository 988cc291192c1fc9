"""Runs x86-64 code on a stack that btdsec shares with it, and stops it at chosen functions to look or to answer.

The code is a coroutine of the confined child's own thread: at a chosen function it saves its registers on its stack and
switches back, and it goes on when it is resumed.
"""

from __future__ import annotations

import struct
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace

from btdsec.tracer import limits
from btdsec.tracer.errors import LimitError
from btdsec.tracer.formats.supplied import code_segment, jump_to, with_code
from btdsec.tracer.memory import PAGE, AddressSpace
from btdsec.tracer.program import Image
from btdsec.tracer.runners.libc import Heap
from btdsec.tracer.runners.machine import Invocation
from btdsec.tracer.runners.rehearsal import Rehearsal
from btdsec.tracer.runners.space import Space

STACK_SIZE, MAX_STOPS = 64 * limits.MIB, 200_000
PUSH_SAVED, POP_SAVED = "53 55 4154 4155 4156 4157", "415f 415e 415d 415c 5d 5b"  # rbx, rbp, r12 to r15
# What a stopped call has on its stack, in words: its number, xmm0 and xmm1, six arguments, those six, where it returns.
FLOATS, ARGUMENTS, RETURN = 1, 3, 15
SUSPEND, RESUME, FINISH, HOST_STACK = 0x00, 0x80, 0x100, PAGE  # offsets from the session's own code


def _switches(start: int) -> bytes:
    cell = (b"\x49\xbb" + struct.pack("<Q", start + HOST_STACK)).hex()  # mov r11, the address of the child's rsp
    # Push r9, r8, rcx, rdx, rsi, rdi, xmm1, xmm0 and r10; return rsp, on the child's stack.
    suspend = f"{PUSH_SAVED} 4151 4150 51 52 56 57 66480f7ec8 50 66480f7ec0 50 4152 4889e0 {cell} 498b23 {POP_SAVED} c3"
    # resume(rsp, rax) undoes that.
    resume = f"{PUSH_SAVED} {cell} 498923 488d6718 4889f0 5f 5e 5a 59 4158 4159 {POP_SAVED} c3"
    finish = "4889c7" + _stop(0, start).hex()  # mov rdi, rax
    return b"".join(bytes.fromhex(code).ljust(RESUME, b"\xcc") for code in (suspend, resume, finish))


def _stop(number: int, start: int) -> bytes:
    return b"\x41\xba" + struct.pack("<I", number) + jump_to(start + SUSPEND)  # mov r10d, number


class Stopped:
    """A call that waits for its answer."""

    def __init__(self, space: Space, heap: Heap, stack: int) -> None:
        self.space, self.heap, self.stack = space, heap, stack

    def _place(self, position: int) -> int:
        return self.stack + 8 * (ARGUMENTS + position if position < 6 else RETURN + position - 5)

    def __getitem__(self, position: int) -> int:
        return self.space.integer(self._place(position), 8)

    def __setitem__(self, position: int, value: int) -> None:
        self.space.write(self._place(position), struct.pack("<Q", value))

    def double(self, position: int) -> float:
        return float(self.space.view(self.stack + 8 * (FLOATS + position), 8).view("<f8")[0])


Handler = Callable[[Stopped], int | None]  # it returns the call's result, or raises to abandon the run


class Session(Rehearsal):
    """`stops` are the addresses of imports, or of functions of the file, at which a handler answers."""

    def __init__(self, image: Image, entries: list[int], stops: Iterable[int], areas: Sequence[range] = ()) -> None:
        self._original, self._stops = image, [0, *stops]
        addresses = AddressSpace(image, areas)
        self._start, bottom = addresses.allocate(2 * PAGE), addresses.allocate(STACK_SIZE)
        self.stack = range(bottom, bottom + STACK_SIZE)
        bodies = {stop: _stop(number, self._start) for number, stop in enumerate(self._stops) if number}
        own = code_segment(self._start, _switches(self._start).ljust(2 * PAGE, b"\0"))
        imported = {stop: body for stop, body in bodies.items() if stop in image.imports}
        hooked = with_code(replace(image, segments=(*image.segments, own)), imported, taken=[*areas, self.stack])
        self._own = {segment.address for segment in hooked.segments[len(image.segments) :]}
        super().__init__(hooked, entries, [*areas, self.stack])
        self._hooks = {stop: body for stop, body in bodies.items() if stop not in imported}
        self._covered = {stop: self.space.view(stop, len(body)).copy() for stop, body in self._hooks.items()}
        self._write(self._hooks)

    @property
    def heap(self) -> Heap:
        return self._engine.workspace.heap

    def _write(self, contents: Mapping) -> None:
        for address, data in contents.items():
            self.space.write(address, data)

    def run(self, entry: int, arguments: Sequence[int], handlers: Mapping[int, Handler]) -> int:
        """The function's result."""
        words = [0] * ARGUMENTS + [*arguments, *[0] * 12][: RETURN - ARGUMENTS] + [entry, self._start + FINISH]
        stack, result = self.stack.stop - PAGE - 8 * len(words), 0
        self.space.write(stack, struct.pack(f"<{len(words)}Q", *words))
        for _ in range(MAX_STOPS):
            stack = self.call(Invocation(self._start + RESUME, (stack, result % (1 << 64))))
            stopped, number = Stopped(self.space, self.heap, stack), self.space.integer(stack, 4)
            if not 0 < number < len(self._stops):
                return stopped[0]
            result = handlers[self._stops[number]](stopped) or 0
        raise LimitError(f"The binary calls its libraries more than the limit of {MAX_STOPS:,} times.")

    def snapshot(self) -> Image:
        """The file's memory as it is now, without the session's own code."""
        self._write(self._covered)
        segments = tuple(segment for segment in super().snapshot().segments if segment.address not in self._own)
        self._write(self._hooks)
        return replace(self._original, segments=segments)
