"""Bounds-checked reading of untrusted files, without copying them."""

from __future__ import annotations

import mmap
import struct
from pathlib import Path
from typing import Any

import numpy as np

from btdsec.tracer import limits
from btdsec.tracer.errors import InputError

LFS_POINTER = b"version https://git-lfs"


class _Mapped(mmap.mmap):
    path: Path


def origin_of(array: np.ndarray) -> tuple[Path, range] | None:
    """The file and the offsets of an array that is a view of what `map_file` gave."""
    owner: Any = array
    while isinstance(owner, np.ndarray | memoryview):
        owner = owner.base if isinstance(owner, np.ndarray) else owner.obj
    if not isinstance(owner, _Mapped):
        return None
    start = array.ctypes.data - np.frombuffer(owner, np.uint8).ctypes.data
    return owner.path, range(start, start + array.nbytes)


def map_file(path: Path) -> np.ndarray:
    """The bytes of a file, read-only and paged in on demand."""
    try:
        if not path.exists():
            raise InputError(f"{path} does not exist. Check the path.")
        if not path.is_file():
            raise InputError(f"{path} is a folder or a device. Name the file itself.")
        if limits.FILE_SIZE.check(path.stat().st_size) == 0:
            raise InputError(f"{path} is empty. Copy the file again.")
        with path.open("rb") as file:
            mapped = _Mapped(file.fileno(), 0, access=mmap.ACCESS_READ)
        mapped.path, data = path, np.frombuffer(mapped, np.uint8)
    except OSError as cause:
        raise InputError(f"{path} cannot be read: {cause.strerror}. Check its permissions.") from cause
    if starts_with(data, LFS_POINTER):
        raise InputError(f"{path} is a Git LFS pointer. Fetch the real file with `git lfs pull`.")
    return data


def starts_with(data: np.ndarray, magic: bytes) -> bool:
    return data[: len(magic)].tobytes() == magic


def printable(text: str, length: int = 120) -> str:
    """Text from a binary, made safe to show in a terminal."""
    return ascii(text[:length])[1:-1]


class Reader:
    """A cursor over little-endian data. Counts and strings carry a 64-bit length, as TVM writes them."""

    def __init__(self, data: np.ndarray, what: str) -> None:
        self.data, self.what, self.position = data, what, 0

    def damaged(self, detail: str) -> InputError:
        return InputError(f"{self.what} is damaged: {detail}. Copy the file again.")

    def take(self, size: int) -> np.ndarray:
        if not 0 <= size <= len(self.data) - self.position:
            raise self.damaged(f"it is truncated, or a length before byte {self.position:,} is wrong")
        self.position += size
        return self.data[self.position - size : self.position]

    def unpack(self, layout: str) -> tuple[Any, ...]:
        return struct.unpack("<" + layout, self.take(struct.calcsize("<" + layout)).tobytes())

    def integer(self, layout: str = "Q") -> int:
        return int(self.unpack(layout)[0])

    def count(self) -> int:
        return limits.TABLE_LENGTH.check(self.integer())

    def block(self) -> np.ndarray:
        return self.take(self.integer())

    def text(self) -> str:
        return self.take(limits.GRAPH_SIZE.check(self.integer())).tobytes().decode(errors="replace")

    def texts(self) -> list[str]:
        return [self.text() for _ in range(self.count())]

    def integers(self) -> tuple[int, ...]:
        return self.unpack(f"{self.count()}q")
