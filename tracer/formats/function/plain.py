"""A function of pointers: `f(input, output)` in any order, or Glow's `f(weights, ports, scratch)`."""

from __future__ import annotations

import math
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np

from btdsec.tracer.companions import beside
from btdsec.tracer.errors import BtdsecError, InputError, LimitError, RunError, UnsupportedError
from btdsec.tracer.formats.elf import Elf
from btdsec.tracer.formats.entries import entry_named
from btdsec.tracer.formats.function import calling, fillers, records
from btdsec.tracer.formats.function.callers import witness_of
from btdsec.tracer.formats.function.calling import Arguments
from btdsec.tracer.formats.function.first_call import after_first_call, is_new_output, takes_weights
from btdsec.tracer.formats.function.ports import Signature, with_segments
from btdsec.tracer.formats.function.returning import returns_float
from btdsec.tracer.formats.function.routines import with_routines
from btdsec.tracer.formats.function.search import only_network
from btdsec.tracer.formats.function.signature import signature_of
from btdsec.tracer.formats.function.survey import ALIGNMENT
from btdsec.tracer.formats.tensors import checked_shape
from btdsec.tracer.memory import PAGE, AddressSpace, align, zeros
from btdsec.tracer.program import Buffer, Call, Frame, Image, Program, Segment, View
from btdsec.tracer.reader import map_file
from btdsec.tracer.runners.machine import AccessError
from btdsec.tracer.target import Target


class NoNetworkError(UnsupportedError):
    """A function that ran showed no input or no output."""


def program_of(elf: Elf, target: Target, format: str, image: Image, signature: Signature) -> Program:
    where = f"The function at {signature.entry - image.base:#x}"
    image = replace(with_segments(image, signature.records), unknown=(*image.unknown, *signature.unknown))
    if signature.inputs and signature.spare and returns_float(image, signature.entry):
        at = signature.spare
        returning = replace(signature, outputs=[*signature.outputs, range(at, at + 4)], result=at)
        signature = returning if is_new_output(image, returning) else signature
    if not signature.inputs or not signature.outputs:
        fault = "does not read an input" if signature.outputs else "writes no output"
        raise NoNetworkError(f"{where} {fault}, so it is not a neural network. Check target.entry.")
    several = len(signature.inputs) == len(signature.dtypes) and not signature.shared
    if len(signature.inputs) != signature.stated_inputs and (not several or takes_weights(image, signature)):
        sizes = " and ".join(f"{len(span):,}" for span in signature.inputs[:8])
        raise InputError(
            f"{where} reads {sizes} bytes from separate places. "
            "If its first argument is the weights, name their file with target.weights. "
            "If each argument is an input, say so, as in target.call=[@input,@input,@output]."
        )
    source, dtype = signature.inputs[0], signature.dtypes[0]
    shape = None if target.input_shape is None else checked_shape(target.input_shape, dtype)
    size = -(-len(source) // dtype.itemsize)
    room = min((span.start - source.start for span in signature.outputs if span.start > source.start), default=math.inf)
    if shape is not None and not size <= math.prod(shape) <= room / dtype.itemsize:
        raise InputError(f"{where} reads {size:,} elements, which target.input_shape={list(shape)} does not match.")
    others = zip(signature.inputs[1:], signature.dtypes[1:], strict=False)
    inputs = (
        View(Buffer(size if shape is None else math.prod(shape), dtype), shape),
        *(View(Buffer(-(-len(span) // own.itemsize), own)) for span, own in others),
    )
    kinds = map(signature.output_dtype, range(len(signature.outputs)))
    outputs = tuple(
        View(Buffer(len(span) // own.itemsize, own)) for span, own in zip(signature.outputs, kinds, strict=True)
    )
    memory = tuple(zeros(span.start, align(len(span) + ALIGNMENT, PAGE)) for span in signature.scratch)
    addresses = tuple(span.start for span in (*signature.inputs, *signature.outputs))
    frame = Frame(signature.entry, signature.arguments, addresses, memory, floats=signature.floats,
                  result=signature.result, unspecified=signature.unused)  # fmt: skip
    image, arena = after_first_call(image, signature) if signature.writes_statics else (image, np.zeros(0, np.int64))
    if target.setup != () and elf.kind != "firmware":
        image = replace(image, unknown=(*image.unknown, *fillers.filled_by_exports(elf, image, frame.entry, arena)))
    return Program(target.path, format, image, (Call(frame, inputs, outputs),), inputs, outputs, partition="stages")


def with_weights(image: Image, path: Path) -> tuple[Image, Segment]:
    """The weights end where a page does, so that reading past them faults."""
    data = map_file(path)
    size = align(len(data), ALIGNMENT)
    segment = Segment(AddressSpace(image).allocate(align(size, PAGE)) + -size % PAGE, data)
    return replace(image, segments=(*image.segments, segment)), segment


def arguments_of(target: Target, image: Image, weights: int | None = None) -> Arguments:
    """Unless `target.call` says otherwise, the weights come first."""
    if target.call is not None:
        return calling.parse(target.call, image, weights)
    return Arguments({} if weights is None else {0: weights})


def load_with_weights(elf: Elf, target: Target, format: str, image: Image, entry: int, path: Path) -> Program:
    image, weights = with_weights(image, path)
    try:
        signature = signature_of(image, entry, arguments_of(target, image, weights.address))
    except AccessError as cause:
        if weights.end <= cause.address < weights.end + max(len(weights.data), 1 << 26):
            raise InputError(
                f"{path} has {len(weights.data):,} bytes, but the code reads byte {cause.address - weights.address:,}. "
                "Name the weights that were built with it as target.weights."
            ) from cause
        raise
    return replace(program_of(elf, target, format, image, signature), companions={"weights": path})


def load(elf: Elf, target: Target) -> Program:
    if target.entry is None:
        return only_network(elf, partial(_advised, elf, target))
    return _advised(elf, target, entry_named(elf, target.entry))


def _advised(elf: Elf, target: Target, entry: int) -> Program:
    try:
        return _as_called(elf, target, entry) or _load(elf, target, entry)
    except (NoNetworkError, RunError, LimitError) as cause:
        if str(cause) in (str(unknown.refusal) for unknown in elf.image.unknown):
            raise
        raise type(cause)(f"{cause}{fillers.advice(elf, entry)} {calling.ADVICE}") from cause


def _as_called(elf: Elf, target: Target, entry: int) -> Program | None:
    """The function with the numbers, constants and structs that its own program gives it."""
    if target.call is not None or target.weights is not None or (witness := witness_of(elf, entry)) is None:
        return None
    image, registers = with_routines(witness.image, entry), dict(enumerate(witness.registers))
    # A pointer to constants leads to the weights or to a sample input, so those are given up one by one.
    tables = [i for i, word in registers.items() if witness.is_constant(word) and witness.is_pointer(word)]
    for free in (None, *tables):
        given = Arguments({i: word for i, word in registers.items() if witness.is_constant(word) and i != free})
        with suppress(BtdsecError):
            signature = signature_of(image, entry, records.learnt(image, entry, given, witness) or given)
            return program_of(replace(elf, exports=()), target, "plain function", image, signature)
    return None


def _load(elf: Elf, target: Target, entry: int) -> Program:
    image, weights = with_routines(elf.image, entry), target.weights
    if weights is None:
        signature = signature_of(image, entry, arguments_of(target, image))
        if not signature.shared or len(signature.inputs) < 2:
            return program_of(elf, target, "plain function", image, signature)
        weights = beside(elf.path, "weights", lambda path: path.name.lower().endswith(".weights.bin"))
    if weights is None:
        raise InputError(f"{elf.path} is a Glow bundle without its .weights.bin file. Name it with target.weights.")
    return load_with_weights(elf, target, "Glow bundle", image, entry, weights)
