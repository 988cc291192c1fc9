"""The function that a user names, or the only one that could be meant."""

from __future__ import annotations

import re

from btdsec.tracer.architectures import ARCHITECTURES
from btdsec.tracer.disassembly import explore
from btdsec.tracer.errors import InputError, UnsupportedError
from btdsec.tracer.formats.elf import Elf
from btdsec.tracer.memory import is_code
from btdsec.tracer.reader import printable

TRIVIAL = 4  # instructions, as in a function that only returns a constant


def entry_named(elf: Elf, name: str | int, key: str = "target.entry") -> int:
    if name in elf.functions:
        return elf.functions[str(name)]
    if isinstance(name, str) and not re.fullmatch(r"0[xX][0-9a-fA-F]+|[1-9][0-9]{0,19}", name):
        known = printable(", ".join(_exported(elf)[:10]), 300) or "none, so give an address"
        raise InputError(f"{elf.path.name} has no function {printable(name)}. For {key} it offers: {known}.")
    address = elf.image.base + (int(name, 0) if isinstance(name, str) else name)
    if not is_code(elf.image, address):
        raise InputError(f"{key}={address - elf.image.base:#x} lies outside the code of {elf.path.name}.")
    # A disassembler shows a Thumb function at an even address.
    thumb = address + 1 in elf.functions.values() or (elf.kind == "firmware" and elf.entry & 1)
    return address | bool(ARCHITECTURES[elf.image.isa].has_thumb and thumb)


def _exported(elf: Elf) -> list[str]:
    return [name for name in elf.exports if not name.startswith("_")]


def only_entry(elf: Elf) -> int:
    """The one exported function that does some work, that no other one calls, and that is not set-up code."""
    functions = {name: explore(elf.image, elf.functions[name], 10_000) for name in _exported(elf)[:200]}
    called = {*elf.setup, *(callee for function in functions.values() for callee in function.calls.values())}
    roots = [name for name, f in functions.items() if f.entry not in called and len(f.instructions) > TRIVIAL]
    if len(roots) != 1:
        choice = f" It offers {printable(', '.join(roots[:10]), 300)}." if roots else ""
        raise UnsupportedError(
            f"{elf.path} is not a model in a known format. "
            f"If one of its functions is a neural network, name it with target.entry.{choice}"
        )
    return elf.functions[roots[0]]
