"""Zip (APK, AAR, IPA, wheels, .pt2), tar, gzip, bzip2 and xz, read by the standard library and only into memory."""

from __future__ import annotations

import bz2
import gzip
import io
import lzma
import re
import struct
import tarfile
import zipfile
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from btdsec.tracer import limits
from btdsec.tracer.companions import HEAD_SIZE
from btdsec.tracer.errors import InputError
from btdsec.tracer.formats.containers.pieces import damaged, sliced
from btdsec.tracer.reader import Part, Stream, printable

STREAMS: dict[bytes, Callable[[Any], Any]] = {
    rb"\x1f\x8b\x08": gzip.open,
    rb"BZh[1-9]1AY": bz2.open,
    rb"\xfd7zXZ\0": lzma.open,
}
ERRORS = (
    zipfile.BadZipFile, tarfile.TarError, zlib.error, lzma.LZMAError, struct.error, EOFError, OSError, OverflowError,
    NotImplementedError, RecursionError, ValueError,
)  # fmt: skip
ENCRYPTED, HAS_DESCRIPTOR = 1, 8  # among a zip member's flags
LOCAL_SIZE, LOCAL_CRC, CENTRAL_SIZE, CENTRAL_CRC = 30, 14, 46, 16  # of a member's two headers


@contextmanager
def _reading(path: Path) -> Iterator[None]:
    try:
        yield
    except ERRORS as cause:
        raise damaged(path, cause) from cause


def _pieces(path: Path, opened: Callable[[], Any]) -> Iterator[bytes]:
    """The first is short, so that a look at a member's head unpacks little."""
    with _reading(path), opened() as file:
        yield file.read(HEAD_SIZE)
        yield from iter(partial(file.read, limits.MIB), b"")


def is_zip(head: bytes) -> bool:
    return head.startswith(b"PK\x03\x04")


def zip_parts(path: Path, data: np.ndarray) -> list[Part]:
    with _reading(path):
        archive = zipfile.ZipFile(Stream(data))
    found, position = [], archive.start_dir
    for info in archive.infolist()[: limits.ARCHIVE_MEMBERS.check(len(archive.infolist()))]:
        if info.flag_bits & ENCRYPTED:
            raise InputError(f"{path} is encrypted ({printable(info.filename)}). Unpack it with its password.")
        put = partial(_put_stored, info, position) if info.compress_type == zipfile.ZIP_STORED else None
        # zipfile sets no bound on what one read of the other methods unpacks to.
        if put or info.compress_type == zipfile.ZIP_DEFLATED:
            found.append(Part(info.filename, info.file_size, partial(_pieces, path, partial(archive.open, info)), put))
        else:
            raise InputError(
                f"{path} compresses {printable(info.filename)} with another method than deflate. Unpack it."
            )
        position += CENTRAL_SIZE + sum(struct.unpack_from("<3H", data.data, position + 28))
    return found


def _put_stored(info: zipfile.ZipInfo, central: int, container: bytearray, contents: bytes) -> None:
    start = _start_of(info, container)
    end = start + len(contents)
    container[start:end] = contents
    descriptor = end + 4 * (container[end : end + 4] == b"PK\x07\x08")
    for place in (
        central + CENTRAL_CRC,
        descriptor if info.flag_bits & HAS_DESCRIPTOR else info.header_offset + LOCAL_CRC,
    ):
        struct.pack_into("<I", container, place, zlib.crc32(contents))


def with_zip_checksums(path: Path, contents: bytes) -> bytes:
    """A file's new contents, mended if it is a zip that was changed in place, as an IREE module is."""
    if not is_zip(contents[:4]):
        return contents
    mended = bytearray(contents)
    with _reading(path):
        archive = zipfile.ZipFile(io.BytesIO(contents))
    for info, part in zip(archive.infolist(), zip_parts(path, np.frombuffer(contents, np.uint8)), strict=True):
        start = _start_of(info, mended)
        if part.put and zlib.crc32(stored := contents[start : start + info.file_size]) != info.CRC:
            part.put(mended, stored)
    return bytes(mended)


def _start_of(info: zipfile.ZipInfo, container: bytearray) -> int:
    return int(info.header_offset + LOCAL_SIZE + sum(struct.unpack_from("<2H", container, info.header_offset + 26)))


def is_tar(head: bytes) -> bool:
    return head[257:262] == b"ustar"


def tar_parts(path: Path, data: np.ndarray) -> list[Part]:
    """Links, devices and sparse files are passed over."""
    found = []
    with _reading(path), tarfile.open(fileobj=Stream(data), mode="r:") as archive:
        for count, info in enumerate(archive, 1):
            limits.ARCHIVE_MEMBERS.check(count)
            if info.size < 0:
                raise damaged(path, "a member has a negative size")
            if info.isreg() and not info.issparse():
                found.append(sliced(path, data, info.name, info.offset_data, info.size))
    return found


def is_compressed(head: bytes) -> bool:
    return any(re.match(magic, head) for magic in STREAMS)


def stream_parts(path: Path, data: np.ndarray) -> list[Part]:
    """A stream does not state its size, so it is unpacked once to measure it."""
    opener = next(opener for magic, opener in STREAMS.items() if re.match(magic, data[:8].tobytes()))
    read, size = partial(_pieces, path, lambda: opener(io.BufferedReader(Stream(data)))), 0
    for piece in read():
        size = limits.MEMBER_SIZE.check(size + len(piece))
    return [Part(path.stem, size, read)]
