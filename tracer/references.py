"""The variables that a function and its callees name, as far as their code alone shows."""

from __future__ import annotations

import re
from collections.abc import Iterator
from typing import NamedTuple

from btdsec.tracer.architectures import pointer_size
from btdsec.tracer.disassembly import ExploredFunction, explore
from btdsec.tracer.memory import is_code, segment_at
from btdsec.tracer.program import Image

MAX_INSTRUCTIONS = 300_000  # looked at from one entry
NUMBER = r"#?(-?(?:0x[0-9a-f]+|\d+))"


class References(NamedTuple):
    functions: set[int]
    variables: set[int]  # addresses in writable memory


def references(image: Image, entry: int, relocated: frozenset[int]) -> References:
    """A `relocated` word is a pointer, such as an entry of the GOT, and stands for what it points to."""
    found, pending, left = References(set(), set()), [entry], MAX_INSTRUCTIONS
    while pending and left > 0:
        if (start := pending.pop()) in found.functions or not is_code(image, start):
            continue
        found.functions.add(start)
        function = explore(image, start, left)
        left -= len(function.instructions)
        pending += [*function.calls.values(), *function.tail_calls]
        for address in set(addresses_in(image, function)):
            if address in relocated:
                address = word_at(image, address)
                pending.append(address)
            if (segment := segment_at(image.segments, address)) and segment.writable and address not in relocated:
                found.variables.add(address)
    return found


def addresses_in(image: Image, function: ExploredFunction) -> Iterator[int]:
    return _x86(function) if image.isa == "x86-64" else _arm(image, function)


def word_at(image: Image, address: int) -> int:
    segment = segment_at(image.segments, address)
    data = b"" if segment is None else segment.data[address - segment.address :][: pointer_size(image.isa)].tobytes()
    return int.from_bytes(data, "little")


def _x86(function: ExploredFunction) -> Iterator[int]:
    for address, size, _, operands in function.instructions.values():
        if near := re.search(r"rip ([+-]) (\w+)", operands):
            yield address + size + int(near[1] + near[2], 0)
        else:
            yield from (int(number, 16) for number in re.findall(r"0x[0-9a-f]{5,}", operands))


def _arm(image: Image, function: ExploredFunction) -> Iterator[int]:
    """Both ARMs build an address in a register, in several steps. They are followed in the order of the code."""
    held: dict[str, int] = {}
    mask = (1 << 8 * pointer_size(image.isa)) - 1
    for address, _, mnemonic, operands in sorted(function.instructions.values()):
        name, (first, *rest) = mnemonic.partition(".")[0], operands.split(", ")
        held["pc"] = address + (3 if address & 1 else 8)
        numbers = [int(number[1], 0) if (number := re.fullmatch(NUMBER, word)) else held.get(word) for word in rest]
        value = None
        if memory := re.search(rf"\[(\w+)(?:, {NUMBER})?", operands):
            if memory[1] in held:
                yield (at := (held[memory[1]] & (-4 if memory[1] == "pc" else -1)) + int(memory[2] or "0", 0))
                value = word_at(image, at) if name == "ldr" and memory[1] == "pc" else None
        elif None not in numbers and (known := [number for number in numbers if number is not None]):
            if name in ("adrp", "adr", "movw", "mov"):
                value = known[0]
            elif name == "movt":
                value = held.get(first, 0) & 0xFFFF | known[0] << 16
            elif name in ("add", "adds"):
                value = sum(known) + (held.get(first, 0) if len(known) == 1 else 0)
        if value is not None:
            held[first] = value & mask
            yield from [held[first]] * (name not in ("adrp", "movw"))
        elif not re.match(r"v?st|[cf]?cmp|tst|[ct]b", name):
            held.pop(first, None)
