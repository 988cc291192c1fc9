"""Parsing an ELF file that may be damaged or hostile."""

from __future__ import annotations

import struct
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
from elftools.common.exceptions import ELFError
from elftools.construct import ConstructError
from elftools.elf.elffile import ELFFile

from btdsec.tracer import limits
from btdsec.tracer.architectures import ARCHITECTURES
from btdsec.tracer.errors import InputError, UnsupportedError
from btdsec.tracer.program import Isa
from btdsec.tracer.reader import Stream, printable

MAGIC = b"\x7fELF"
ISAS: dict[tuple[str, int], Isa] = {
    (each.elf_machine, 8 * each.pointer_size): isa for isa, each in ARCHITECTURES.items()
}
SOFT_FLOAT, HARD_FLOAT = 0x200, 0x400
# pyelftools trusts the file, so damage surfaces as almost any built-in error.
PARSE_ERRORS = (
    ELFError, ConstructError, struct.error, zlib.error, ArithmeticError, AssertionError, AttributeError,
    LookupError, OSError, RecursionError, StopIteration, TypeError, ValueError,
)  # fmt: skip


@contextmanager
def parsed(path: Path, data: np.ndarray) -> Iterator[Any]:
    try:
        yield ELFFile(Stream(data))  # type: ignore[arg-type]
    except PARSE_ERRORS as cause:
        raise InputError(f"{path} is truncated or damaged ({printable(str(cause))}). Copy the file again.") from cause


def isa_of(path: Path, file: Any) -> Isa:
    isa = ISAS.get((file["e_machine"], file.elfclass))
    if isa is None or not file.little_endian:
        order = "" if file.little_endian else "big-endian "
        raise UnsupportedError(
            f"{path} is built for {order}{file.elfclass}-bit {str(file['e_machine']).removeprefix('EM_')}. "
            "Use a build for little-endian x86-64, AArch64 or ARM."
        )
    return isa


def is_soft_float(file: Any) -> bool:
    """A linker states the convention in the header's flags. An object has only its build attributes."""
    if file["e_machine"] != "EM_ARM" or file["e_flags"] & (HARD_FLOAT | SOFT_FLOAT):
        return file["e_machine"] == "EM_ARM" and not file["e_flags"] & HARD_FLOAT
    # Only the first of each: pyelftools reads an entry of length zero again and again.
    for table in islice(file.iter_sections("SHT_ARM_ATTRIBUTES"), 1):
        for vendor in islice(table.iter_subsections(), 1):
            for group in islice(vendor.iter_subsubsections(), 1):
                rows = islice(group.iter_attributes(), 100)
                return not any((row.tag, row.value) == ("TAG_ABI_VFP_ARGS", 1) for row in rows)
    return True


def bounded(items: Iterator[Any]) -> list[Any]:
    found = list(islice(items, limits.TABLE_LENGTH.maximum + 1))
    limits.TABLE_LENGTH.check(len(found))
    return found


def contents(data: np.ndarray, offset: int, size: int) -> np.ndarray:
    if size and offset + size > len(data):
        raise ValueError(f"it has {len(data):,} bytes of at least {offset + size:,}")
    return data[offset : offset + size]
