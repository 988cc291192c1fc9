"""Flash images as lines of text: Intel HEX and Motorola S-records. bincopy reads and checks each line."""

from __future__ import annotations

import re
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from btdsec.tracer import limits
from btdsec.tracer.formats.containers.pieces import Record, damaged, stretches
from btdsec.tracer.reader import Part

DATA, END, SEGMENT, UPPER = 0, 1, 2, 4  # Intel's types of record
LINE = re.compile(rb"[^\s\x1a\0\xef\xbb\xbf]+")
START = rb"(\xef\xbb\xbf)?\s*"  # an editor may add a byte order mark


def is_hex(head: bytes) -> bool:
    return re.match(START + rb":[0-9A-Fa-f]{10,520}[\r\n]", head) is not None


def is_srec(head: bytes) -> bool:
    return re.match(START + rb"S[0-3][0-9A-Fa-f]{8,520}[\r\n]", head) is not None


def _unpacked(path: Path, data: np.ndarray, form: str) -> Iterator[tuple[int, int | str, int, bytes]]:
    """Each line's offset, type, address and data."""
    import bincopy  # slow to import

    unpack = {"hex": bincopy.unpack_ihex, "srec": bincopy.unpack_srec}[form]
    limits.FLASH_SIZE.check(len(data))
    for number, line in enumerate(LINE.finditer(data.tobytes()), 1):
        try:
            kind, address, _, payload = unpack(line[0].decode("ascii"))
        except (bincopy.Error, ValueError, IndexError) as cause:
            raise damaged(path, f"record {number:,}: {cause}") from cause
        yield line.start(), kind, address, bytes(payload)


def hex_parts(path: Path, data: np.ndarray) -> list[Part]:
    rows, base, kind = [], 0, None
    for offset, kind, address, payload in _unpacked(path, data, "hex"):
        if kind == DATA:
            rows.append(Record(base + address, payload, offset))
        elif kind in (SEGMENT, UPPER):
            base = int.from_bytes(payload, "big") << (4 if kind == SEGMENT else 16)
    if kind != END:
        raise damaged(path, "it lacks its last record")
    return stretches(path, rows, lambda text, row: _rewrite(text, row, 1, 0x100))


def srec_parts(path: Path, data: np.ndarray) -> list[Part]:
    lines = list(_unpacked(path, data, "srec"))
    rows = [Record(address, payload, offset) for offset, kind, address, payload in lines if kind in ("1", "2", "3")]
    if lines[-1][1] not in ("5", "6", "7", "8", "9"):
        raise damaged(path, "it lacks its last record")
    return stretches(path, rows, lambda text, row: _rewrite(text, row, 2, 0xFF))


def _rewrite(text: bytearray, row: Record, lead: int, total: int) -> None:
    """In both forms the data comes last, and the checksum brings the sum of a line's bytes to a fixed `total`."""
    line = LINE.match(text, row.offset)
    assert line is not None
    old, end = line[0][lead:].decode(), line.end()
    fields = bytes.fromhex(old)[: -len(row.data) - 1] + row.data
    new = (fields + bytes([(total - sum(fields)) % 256])).hex()
    text[row.offset + lead : end] = (new if old.islower() else new.upper()).encode()
