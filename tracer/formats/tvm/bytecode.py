"""The serialised executable of TVM's Relax virtual machine."""

from __future__ import annotations

from dataclasses import dataclass
from enum import IntEnum

import numpy as np

from btdsec.tracer.formats.tensors import constant_view
from btdsec.tracer.formats.tvm.serial import dtype_of, read_tensor
from btdsec.tracer.reader import Reader

MAGIC, MAGIC_WITH_SCOPES = 0xD225DE2F4214151D, 0xD225DE2F4214151E
INT, FLOAT, DTYPE, STRING, SHAPE, TENSOR = 1, 3, 5, 65, 69, 70  # tvm-ffi's type indices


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


def read_executable(reader: Reader) -> Executable:
    magic, _version = reader.integer(), reader.text()
    if magic not in (MAGIC, MAGIC_WITH_SCOPES):
        raise reader.damaged("its bytecode has no header")
    functions = [_read_function(reader) for _ in range(reader.count())]
    for _ in range(reader.count() if magic == MAGIC_WITH_SCOPES else 0):
        reader.integer()
        reader.text()
    constants = [_read_constant(reader) for _ in range(reader.count())]
    return Executable(functions, constants, reader.integers(), reader.integers())


def _read_function(reader: Reader) -> RelaxFunction:
    kind, name = reader.integer("i"), reader.text()
    start, _end, parameters, registers = reader.unpack("4q")
    reader.texts()
    return RelaxFunction(kind, name, start, parameters, registers)


def _read_constant(reader: Reader) -> object:
    tag = reader.integer("i")
    if tag == TENSOR:
        return constant_view(read_tensor(reader))
    if tag == SHAPE:
        return reader.integers()
    if tag == STRING:
        return reader.text()
    if tag == DTYPE:
        return dtype_or_void(*reader.unpack("BBH"))
    if tag in (INT, FLOAT):
        return reader.unpack("q" if tag == INT else "d")[0]
    raise reader.damaged(f"a constant has the unknown type {tag}")


def dtype_or_void(code: int, bits: int, lanes: int) -> np.dtype | None:
    return dtype_of(code, bits, lanes) if bits else None
