"""Parts that lie in their container as they are, whole or scattered over records."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np

from btdsec.tracer import limits
from btdsec.tracer.errors import InputError
from btdsec.tracer.reader import Part, printable

ERASED = 0xFF
LONGEST_GAP = 0x1000  # tools leave out rows of erased flash, even in the middle of an array


class Record(NamedTuple):
    address: int
    data: bytes
    offset: int  # in the container


def damaged(path: Path, detail: object) -> InputError:
    return InputError(f"{path} is truncated or damaged ({printable(str(detail))}). Copy the file again.")


def sliced(path: Path, data: np.ndarray, name: str, offset: int, size: int) -> Part:
    if not 0 <= offset <= offset + size <= len(data):
        raise damaged(path, f"{name} ends at byte {offset + size:,} of {len(data):,}")

    def put(container: bytearray, contents: bytes) -> None:
        container[offset : offset + size] = contents

    return Part(name, size, lambda: [data[offset : offset + size]], put)


def stretches(path: Path, records: Sequence[Record], rewrite: Callable[[bytearray, Record], None]) -> list[Part]:
    """A part for each stretch of addresses. `rewrite` puts a record with other data into a copy of the container."""
    parts, total = [], 0
    for group in _groups(path, records):
        start, size = group[0].address, max(row.address + len(row.data) for row in group) - group[0].address
        total = limits.FLASH_SIZE.check(total + size)
        memory = bytearray([ERASED]) * size
        for row in sorted(group, key=lambda row: row.offset):  # a later record overwrites an earlier one
            memory[row.address - start : row.address - start + len(row.data)] = row.data
        read = [bytes(memory)].copy
        parts.append(Part(f"{start:#010x}", size, read, partial(_put, path, group, rewrite), start))
    return parts


def _groups(path: Path, records: Sequence[Record]) -> Iterator[list[Record]]:
    group: list[Record] = []
    end = 0
    for row in sorted(row for row in records if row.data):
        if group and row.address > end + LONGEST_GAP:
            yield group
            group = []
        group.append(row)
        end = max(end, row.address + len(row.data))
    if not group or end > 1 << 32:
        raise damaged(path, "its addresses pass 32 bits" if group else "it holds no data")
    yield group


def _put(
    path: Path, group: list[Record], rewrite: Callable[[bytearray, Record], None], container: bytearray, contents: bytes
) -> None:
    rest = bytearray(contents)
    for row in group:
        place = slice(row.address - group[0].address, row.address - group[0].address + len(row.data))
        rest[place] = bytes([ERASED]) * len(row.data)
        if contents[place] != row.data:
            rewrite(container, row._replace(data=contents[place]))
    if rest.count(ERASED) != len(rest):
        raise InputError(f"{path} has no record for some bytes that were changed. Convert it to a raw .bin first.")
