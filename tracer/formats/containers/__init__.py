"""Files that only wrap others: archives, compressed streams, fat binaries and flash images."""

from __future__ import annotations

import logging
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np

from btdsec.tracer import limits
from btdsec.tracer.companions import head_of
from btdsec.tracer.errors import InputError, UnsupportedError
from btdsec.tracer.formats.containers import archives, esp, fat, records, uf2
from btdsec.tracer.reader import Member, Part, map_file, outermost

__all__ = ["container_of", "contents", "leaves", "members", "rewritten"]
log = logging.getLogger(__name__)


class Container(NamedTuple):
    name: str
    claims: Callable[[bytes], bool]  # given the file's first bytes
    parts: Callable[[Path, np.ndarray], list[Part]]
    is_flash: bool = False  # its parts are pieces of one address space, and no files


CONTAINERS = [
    Container("zip archive", archives.is_zip, archives.zip_parts),
    Container("tar archive", archives.is_tar, archives.tar_parts),
    Container("compressed file", archives.is_compressed, archives.stream_parts),
    Container("fat Mach-O file", fat.claims, fat.parts),
    Container("Intel HEX image", records.is_hex, records.hex_parts, is_flash=True),
    Container("S-record image", records.is_srec, records.srec_parts, is_flash=True),
    Container("UF2 image", uf2.claims, uf2.parts, is_flash=True),
    Container("ESP-IDF image", esp.claims, esp.parts, is_flash=True),
]


def container_of(path: Path) -> Container | None:
    head = head_of(path)
    return next((container for container in CONTAINERS if container.claims(head)), None)


def members(path: Path, container: Container) -> list[Member]:
    """The parts of one container. Nothing is unpacked before `map_file` asks for it."""
    found: list[Member] = []
    found += [Member.of(path, part, found) for part in container.parts(path, map_file(path)) if part.size]
    return found


@dataclass
class _Walk:
    """What all levels of nesting have used of the limits."""

    is_whole: Callable[[Path], bool]
    count: int = 0
    size: int = 0

    def leaves(self, path: Path, depth: int) -> Iterator[Path]:
        is_placed = isinstance(path, Member) and path.part.address is not None
        container = None if is_placed else container_of(path)
        if container is None or self.is_whole(path):
            yield path
            return
        limits.ARCHIVE_DEPTH.check(depth + 1)
        try:
            found = members(path, container)
        except (InputError, UnsupportedError) as cause:
            if not depth:
                raise
            log.warning("%s It is searched as it is.", cause)
            yield path
            return
        self.count = limits.ARCHIVE_MEMBERS.check(self.count + len(found))
        self.size = limits.UNPACKED_SIZE.check(self.size + sum(limits.MEMBER_SIZE.check(m.part.size) for m in found))
        for member in found:
            yield from self.leaves(member, depth + 1)


def leaves(path: Path, is_whole: Callable[[Path], bool]) -> list[Path]:
    """The files at the bottom of all containers, or else the file itself. One that `is_whole` is not opened."""
    return list(_Walk(is_whole).leaves(path, 0))


def contents(path: Path) -> Iterator[tuple[Path, np.ndarray]]:
    """Everything that a file holds, decoded, whatever its ISA: each member of an archive, and each stretch of flash."""
    for leaf in leaves(path, lambda _: False):
        yield leaf, map_file(leaf)


def rewritten(changed: Mapping[Path, bytes]) -> dict[Path, bytes]:
    """Given new contents of the same size for files and members: those of the files on disk, with valid checksums."""
    pending = {path: bytearray(data) for path, data in changed.items()}
    while inner := [path for path in pending if isinstance(path, Member)]:
        member = max(inner, key=_depth)
        if member.part.put is None:
            raise UnsupportedError(
                f"{member} is compressed, so other contents would change the size of {outermost(member).name}. "
                "Unpack it, and work on the unpacked file."
            )
        if member.container not in pending:
            pending[member.container] = bytearray(map_file(member.container).data)
        member.part.put(pending[member.container], bytes(pending.pop(member)))
    return {path: bytes(data) for path, data in pending.items()}


def _depth(path: Path) -> int:
    return 1 + _depth(path.container) if isinstance(path, Member) else 0
