"""A library from onnx-mlir. It states its inputs and outputs in JSON, and brings the runtime that wraps them."""

from __future__ import annotations

import json
import math
import struct
from dataclasses import replace

import numpy as np

from btdsec.tracer.errors import InputError, UnsupportedError
from btdsec.tracer.formats.elf import Elf
from btdsec.tracer.formats.function.ports import with_segments
from btdsec.tracer.formats.startup import started
from btdsec.tracer.formats.supplied import code_segment, supplied
from btdsec.tracer.formats.supplied.assembly import Routine
from btdsec.tracer.formats.tensors import checked_shape
from btdsec.tracer.memory import PAGE, STUB_SIZE, AddressSpace, zeros
from btdsec.tracer.program import Buffer, Call, Frame, Image, Program, View
from btdsec.tracer.reader import printable
from btdsec.tracer.runners.machine import Invocation
from btdsec.tracer.runners.rehearsal import Rehearsal
from btdsec.tracer.target import Target

FORMAT, ENTRY = "onnx-mlir library", "run_main_graph"
INTERFACE = (
    *("omInputSignature", "omTensorCreate", "omTensorListCreate", "omTensorListDestroy", "omTensorListGetSize"),
    *("omTensorListGetOmtByIndex", "omTensorGetDataPtr", "omTensorGetRank", "omTensorGetShape", "omTensorGetDataType"),
)
# ONNX's number for each type, and MLIR's name
TYPES = {1: ("f32", "float32"), 2: ("ui8", "uint8"), 3: ("i8", "int8"), 6: ("i32", "int32"), 7: ("i64", "int64")}
MAX_PORTS, RECORD = 16, 128
Port = tuple[int, tuple[int, ...]]  # its type's number, and its shape


def claims(elf: Elf) -> bool:
    return {ENTRY, *INTERFACE} <= elf.functions.keys()


def _stated(text: str, first: tuple[int, ...] | None) -> list[Port]:
    """A free leading axis is a batch of one."""
    numbers, ports = {name: number for number, (name, _) in TYPES.items()}, []
    try:
        for row in json.loads(text)[:MAX_PORTS]:
            ports.append((numbers[row["type"]], tuple(1 if not i and n < 0 else n for i, n in enumerate(row["dims"]))))
    except (ValueError, TypeError, KeyError) as cause:
        raise UnsupportedError(f"The network's inputs are {printable(text, 200)}. Use a float32 build.") from cause
    if ports and min(ports[0][1], default=0) < 0 and first is not None:
        ports[0] = ports[0][0], first
    if any(min(shape, default=0) < 0 for _, shape in ports):
        raise InputError("The network takes inputs of any size. Choose one with target.input_shape.")
    return ports


def _view(port: Port) -> View:
    if port[0] not in TYPES:
        raise UnsupportedError(f"The network has tensors of ONNX's type {port[0]}. Use a float32 build of it.")
    dtype = np.dtype(TYPES[port[0]][1])
    return View(Buffer(math.prod(checked_shape(port[1], dtype)), dtype), port[1] or (1,))


def _size(view: View) -> int:
    return view.buffer.size * view.buffer.dtype.itemsize


class _Runtime(Rehearsal):
    def __init__(self, elf: Elf, areas: list[range]) -> None:
        super().__init__(elf.image, [elf.functions[ENTRY]], areas)
        self.functions = elf.functions

    def __call__(self, name: str, *arguments: int) -> int:
        return self.call(Invocation(self.functions[name], arguments))

    def listed(self, ports: list[Port], addresses: list[int], page: int) -> int:
        """A list of tensors. `page` holds what it points to."""
        for number, ((code, shape), address) in enumerate(zip(ports, addresses, strict=True)):
            self.space.write(sizes := page + RECORD * (number + 1), struct.pack(f"<{len(shape)}q", *shape))
            tensor = self("omTensorCreate", address, sizes, len(shape), code)
            self.space.write(page + 8 * number, struct.pack("<Q", tensor))
        return self("omTensorListCreate", page, len(ports))

    def results(self, inputs: int) -> list[Port]:
        if not (outputs := self(ENTRY, inputs)):
            raise InputError("The network rejects its input. Check target.input_shape.")
        count, ports = min(self("omTensorListGetSize", outputs) & 0xFFFF, MAX_PORTS), []
        for tensor in (self("omTensorListGetOmtByIndex", outputs, number) for number in range(count)):
            rank = self("omTensorGetRank", tensor) & 0xFF
            shape = self.space.view(self("omTensorGetShape", tensor), 8 * rank).view("<i8").tolist() if rank else []
            ports.append((self("omTensorGetDataType", tensor) & 0xFF, tuple(shape)))
        return ports


def load(elf: Elf, target: Target) -> Program:
    if elf.image.isa != "x86-64" or elf.image.windows:
        raise UnsupportedError(f"{elf.path} is an {FORMAT}, which can be read only as built for x86-64 Linux or macOS.")
    elf = started(supplied(elf))
    page = zeros(AddressSpace(elf.image).allocate(PAGE), PAGE)
    elf = replace(elf, image=with_segments(elf.image, (page,)))
    with _Runtime(elf, []) as runtime:
        runtime.space.write(page.address, ENTRY.encode())
        ports = _stated(runtime.space.string(runtime("omInputSignature", page.address)), target.input_shape)
    inputs, addresses = tuple(map(_view, ports)), AddressSpace(elf.image)
    areas = [range(start := addresses.allocate(_size(view) + PAGE), start + _size(view) + PAGE) for view in inputs]
    with _Runtime(elf, areas) as runtime:
        tensors = runtime.listed(ports, [area.start for area in areas], page.address)
        image = runtime.snapshot()
        outputs = tuple(map(_view, runtime.results(tensors)))
    addresses = AddressSpace(image, areas)
    sinks = {addresses.allocate(_size(view) + PAGE): _size(view) for view in outputs}
    image, entry = _driven(elf, image, tensors, sinks, addresses.allocate(PAGE + MAX_PORTS * RECORD))
    frame = Frame(entry, (), (*(area.start for area in areas), *sinks))
    return Program(elf.path, FORMAT, image, (Call(frame, inputs, outputs),), inputs, outputs, partition="stages")


def _driven(elf: Elf, image: Image, inputs: int, sinks: dict[int, int], entry: int) -> tuple[Image, int]:
    """The image with a function that runs the network, and copies each output to its address."""
    driver, functions, memcpy = Routine(), elf.functions, max(image.imports) + STUB_SIZE
    outputs = driver.call(functions[ENTRY], inputs)
    for number, (address, size) in enumerate(sinks.items()):
        tensor = driver.call(functions["omTensorListGetOmtByIndex"], outputs, number)
        driver.call(memcpy, address, driver.call(functions["omTensorGetDataPtr"], tensor), size)
    driver.call(functions["omTensorListDestroy"], outputs)
    image = replace(image, imports=image.imports | {memcpy: "memcpy"})
    return with_segments(image, (code_segment(entry, driver.finish()),)), entry
