"""Deployment formats, told apart by content. Each gives a Program."""

from __future__ import annotations

from btdsec.tracer.errors import UnsupportedError
from btdsec.tracer.formats.elf import MAGIC, load_elf
from btdsec.tracer.formats.reader import map_file, starts_with
from btdsec.tracer.formats.tvm import relax
from btdsec.tracer.program import Program
from btdsec.tracer.target import Target

__all__ = ["load"]


def load(target: Target) -> Program:
    data = map_file(target.path)
    if not starts_with(data, MAGIC):
        raise UnsupportedError(f"{target.path} is not an ELF file or an IREE module. Name the compiled binary.")
    elf = load_elf(target.path, data)
    if relax.claims(elf):
        return relax.load(elf, target)
    raise UnsupportedError(f"{target.path} holds no graph. Name its inference function with target.entry.")
