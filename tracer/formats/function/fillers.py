"""The memory that a file's other functions fill. If the network reads it, one of them may have to run first."""

from __future__ import annotations

import time
from collections.abc import Iterator, Mapping

import numpy as np

from btdsec.tracer import limits
from btdsec.tracer.errors import BtdsecError, InputError
from btdsec.tracer.formats.elf import Elf
from btdsec.tracer.formats.startup import around
from btdsec.tracer.memory import AddressSpace, changed_words, spans_of, words_at
from btdsec.tracer.program import Image, Unknown
from btdsec.tracer.reader import printable
from btdsec.tracer.references import references
from btdsec.tracer.runners.machine import Invocation, MissingImportError
from btdsec.tracer.runners.rehearsal import Rehearsal

MAX_FUNCTIONS = 500
TRIAL_SECONDS = 20  # for all functions together. The rest are judged by their code alone
AREA, SAMPLE = 4 * limits.MIB, np.float32(0.37)  # behind each pointer that a function is tried with


def exported(elf: Elf) -> dict[int, str]:
    return {elf.functions[name]: printable(name) for name in elf.exports[:MAX_FUNCTIONS]}


def _others(elf: Elf, entry: int, functions: Mapping[int, str]) -> Iterator[tuple[int, set[int], bool]]:
    """The functions that neither call the entry nor are called by it, their variables, and whether it shares one."""
    if not (others := functions.keys() - {entry, *elf.setup, *elf.constructors}):
        return
    own = references(elf.image, entry, elf.relocated)
    for other in sorted(others - own.functions) if own.variables else ():
        found = references(elf.image, other, elf.relocated)
        if found.variables and entry not in found.functions:
            yield other, found.variables, bool(found.variables & own.variables)


def advice(elf: Elf, entry: int) -> str:
    """For a function that failed: the sentence that names its likely set-up functions, if it has any."""
    names = exported(elf)
    sharing = ", ".join([names[other] for other, _, shares in _others(elf, entry, names) if shares][:10])
    return sharing and f" It shares variables with {sharing}: if one must run first, name it with target.setup."


def _refusal(name: str) -> InputError:
    return InputError(
        f"The network reads memory that {name} fills. If the vendor's program calls that first, give "
        f"target.setup={name}. If it calls nothing first, give target.setup=[]."
    )


def _blank(elf: Elf, image: Image, variables: set[int]) -> set[int]:
    """Those that are still the zeros that loading gave them."""
    cleared = np.array([at for at in variables if any(at in span for span in elf.cleared)], np.int64)
    return set(cleared[(words_at(image, cleared & -4) == 0) & (words_at(image, (cleared & -4) + 4) == 0)].tolist())


def named_by(elf: Elf, entry: int, functions: Mapping[int, str]) -> list[Unknown]:
    """The blank variables that other functions name. This runs nothing, since a board's code cannot run alone."""
    starts = {span.start for span in elf.cleared}  # start-up code names them to clear them
    return [
        Unknown(around(blank), _refusal(functions[other]))
        for other, variables, _ in _others(elf, entry, functions)
        if (blank := _blank(elf, elf.image, variables - starts))
    ]


def filled_by_exports(elf: Elf, image: Image, entry: int, arena: np.ndarray) -> list[Unknown]:
    """What each other exported function changes when it is tried. `arena` holds the words that the entry changes."""
    names, deadline = exported(elf), time.monotonic() + TRIAL_SECONDS
    others, unknown = list(_others(elf, entry, names)), []
    for other, variables, _ in others:
        after, failure = _tried(image, other) if time.monotonic() < deadline else (image, None)
        changed = changed_words(image, after)
        doubtful = variables if isinstance(failure, MissingImportError) else _blank(elf, image, variables)
        if np.isin(changed, arena).any() and not np.setdiff1d(arena, changed).size > arena.size / 2:
            doubtful = set()  # another way into the same network
        # A function that undoes set-up, or repeats what the user's own has done, fills nothing.
        settled = np.concatenate([elf.initialised, arena])
        clears = (words_at(after, changed) == 0) & bool(len(settled))
        filled = np.setdiff1d(changed[~clears], settled if elf.setup else arena)
        if spans := (*spans_of(filled), *around(doubtful - set(settled.tolist()))):
            unknown.append(Unknown(spans, _refusal(names[other])))
    return unknown


def _tried(image: Image, entry: int) -> tuple[Image, BtdsecError | None]:
    start = AddressSpace(image).allocate(AREA)
    with Rehearsal(image, [entry], [range(start, start + AREA)]) as rehearsal:
        rehearsal.space.view(start, AREA).view(np.float32)[:] = SAMPLE
        try:
            rehearsal.call(Invocation.of(entry, (start,) * 4, (SAMPLE,) * 4), limits.EXPORT_SECONDS)
        except BtdsecError as failure:
            return rehearsal.snapshot(), failure
        return rehearsal.snapshot(), None
