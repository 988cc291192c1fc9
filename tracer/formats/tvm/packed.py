"""TVM's calling conventions: an array of tagged values, each tensor a pointer to a DLTensor."""

from __future__ import annotations

import math
import struct
from collections.abc import Sequence

import numpy as np

from btdsec.tracer import limits
from btdsec.tracer.architectures import pointer_size
from btdsec.tracer.errors import InputError
from btdsec.tracer.memory import AddressSpace, align, is_code
from btdsec.tracer.program import Call, Frame, Image, Isa, Segment, View

Argument = View | int | float
CPU = 1
DLTENSOR_TAG = 7
TYPE_CODES = {"i": 0, "u": 1, "f": 2, "b": 6}


class Structures:
    """Lays out the small records that a call's arguments point to."""

    def __init__(self, address: int) -> None:
        self.address, self.data = address, bytearray()

    def add(self, layout: str, *values: float) -> int:
        self.data = self.data.ljust(align(len(self.data), 16), b"\0")
        address = self.address + len(self.data)
        self.data += struct.pack("<" + layout, *values)
        return address

    def segment(self) -> Segment:
        return Segment(self.address, np.frombuffer(self.data, np.uint8), writable=True)


class PackedCalls:
    """Collects a graph's kernel calls. `legacy` is the convention before tvm-ffi, with tags in a second array."""

    def __init__(self, image: Image, *, legacy: bool) -> None:
        self.image, self.legacy = image, legacy
        self.calls: list[Call] = []
        self.frames: dict[object, Frame] = {}

    def add(
        self,
        entry: int,
        arguments: Sequence[Argument],
        written: Sequence[int],
        *,
        flat: bool = False,
        packed: bool = True,
    ) -> None:
        """`written` holds the outputs' positions. A `flat` kernel is told that each tensor is a vector.

        One that is not `packed` takes each tensor as a bare pointer.
        """
        if not is_code(self.image, entry):
            raise InputError(f"The file is damaged: a kernel at {entry - self.image.base:#x} lies outside its code.")
        views = {i: argument for i, argument in enumerate(arguments) if isinstance(argument, View)}
        read = [i for i in views if i not in written]
        arguments = [View(a.buffer, (a.buffer.size,)) if flat and isinstance(a, View) else a for a in arguments]
        key = (entry, *written, *((a.shape, a.buffer.dtype) if isinstance(a, View) else (a,) for a in arguments))
        if key not in self.frames:
            self.frames[key] = (self._frame if packed else self._bare_frame)(entry, arguments, [*read, *written])
        self.calls.append(Call(self.frames[key], tuple(views[i] for i in read), tuple(views[i] for i in written)))
        limits.KERNEL_CALLS.check(len(self.calls))

    def _frame(self, entry: int, arguments: Sequence[Argument], order: list[int]) -> Frame:
        space = AddressSpace(self.image)
        records = Structures(space.allocate(512 * (len(arguments) + 1)))
        addresses, tags, values = {}, [], []
        for i, argument in enumerate(arguments):
            if isinstance(argument, View):
                addresses[i] = space.allocate(argument.buffer.size * argument.buffer.dtype.itemsize)
                tag, value = DLTENSOR_TAG, dltensor(records, argument, addresses[i], self.image.isa, legacy=self.legacy)
            elif isinstance(argument, float):
                tag, value = 2 if self.legacy else 3, struct.unpack("<q", struct.pack("<d", argument))[0]
            else:
                tag, value = 0 if self.legacy else 1, argument
            tags.append(tag)
            values.append(value)
        count, result = len(values), records.add("16x")
        registers: tuple[int, ...]
        if self.legacy:
            registers = (
                records.add(f"{count}q", *values),
                records.add(f"{count}i", *tags),
                count,
                result,
                result + 8,
                0,
            )
        else:
            pairs = [word for pair in zip(tags, values, strict=True) for word in pair]
            registers = (0, records.add(f"{2 * count}q", *pairs), count, result)
        return Frame(entry, registers, tuple(addresses[i] for i in order), (records.segment(),), movable=True)

    def _bare_frame(self, entry: int, arguments: Sequence[Argument], order: list[int]) -> Frame:
        space = AddressSpace(self.image)
        words = [
            space.allocate(a.buffer.size * a.buffer.dtype.itemsize) if isinstance(a, View) else int(a)
            for a in arguments
        ]
        return Frame(entry, tuple(words), tuple(words[i] for i in order), movable=True)


def dltensor(records: Structures, view: View, data: int, isa: Isa, *, legacy: bool) -> int:
    shape, dtype = view.shape or (), view.buffer.dtype
    code, bits = (1, 1) if legacy and dtype.kind == "b" else (TYPE_CODES[dtype.kind], 8 * dtype.itemsize)
    lengths = records.add(f"{len(shape)}q8x", *shape)
    steps = [math.prod(shape[axis + 1 :]) for axis in range(len(shape))]
    strides = 0 if legacy else records.add(f"{len(shape)}q8x", *steps)
    layout = "QiiiBBHQQQ" if pointer_size(isa) == 8 else "IiiiBBHII4xQ"
    return records.add(layout, data, CPU, 0, len(shape), code, bits, 1, lengths, strides, 0)
