"""Espressif's application images, alone or in a dump of the whole flash. See ESP-IDF's "App Image Format"."""

from __future__ import annotations

import hashlib
import struct
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np

from btdsec.tracer.errors import InputError
from btdsec.tracer.formats.containers.pieces import damaged, sliced
from btdsec.tracer.memory import align
from btdsec.tracer.reader import Part

MAGIC, SEED = 0xE9, 0xEF
HEADER = struct.Struct("<BBBxI4xH9xB")  # the magic, segments, flash mode, entry, chip, whether a hash follows
PARTITION = 0x1_0000  # an application starts at a multiple of this
XTENSA = {0: "ESP32", 2: "ESP32-S2", 9: "ESP32-S3"}  # the later chips are RISC-V


class _Image(NamedTuple):
    start: int
    segments: list[tuple[int, range]]  # an address, and offsets in the file
    checksum: int  # its offset
    hashed: bool

    @property
    def end(self) -> int:
        return self.checksum + 1 + 32 * self.hashed


def claims(head: bytes) -> bool:
    if len(head) < HEADER.size:
        return False
    magic, count, mode, entry, chip, hashed = HEADER.unpack_from(head)
    return magic == MAGIC and 0 < count <= 16 and mode < 6 and entry >> 28 == 4 and chip < 64 and hashed < 2


def processor(head: bytes) -> str:
    chip = HEADER.unpack_from(head)[4]
    return f"Xtensa ({XTENSA[chip]})" if chip in XTENSA else "RISC-V (ESP32)"


def parts(path: Path, data: np.ndarray) -> list[Part]:
    images, found = [_image(path, data, 0)], []
    for start in range(PARTITION, len(data), PARTITION):
        if start >= images[-1].end and claims(data[start : start + HEADER.size].tobytes()):
            with suppress(InputError):  # other partitions hold anything
                images.append(_image(path, data, start))
    for image, following in zip(images, [*(image.start for image in images[1:]), len(data)], strict=True):
        for address, span in image.segments:
            part = sliced(
                path, data, f"{address:#010x}" + f"@{image.start:#x}" * bool(image.start), span.start, len(span)
            )
            found.append(replace(part, put=partial(_put, image, span), address=address))
        found.append(sliced(path, data, f"after {image.end:#x}", image.end, following - image.end))
    return found


def _image(path: Path, data: np.ndarray, start: int) -> _Image:
    _, count, _, _, _, hashed = HEADER.unpack_from(data.data, start)
    segments, position = [], start + HEADER.size
    for _ in range(count):
        if position + 8 > len(data):
            raise damaged(path, "it ends before its last segment")
        address, size = struct.unpack_from("<II", data.data, position)
        segments.append((address, range(position + 8, position + 8 + size)))
        position += 8 + size
    image = _Image(start, segments, align(position + 1, 16) - 1, bool(hashed))
    if image.end > len(data):
        raise damaged(path, f"it has {len(data):,} bytes of {image.end:,}")
    if data[image.checksum] != _checksum(data, image):
        raise damaged(path, "its checksum is wrong")
    return image


def _checksum(data: np.ndarray, image: _Image) -> int:
    sums = [np.bitwise_xor.reduce(data[span.start : span.stop]) for _, span in image.segments]
    return SEED ^ int(np.bitwise_xor.reduce(sums))


def _put(image: _Image, span: range, container: bytearray, contents: bytes) -> None:
    container[span.start : span.stop] = contents
    container[image.checksum] = _checksum(np.frombuffer(container, np.uint8), image)
    if image.hashed:
        container[image.checksum + 1 : image.end] = hashlib.sha256(container[image.start : image.checksum + 1]).digest()
