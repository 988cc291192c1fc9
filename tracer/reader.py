"""Bounds-checked reading of untrusted files, without copying them."""

from __future__ import annotations

import io
import mmap
import struct
import weakref
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import Path, PosixPath
from typing import Any

import numpy as np

from btdsec.tracer import limits
from btdsec.tracer.errors import InputError

LFS_POINTER = b"version https://git-lfs"


class _Mapped(mmap.mmap):
    path: Path


@dataclass(frozen=True)
class Part:
    """One piece of a container, as the container's parser describes it."""

    name: str
    size: int
    read: Callable[[], Iterable[bytes | np.ndarray]]  # its decoded bytes, in pieces
    put: Callable[[bytearray, bytes], None] | None = None  # writes other contents into a copy of the container
    address: int | None = None  # in a flash image: where it lies in the device's memory


class Member(PosixPath):
    """The name of a part, which `map_file` reads from memory.

    It continues the path of its container. That is a file and no folder, so whatever the part is called, the system
    can never open or create anything under this name.
    """

    part: Part
    container: Path
    neighbours: list[Member]  # all parts of the same container
    _cached: Callable[[], _Mapped | None]

    @classmethod
    def of(cls, container: Path, part: Part, neighbours: list[Member]) -> Member:
        steps = (step for step in printable(part.name, 400).split("/") if step not in ("", ".", ".."))
        member = cls(f"{container}/{'/'.join(steps) or 'unnamed'}")
        member.part, member.container, member.neighbours, member._cached = part, container, neighbours, lambda: None
        return member

    def contents(self) -> np.ndarray:
        """Its bytes, which are unpacked again only once nothing refers to them."""
        if (mapped := self._cached()) is None:
            mapped = _Mapped(-1, self.part.size, flags=mmap.MAP_PRIVATE)
            for piece in self.part.read():
                if mapped.tell() + len(piece) > self.part.size:
                    raise InputError(f"{self} is damaged: it is longer than its header says. Copy the file again.")
                mapped.write(piece)  # type: ignore[arg-type]
            if mapped.tell() < self.part.size:
                raise InputError(f"{self} is truncated. Copy the file again.")
            mapped.path, self._cached = self, weakref.ref(mapped)
        return np.frombuffer(memoryview(mapped).toreadonly(), np.uint8)


def outermost(path: Path) -> Path:
    """The file on disk that is, or holds, this one."""
    return outermost(path.container) if isinstance(path, Member) else path


def origin_of(array: np.ndarray) -> tuple[Path, range] | None:
    """The file or `Member`, and the offsets in it, of an array that is a view of what `map_file` gave."""
    owner: Any = array
    while isinstance(owner, np.ndarray | memoryview):
        owner = owner.base if isinstance(owner, np.ndarray) else owner.obj
    if not isinstance(owner, _Mapped):
        return None
    start = array.ctypes.data - np.frombuffer(owner, np.uint8).ctypes.data
    return owner.path, range(start, start + array.nbytes)


def map_file(path: Path) -> np.ndarray:
    """The bytes of a file, read-only and paged in on demand."""
    if isinstance(path, Member):
        return path.contents()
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


class Stream(io.RawIOBase):
    """A file object over mapped bytes, which never allocates more than they hold."""

    def __init__(self, data: np.ndarray) -> None:
        self.data, self.position = data, 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        chunk = self.read(len(buffer))
        buffer[: len(chunk)] = chunk
        return len(chunk)

    def tell(self) -> int:
        return self.position

    def seek(self, offset: int, whence: int = 0) -> int:
        if (position := offset + (0, self.position, len(self.data))[whence]) < 0:
            raise OSError("a position lies before its start")
        self.position = position
        return self.position

    def read(self, size: int | None = -1) -> bytes:
        chunk = self.data[self.position :][: size if size is not None and size >= 0 else None].tobytes()
        self.position += len(chunk)
        return chunk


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
