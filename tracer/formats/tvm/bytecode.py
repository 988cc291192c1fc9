"""The serialised executable of TVM's Relax virtual machine."""

from __future__ import annotations

from dataclasses import dataclass
from enum import IntEnum
from typing import NamedTuple

import numpy as np

from btdsec.tracer.formats.tensors import constant_view
from btdsec.tracer.formats.tvm.serial import dtype_of, read_tensor
from btdsec.tracer.reader import Reader

MAGIC, MAGIC_WITH_SCOPES = 0xD225DE2F4214151D, 0xD225DE2F4214151E


class Tags(NamedTuple):
    """The numbers by which a release marks the kinds of constant."""

    integer: int
    real: int
    dtype: int
    string: int
    shape: int
    tensor: int


OWN_TAGS, FIRST_FFI_TAGS, FFI_TAGS = Tags(4, 5, 1, 3, 2, 0), Tags(1, 3, 5, 65, 71, 72), Tags(1, 3, 5, 65, 69, 70)


class ArgumentKind(IntEnum):
    PACKED = 0  # a kernel, or a builtin of the runtime
    BYTECODE = 1
    COMPILED = 2


@dataclass(frozen=True)
class RelaxFunction:
    kind: int
    name: str
    start: int
    parameters: int
    registers: int


@dataclass(frozen=True)
class Executable:
    functions: list[RelaxFunction]
    constants: list[object]
    offsets: tuple[int, ...]  # of each instruction in `words`
    words: tuple[int, ...]


def read_executable(reader: Reader, tags: Tags = FFI_TAGS) -> Executable:
    magic, _version = reader.integer(), reader.text()
    if magic not in (MAGIC, MAGIC_WITH_SCOPES):
        raise reader.damaged("its bytecode has no header")
    functions = [_read_function(reader) for _ in range(reader.count())]
    for _ in range(reader.count() if magic == MAGIC_WITH_SCOPES else 0):
        reader.integer()
        reader.text()
    constants = [_read_constant(reader, tags) for _ in range(reader.count())]
    return Executable(functions, constants, reader.integers(), reader.integers())


def _read_function(reader: Reader) -> RelaxFunction:
    kind, name = reader.integer("i"), reader.text()
    start, _end, parameters, registers = reader.unpack("4q")
    reader.texts()
    return RelaxFunction(kind, name, start, parameters, registers)


def _read_constant(reader: Reader, tags: Tags) -> object:
    tag = reader.integer("i")
    if tag == tags.tensor:
        return constant_view(read_tensor(reader))
    if tag == tags.shape:
        return reader.integers()
    if tag == tags.string:
        return reader.text()
    if tag == tags.dtype:
        return dtype_or_void(*reader.unpack("BBH"))
    if tag in (tags.integer, tags.real):
        return reader.unpack("q" if tag == tags.integer else "d")[0]
    raise reader.damaged(f"a constant has the unknown type {tag}")


def dtype_or_void(code: int, bits: int, lanes: int) -> np.dtype | None:
    return dtype_of(code, bits, lanes) if bits else None
