"""An ONNX model whose weights stay outside the protobuf message, which would copy them twice."""

from __future__ import annotations

import hashlib
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import onnx
from onnx import external_data_helper, helper, numpy_helper

from btdsec.graph.ops import contiguous
from btdsec.tracer.errors import LimitError

MAX_BYTES = 2**31 - 1  # of any protobuf message
_HEAD_BYTES = 256  # more than the name and the shape of a weight take
_GRAPH_FIELD, _INITIALIZER_FIELD, _RAW_DATA_FIELD = 7, 5, 9


@dataclass(frozen=True)
class Export:
    skeleton: onnx.ModelProto  # lacks the initializers in `weights`
    weights: dict[str, np.ndarray]

    def model(self) -> onnx.ModelProto:
        return onnx.load_from_string(b"".join(self._pieces()))

    def save(self, path: Path) -> str:
        """Write the model, and return the file's SHA-256. Weights that do not fit in it go to `data_beside(path)`."""
        digest, size = hashlib.sha256(), self.skeleton.ByteSize() + sum(each.nbytes for each in self.weights.values())
        is_large = size + _HEAD_BYTES * len(self.weights) > MAX_BYTES
        with path.open("wb") as file:
            for piece in (
                [self._with_external_data(data_beside(path)).SerializeToString()] if is_large else self._pieces()
            ):
                file.write(piece)
                digest.update(piece)
        return digest.hexdigest()

    def _with_external_data(self, path: Path) -> onnx.ModelProto:
        model = onnx.ModelProto()
        model.CopyFrom(self.skeleton)
        for name, value in self.weights.items():
            tensor = numpy_helper.from_array(contiguous(value), name)
            external_data_helper.set_external_data(tensor, path.name)
            external_data_helper.save_external_data(tensor, str(path.parent))
            tensor.ClearField("raw_data")
            model.graph.initializer.append(tensor)
        return model

    def _pieces(self) -> Iterator[bytes | memoryview]:
        """The serialised model. A message is its fields one after another, so each weight goes out from where it is."""
        body = self.skeleton.graph.SerializeToString()
        heads = {name: _initializer_head(name, value) for name, value in self.weights.items()}
        size = len(body) + sum(len(heads[name]) + value.nbytes for name, value in self.weights.items())
        shell = onnx.ModelProto()
        shell.CopyFrom(self.skeleton)
        shell.ClearField("graph")
        opening = shell.SerializeToString() + _field_head(_GRAPH_FIELD, size)
        if len(opening) + size > MAX_BYTES:
            raise LimitError(f"The network takes {size / 2**30:.1f} GiB, and the limit of one ONNX file is 2 GiB.")
        yield opening + body
        for name, value in self.weights.items():
            yield heads[name]
            yield contiguous(value).reshape(-1).view(np.uint8).data


def data_beside(path: Path) -> Path:
    return path.with_name(f"{path.name}.data")


def element_type(dtype: np.dtype) -> int:
    return helper.np_dtype_to_tensor_dtype(dtype)


def _field_head(number: int, length: int) -> bytes:
    """Protobuf's tag and varint for a field of `length` bytes."""
    head = bytearray([number << 3 | 2])
    while length > 127:
        head.append(length & 127 | 128)
        length >>= 7
    return bytes([*head, length])


def _initializer_head(name: str, value: np.ndarray) -> bytes:
    described = onnx.TensorProto(name=name, dims=value.shape, data_type=element_type(value.dtype))
    head = described.SerializeToString() + _field_head(_RAW_DATA_FIELD, value.nbytes)
    return _field_head(_INITIALIZER_FIELD, len(head) + value.nbytes) + head
