"""The pieces that all of TVM's serialised forms share: tensors, parameter files and the table of modules."""

from __future__ import annotations

import math

import numpy as np

from btdsec.tracer.formats.elf import Elf
from btdsec.tracer.formats.tensors import checked_shape, dtype_named
from btdsec.tracer.memory import bytes_from, segment_at
from btdsec.tracer.reader import Reader, origin_of

TENSOR_MAGIC = 0xDD5E40F096B4A13F
PARAMS_MAGIC = 0xF7E58D4F05049CB7
TYPE_CODES = {0: "int", 1: "uint", 2: "float", 4: "bfloat", 6: "bool"}  # DLPack's DLDataTypeCode


def dtype_of(code: int, bits: int, lanes: int) -> np.dtype:
    kind = TYPE_CODES.get(code, f"type {code}, width ")
    if kind == "bool" or (kind, bits) == ("uint", 1):
        return np.dtype(bool)
    return dtype_named(f"{kind}{bits}" + ("" if lanes == 1 else f"x{lanes}"))


def read_tensor(reader: Reader) -> np.ndarray:
    magic, _reserved, _device, rank, *dtype_fields = reader.unpack("QQQBxxxBBH")
    if magic != TENSOR_MAGIC:
        raise reader.damaged("a tensor has no header")
    dtype = dtype_of(*dtype_fields)
    shape = checked_shape(reader.unpack(f"{rank}q"), dtype)
    data = reader.block()
    if len(data) != math.prod(shape) * dtype.itemsize:
        raise reader.damaged(f"a tensor of shape {list(shape)} has {len(data):,} bytes")
    return data.view(dtype).reshape(shape)


def read_params(reader: Reader) -> dict[str, np.ndarray]:
    if reader.unpack("QQ")[0] != PARAMS_MAGIC:
        raise reader.damaged("it does not start as TVM's parameter files do")
    names = reader.texts()
    if reader.count() != len(names):
        raise reader.damaged("its names and tensors differ in number")
    return {name: read_tensor(reader) for name in names}


def embedded(elf: Elf, address: int) -> Reader:
    """The modules that `export_library` packed behind a symbol."""
    what = f"The TVM module in {elf.path}"
    block, segment = Reader(bytes_from(elf.image, address), what).block(), segment_at(elf.image.segments, address)
    if origin_of(block) is None and segment is not None and segment.source is not None:
        held = segment.source[address + 8 - segment.address :][: len(block)]
        block = held if np.array_equal(held, block) else block  # the file's own bytes tell where each weight lies
    return Reader(block, what)


def read_modules(reader: Reader) -> dict[str, np.ndarray]:
    """By kind. An import tree in compressed rows comes first; "_lib" stands for the machine code itself."""
    rows, _children = reader.integers(), reader.integers()
    modules = {}
    for _ in rows[1:]:
        kind = reader.text()
        if kind != "_lib":
            modules[kind] = reader.block()
    return modules


def read_listed_modules(reader: Reader) -> dict[str, np.ndarray]:
    """As up to TVM 0.21, where the import tree is one of the list. Only the first unknown kind is given, empty."""
    modules = {}
    for _ in range(reader.count()):
        kind = reader.text()
        if kind == "_import_tree":
            _rows, _children = reader.integers(), reader.integers()
        elif kind.startswith("relax."):
            modules[kind] = reader.block()
        elif kind != "_lib":  # each kind has a layout of its own
            return modules | {kind: reader.take(0)}
    return modules
