"""Addresses for what a file leaves undefined."""

from __future__ import annotations

from btdsec.tracer.errors import InputError
from btdsec.tracer.memory import GAP, PAGE, STUB_SIZE, align, zeros
from btdsec.tracer.program import Image, Isa, Segment, Unknown
from btdsec.tracer.reader import printable

# The C runtime's variables, whose values decide nothing: streams, which are not printed to, and the stack's canary.
IMMATERIAL = ("stdin", "stdout", "stderr", "__sF", "__stack_chk_guard", "__libc_single_threaded", "__dso_handle")
MAX_STUBS = 1 << 16


def unresolved(name: str) -> InputError:
    return InputError(
        f"The binary reads {printable(name)}, which it imports and which no library beside it defines. "
        "Put the library that has it in the same folder."
    )


class Imports:
    """A stub for each function. A variable gets addresses where nothing is mapped, so that reading it fails."""

    def __init__(self, start: int) -> None:
        self.zeros = zeros(align(start, GAP) + GAP, PAGE)
        self.stubs: dict[str, int] = {}
        self.variables: dict[str, int] = {}
        self.unknown: list[Unknown] = []
        self.has_zeros = self.thumb = False

    def function(self, name: str) -> int:
        address = self.zeros.address + GAP + STUB_SIZE * len(self.stubs) + self.thumb
        return self.stubs.setdefault(printable(name), address)

    def variable(self, name: str) -> int:
        if name in IMMATERIAL:
            self.has_zeros = True
            return self.zeros.address
        if name not in self.variables:
            start = self.zeros.address + GAP + STUB_SIZE * MAX_STUBS + GAP * len(self.variables)
            self.variables[name] = start
            self.unknown.append(Unknown((range(start, start + GAP),), unresolved(name), name))
        return self.variables[name]

    def image(self, isa: Isa, segments: list[Segment], base: int, soft_float: bool) -> Image:
        segments = sorted([*segments, *([self.zeros] if self.has_zeros else [])], key=lambda s: s.address)
        names = {address: name for name, address in self.stubs.items()}
        # An object file does not say whether an import is a function, so code may read what was taken for one.
        stubs = [Unknown((range(at & -2, (at & -2) + STUB_SIZE),), unresolved(name)) for at, name in names.items()]
        return Image(isa, tuple(segments), names, base, soft_float, (*self.unknown, *stubs))
