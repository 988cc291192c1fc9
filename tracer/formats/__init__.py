"""Deployment formats, told apart by content. Each gives a Program."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np

from btdsec.tracer.companions import head_of
from btdsec.tracer.errors import InputError, RunError, StateError, UnsupportedError
from btdsec.tracer.formats import containers, embedded, macho, networks, onnx_mlir, pe, unreadable
from btdsec.tracer.formats.aoti import program as aoti
from btdsec.tracer.formats.elf import Elf, load_elf
from btdsec.tracer.formats.elf_file import MAGIC
from btdsec.tracer.formats.firmware import flash
from btdsec.tracer.formats.firmware import loading as firmware
from btdsec.tracer.formats.function import plain
from btdsec.tracer.formats.function.routines import with_routines_of_kernels
from btdsec.tracer.formats.iree import module as iree_module
from btdsec.tracer.formats.iree import program as iree
from btdsec.tracer.formats.objects import is_object, load_objects
from btdsec.tracer.formats.startup import started
from btdsec.tracer.formats.supplied import supplied
from btdsec.tracer.formats.tvm import batches, executable, relax, relay
from btdsec.tracer.program import Program
from btdsec.tracer.reader import Member, map_file, starts_with
from btdsec.tracer.target import Target

__all__ = ["load"]


def load(target: Target) -> Program:
    map_file(target.path)  # which says why a file cannot be read
    return embedded.load(target, _from_code)


def _from_code(target: Target) -> Program:
    try:
        if containers.container_of(target.path) and not _is_binary(target.path):
            return networks.search(target, _is_binary, _binary)
        return _binary(target, [target.path])
    except UnsupportedError as refusal:
        refusal.args = (f"{refusal} {unreadable.explanation(target.path)}".rstrip(),)
        raise


def _is_binary(path: Path) -> bool:
    head = np.frombuffer(head_of(path), np.uint8)
    return any(claims(head) for claims, _ in BINARIES)


def _binary(target: Target, files: list[Path]) -> Program:
    data = map_file(target.path)
    if len(files) > 1:
        program = _model(load_objects(target.path, *map(map_file, files)), target)
    elif read := next((read for claims, read in BINARIES if claims(data)), None):
        program = read(target, data)
    else:
        raise UnsupportedError(
            f"{target.path} is not an ELF, PE or Mach-O file, an IREE module, an archive, or a flash image with a "
            "Cortex-M vector table. Name the compiled binary."
        )
    if not (program.calls and program.inputs and program.outputs):
        raise UnsupportedError(f"{target.path} holds no neural network: its graph computes nothing from an input.")
    if target.member is not None and program.member is None:
        raise InputError(f"{target.path.name} holds one network, so target.member has no meaning. Leave it out.")
    source, given = program.inputs[0], target.input_shape
    if given is not None and math.prod(given) not in (source.buffer.size, source.buffer.size * program.batch):
        taken = list(source.shape or [source.buffer.size])
        raise InputError(f"target.input_shape is {list(given)}, but the binary takes {taken}. Correct it.")
    return program


def _iree(target: Target, data: np.ndarray) -> Program:
    _refuse_keys(target, "an IREE module", "setup", "call")
    return iree.load(target, data)


def _code(read: Callable[[Path, np.ndarray], Elf], target: Target, data: np.ndarray) -> Program:
    return _model(read(target.path, data), target)


def _model(elf: Elf, target: Target) -> Program:
    if executable.claims(elf):
        elf = executable.with_registered_symbols(elf)
    return next(read for claims, read in MODEL_FORMATS if claims(elf))(elf, target)


def _tvm(read: Callable[[Elf, Target], Program], elf: Elf, target: Target) -> Program:
    _refuse_keys(target, "a TVM model", "call", *["setup"] * (elf.kind != "library"))
    elf = started(elf, target.setup or ()) if elf.kind == "library" else elf
    program = _linked(read(elf, target), elf)
    if program.image.windows:  # there, a compiler links its maths library in
        entries = list(dict.fromkeys(call.frame.entry for call in program.calls))
        program = replace(program, image=with_routines_of_kernels(program.image, entries))
    return batches.per_sample(program)


def _refuse_keys(target: Target, what: str, *keys: str) -> None:
    for key in keys:
        if getattr(target, key):
            raise InputError(f"{target.path.name} is {what}, for which target.{key} has no meaning. Leave it out.")


def _function(elf: Elf, target: Target) -> Program:
    whole = supplied(elf)  # the system's loader could not open a file with btdsec's routines in it
    ready = started(whole, target.setup or ())
    program = _linked(plain.load(ready, target), ready)
    return program if whole is elf else replace(program, linkage=None)


def _compiled(read: Callable[[Elf, Target], Program], elf: Elf, target: Target) -> Program:
    _refuse_keys(target, "a model with an interface of its own", "setup", "call")
    return replace(_linked(read(elf, target), elf), linkage=None)


def _linked(program: Program, elf: Elf) -> Program:
    """The program with the libraries that it was bound to, and with what the system's loader needs to open it."""
    if elf.linkage is None:
        return program
    libraries = {f"library {number}": path for number, path in enumerate(elf.linkage.siblings, 1)}
    linkage = replace(elf.linkage, names={elf.functions[name]: name for name in elf.exports}, setup=elf.setup)
    return replace(
        program, companions=program.companions | libraries, linkage=linkage if elf.kind == "library" else None
    )


def _executable(elf: Elf, target: Target) -> Program:
    """A function that can run by itself is summarised, which recovers more operators than probing does."""
    from btdsec.tracer.formats import standalone  # it needs Linux, and SciPy is slow to import

    whole = standalone.claims(target) and not (target.setup or target.call)
    if whole and isinstance(target.path, Member):
        raise UnsupportedError(f"{target.path} cannot run whole inside its archive. Unpack it.")
    if whole and (target.entry is None or target.args == ()):
        return standalone.load(elf, target)
    try:
        return _function(elf, target)
    except StateError:
        raise
    except (UnsupportedError, RunError) as cause:
        if whole:
            return standalone.load(elf, target)
        raise type(cause)(f"{cause} To run the whole program, give target.args; [] stands for none.") from cause


# Each row is a quick test, and the reader for what passes it. The first that claims a file gets it.
BINARIES: list[tuple[Callable[[np.ndarray], bool], Callable[[Target, np.ndarray], Program]]] = [
    (iree_module.claims, _iree),
    (is_object, partial(_code, load_objects)),
    (partial(starts_with, magic=MAGIC), partial(_code, load_elf)),
    (pe.claims, partial(_code, pe.load)),
    (macho.claims, partial(_code, macho.load)),
    (flash.claims, partial(_code, flash.load)),
]
MODEL_FORMATS: list[tuple[Callable[[Elf], bool], Callable[[Elf, Target], Program]]] = [
    (relax.claims, partial(_tvm, relax.load)),
    (relay.claims, partial(_tvm, relay.load)),
    (aoti.claims, partial(_compiled, aoti.load)),
    (onnx_mlir.claims, partial(_compiled, onnx_mlir.load)),
    (firmware.claims, firmware.load),
    (lambda elf: elf.kind == "executable", _executable),
    (lambda _: True, _function),
]
