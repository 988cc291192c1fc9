"""Models that a file carries as data for an interpreter. Their Program has ports, and no code."""

from __future__ import annotations

import logging
import math
import re
from collections.abc import Callable
from dataclasses import replace

import numpy as np

from btdsec.tracer import limits
from btdsec.tracer.errors import BtdsecError, InputError, SpecialCaseError, StateError, UnsupportedError
from btdsec.tracer.formats import containers, networks
from btdsec.tracer.formats.embedded.search import MODELS, Found, onnx_models, tflite_models
from btdsec.tracer.program import Buffer, Embedded, Image, Program, View
from btdsec.tracer.reader import Member, map_file, outermost, printable
from btdsec.tracer.runners.interpreter import Interpreter
from btdsec.tracer.target import Target

log = logging.getLogger(__name__)
# These marks decide only what is tried first.
_COMPILER = re.compile(rb"__tvm_|TVMBackend|^.{4,12}IREE", re.DOTALL)
_ONNX_RUNTIMES = (re.compile(rb"onnxruntime"), re.compile(rb"OrtGetApiBase"))
_HEAD = 1 << 20


def load(target: Target, from_code: Callable[[Target], Program]) -> Program:
    """An embedded model, or else the network in the code.

    A model that no interpreter is there to run may be a leftover of the build. So a compiler's output comes before
    it, and so does any code beside an ONNX model without its runtime.
    """
    if any(hint is not None for hint in (target.entry, target.graph, target.args, target.setup, target.call)):
        return from_code(target)
    is_compiled = target.member is None and _COMPILER.search(map_file(target.path)[:_HEAD].data)
    if not is_compiled and (found := _search(target, everywhere=target.member is not None)):
        return _chosen(target, found)
    try:
        return from_code(target)
    except (SpecialCaseError, StateError, networks.SeveralNetworksError):
        raise
    except BtdsecError:
        if not (found := _search(target, everywhere=True)):
            raise
    return _chosen(target, found)


def _search(target: Target, *, everywhere: bool) -> list[Found]:
    """The distinct models that `target.member` allows."""
    found: dict[object, Found] = {}
    for file, data in containers.contents(target.path):
        if not everywhere and isinstance(file, Member) and _COMPILER.search(data[:_HEAD].data):
            return []
        anywhere = everywhere or any(mark.search(data.data) for mark in _ONNX_RUNTIMES)
        for model in (*tflite_models(file, data), *onnx_models(file, data, anywhere=anywhere)):
            if _is_named(model.name, target.member):
                found.setdefault(model.fingerprint, model)
                MODELS.check(len(found))
    exact = [model for model in found.values() if model.name == target.member]
    return exact or list(found.values())


def _is_named(name: str, wanted: str | None) -> bool:
    return wanted is None or f"/{wanted}/" in f"/{name}/" or f"/{wanted}{networks.INSIDE}" in f"/{name}"


def _chosen(target: Target, found: list[Found]) -> Program:
    programs, failures = dict[str, Program](), list[BtdsecError]()
    for model in found:
        try:
            programs[model.name] = (_tflite if model.format == "TFLite" else _onnx)(model, target)
        except BtdsecError as failure:
            failures.append(failure)
            if len(found) > 1:
                log.warning("The model %s is left out. %s", model.name, failure)
    if not programs:
        raise failures[0]
    if len(found) > 1:
        raise networks.SeveralNetworksError(target.path, programs)
    (program,) = programs.values()
    given, source = target.input_shape, program.inputs[0]
    if given is not None and math.prod(given) != source.buffer.size:
        taken = list(source.shape or ())
        raise InputError(f"target.input_shape is {list(given)}, but the model takes {taken}. Correct it.")
    return program


def _view(shape: tuple[int, ...], dtype: np.dtype) -> View:
    limits.TENSOR_RANK.check(len(shape))
    if min(shape, default=1) < 1:
        raise UnsupportedError(f"A port of the model has the shape {list(shape)}, which holds nothing.")
    limits.TENSOR_SIZE.check(math.prod(shape) * dtype.itemsize)
    return View(Buffer(math.prod(shape), dtype), shape)


def _program(found: Found, embedded: Embedded, inputs: list[View], outputs: list[tuple], is_open: bool) -> Program:
    """Where the shapes of the outputs are open, the interpreter is asked."""
    if not inputs:
        raise UnsupportedError(f"{found.file} holds no neural network: its model takes no input.")
    is_alone = not (found.offset or isinstance(found.file, Member))
    name, member = f"{found.format} model{'' if is_alone else ', embedded'}", None if is_alone else found.name
    image = Image("any processor", (), {})  # type: ignore[arg-type]
    program = Program(
        outermost(found.file), name, image, (), tuple(inputs), (), "stages", member=member, embedded=embedded
    )
    if is_open:
        with Interpreter(program) as interpreter:
            outputs = [(shape, dtype) for shape, (_, dtype) in zip(interpreter.shapes(), outputs, strict=True)]
    return replace(program, outputs=tuple(_view(*port) for port in outputs))


def _stored(found: Found) -> tuple:
    return found.file, range(found.offset + found.weights.start, found.offset + found.weights.stop)


def _tflite(found: Found, target: Target) -> Program:
    model, data = found.model, found.data
    inputs, outputs = ([model.tensors[index] for index in side] for side in (model.inputs, model.outputs))
    if odd := next((record.oddity for record in (*inputs, *outputs) if record.oddity), None):
        raise UnsupportedError(f"A port of the model in {printable(found.file.name)} has {odd}.")
    if model.misplaced_axes:
        data = data.copy()
        data[np.add.outer(model.misplaced_axes, range(4))] = 0
    shapes, given = [record.shape for record in inputs], target.input_shape
    if is_resized := bool(given and inputs[0].is_open and len(given) == len(shapes[0])):
        shapes[0] = given
    views = [_view(shape, record.dtype) for shape, record in zip(shapes, inputs, strict=True)]
    embedded = Embedded("LiteRT", data, model, model.inputs, model.outputs, _stored(found))
    is_open = is_resized or not all(record.shape and min(record.shape) > 0 for record in outputs)
    return _program(found, embedded, views, [(record.shape, record.dtype) for record in outputs], is_open)


def _onnx(found: Found, target: Target) -> Program:
    from btdsec.tracer.formats.embedded import onnx_model  # which imports onnx

    files = onnx_model.take_in_weights(found.model, found.file)
    data = np.frombuffer(found.model.SerializeToString(), np.uint8) if files else found.data
    inputs, outputs = onnx_model.input_ports(found.model, target.input_shape), onnx_model.output_ports(found.model)
    embedded = Embedded("onnxruntime", data, found.model, tuple(inputs), tuple(outputs), _stored(found))
    is_open = not all(shape and all(shape) for shape, _ in outputs.values())
    program = _program(found, embedded, [_view(*port) for port in inputs.values()], list(outputs.values()), is_open)
    return replace(program, companions={f"weights {number}": file for number, file in enumerate(files, 1)})
