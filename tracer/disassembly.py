"""A light look at machine code, for finding functions and naming extensions. It gives no semantics."""

from __future__ import annotations

import re
import threading
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import lru_cache
from typing import NamedTuple

import capstone

from btdsec.tracer.architectures import ARCHITECTURES, thumb_bit
from btdsec.tracer.memory import bytes_from, is_code
from btdsec.tracer.program import Image, Isa

WINDOW = 128  # bytes decoded at a time
MICROCONTROLLER = capstone.CS_MODE_THUMB | capstone.CS_MODE_MCLASS


class Disassembled(NamedTuple):
    address: int  # odd in Thumb code
    size: int
    mnemonic: str
    operands: str


LEAVES = re.compile(r"(\w+ )?(ret|jmp (?!0x))|br |bx|tb[bh]|(pop|ldm)\S* .*pc|(ldr|mov|add)\S* pc,")
EPILOGUE = re.compile(r"v?pop|ldm|ldp .*\[sp|leave|add\S* r?sp,")
FLOAT_PRODUCT = re.compile(r"v?mul[ps]s|vfn?m(add|sub)\d|fn?m(ul|add|sub|l[as]) |v(n?mul|n?ml[as]|fn?m[as])\w*\.f32")


@dataclass
class ExploredFunction:
    """The instructions that control reaches from an entry without following calls."""

    entry: int
    instructions: dict[int, Disassembled] = field(default_factory=dict)
    calls: dict[int, int] = field(default_factory=dict)  # a direct call's address: its target
    tail_calls: list[int] = field(default_factory=list)  # their code is among `instructions` too
    returns: bool = False  # some path leaves it, as far as the code alone shows
    loops: int = 0  # backward branches
    dead_ends: int = 0  # paths that run into bytes which are no instruction


@lru_cache(32)
def _decoder(family: int, mode: int, _thread: int) -> capstone.Cs:
    """Opening one costs more than decoding a block. A handle must not serve two threads."""
    return capstone.Cs(family, mode)


def decode(image: Image, address: int, window: int = WINDOW) -> Iterator[Disassembled]:
    """Consecutive instructions, up to the first bytes that are none."""
    thumb, thread = thumb_bit(image.isa, address), threading.get_ident()
    family, mode = ARCHITECTURES[image.isa].decoder
    while is_code(image, address - thumb):
        code = bytes_from(image, address - thumb)[:window].tobytes()
        found = list(_decoder(family, mode | capstone.CS_MODE_THUMB * thumb, thread).disasm_lite(code, address - thumb))
        if thumb and not found:  # a Cortex-M's system instructions
            found = list(_decoder(capstone.CS_ARCH_ARM, MICROCONTROLLER, thread).disasm_lite(code, address - 1, 1))
        rows = [Disassembled(at + thumb, *rest) for at, *rest in found]
        if not rows:
            return
        # A fresh decoder knows nothing of an IT block that began before it.
        if len(code) == WINDOW and (open_it := [i for i, row in enumerate(rows) if re.match("it[te]*$", row.mnemonic)]):
            rows = rows[: open_it[-1] or None] if len(rows) - open_it[-1] <= 4 else rows
        yield from rows
        address = rows[-1].address + rows[-1].size


def target_of(instruction: Disassembled) -> int | None:
    """Where a direct branch or call of 32-bit ARM, AArch64 or x86-64 code leads, without the Thumb bit."""
    found = re.fullmatch(r"#?(0x[0-9a-f]+|\d)", instruction.operands.rpartition(", ")[2])
    return int(found[1], 0) if found else None


def explore(image: Image, entry: int, limit: int = 1_000_000) -> ExploredFunction:
    function, pending, flow = ExploredFunction(entry), [entry], ARCHITECTURES[image.isa].flow
    thumb = thumb_bit(image.isa, entry)
    while pending:
        start, previous = pending.pop(), ""
        if start in function.instructions:
            continue
        for instruction in decode(image, start):
            if instruction.address in function.instructions or len(function.instructions) >= limit:
                break
            function.instructions[instruction.address] = instruction
            text = f"{instruction.mnemonic} {instruction.operands}"
            if flow.call.match(text) and (target := target_of(instruction)) is not None:
                function.calls[instruction.address] = target + (thumb ^ text.startswith("blx"))
            elif flow.branch.match(text) and (target := target_of(instruction)) is not None:
                function.loops += target + thumb <= instruction.address
                pending.append(target + thumb)
                function.tail_calls += [target + thumb] if flow.end.match(text) and EPILOGUE.match(previous) else []
                function.returns |= not is_code(image, target)
            function.returns |= bool(LEAVES.match(text))
            previous = text
            if flow.end.match(text):
                break
        else:
            function.dead_ends += is_code(image, start)
    return function


def sweep(image: Image, entries: list[int], limit: int) -> list[Disassembled]:
    """Up to `limit` instructions of the functions at `entries`, and of those that they call or point to."""
    found: dict[int, Disassembled] = {}
    pending = list(entries)
    while pending and len(found) < limit:
        if (entry := pending.pop()) not in found and entry not in image.imports:
            function = explore(image, entry, limit - len(found))
            found |= function.instructions
            pending += [*function.calls.values(), *_pointers(image, function)]
    return list(found.values())


def _pointers(image: Image, function: ExploredFunction) -> Iterator[int]:
    """Code addresses that a function computes, such as the body of a parallel loop."""
    pages: dict[str, int] = {}
    for address, size, mnemonic, operands in sorted(function.instructions.values()):
        first, *rest = operands.split(", ")
        pointer = 0
        if mnemonic == "lea" and (near := re.search(r"rip ([+-]) (\w+)", operands)):
            pointer = address + size + int(near[1] + near[2], 0)
        elif mnemonic == "adrp":
            pages[first] = int(rest[0][1:], 0)
        elif mnemonic == "adr" and image.isa == "aarch64":
            pointer = int(rest[0][1:], 0)
        elif mnemonic == "ldr" and (near := re.search(r"\[pc, #(\w+)\]", operands)):
            literal = (address + (3 if address & 1 else 8) & ~3) + int(near[1], 0)
            if is_code(image, literal):
                pages[first] = int.from_bytes(bytes_from(image, literal)[:4].tobytes(), "little", signed=True)
        elif mnemonic == "add" and "pc" in rest and rest[-1].replace("pc", first) in pages:
            pointer = pages[rest[-1].replace("pc", first)] + address + (3 if address & 1 else 8)
        elif mnemonic == "add" and len(rest) == 2 and rest[0] in pages and image.isa == "aarch64":
            pointer = pages[rest[0]] + int(rest[1][1:], 0) if rest[1].startswith("#") else 0
        if pointer and is_code(image, pointer) and _starts_function(image, pointer):
            yield pointer


def _starts_function(image: Image, address: int) -> bool:
    """Read-only tables share a segment with code in many files, and are computed in the same way."""
    if re.fullmatch(rb"[ -~]{12}", bytes_from(image, address)[:12].tobytes()) and image.isa != "x86-64":
        return False  # an error message
    opening = re.compile(r"push|endbr64|sub|stp|str|mov|ldr|ldp|cmp|test|lea|add|xor")
    return sum(bool(opening.match(row.mnemonic)) for row, _ in zip(decode(image, address), range(4), strict=False)) >= 3


def extensions(isa: Isa, instructions: list[Disassembled]) -> dict[str, int]:
    """How many instructions belong to each extension that occurs."""
    texts = Counter(f"{row.mnemonic} {row.operands}" for row in instructions)
    counts = {
        name: sum(count for text, count in texts.items() if pattern.match(text))
        for name, pattern in ((name, re.compile(source)) for name, source in ARCHITECTURES[isa].extensions.items())
    }
    if ARCHITECTURES[isa].has_thumb:
        counts["Thumb-2"] = sum(row.address & 1 for row in instructions)
    return {name: count for name, count in counts.items() if count}


def is_vex(instruction: Disassembled) -> bool:
    return instruction.mnemonic.startswith("v")


def has_vex(image: Image, entries: list[int]) -> bool:
    return image.isa == "x86-64" and any(map(is_vex, sweep(image, entries, 1_000_000)))
