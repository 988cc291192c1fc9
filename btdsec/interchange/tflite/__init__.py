"""A TFLite model as a graph. Integer operators follow the arithmetic of LiteRT's reference kernels."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np

from btdsec.graph import specification
from btdsec.graph.ir import FLOAT, Graph, Shape
from btdsec.interchange import values
from btdsec.interchange.result import Budget, Imported, Key, Step, reading, refuse_operators
from btdsec.interchange.tflite import arithmetic, layers, moves
from btdsec.interchange.tflite.node import Node
from btdsec.interchange.tflite.sparse import dense
from btdsec.interchange.values import Operand, Value, held_type
from btdsec.tracer.errors import StateError, UnsupportedError
from btdsec.tracer.formats.embedded.tflite import Model, Operator, TensorRecord

OPERATORS = arithmetic.OPERATORS | layers.OPERATORS | moves.OPERATORS


def read_tflite(model: Model, shapes: Sequence[Shape] | None = None) -> Imported:
    """`shapes` are those of the inputs, in place of the model's own."""
    _refuse_unreadable(model)
    with reading("list of tensors"):
        records = [model.tensors[index] for index in model.inputs]
        shapes = shapes or [record.shape for record in records]
        sources = [values.source(shape, record.dtype) for shape, record in zip(shapes, records, strict=True)]
        known = {key: values.cast(x, held_type(x.dtype)) for key, x in zip(model.inputs, sources, strict=True)}
    budget = Budget()
    steps = [_read(operator, number, model, known, budget) for number, operator in enumerate(model.operators, 1)]
    with reading("output"):
        outputs = tuple(values.port(_output(known[index], model.tensors[index])) for index in model.outputs)
        specification.check(graph := Graph(tuple(source.tensor for source in sources), outputs))
    types: dict[Key, np.dtype] = {
        index: model.tensors[index].dtype for index, x in known.items() if isinstance(x, Value)
    }
    return Imported(graph, tuple(step for step in steps if step.outputs), types)


def _refuse_unreadable(model: Model) -> None:
    used = {index for operator in model.operators for index in (*operator.inputs, *operator.outputs) if index >= 0}
    oddities = sorted({oddity for index in used if (oddity := model.tensors[index].oddity)})
    if any(oddity.startswith("state") for oddity in oddities):
        raise StateError(
            "The model keeps state between calls, as a recurrent or streaming network does, so no function of one "
            "input describes it. Use a build that takes its state as an input."
        )
    refuse_operators([*oddities, *(operator.name for operator in model.operators if operator.name not in OPERATORS)])


def _constant(record: TensorRecord) -> np.ndarray:
    if record.data is None:
        return np.zeros(0, record.dtype).reshape(record.shape)  # only an empty one may lack data
    if record.sparsity is not None:
        return dense(record.data.view(record.dtype), values.bounded(record.shape), record.sparsity)
    size = math.prod(values.bounded(record.shape)) * record.dtype.itemsize
    return record.data[:size].view(record.dtype).reshape(record.shape)


def _read(operator: Operator, number: int, model: Model, known: dict[int, Operand], budget: Budget) -> Step:
    with reading(f"operator {number}, {operator.name},"):
        for index in set(operator.inputs) - known.keys() - {-1}:
            known[index] = budget.spent(_constant(model.tensors[index]))
        node = Node(operator, model.tensors, [known.get(index) for index in operator.inputs])
        result = OPERATORS[operator.name](node)
        results = dict(zip(operator.outputs, result if isinstance(result, list) else [result], strict=True))
        if known.keys() & results.keys():
            raise ValueError("it writes a tensor that exists")
        known |= {index: budget.spent(x) for index, x in results.items()}
    inputs: dict[Key, Value] = {index: x for index in operator.inputs if isinstance(x := known.get(index), Value)}
    outputs: dict[Key, Value] = {index: x for index, x in results.items() if isinstance(x, Value)}
    return Step(operator.name, number, inputs, outputs, node.rounds, node.slack)


def _output(value: Operand, record: TensorRecord) -> Value:
    if not isinstance(value, Value):
        raise UnsupportedError("One of the model's outputs does not depend on its input, so this is no network.")
    return values.varying(values.cast(value, FLOAT if record.dtype.kind == "f" else record.dtype))
