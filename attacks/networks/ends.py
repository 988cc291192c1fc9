"""What is known of a network's outputs before anyone says what they mean."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from btdsec.graph.ir import Graph, Shape, Tensor, in_order

REARRANGEMENTS = ("Reshape", "Transpose", "Slice", "Concat")
CONVERSIONS = ("Cast", "Quantize", "Dequantize")  # between a number and its level
BOUNDING = ("Div", "HardSigmoid", "Clip", "Min", "Where", "Exp", "Mul")  # may end a curve from 0 to 1
Outputs = tuple[np.ndarray, ...]  # each with a leading batch axis


@dataclass(frozen=True)
class Ends:
    """A *position* numbers an element among all outputs, flattened and joined in their order."""

    probes: Outputs  # the binary's answers to noise, in which there is nothing to find
    graph: Graph | None = None

    @property
    def shapes(self) -> list[Shape]:
        """Without the batch axis."""
        return [output.shape[1:] for output in self.probes]

    @cached_property
    def positions(self) -> list[np.ndarray]:
        """The positions of each output, in that output's shape."""
        stops = np.cumsum([math.prod(shape) for shape in self.shapes])
        return [np.arange(stop - math.prod(s), stop).reshape(s) for stop, s in zip(stops, self.shapes, strict=True)]

    @cached_property
    def quiet(self) -> np.ndarray:
        """The value at each position, for the first probe."""
        return np.nan_to_num(np.concatenate([output[0].ravel() for output in self.probes]).astype(np.float32))

    @cached_property
    def probability(self) -> np.ndarray:
        """Whether each position comes from a softmax or a sigmoid, or from another curve that keeps it from 0 to 1."""
        values = np.concatenate([output.reshape(len(output), -1) for output in self.probes], 1)
        bounded = ~((values < 0) | (values > 1)).any(0)
        if self.graph is None:
            return np.asarray(bounded)
        curved = _at_outputs(self.graph, lambda tensor: np.full(tensor.shape, tensor.op in BOUNDING))
        return np.asarray((self.groups >= 0) | (bounded & curved))

    @cached_property
    def groups(self) -> np.ndarray:
        """For each position, a number that those of one softmax share, a sigmoid has alone, and is otherwise -1."""
        if self.graph is None:
            return np.full(len(self.quiet), -1)
        firsts: dict[Tensor, int] = {}

        def numbered(tensor: Tensor) -> np.ndarray:
            if (shape := _shape_of_groups(tensor)) is None:
                return np.full(tensor.shape, -1)
            first = firsts.setdefault(tensor, sum(math.prod(each.shape) for each in firsts))
            return np.broadcast_to(first + np.arange(math.prod(shape)).reshape(shape), tensor.shape)

        return _at_outputs(self.graph, numbered)

    def is_vector(self, output: int) -> bool:
        return sum(length > 1 for length in self.shapes[output]) <= 1

    def last_operator(self, output: int) -> str | None:
        if self.graph is None:
            return None
        last = _before_moves(self.graph.outputs[output])
        return "Softmax" if is_written_out_softmax(last) else last.op

    def sums_to_one(self, output: int) -> bool:
        values = self.probes[output].reshape(len(self.probes[output]), -1).astype(float)
        return bool(values.shape[1] > 1 and values.min() >= 0 and np.abs(values.sum(1) - 1).max() < 1e-4)

    def has_unit_length(self, output: int) -> bool:
        """Whether the graph ends by scaling this output to a length of 1."""
        if self.graph is None or abs(np.linalg.norm(self.quiet[self.positions[output]].ravel()) - 1) > 1e-3:
            return False
        last = _before_moves(self.graph.outputs[output])
        return last.op in ("Div", "Mul") and any(t.op in ("Sqrt", "Pow") for t in in_order([last])[-8:])

    def describe(self) -> str:
        shapes = ", ".join(str([1, *shape]) for shape in self.shapes[:9])
        return f"its output has shape {shapes}" if len(self.shapes) == 1 else f"its outputs have shapes {shapes}"


def is_written_out_softmax(tensor: Tensor) -> bool:
    """Whether exponentials are divided by sums of exponentials, as where a compiler has cut a softmax in pieces."""
    if tensor.op != "Div" or tensor.inputs[0].shape != tensor.shape:
        return False
    values, total = (_before_moves(each, "Slice") for each in tensor.inputs)
    return values.op == "Exp" and total.op == "ReduceSum" and _before_moves(total.inputs[0], "Slice").op == "Exp"


def _before_moves(tensor: Tensor, *others: str) -> Tensor:
    while tensor.op in ("Reshape", "Transpose", *CONVERSIONS, *others):
        tensor = tensor.inputs[0]
    return tensor


def _shape_of_groups(tensor: Tensor) -> Shape | None:
    """The shape of a softmax or a sigmoid, with length 1 along any axis that sums to 1. None for other operators."""
    if tensor.op == "Softmax":
        axis = tensor.attrs["axis"] % len(tensor.shape)
        return (*tensor.shape[:axis], 1, *tensor.shape[axis + 1 :])
    if is_written_out_softmax(tensor):
        return tensor.inputs[1].shape
    return tensor.shape if tensor.op == "Sigmoid" else None


def _at_outputs(graph: Graph, marks: Callable[[Tensor], np.ndarray]) -> np.ndarray:
    """For each position, the mark of the element that was moved there. `marks` gives those of a tensor's elements."""

    def moved(tensor: Tensor) -> np.ndarray:
        if tensor.op in CONVERSIONS and tensor.inputs[0].shape == tensor.shape:
            return moved(tensor.inputs[0])
        if tensor.op not in REARRANGEMENTS:
            return marks(tensor)
        parts, attrs = list(map(moved, tensor.inputs)), tensor.attrs
        if tensor.op == "Concat":
            return np.concatenate(parts, attrs["axis"])
        if tensor.op == "Slice":
            index = [slice(None)] * len(tensor.shape)
            for axis, *bounds in zip(*(attrs[key] for key in ("axes", "starts", "ends", "steps")), strict=True):
                index[axis] = slice(*bounds)
            return parts[0][tuple(index)]
        return parts[0].transpose(attrs["perm"]) if tensor.op == "Transpose" else parts[0].reshape(tensor.shape)

    return np.concatenate([moved(output).ravel() for output in graph.outputs])
