"""A light look at machine code, for finding functions and naming extensions. It gives no semantics."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

import capstone

from btdsec.tracer.memory import bytes_from, is_code
from btdsec.tracer.program import Image, Isa

WINDOW = 128  # bytes decoded at a time
MICROCONTROLLER = capstone.CS_MODE_THUMB | capstone.CS_MODE_MCLASS
CONDITION = "(?:eq|ne|cs|hs|cc|lo|mi|pl|vs|vc|hi|ls|ge|lt|gt|le)"


class Instruction(NamedTuple):
    address: int  # odd in Thumb code
    size: int
    mnemonic: str
    operands: str


@dataclass(frozen=True)
class Flow:
    """Patterns of whole instructions, by what they do to control."""

    call: re.Pattern[str]
    branch: re.Pattern[str]
    end: re.Pattern[str]  # control does not reach the next instruction


FLOWS: dict[Isa, Flow] = {
    "x86-64": Flow(re.compile(r"call "), re.compile(r"(bnd )?j\w+ "), re.compile(r"(\w+ )?(jmp|ret|ud2|hlt|int3) ")),
    "aarch64": Flow(re.compile(r"blr? "), re.compile(r"(b|b\.\w+|[ct]bn?z) "), re.compile(r"(b|br|ret\w*|brk|udf) ")),
    "arm": Flow(
        re.compile(rf"blx?{CONDITION}? "),
        re.compile(rf"(b{CONDITION}?(\.w)?|cbn?z) "),
        re.compile(r"(b|bx|tb[bh]|udf)(\.w)? |(pop|ldm)(\.w)? .*pc|(ldr|mov|add)(\.w)? pc"),
    ),
}
LEAVES = re.compile(r"(\w+ )?(ret|jmp (?!0x))|br |bx|tb[bh]|(pop|ldm)\S* .*pc|(ldr|mov|add)\S* pc,")
EPILOGUE = re.compile(r"v?pop|ldm|ldp .*\[sp|leave|add\S* r?sp,")
FLOAT_PRODUCT = re.compile(r"v?mul[ps]s|vfn?m(add|sub)\d|fn?m(ul|add|sub|l[as]) |v(n?mul|n?ml[as]|fn?m[as])\w*\.f32")
EXTENSIONS: dict[Isa, dict[str, str]] = {
    "x86-64": {
        "SSE2": r"[^v]\w+ .*xmm",
        "SSE4": r"(blendv?p|pblend|insertps|extractps|round[ps]|pmulld|pm(ax|in)[su]d|pinsr[bdq]|pmov[sz]x|ptest)",
        "AVX": r"v\w+ .*[xyz]mm|vzeroupper",
        "AVX2": r"vp(broadcast|erm[dqp]|blendd|gather)|vgather|v(insert|extract)i128|vbroadcasts\w .mm\d+, xmm",
        "FMA": r"vfn?m(add|sub)",
        "AVX-512": r".*(zmm|\{k\d|\{1to)",
    },
    "aarch64": {"NEON": r".* v\d+\.", "SVE": r".* z\d+\."},
    "arm": {"VFP": r"v\S+ .*\bs\d", "NEON": r"v\S+ .*\bq\d|v(ld|st)[1-4]", "FMA": r"vfn?m[as]"},
}


@dataclass
class Function:
    """The instructions that control reaches from an entry without following calls."""

    entry: int
    instructions: dict[int, Instruction] = field(default_factory=dict)
    calls: dict[int, int] = field(default_factory=dict)  # a direct call's address: its target
    tail_calls: list[int] = field(default_factory=list)  # their code is among `instructions` too
    returns: bool = False  # some path leaves it, as far as the code alone shows
    loops: int = 0  # backward branches


def _decoder(isa: Isa, thumb: bool) -> capstone.Cs:
    if isa == "arm":
        return capstone.Cs(capstone.CS_ARCH_ARM, capstone.CS_MODE_V8 | capstone.CS_MODE_THUMB * thumb)
    if isa == "aarch64":
        return capstone.Cs(capstone.CS_ARCH_ARM64, capstone.CS_MODE_ARM)
    return capstone.Cs(capstone.CS_ARCH_X86, capstone.CS_MODE_64)


def decode(image: Image, address: int, window: int = WINDOW) -> Iterator[Instruction]:
    """Consecutive instructions, up to the first bytes that are none."""
    thumb = image.isa == "arm" and bool(address & 1)
    while is_code(image, address - thumb):
        code = bytes_from(image, address - thumb)[:window].tobytes()
        found = list(_decoder(image.isa, thumb).disasm_lite(code, address - thumb))
        if thumb and not found:  # a Cortex-M's system instructions
            found = list(capstone.Cs(capstone.CS_ARCH_ARM, MICROCONTROLLER).disasm_lite(code, address - 1, 1))
        rows = [Instruction(at + thumb, *rest) for at, *rest in found]
        if not rows:
            return
        # A fresh decoder knows nothing of an IT block that began before it.
        if len(code) == WINDOW and (open_it := [i for i, row in enumerate(rows) if re.match("it[te]*$", row.mnemonic)]):
            rows = rows[: open_it[-1] or None] if len(rows) - open_it[-1] <= 4 else rows
        yield from rows
        address = rows[-1].address + rows[-1].size


def target_of(instruction: Instruction) -> int | None:
    """Where a direct branch or call of 32-bit ARM, AArch64 or x86-64 code leads, without the Thumb bit."""
    found = re.fullmatch(r"#?(0x[0-9a-f]+|\d)", instruction.operands.rpartition(", ")[2])
    return int(found[1], 0) if found else None


def explore(image: Image, entry: int, limit: int = 1_000_000) -> Function:
    function, pending, flow = Function(entry), [entry], FLOWS[image.isa]
    thumb = image.isa == "arm" and bool(entry & 1)
    while pending:
        start, previous = pending.pop(), ""
        for instruction in () if start in function.instructions else decode(image, start):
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
    return function


def sweep(image: Image, entries: list[int], limit: int) -> list[Instruction]:
    """Up to `limit` instructions of the functions at `entries`, and of those that they call or point to."""
    found: dict[int, Instruction] = {}
    pending = list(entries)
    while pending and len(found) < limit:
        if (entry := pending.pop()) not in found and entry not in image.imports:
            function = explore(image, entry, limit - len(found))
            found |= function.instructions
            pending += [*function.calls.values(), *_pointers(image, function)]
    return list(found.values())


def _pointers(image: Image, function: Function) -> Iterator[int]:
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


def extensions(isa: Isa, instructions: list[Instruction]) -> dict[str, int]:
    """How many instructions belong to each extension that occurs."""
    texts = Counter(f"{row.mnemonic} {row.operands}" for row in instructions)
    counts = {
        name: sum(count for text, count in texts.items() if pattern.match(text))
        for name, pattern in ((name, re.compile(source)) for name, source in EXTENSIONS[isa].items())
    }
    if isa == "arm":
        counts["Thumb-2"] = sum(row.address & 1 for row in instructions)
    return {name: count for name, count in counts.items() if count}


def is_vex(instruction: Instruction) -> bool:
    return instruction.mnemonic.startswith("v")


def has_vex(image: Image, entries: list[int]) -> bool:
    return image.isa == "x86-64" and any(map(is_vex, sweep(image, entries, 1_000_000)))
