"""An ONNX model among other bytes. It has no magic number and no length, so its fields are walked."""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np
import onnx
from google.protobuf.message import DecodeError
from onnx import external_data_helper, helper
from onnx.checker import ValidationError

from btdsec.tracer import limits
from btdsec.tracer.errors import InputError, UnsupportedError
from btdsec.tracer.reader import Member, printable

Port = tuple[tuple[int, ...], np.dtype]
LARGEST = limits.Limit("size of an ONNX model with its weights", 2**31 - 2**20, "bytes")
_START = re.compile(rb"\x08[\x03-\x0f][\x12\x1a\x22\x28\x32\x3a\x42]")  # its version, and the tag of a later field
_NUMBERS, _GRAPH, _OPSET, _LISTS = (1, 5), 7, 8, (8, 14, 25)  # fields: whole numbers, and those that may repeat
_FIELDS = (*_NUMBERS, 2, 3, 4, 6, _GRAPH, *_LISTS)
_MOST_FIELDS = 4096


def starts(data: np.ndarray) -> Iterator[int]:
    return (match.start() for match in _START.finditer(data.data))


def _varint(data: memoryview, place: int) -> tuple[int, int]:
    value = 0
    for count, byte in enumerate(data[place : place + 10]):
        value |= (byte & 127) << 7 * count
        if byte < 128:
            return value, place + count + 1
    return 0, len(data) + 1


def _ends(data: memoryview) -> list[int]:
    """Where the message may end: after any field, once it has had its graph and an opset."""
    place, seen, ends = 0, set[int](), []
    for _ in range(_MOST_FIELDS):
        tag, place = _varint(data, place)
        field, (length, place) = tag >> 3, _varint(data, place)
        if field not in _FIELDS or field in seen.difference(_LISTS) or tag & 7 != (0 if field in _NUMBERS else 2):
            break
        seen.add(field)
        if (place := place + (0 if field in _NUMBERS else length)) > len(data):
            break
        if {_GRAPH, _OPSET} <= seen:
            ends.append(place)
    return ends


def parse(data: np.ndarray) -> tuple[onnx.ModelProto, int] | None:
    """The model that starts `data`, and its length. The bytes that follow it may look like one more field."""
    for end in _ends(data.data)[:-4:-1]:
        try:
            model = onnx.load_from_string(data[:end].tobytes())
        except DecodeError:
            continue
        if model.graph.input and model.graph.output and any(entry.version for entry in model.opset_import):
            return model, end
    return None


def take_in_weights(model: onnx.ModelProto, path: Path) -> list[Path]:
    """Loads the weights that lie in files beside the model, and returns those files."""
    outside = [tensor for tensor in model.graph.initializer if external_data_helper.uses_external_data(tensor)]
    if outside and isinstance(path, Member):
        raise UnsupportedError(f"{path} keeps its weights in another file. Unpack both.")
    files, total = [], 0
    for tensor in outside:
        try:
            files.append(path.parent / external_data_helper.ExternalDataInfo(tensor).location)
            external_data_helper.load_external_data_for_tensor(tensor, str(path.parent))  # only from below that folder
        except (OSError, TypeError, ValueError, ValidationError) as cause:
            reason = printable(str(cause), 200)
            raise InputError(f"{path} keeps its weights in another file. Put that beside it ({reason}).") from cause
        tensor.ClearField("external_data")
        tensor.ClearField("data_location")
        total = LARGEST.check(total + len(tensor.raw_data))
    return list(dict.fromkeys(files))


def _declared(port: onnx.ValueInfoProto) -> Port:
    """An open length is 0."""
    kind = port.type.tensor_type
    dtype = helper.tensor_dtype_to_np_dtype(kind.elem_type) if kind.elem_type in range(1, 14) else np.dtype(object)
    if dtype.kind not in "fiub":
        raise UnsupportedError(f"The model's port {printable(str(port.name), 60)} is no tensor of numbers.")
    return tuple(max(dim.dim_value, 0) for dim in kind.shape.dim), dtype


def output_ports(model: onnx.ModelProto) -> dict[str, Port]:
    return {port.name: _declared(port) for port in model.graph.output}


def input_ports(model: onnx.ModelProto, given: Sequence[int] | None) -> dict[str, Port]:
    """Older files list their weights among the inputs. `given` is the shape of the first input, and of any open one."""
    weights, ports = {tensor.name for tensor in model.graph.initializer}, dict[str, Port]()
    for port in (port for port in model.graph.input if port.name not in weights):
        lengths, dtype = _declared(port)
        is_open = not all(lengths[1:])  # an open first length is the batch
        fits = (
            given and len(lengths) in (0, len(given)) and all(n in (0, m) for n, m in zip(lengths, given, strict=False))
        )
        if given and fits and (is_open or not ports):
            lengths = tuple(given)
        elif is_open:
            name, shown = printable(str(port.name), 60), [length or "?" for length in lengths]
            raise InputError(f"The model's input {name} has the open shape {shown}. Give target.input_shape.")
        ports[port.name] = tuple(length or 1 for length in lengths), dtype
    return ports
