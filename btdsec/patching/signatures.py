"""Signatures and checksums that a file carries, and that changing its bytes breaks."""

from __future__ import annotations

import struct
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from btdsec.tracer.reader import map_file

DETACHED = (".sig", ".asc", ".p7s", ".minisig", ".sha256")
EDGE = 1 << 20  # bytes at each end of a file in which its headers and trailers lie
_MACH_O = b"\xcf\xfa\xed\xfe"


def _pe_field(offset: int, offset_64: int) -> Callable[[bytes, bytes], bool]:
    """A test for a word of the optional header that is not zero."""

    def is_set(head: bytes, _: bytes) -> bool:
        start = struct.unpack_from("<I", head, 0x3C)[0]
        is_64 = head[start + 24 : start + 26] == b"\x0b\x02"
        word = struct.unpack_from("<I", head, start + 24 + (offset_64 if is_64 else offset))[0]
        return head[:2] == b"MZ" and head[start : start + 4] == b"PE\0\0" and word != 0

    return is_set


def _has_code_signature(head: bytes, _: bytes) -> bool:
    position = 32
    for _command in range(min(struct.unpack_from("<I", head, 16)[0], 4096) if head[:4] == _MACH_O else 0):
        kind, size = struct.unpack_from("<II", head, position)
        if kind == 0x1D:  # LC_CODE_SIGNATURE
            return True
        position += size
    return False


def _is_signed_archive(head: bytes, tail: bytes) -> bool:
    is_jar = b"META-INF/" in tail and any(suffix in tail for suffix in (b".RSA", b".DSA", b".EC"))
    return head[:2] == b"PK" and (is_jar or b"APK Sig Block 42" in tail)


_KINDS: dict[str, Callable[[bytes, bytes], bool]] = {
    "Authenticode signature": _pe_field(132, 148),  # the size of the certificate table
    "PE checksum, which Windows checks only for drivers and system libraries,": _pe_field(64, 64),
    "code signature": _has_code_signature,
    "archive signature": _is_signed_archive,
    "MCUboot hash and signature": lambda head, _: head[:4] == b"\x3d\xb8\xf3\x96",
    "appended signature": lambda _, tail: tail.endswith(b"~Module signature appended~\n"),
}


def broken_by_changing(file: Path) -> list[str]:
    """A sentence for each signature on a file, or on a part of a container."""
    data, kinds = map_file(file), []
    head, tail = data[:EDGE].tobytes(), data[-EDGE:].tobytes()
    for kind, is_present in _KINDS.items():
        with suppress(struct.error):
            kinds += [kind] * is_present(head, tail)
    beside = (Path(f"{file}{suffix}") for suffix in DETACHED)
    kinds += [f"detached signature or hash, {path.name}," for path in beside if path.is_file()]
    return [f"{file.name}: its {kind} no longer holds. Make it anew before you ship the file." for kind in kinds]
