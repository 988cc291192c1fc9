"""Machine code for the routines that a file imports from a numerical library which is not there.

With it in the image, such a call is an ordinary loop nest, to the summary and to every runner. So verification cannot
show a routine to be misread, and the verdict names each one.
"""

from __future__ import annotations

import struct
from collections.abc import Iterable, Mapping
from dataclasses import replace

import numpy as np

from btdsec.tracer.formats.elf import Elf
from btdsec.tracer.formats.supplied.assembly import Routine
from btdsec.tracer.formats.supplied.routines import writer_of
from btdsec.tracer.memory import STUB_SIZE, AddressSpace, align
from btdsec.tracer.program import Image, Segment


def code_segment(address: int, code: bytes) -> Segment:
    return Segment(address, np.frombuffer(code, np.uint8), executable=True)


def jump_to(address: int) -> bytes:
    return b"\x49\xbb" + struct.pack("<Q", address) + b"\x41\xff\xe3"  # mov r11, address; jmp r11


def with_code(
    image: Image, bodies: Mapping[int, bytes], names: Iterable[str] = (), taken: Iterable[range] = ()
) -> Image:
    """The image in which the imports at some addresses have code, clear of `taken`. `names` are for the verdict."""
    start = AddressSpace(image, taken).allocate(sum(align(len(body), 16) for body in bodies.values()))
    code, jumps = bytearray(), []
    for stub, body in bodies.items():
        jumps.append(code_segment(stub, jump_to(start + len(code))))
        code += body.ljust(align(len(body), 16), b"\xcc")
    return replace(
        image,
        segments=(*image.segments, *jumps, code_segment(start, bytes(code))),
        imports={address: name for address, name in image.imports.items() if address not in bodies},
        unknown=tuple(each for each in image.unknown if not any(span.start in bodies for span in each.spans)),
        supplied=(*image.supplied, *names),
    )


def supplied(elf: Elf) -> Elf:
    """The file with the routines that btdsec knows."""
    image, bodies = elf.image, {}
    writers = {address: writer for address, name in image.imports.items() if (writer := writer_of(name))}
    if not writers or image.isa != "x86-64" or image.windows:
        return elf
    stubs = {name: address for address, name in image.imports.items()}
    for address, writer in writers.items():
        routine = Routine()
        result = writer(routine, lambda name: stubs.setdefault(name, max(stubs.values()) + STUB_SIZE))
        bodies[address] = routine.finish(result or 0)
    image = replace(image, imports=image.imports | {address: name for name, address in stubs.items()})
    names = sorted(name for name in map(image.imports.__getitem__, bodies) if "omp_" not in name.lower())
    return replace(elf, image=with_code(image, bodies, names))
