"""An AOTInductor model as one function. Its own code runs, and each call into libtorch becomes a nest of loops."""

from __future__ import annotations

import math
import struct
from collections.abc import Sequence
from dataclasses import replace

from btdsec.tracer.errors import UnsupportedError
from btdsec.tracer.formats.aoti.cxx import with_stream_tables
from btdsec.tracer.formats.aoti.inputs import inputs_of
from btdsec.tracer.formats.aoti.model import CREATE, RUN, Model
from btdsec.tracer.formats.aoti.shim import RECORD
from btdsec.tracer.formats.aoti.tensors import Tensor, strides_of
from btdsec.tracer.formats.elf import Elf
from btdsec.tracer.formats.function.ports import with_segments
from btdsec.tracer.formats.supplied import code_segment, nests, supplied, with_code
from btdsec.tracer.formats.supplied.assembly import Routine
from btdsec.tracer.memory import PAGE, AddressSpace, zeros
from btdsec.tracer.program import Buffer, Call, Frame, Image, Program, Segment, View
from btdsec.tracer.target import Target

FORMAT = "AOTInductor library"


def claims(elf: Elf) -> bool:
    return {CREATE, RUN} <= elf.functions.keys()


def load(elf: Elf, target: Target) -> Program:
    if elf.image.isa != "x86-64" or elf.image.windows:
        raise UnsupportedError(f"{elf.path} is an {FORMAT}, which can be read only as built for x86-64 Linux.")
    model = Model(supplied(replace(elf, image=with_stream_tables(elf.image))))
    with model.session:
        model.create()
        inputs, shapeless = inputs_of(model, target.input_shape)
        model.run(inputs, shapeless=shapeless)  # the first whole run fills its static variables
        image = model.session.snapshot()
        handles, results = model.run(inputs, shapeless=shapeless)
        records = model.session.space.view(model.shim.records.start, RECORD * len(model.shim.tensors)).copy()
    own = Segment(model.shim.records.start, records), zeros(model.inputs, PAGE)
    image, entry, outputs = _driven(model, with_segments(image, own), handles, results)
    sources = tuple(View(Buffer(math.prod(x.sizes), x.dtype), None if shapeless else x.sizes) for x in inputs)
    sinks = tuple(View(Buffer(math.prod(y.sizes), y.dtype), y.sizes or (1,)) for y in outputs)
    arena = zeros(model.shim.arena.start, model.shim.top - model.shim.arena.start)
    frame = Frame(entry, (), tuple(tensor.address for tensor in (*inputs, *outputs)), (arena,))
    return Program(elf.path, FORMAT, image, (Call(frame, sources, sinks),), sources, sinks, partition="stages")


def _in_turn(bodies: Sequence[bytes], cell: int) -> bytes:
    """Code that runs the next of the bodies each time that it is called. `cell` holds how far it has got."""
    code = b""
    for body in bodies:
        code += b"\x49\xc7\x03" + struct.pack("<i", len(code) + 7 + len(body)) + body  # mov [r11], the next offset
    # mov r11, cell; lea r10, the first; add r10, [r11]; jmp r10
    return b"\x49\xbb" + struct.pack("<Q", cell) + bytes.fromhex("4c8d1506000000 4d0313 41ffe2") + code + b"\x0f\x0b"


def _driven(model: Model, image: Image, handles: list[int], results: list[Tensor]) -> tuple[Image, int, list[Tensor]]:
    """The image with the recorded calls, the entry that makes one run, and the outputs in row-major order."""
    driver, bodies, cell = Routine(), {}, model.inputs + 3 * PAGE // 4
    for stub, calls in model.recorded.items():
        bodies[stub] = calls[0] if len(set(calls)) == 1 else _in_turn(calls, cell := cell + 8)
        driver.store(cell, 0)
    for number, handle in enumerate(handles):
        driver.store(model.inputs + 8 * number, handle)
    for number in range(len(results)):
        driver.store(model.outputs + 8 * number, 0)
    driver.call(model.elf.functions[RUN], model.handle, model.inputs, model.outputs)
    outputs = []
    for result in results:
        is_ready = result.is_contiguous and result.address in model.shim.arena
        outputs.append(result if is_ready else model.shim.new(result.sizes, strides_of(result.sizes)))
        if not is_ready:
            nests.copy(driver, outputs[-1].array(), result.array())
    image, code = with_code(image, bodies, sorted(model.computed), model.areas), driver.finish()
    entry = AddressSpace(image, model.areas).allocate(len(code))
    return replace(image, segments=(*image.segments, code_segment(entry, code))), entry, outputs
