"""Instruction sets: tables from mnemonics to what they do to a symbolic machine."""

from __future__ import annotations

from importlib import import_module
from typing import TYPE_CHECKING

from btdsec.tracer.program import Image

if TYPE_CHECKING:
    from btdsec.tracer.isa.base import InstructionSet

_PACKAGES = {"x86-64": "x86", "aarch64": "aarch64", "arm": "arm"}


def instruction_set(image: Image) -> InstructionSet:
    return import_module(f"{__name__}.{_PACKAGES[image.isa]}").Isa(image)
