"""Runs what comes before a file's first use: its resolvers, its constructors, and the user's set-up functions."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from btdsec.tracer.architectures import ARCHITECTURES, pointer_size
from btdsec.tracer.disassembly import explore
from btdsec.tracer.errors import BtdsecError, InputError, LimitError, RunError, UnsupportedError
from btdsec.tracer.formats.elf import Elf
from btdsec.tracer.formats.entries import entry_named
from btdsec.tracer.memory import changed_words
from btdsec.tracer.program import Image, Unknown
from btdsec.tracer.reader import printable
from btdsec.tracer.references import references
from btdsec.tracer.runners.machine import Invocation
from btdsec.tracer.runners.rehearsal import Rehearsal

# A set-up function must leave the same memory whichever of these is in each register: an integer and a float's bits.
JUNK = ((0, 0), (1, 0x3F80_0000), (0x5A5A_5A58, 0xC049_0FDB))


def started(elf: Elf, setup: Sequence[str | int] = ()) -> Elf:
    """The file as a program finds it after opening it and calling `setup`."""
    loaded = elf.image
    if elf.indirect or elf.resolved_late or elf.constructors:
        late = (elf.functions[name] for name in elf.resolved_late)
        with Rehearsal(loaded, [*elf.constructors, *late, *(row.resolver for row in elf.indirect)]) as rehearsal:
            elf, unbound = _bound(elf, rehearsal)
            unknown = (*loaded.unknown, *unbound, *_construct(elf, rehearsal))
            elf = replace(elf, image=replace(rehearsal.snapshot(), unknown=unknown))
    for name in setup:
        entry = entry_named(elf, name, "target.setup")
        elf = replace(elf, image=_set_up(elf.image, entry, printable(str(name))), setup=(*elf.setup, entry))
    return replace(elf, initialised=changed_words(loaded, elf.image))


def _bound(elf: Elf, rehearsal: Rehearsal) -> tuple[Elf, list[Unknown]]:
    """The file with the functions that its resolvers choose, and the pointers that could not be resolved."""
    width, hints, unbound = pointer_size(elf.image.isa), (ARCHITECTURES[elf.image.isa].capabilities, 0), []
    for place, resolver, addend in elf.indirect:
        try:
            address = rehearsal.call(Invocation(resolver, hints)) + addend
        except (RunError, UnsupportedError) as cause:
            refusal = InputError(f"The binary chooses a function as it is loaded, which failed. {cause}")
            unbound.append(Unknown((range(place, place + width),), refusal))
        else:
            rehearsal.space.write(place, (address % (1 << 8 * width)).to_bytes(width, "little"))
    chosen = {name: rehearsal.call(Invocation(elf.functions[name], hints)) for name in elf.resolved_late}
    return replace(elf, functions=elf.functions | chosen, symbols=elf.symbols | chosen), unbound


def _construct(elf: Elf, rehearsal: Rehearsal) -> list[Unknown]:
    """Run the constructors. What one that cannot finish would have filled is unknown."""
    unknown = []
    for entry in elf.constructors:
        try:
            rehearsal.call(Invocation(entry, (0, 0, 0)))
        except (RunError, UnsupportedError) as cause:
            refusal = InputError(
                f"The network reads memory that the constructor at {entry - elf.image.base:#x} fills, "
                f"and that constructor cannot run here. {cause}"
            )
            unknown.append(Unknown(around(_variables(elf, entry, rehearsal)), refusal))
            unknown += _construct(replace(elf, constructors=elf.initialisers, initialisers=()), rehearsal)
        except LimitError as cause:
            raise LimitError(f"The constructor at {entry - elf.image.base:#x} does not finish. {cause}") from cause
    return unknown


def _variables(elf: Elf, entry: int, rehearsal: Rehearsal) -> set[int]:
    """Those that a failed constructor may have had to fill.

    A C runtime that is linked into a DLL needs Windows to start. The constants that it names are not in doubt, nor
    are its notes of the processor's features, which only choose among routines that do the same.
    """
    found = references(elf.image, entry, elf.relocated)
    if not elf.image.windows:
        return found.variables
    features = set()
    for start in references(elf.image, elf.entry, elf.relocated).functions | found.functions:
        if any(row.mnemonic == "cpuid" for row in explore(elf.image, start).instructions.values()):
            features |= references(elf.image, start, elf.relocated).variables
    return {at for at in found.variables - features if not rehearsal.space.integer(at, 4) and at + 4 not in features}


def around(addresses: set[int]) -> tuple[range, ...]:
    """The words that code may mean by these addresses: a loop may start a word before an array."""
    return tuple(range(address & -4, (address & -4) + 8) for address in sorted(addresses))


def _set_up(image: Image, entry: int, name: str) -> Image:
    results: list[Image] = []
    for number, bits in JUNK:
        with Rehearsal(image, [entry]) as rehearsal:
            try:
                rehearsal.call(Invocation(entry, (number,) * 4, (bits,) * 4))
            except BtdsecError as cause:
                raise type(cause)(f"target.setup={name} failed. It is called without arguments. {cause}") from cause
            results.append(rehearsal.snapshot())
    if any(np.size(changed_words(results[0], other)) for other in results[1:]):
        raise InputError(
            f"target.setup={name} reads an argument, and none can be given. Name a function that has none."
        )
    return results[0]
