"""Apple's universal files: a big-endian table of builds, one for each processor. See <mach-o/fat.h>."""

from __future__ import annotations

import struct
from pathlib import Path

import numpy as np

from btdsec.tracer.formats.containers.pieces import damaged, sliced
from btdsec.tracer.reader import Part

ROWS = {b"\xca\xfe\xba\xbe": struct.Struct(">IIII4x"), b"\xca\xfe\xba\xbf": struct.Struct(">IIQQ8x")}
PROCESSORS = {7: "i386", 12: "armv7", 0x100_0007: "x86_64", 0x100_000C: "arm64"}
ARM64E = (0x100_000C, 2)
FIRST_JAVA = 45  # a class file has the same magic, and its version where the count is


def claims(head: bytes) -> bool:
    return head[:4] in ROWS and 0 < int.from_bytes(head[4:8], "big") < FIRST_JAVA


def parts(path: Path, data: np.ndarray) -> list[Part]:
    row, count = ROWS[data[:4].tobytes()], int.from_bytes(data[4:8].tobytes(), "big")
    if len(table := data[8 : 8 + count * row.size].tobytes()) < count * row.size:
        raise damaged(path, "it ends inside its table")
    return [
        sliced(path, data, PROCESSORS.get(cpu, f"cpu{cpu}") + "e" * ((cpu, variant & 0xFF) == ARM64E), offset, size)
        for cpu, variant, offset, size in row.iter_unpack(table)
    ]
