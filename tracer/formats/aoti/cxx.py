"""What a model's constructor needs of libstdc++: strings and hash tables, in the layout of the C++11 ABI."""

from __future__ import annotations

import re
import struct
import zlib
from collections.abc import Callable
from dataclasses import replace

import numpy as np

from btdsec.tracer.formats.supplied.session import Handler, Stopped
from btdsec.tracer.program import Image, Segment

STRING = "_ZNSt7__cxx1112basic_stringIcSt11char_traitsIcESaIcEE"
LOCAL = 15  # characters that a string holds in itself, behind its pointer and its length


def _bytes(call: Stopped, address: int, size: int) -> bytes:
    return call.space.view(address, size).tobytes() if size else b""


def _text(call: Stopped, string: int) -> bytes:
    return _bytes(call, call.space.integer(string, 8), call.space.integer(string + 8, 8))


def _c_text(call: Stopped, address: int) -> bytes:
    return call.space.string(address).encode()


def _assign(call: Stopped, text: bytes, room: int = 0) -> int:
    """The old block is left to leak, as it may be the source."""
    string, room = call[0], max(room, len(text))
    data = string + 16 if room <= LOCAL else call.heap.allocate(room + 1)
    call.space.write(string, struct.pack("<3Q", data, len(text), room))
    call.space.write(data, text + b"\0")
    return string


def _splice(call: Stopped, start: int, length: int, new: bytes) -> int:
    old = _text(call, call[0])
    return _assign(call, old[:start] + new + old[start + length :])


def _mutate(call: Stopped) -> int:
    return _splice(call, call[1], call[2], _bytes(call, call[3], call[4]) if call[3] else bytes(call[4] & 0xFFFF))


def _repeated(count: int, character: int) -> bytes:
    return bytes([character & 0xFF]) * (count & 0xFFFF)


def _no_rehash(call: Stopped) -> int:
    call[2] = 0  # the second half of its result
    return 0


_STRINGS: dict[str, Callable[[Stopped], int]] = {
    r"9_M_createERmm": lambda c: c.heap.allocate(c.space.integer(c[1], 8) + 1),
    r"10_M_disposeEv|D[12]Ev": lambda c: 0,
    r"9_M_assignERKS4_|C[12]E(RK|O)S4_|aSE(RK|O)S4_": lambda c: _assign(c, _text(c, c[1])),
    r"C[12]EPKcRKS3_|(aS|6assign)EPKc": lambda c: _assign(c, _c_text(c, c[1])),
    r"C[12]Ev": lambda c: _assign(c, b""),
    r"12_M_constructEmc": lambda c: _assign(c, _repeated(c[1], c[2])),
    r"12_M_constructILb[01]EEEvPKcm": lambda c: _assign(c, _bytes(c, c[1], c[2])),
    r"10_M_replaceEmmPKcm|9_M_mutateEmmPKcm": _mutate,
    r"14_M_replace_auxEmmmc": lambda c: _splice(c, c[1], c[2], _repeated(c[3], c[4])),
    r"9_M_appendEPKcm|6appendEPKcm": lambda c: _assign(c, _text(c, c[0]) + _bytes(c, c[1], c[2])),
    r"6appendEPKc": lambda c: _assign(c, _text(c, c[0]) + _c_text(c, c[1])),
    r"6insertEmPKc": lambda c: _splice(c, c[1], 0, _c_text(c, c[2])),
    r"7reserveEm": lambda c: _assign(c, _text(c, c[0]), c[1]),
}
_FUNCTIONS: dict[str, Callable[[Stopped], int]] = {
    **{f"{STRING}(?:{method})": handler for method, handler in _STRINGS.items()},
    # Any hash will do, and so will a table that never grows.
    r"_ZSt11_Hash_bytesPKvmm": lambda c: zlib.crc32(_bytes(c, c[0], c[1])),
    r"_ZNKSt8__detail20_Prime_rehash_policy11_M_next_bktEm": lambda c: c[1] | 1,
    r"_ZNKSt8__detail20_Prime_rehash_policy14_M_need_rehashEmmm": _no_rehash,
    r"_ZNSt18condition_variable(C1|D1|10notify_one)Ev|_ZSt21ios_base_library_initv": lambda c: 0,
}


# A stream is made for a message that is never needed. name: the offset of the pointer that its destructor frees
STREAMS = {
    "_ZNSt7__cxx1118basic_stringstreamIcSt11char_traitsIcESaIcEEC1Ev": 96,
    "_ZNSt7__cxx1119basic_ostringstreamIcSt11char_traitsIcESaIcEEC1Ev": 80,
}
STREAM_PARTS = re.compile(
    r"_ZNSt((6locale|8ios_base)[CD][12]Ev|7__cxx111[89]basic_o?stringstream\w*D1Ev|9basic_ios\w*4initE\w*)"
)


def with_stream_tables(image: Image) -> Image:
    """The image with the tables that a stream's inlined constructor reads. They put each of its bases at offset 0."""
    tables = [each for each in image.unknown if each.name.startswith("_ZTT")]
    starts = (each.spans[0].start for each in tables)
    segments = [Segment(at, np.array([at + 8 * 48] * 32 + [0] * 32, "<u8").view(np.uint8)) for at in starts]
    unknown = tuple(each for each in image.unknown if each not in tables)
    return replace(image, segments=(*image.segments, *segments), unknown=unknown)


def handler_of(name: str) -> Handler | None:
    return next((handler for pattern, handler in _FUNCTIONS.items() if re.fullmatch(pattern, name)), None)
