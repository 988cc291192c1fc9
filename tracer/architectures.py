"""One record for each processor and its ABI: what loading and disassembling need to know of it.

The numbers are those of the System V x86-64 psABI, and of Arm's AAELF64 and AAELF32. What its instructions do is in
`isa/`, and how an emulator calls its functions in `runners/`.
"""

from __future__ import annotations

import re
from dataclasses import dataclass

import capstone

from btdsec.tracer.program import RESERVED, Isa

CONDITION = "(?:eq|ne|cs|hs|cc|lo|mi|pl|vs|vc|hi|ls|ge|lt|gt|le)"


@dataclass(frozen=True)
class FlowPatterns:
    """Patterns of whole instructions, by what they do to control."""

    call: re.Pattern[str]
    branch: re.Pattern[str]
    end: re.Pattern[str]  # control does not reach the next instruction

    @staticmethod
    def of(*patterns: str) -> FlowPatterns:
        return FlowPatterns(*map(re.compile, patterns))


@dataclass(frozen=True)
class Architecture:
    elf_machine: str
    pointer_size: int
    addresses: range  # where a library, and all that btdsec allocates, are put
    decoder: tuple[int, int]  # Capstone's architecture and mode
    flow: FlowPatterns
    extensions: dict[str, str]  # the pattern of each one's instructions
    integer_result: str  # patterns of the names of the registers in which a function returns its result
    float_result: str
    # What each type of dynamic relocation asks for. "slot" is a symbol's address, and "call" surely a function's.
    relocations: dict[int, str]
    capabilities: int = 0  # AT_HWCAP, for a resolver: floating point and NEON. On x86-64 it asks the processor itself
    has_thumb: bool = False  # an odd code address means Thumb

    @property
    def memory_divisor(self) -> int:
        """By how much the limits on a binary's memory shrink, to fit in its address space."""
        return 1 if self.pointer_size == 8 else 8


_WIDE = range(1 << 36, 1 << 39)  # a native child's own program and heap may lie anywhere in the first gigabytes

ARCHITECTURES: dict[Isa, Architecture] = {
    "x86-64": Architecture(
        elf_machine="EM_X86_64",
        pointer_size=8,
        addresses=_WIDE,
        decoder=(capstone.CS_ARCH_X86, capstone.CS_MODE_64),
        flow=FlowPatterns.of(r"call ", r"(bnd )?j\w+ ", r"(\w+ )?(jmp|ret|ud2|hlt|int3) "),
        extensions={
            "SSE2": r"[^v]\w+ .*xmm",
            "SSE4": r"(blendv?p|pblend|insertps|extractps|round[ps]|pmulld|pm(ax|in)[su]d|pinsr[bdq]|pmov[sz]x|ptest)",
            "AVX": r"v\w+ .*[xyz]mm|vzeroupper",
            "AVX2": r"vp(broadcast|erm[dqp]|blendd|gather)|vgather|v(insert|extract)i128|vbroadcasts\w .mm\d+, xmm",
            "FMA": r"vfn?m(add|sub)",
            "AVX-512": r".*(zmm|\{k\d|\{1to)",
        },
        integer_result=r"[re]?ax|al",
        float_result=r"[xyz]mm0",
        relocations={1: "absolute", 5: "copy", 6: "slot", 7: "call", 8: "relative", 37: "indirect"},
    ),
    "aarch64": Architecture(
        elf_machine="EM_AARCH64",
        pointer_size=8,
        addresses=_WIDE,
        decoder=(capstone.CS_ARCH_ARM64, capstone.CS_MODE_ARM),
        flow=FlowPatterns.of(r"blr? ", r"(b|b\.\w+|[ct]bn?z) ", r"(b|br|ret\w*|brk|udf) "),
        extensions={"NEON": r".* v\d+\.", "SVE": r".* z\d+\."},
        integer_result=r"[wx]0",
        float_result=r"[bhsdqv]0",
        relocations={257: "absolute", 1024: "copy", 1025: "slot", 1026: "call", 1027: "relative", 1032: "indirect"},
        capabilities=0x3,
    ),
    "arm": Architecture(
        elf_machine="EM_ARM",
        pointer_size=4,
        addresses=range(0x1000_0000, RESERVED.start),
        decoder=(capstone.CS_ARCH_ARM, capstone.CS_MODE_V8),
        flow=FlowPatterns.of(
            rf"blx?{CONDITION}? ",
            rf"(b{CONDITION}?(\.w)?|cbn?z) ",
            r"(b|bx|tb[bh]|udf)(\.w)? |(pop|ldm)(\.w)? .*pc|(ldr|mov|add)(\.w)? pc",
        ),
        extensions={"VFP": r"v\S+ .*\bs\d", "NEON": r"v\S+ .*\bq\d|v(ld|st)[1-4]", "FMA": r"vfn?m[as]"},
        integer_result=r"r0",
        float_result=r"[sdq]0",
        relocations={2: "absolute", 20: "copy", 21: "slot", 22: "call", 23: "relative", 160: "indirect"},
        capabilities=0x3040,
        has_thumb=True,
    ),
}


def pointer_size(isa: Isa) -> int:
    return ARCHITECTURES[isa].pointer_size


def thumb_bit(isa: Isa, address: int) -> int:
    return address & 1 if ARCHITECTURES[isa].has_thumb else 0
