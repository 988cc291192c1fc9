"""A function of pointers: `f(input, output)` in any order, or Glow's `f(weights, ports, scratch)`."""

from __future__ import annotations

import math
import re
from collections.abc import Mapping
from contextlib import closing
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from btdsec.tracer.errors import InputError, UnsupportedError
from btdsec.tracer.formats.companions import beside
from btdsec.tracer.formats.elf import Elf
from btdsec.tracer.formats.function.routines import with_routines
from btdsec.tracer.formats.function.survey import ALIGNMENT, Survey, Use
from btdsec.tracer.formats.quantised import refuse_quantised_code
from btdsec.tracer.formats.reader import map_file, printable
from btdsec.tracer.formats.tensors import FLOAT, checked_shape
from btdsec.tracer.instructions import explore
from btdsec.tracer.memory import PAGE, AddressSpace, align, is_code
from btdsec.tracer.program import Buffer, Call, Frame, Image, Program, Segment, View
from btdsec.tracer.runners.machine import AccessError
from btdsec.tracer.target import Target

TRIVIAL = 4  # instructions, as in a function that only returns a constant


@dataclass(frozen=True)
class Signature:
    """How to call a function, and where its tensors then lie."""

    entry: int
    arguments: tuple[int, ...]
    inputs: list[range]
    outputs: list[range]
    scratch: list[range]
    dtype: np.dtype = FLOAT
    shared: bool = False  # inputs and outputs lie behind one pointer, as in a Glow bundle


def signature_of(image: Image, entry: int, given: Mapping[int, int]) -> Signature:
    """`given` holds the arguments that are already known, by position."""
    function = explore(image, entry)
    if function.loops and not function.returns:
        raise UnsupportedError(f"The function at {entry - image.base:#x} is an endless loop. Check target.entry.")
    with closing(Survey(image, entry, given)) as survey:
        uses = survey.uses()
    # Scratch memory has holes that a vector load may touch, so only the first mixed area can hold the ports.
    mixed = [use for use in uses.values() if use.read and use.written][:1]
    if any(use.read and not use.written for i, use in uses.items() if i):
        mixed = []
    sources = [use for use in uses.values() if use in mixed or not use.written]
    sinks = mixed or [use for use in uses.values() if use.written]

    def placed(use: Use, spans: list[range]) -> list[range]:
        return [range(use.address + span.start, use.address + span.stop) for span in spans]

    def whole(use: Use) -> list[range]:
        return placed(use, [range(max(span.stop for span in (*use.read, *use.written)))])

    inputs = [span for use in sources for span in placed(use, use.read)]
    outputs = [span for use in sinks for span in (placed(use, use.written) if mixed else whole(use))]
    scratch = [span for use in uses.values() if use.written and use not in sinks for span in whole(use)]
    dtype = next((use.dtype for use in sources if use.read), FLOAT)
    return Signature(entry, survey.arguments, inputs, outputs, scratch, dtype, bool(mixed))


def program_of(target: Target, format: str, image: Image, signature: Signature) -> Program:
    where = f"The function at {signature.entry - image.base:#x}"
    if not signature.inputs or not signature.outputs:
        fault = "does not read an input" if signature.outputs else "writes no output"
        raise UnsupportedError(f"{where} {fault}, so it is not a neural network. Check target.entry.")
    if len(signature.inputs) > 1:
        sizes = " and ".join(f"{len(span):,}" for span in signature.inputs[:8])
        raise InputError(
            f"{where} reads {sizes} bytes from separate places, and only one can be its input. "
            "If its first argument is the weights, name their file with target.weights."
        )
    (source,), dtype = signature.inputs, signature.dtype
    shape = None if target.input_shape is None else checked_shape(target.input_shape, dtype)
    size = -(-len(source) // dtype.itemsize)
    room = min((span.start - source.start for span in signature.outputs if span.start > source.start), default=math.inf)
    if shape is not None and not size <= math.prod(shape) <= room / dtype.itemsize:
        raise InputError(f"{where} reads {size:,} elements, which target.input_shape={list(shape)} does not match.")
    inputs = (View(Buffer(size if shape is None else math.prod(shape), dtype), shape),)
    outputs = tuple(View(Buffer(len(span) // 4, FLOAT)) for span in signature.outputs)
    memory = tuple(
        Segment(s.start, np.zeros(align(len(s) + ALIGNMENT, PAGE), np.uint8), True) for s in signature.scratch
    )
    addresses = tuple(span.start for span in (source, *signature.outputs))
    call = Call(Frame(signature.entry, signature.arguments, addresses, memory), inputs, outputs)
    return Program(target.path, format, image, (call,), inputs, outputs, inlined=True)


def entry_named(elf: Elf, name: str | int) -> int:
    if name in elf.functions:
        return elf.functions[str(name)]
    if isinstance(name, str) and not re.fullmatch(r"0[xX][0-9a-fA-F]+|[1-9][0-9]{0,19}", name):
        known = printable(", ".join(_exported(elf)[:10]), 300) or "none, so give an address"
        raise InputError(f"{elf.path.name} has no function {printable(name)}. For target.entry it offers: {known}.")
    address = elf.image.base + (int(name, 0) if isinstance(name, str) else name)
    if not is_code(elf.image, address):
        raise InputError(f"target.entry={address - elf.image.base:#x} lies outside the code of {elf.path.name}.")
    # A disassembler shows a Thumb function at an even address.
    thumb = address + 1 in elf.functions.values() or (elf.kind == "firmware" and elf.entry & 1)
    return address | bool(elf.image.isa == "arm" and thumb)


def _exported(elf: Elf) -> list[str]:
    return [name for name in elf.exports if not name.startswith("_")]


def _only_entry(elf: Elf) -> int:
    """The one exported function that does some work and that no other one calls."""
    functions = {name: explore(elf.image, elf.functions[name], 10_000) for name in _exported(elf)[:200]}
    called = {callee for function in functions.values() for callee in function.calls.values()}
    roots = [name for name, f in functions.items() if f.entry not in called and len(f.instructions) > TRIVIAL]
    if len(roots) != 1:
        choice = f" It offers {printable(', '.join(roots[:10]), 300)}." if roots else ""
        raise UnsupportedError(
            f"{elf.path} is not a model in a known format. "
            f"If one of its functions is a neural network, name it with target.entry.{choice}"
        )
    return elf.functions[roots[0]]


def with_weights(image: Image, path: Path) -> tuple[Image, Segment]:
    """The weights end where a page does, so that reading past them faults."""
    data = map_file(path)
    size = align(len(data), ALIGNMENT)
    segment = Segment(AddressSpace(image).allocate(align(size, PAGE)) + -size % PAGE, data)
    return replace(image, segments=(*image.segments, segment)), segment


def load_with_weights(target: Target, format: str, image: Image, entry: int, path: Path) -> Program:
    image, weights = with_weights(image, path)
    try:
        signature = signature_of(image, entry, {0: weights.address})
    except AccessError as cause:
        if weights.end <= cause.address < weights.end + max(len(weights.data), 1 << 26):
            raise InputError(
                f"{path} has {len(weights.data):,} bytes, but the code reads byte {cause.address - weights.address:,}. "
                "Name the weights that were built with it as target.weights."
            ) from cause
        raise
    return replace(program_of(target, format, image, signature), companions={"weights": path})


def load(elf: Elf, target: Target) -> Program:
    entry = _only_entry(elf) if target.entry is None else entry_named(elf, target.entry)
    image, weights = with_routines(elf.image, entry), target.weights
    refuse_quantised_code(image, [entry])
    if weights is None:
        signature = signature_of(image, entry, {})
        if not signature.shared or len(signature.inputs) < 2:
            return program_of(target, "plain function", image, signature)
        weights = beside(elf.path, "weights", lambda path: path.name.lower().endswith(".weights.bin"))
    if weights is None:
        raise InputError(f"{elf.path} is a Glow bundle without its .weights.bin file. Name it with target.weights.")
    return load_with_weights(target, "Glow bundle", image, entry, weights)
