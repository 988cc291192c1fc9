"""What the text of a module refers to: its layers, its buffers and its variables."""

from __future__ import annotations

import ast
import math
from collections import defaultdict
from collections.abc import Callable
from typing import Any

import numpy as np

from btdsec.graph.ir import FLOAT, Graph, Tensor, in_order
from btdsec.graph.names import name_tensors, parameters
from btdsec.graph.ops import is_constant


def literal(value: Any) -> str:
    """The only way for an attribute to enter the program, so that none can be code."""
    if isinstance(value, np.ndarray | np.generic):
        value = value.tolist()
    if isinstance(value, tuple | list):
        return f"({', '.join(map(literal, value))}{',' * (len(value) == 1)})"
    if isinstance(value, float):
        return repr(float(str(np.float32(value)))) if math.isfinite(value) else f'float("{value}")'
    if isinstance(value, str):
        return f'"{value}"' if value.isidentifier() else repr(value)
    return repr(value) if isinstance(value, bool) else str(int(value))


def call(function: str, *arguments: str, **options: Any) -> str:
    """Options that are None are left out."""
    keywords = [f"{key}={literal(value)}" for key, value in options.items() if value is not None]
    return f"{function}({', '.join([*arguments, *keywords])})"


def torch_dtype(dtype: np.dtype) -> str:
    return f"torch.{dtype.name}"


class Namespace:
    def __init__(self, graph: Graph) -> None:
        self.names = name_tensors(graph)
        self.members: list[str] = []
        self.weights: dict[str, np.ndarray] = {}
        self.text: dict[Tensor, str] = {}
        self.users: dict[Tensor, set[str]] = defaultdict(set, {output: {"Output"} for output in graph.outputs})
        for tensor in in_order(graph.outputs, graph.inputs):
            for source in tensor.inputs:
                self.users[source].add(tensor.op)

    def tensor(self, tensor: Tensor) -> str:
        if is_constant(tensor) and tensor not in self.text:
            self.text[tensor] = self.buffer(self.names[tensor].replace(".", "_"), tensor.value)
        return self.text[tensor]

    def value(self, tensor: Tensor) -> str:
        """As `tensor`, but a scalar is a plain number."""
        return literal(tensor.value) if is_constant(tensor) and not tensor.shape else self.tensor(tensor)

    def operand(self, tensor: Tensor, bare: tuple[type[ast.operator], ...] = ()) -> str:
        """As `value`, in brackets if it is an operation, unless that is one of `bare`."""
        text = self.value(tensor)
        top = ast.parse(text, mode="eval").body
        loose = (
            not isinstance(top.op, bare) if isinstance(top, ast.BinOp) else isinstance(top, ast.UnaryOp | ast.Compare)
        )
        return f"({text})" if loose and not is_constant(tensor) else text

    def rows(self, tensor: Tensor, like: Tensor | None = None) -> str:
        """As `tensor`, with a constant repeated for each input of the batch."""
        if not is_constant(tensor):
            return self.tensor(tensor)
        batch = f"len({self.tensor(like) if like else 'x'})"
        return call(f"{self.tensor(tensor)}.expand", batch, *map(literal, tensor.shape[1:]))

    def buffer(self, name: str, value: np.ndarray) -> str:
        self.weights[name] = value
        dtype = [] if value.dtype == FLOAT else [f"dtype={torch_dtype(value.dtype)}"]
        shape = [literal(length) for length in value.shape] or ["()"]
        self.members.append(call("self.register_buffer", literal(name), call("torch.empty", *shape, *dtype)))
        return f"self.{name}"

    def layer(self, tensor: Tensor, constructor: str, argument: str, **state: np.ndarray) -> str:
        """Declare the tensor's layer, with the tensor's parameters unless `state` replaces them, and call it."""
        name = self.names[tensor]
        state = {role: parameter.value for role, parameter in parameters(tensor).items()} | state
        self.weights |= {f"{name}.{role}": value for role, value in state.items()}
        self.members.append(f"self.{name} = {constructor}")
        return f"self.{name}({argument})"


Lowering = Callable[[Namespace, Tensor], str]
