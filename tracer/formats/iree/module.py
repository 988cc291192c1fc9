"""A .vmfb file: a FlatBuffer, usually first in an uncompressed zip archive, with large constants behind it."""

from __future__ import annotations

import struct
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from flatbuffers.table import Table

from btdsec.tracer import limits
from btdsec.tracer.errors import UnsupportedError
from btdsec.tracer.memory import align
from btdsec.tracer.reader import Reader, starts_with

ZIP, IDENTIFIER = b"PK\3\4", b"IREE"
VERSIONS = range(15, 18)  # of the bytecode's encoding
# Field numbers of BytecodeModuleDef
IMPORTS, EXPORTS, SIGNATURES, RODATA, DESCRIPTORS, VERSION, BYTECODE = 6, 7, 8, 9, 12, 13, 14
DESCRIPTOR = struct.Struct("<ii12x")  # a function's offset and length in the bytecode


@dataclass(frozen=True)
class VmFunction:
    name: str
    convention: str  # such as "rI_i": the types of the arguments, then of the results
    code: bytes = b""


@dataclass(frozen=True)
class VmModule:
    imports: list[VmFunction]
    functions: list[VmFunction]
    exports: dict[str, int]
    rodata: list[np.ndarray]


def _start(data: np.ndarray) -> int:
    if starts_with(data, ZIP) and len(data) >= 30:
        return 30 + int(sum(struct.unpack("<HH", data[26:30].tobytes())))
    return 0


def claims(data: np.ndarray) -> bool:
    return starts_with(data[_start(data) + 8 :], IDENTIFIER)


class FlatTable:
    """A FlatBuffers table, read by field number."""

    def __init__(self, data: memoryview, pointer: int) -> None:
        self.data, self.table = data, Table(data, pointer + struct.unpack_from("<I", data, pointer)[0])

    def _offset(self, field: int) -> int:
        return int(self.table.Offset(4 + 2 * field))

    def integer(self, field: int, layout: str) -> int:
        offset = self._offset(field)
        return int(struct.unpack_from(f"<{layout}", self.data, self.table.Pos + offset)[0]) if offset else 0

    def span(self, field: int, stride: int = 1) -> range:
        offset = self._offset(field)
        start, count = (self.table.Vector(offset), self.table.VectorLen(offset)) if offset else (0, 0)
        if start + count * stride > len(self.data):
            raise ValueError("a vector runs past the end")
        return range(start, start + count * stride, stride)

    def raw(self, field: int) -> memoryview:
        span = self.span(field)
        return self.data[span.start : span.stop]

    def text(self, field: int) -> str:
        return bytes(self.raw(field)[:1024]).decode(errors="replace")

    def child(self, field: int) -> FlatTable:
        return FlatTable(self.data, self.table.Pos + self._offset(field))

    def children(self, field: int) -> list[FlatTable]:
        limits.TABLE_LENGTH.check(len(self.span(field, 4)))
        return [FlatTable(self.data, pointer) for pointer in self.span(field, 4)]


def read_module(path: Path, data: np.ndarray) -> VmModule:
    reader = Reader(data[_start(data) :], str(path))
    body = reader.take(reader.integer("I")).data
    try:
        return _module(FlatTable(body, 0), reader, data[align(_start(data) + reader.position, 64) :])
    except (struct.error, ValueError, TypeError, IndexError) as cause:
        raise reader.damaged("its tables are inconsistent") from cause


def _module(root: FlatTable, reader: Reader, external: np.ndarray) -> VmModule:
    if (version := root.integer(VERSION, "I") >> 16) not in VERSIONS:
        raise UnsupportedError(f"{reader.what} has IREE bytecode of version {version}. Use a build by IREE 3.")
    rodata = []
    for segment in root.children(RODATA):
        offset, length = segment.integer(3, "Q"), segment.integer(4, "Q")
        if offset + length > len(external):
            raise reader.damaged("it is truncated")
        rodata.append(external[offset : offset + length] if length else np.frombuffer(segment.raw(2), np.uint8))
    code, functions, total = root.raw(BYTECODE), [], 0
    for at, signature in zip(root.span(DESCRIPTORS, DESCRIPTOR.size), root.children(SIGNATURES), strict=True):
        offset, length = DESCRIPTOR.unpack_from(root.data, at)
        functions.append(VmFunction("", signature.text(0)[1:], bytes(code[offset : offset + length])))
        total = limits.GRAPH_SIZE.check(total + len(functions[-1].code))
    imports = [VmFunction(row.text(0), row.child(1).text(0)[1:]) for row in root.children(IMPORTS)]
    return VmModule(imports, functions, {row.text(0): row.integer(1, "i") for row in root.children(EXPORTS)}, rodata)
