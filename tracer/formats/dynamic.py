"""The relocations that a dynamic loader applies, from every kind of table.

The numbers are from each ISA's psABI. RELR is from the gABI, and APS2 is the packed format of Android's loader.
"""

from __future__ import annotations

import io
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np
from elftools.common.construct_utils import SLEB128

from btdsec.tracer import limits
from btdsec.tracer.architectures import ARCHITECTURES
from btdsec.tracer.program import Isa

SAME_INFO, SAME_STRIDE, SAME_ADDEND, HAS_ADDENDS = 1, 2, 4, 8  # of a packed group
DT_RELA = 7


class Relocation(NamedTuple):
    offset: int
    kind: str  # as its architecture names it, or "unknown"
    symbol: int
    addend: int | None  # None: the place itself holds it


def relocations(isa: Isa, width: int, tags: dict[Any, int], read: Callable[[int, int], np.ndarray]) -> list[Relocation]:
    """`tags` is the dynamic section, and `read` gives so many bytes at one of the file's addresses."""

    def table(tag: str, size: str = "") -> np.ndarray:
        return read(tags[tag], tags[size or f"{tag}SZ"]) if tag in tags else np.zeros(0, np.uint8)

    relative = [at for tag in ("DT_RELR", "DT_ANDROID_RELR") for at in _bitmapped(table(tag), width)]
    rows = [
        *_packed(table("DT_ANDROID_REL"), addends=False),
        *_packed(table("DT_ANDROID_RELA"), addends=True),
        *plain_rows(table("DT_REL"), width, addends=False),
        *plain_rows(table("DT_RELA"), width, addends=True),
        *plain_rows(table("DT_JMPREL", "DT_PLTRELSZ"), width, addends=tags.get("DT_PLTREL") == DT_RELA),
    ]
    # DT_RELA may cover the rows of DT_JMPREL too, and an addend that lies in place must be added only once.
    return [Relocation(at, "relative", 0, None) for at in relative] + decoded(isa, width, list(dict.fromkeys(rows)))


def decoded(isa: Isa, width: int, rows: list[tuple[int, int, int | None]]) -> list[Relocation]:
    """From rows of an offset, the word that holds a symbol and a type, and an addend."""
    split, kinds = 1 << (32 if width == 8 else 8), ARCHITECTURES[isa].relocations
    used = (row for row in rows if row[1] % split)  # type 0 asks for nothing
    return [Relocation(at, kinds.get(info % split, "unknown"), info // split, addend) for at, info, addend in used]


def plain_rows(data: np.ndarray, width: int, *, addends: bool) -> list[tuple[int, int, int | None]]:
    layout: np.dtype = np.dtype(f"<u{width},<u{width}" + f",<i{width}" * addends)
    rows = data[: limits.TABLE_LENGTH.check(len(data) // layout.itemsize) * layout.itemsize].view(layout).tolist()
    return rows if addends else [(offset, info, None) for offset, info in rows]


def _bitmapped(data: np.ndarray, width: int) -> Iterator[int]:
    """An even word is an offset. An odd one has a bit for each of the words that follow the last."""
    following, bits = 0, 8 * width - 1
    for word in data[: limits.TABLE_LENGTH.check(len(data) // width) * width].view(f"<u{width}").tolist():
        if word & 1:
            yield from (following + width * bit for bit in range(bits) if word >> bit + 1 & 1)
            following += width * bits
        else:
            yield word
            following = word + width


def _packed(data: np.ndarray, *, addends: bool) -> Iterator[tuple[int, int, int | None]]:
    """Groups of rows as signed LEB128 differences. What a group's rows share comes once, ahead of them."""
    if not len(data):
        return
    stream, parser = io.BytesIO(data.tobytes()), SLEB128("")
    if stream.read(4) != b"APS2":
        raise ValueError("its packed relocations are not in the APS2 format")

    def number() -> int:
        return int(parser.parse_stream(stream))

    left, offset, addend = limits.TABLE_LENGTH.check(number()), number(), 0
    while left > 0:
        count, flags = number(), number()
        if not 0 < count <= left:
            raise ValueError("a group of packed relocations has a wrong length")
        stride, info = (number() if flags & same else None for same in (SAME_STRIDE, SAME_INFO))
        own_addends = flags & (HAS_ADDENDS | SAME_ADDEND) == HAS_ADDENDS
        if not own_addends:
            addend = addend + number() if flags & HAS_ADDENDS else 0
        for _ in range(count):
            offset += number() if stride is None else stride
            own_info = number() if info is None else info
            addend += number() if own_addends else 0
            yield offset, own_info, addend if addends else None
        left -= count
