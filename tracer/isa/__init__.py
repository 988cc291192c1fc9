"""Instruction sets: tables from mnemonics to what they do to a symbolic machine."""

from __future__ import annotations

from pkgutil import resolve_name
from typing import TYPE_CHECKING

from btdsec.tracer.program import Image

if TYPE_CHECKING:
    from btdsec.tracer.isa.base import InstructionSet

_CLASSES = {"x86-64": "x86:X86", "aarch64": "aarch64:Aarch64", "arm": "arm:Arm"}  # a run imports only its own


def instruction_set(image: Image) -> InstructionSet:
    return resolve_name(f"{__name__}.{_CLASSES[image.isa]}")(image)
