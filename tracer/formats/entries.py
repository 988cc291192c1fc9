"""The function that a user names."""

from __future__ import annotations

import re
from collections.abc import Iterable
from difflib import get_close_matches

from btdsec.tracer.architectures import ARCHITECTURES
from btdsec.tracer.errors import InputError
from btdsec.tracer.formats.elf import Elf
from btdsec.tracer.memory import is_code
from btdsec.tracer.reader import printable

MAX_LISTED = 60


def listed(names: Iterable[str], count: int = 0) -> str:
    """The names for a message, with the number of those that are left out. `count` is that of all, if it is more."""
    shown = [printable(name) for name in names]
    rest = max(count, len(shown)) - len(shown[:MAX_LISTED])
    return ", ".join(shown[:MAX_LISTED]) + f" and {rest:,} more" * (rest > 0)


def entry_named(elf: Elf, name: str | int, key: str = "target.entry") -> int:
    if name in elf.functions:
        return elf.functions[str(name)]
    if isinstance(name, str) and not re.fullmatch(r"0[xX][0-9a-fA-F]+|[1-9][0-9]{0,19}", name):
        close = get_close_matches(name[:200], elf.exports[:5000])
        known = listed(dict.fromkeys([*close, *elf.exports])) or "none, so give an address"
        raise InputError(f"{elf.path.name} has no function {printable(name)}. For {key} it offers: {known}.")
    address = elf.image.base + (int(name, 0) if isinstance(name, str) else name)
    if not is_code(elf.image, address):
        raise InputError(f"{key}={address - elf.image.base:#x} lies outside the code of {elf.path.name}.")
    # A disassembler shows a Thumb function at an even address.
    thumb = address + 1 in elf.functions.values() or (elf.kind == "firmware" and elf.entry & 1)
    return address | bool(ARCHITECTURES[elf.image.isa].has_thumb and thumb)
