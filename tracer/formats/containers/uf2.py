"""The USB Flashing Format: blocks of 512 bytes, each with an address and up to 476 bytes of data."""

from __future__ import annotations

import struct
from collections import Counter
from pathlib import Path

import numpy as np

from btdsec.tracer import limits
from btdsec.tracer.formats.containers.pieces import Record, damaged, stretches
from btdsec.tracer.reader import Part

MAGIC, LAST_MAGIC = b"UF2\n\x57\x51\x5d\x9e", 0x0AB1_6F30
BLOCK = struct.Struct("<8s6I476sI")
HEADER_SIZE, PAYLOAD_SIZE = 32, 476
NOT_FLASH, HAS_MD5 = 0x1, 0x4000


def claims(head: bytes) -> bool:
    return head.startswith(MAGIC)


def parts(path: Path, data: np.ndarray) -> list[Part]:
    if limits.FLASH_SIZE.check(len(data)) % BLOCK.size:
        raise damaged(path, "it ends inside a block")
    rows, counts, hashed = [], Counter[int](), False
    for index, block in enumerate(BLOCK.iter_unpack(data.data)):
        magic, flags, address, size, _number, total, _family, payload, last = block
        if (magic, last) != (MAGIC, LAST_MAGIC) or size > PAYLOAD_SIZE:
            raise damaged(path, f"block {index:,} has a wrong header")
        counts[total] += 1
        hashed |= bool(flags & HAS_MD5)
        rows += [] if flags & NOT_FLASH else [Record(address, payload[:size], index * BLOCK.size)]
    # An RP2350's file starts with a lone block that counts itself as one of two.
    if short := [total for total, count in counts.items() if count < total and total > 2]:
        raise damaged(path, f"it has {counts[short[0]]:,} of {short[0]:,} blocks")
    return stretches(path, rows, _rewrite_unhashed if hashed else _rewrite)


def _rewrite(container: bytearray, row: Record) -> None:
    container[row.offset + HEADER_SIZE : row.offset + HEADER_SIZE + len(row.data)] = row.data


def _rewrite_unhashed(container: bytearray, row: Record) -> None:
    """A loader skips a region whose optional hash matches what is in flash, so the old hashes must go."""
    _rewrite(container, row)
    np.frombuffer(container, "<u4")[2 :: BLOCK.size // 4] &= ~np.uint32(HAS_MD5)
