"""The arguments that `target.call` gives a function."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np

from btdsec.tracer.architectures import pointer_size
from btdsec.tracer.errors import InputError
from btdsec.tracer.program import Image, Segment, Unknown
from btdsec.tracer.reader import printable
from btdsec.tracer.runners.emulator import convention_of

INPUT, OUTPUT, SCRATCH, WEIGHTS = POINTERS = ("@input", "@output", "@scratch", "@weights")
MAX_INTEGERS, MAX_FLOATS = 16, 8
EXAMPLE = "as in target.call=[@input,64,@output,0.5]"
ADVICE = f"If it takes any argument but pointers to its input and outputs, list them all, {EXAMPLE}."
_FLOAT = re.compile(r"([+-]?(?:\d+\.?\d*|\.\d+)(?:e[+-]?\d+)?)([fd]?)", re.IGNORECASE)


@dataclass(frozen=True)
class Arguments:
    """Integers and pointers are counted apart from floats, as the registers are."""

    given: Mapping[int, int] = field(default_factory=dict)  # by position
    roles: Mapping[int, str] | None = None  # of the pointers. None: every other register gets one, to see what it does
    floats: tuple[np.floating, ...] = ()
    records: tuple[Segment, ...] = ()  # the structs and tables that given arguments point to
    slots: tuple[int, ...] = ()  # the addresses, in those, of the pointers that lead to tensors
    unknown: tuple[Unknown, ...] = ()  # their other fields, where nothing gives them


def registers_of(image: Image) -> int:
    """How many arguments are tried, where nobody has stated them."""
    return min(len(convention_of(image).arguments), 6)


def parse(words: Sequence[str | int | float], image: Image, weights: int | None) -> Arguments:
    """`weights` is the address of `target.weights`, if there is one."""
    given, roles, floats, bits = dict[int, int](), dict[int, str](), list[np.floating](), 8 * pointer_size(image.isa)
    for word in words:
        value, position = _value(word), len(given) + len(roles)
        if isinstance(value, np.float64) and bits == 32:
            raise InputError("target.call cannot pass a double to 32-bit ARM code. Use an entry that takes floats.")
        if isinstance(value, np.floating) and image.windows:  # where a float takes its place in both kinds of register
            floats += [*[np.float32(0)] * (position - len(floats)), value][: max(4 - len(floats), 0)]
            given[position] = int.from_bytes(value.tobytes(), "little")
        elif isinstance(value, np.floating) and not image.soft_float:
            floats.append(value)
        elif isinstance(value, np.floating):
            given[position] = int(value.view(np.uint32))
        elif isinstance(value, int):
            if not -(1 << bits - 1) <= value < 1 << bits:
                raise InputError(f"{value} in target.call does not fit in {bits} bits. Correct it.")
            given[position] = value % (1 << bits)
        elif value != WEIGHTS:
            roles[position] = value
        elif weights is None:
            raise InputError(f"target.call has {WEIGHTS}. Name their file with target.weights.")
        else:
            given[position] = weights
    if INPUT not in roles.values():
        raise InputError(f"target.call needs an {INPUT}, {EXAMPLE}.")
    if len(given) + len(roles) > MAX_INTEGERS or len(floats) > MAX_FLOATS:
        raise InputError(f"target.call takes at most {MAX_INTEGERS} integers and pointers, and {MAX_FLOATS} floats.")
    return Arguments(given, roles, tuple(floats))


def _value(word: str | int | float) -> str | int | np.floating:
    text = str(int(word) if isinstance(word, bool) else word).strip()
    if text in POINTERS:
        return text
    if re.fullmatch(r"[+-]?(\d{1,30}|0x[0-9a-f]{1,30})", text, re.IGNORECASE):
        return int(text, 16 if "x" in text.lower() else 10)
    if number := _FLOAT.fullmatch(text):
        with np.errstate(over="ignore"):
            value = (np.float64 if number[2].lower() == "d" else np.float32)(number[1])
        if np.isfinite(value):
            return value
    raise InputError(f"target.call has {printable(text)}. Give {', '.join(POINTERS)} or a number, {EXAMPLE}.")
