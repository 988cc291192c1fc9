"""The one lowering to PyTorch: the text of model.py, which is also what `Recovered.module` runs."""

from __future__ import annotations

import warnings
from collections import Counter
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import safetensors.numpy

from btdsec.graph.ir import Graph, Tensor, in_order
from btdsec.graph.names import numbered
from btdsec.graph.ops import QUANTISED, contiguous, is_constant
from btdsec.graph.pytorch.functions import FUNCTIONS
from btdsec.graph.pytorch.layers import LAYERS
from btdsec.graph.pytorch.quantised import QUANTISED_LAYERS, as_levels, definitions
from btdsec.graph.pytorch.scope import Namespace
from btdsec.graph.widening import widened
from btdsec.tracer.errors import UnsupportedError

if TYPE_CHECKING:
    import torch

_LOWERINGS = FUNCTIONS | LAYERS | QUANTISED_LAYERS
_NESTED_WIDTH = 56
_STARTS = ("Conv", "ConvTranspose", "Linear", "QuantConv", "QuantLinear", "Concat")
_LEVELS = """
Quantised values are whole numbers in float tensors, and gradients go straight through the roundings.
An integer input may be given as floats, and an integer output comes back as floats."""
_PROGRAM = '''"""A network that btdsec recovered from a binary.

{ports}
"""

from pathlib import Path
{typing}
import torch
{functional}from safetensors.torch import load_file
from torch import {torch_names}


{definitions}class Model(nn.Module):
    def __init__(self):
        super().__init__()
{members}
    def forward(self, {arguments}):
{statements}

def load(weights=Path(__file__).with_name("model.safetensors")):
    model = Model()
    model.load_state_dict(load_file(weights))
    return model.eval()
'''


@dataclass(frozen=True)
class Lowered:
    source: str
    weights: dict[str, np.ndarray]

    def save(self, folder: Path) -> None:
        (folder / "model.py").write_text(self.source)
        weights = {name: contiguous(value) for name, value in self.weights.items()}
        try:
            safetensors.numpy.save_file(weights, folder / "model.safetensors")
        except safetensors.SafetensorError as cause:
            raise OSError(str(cause)) from cause
        (folder / "model.safetensors").chmod((folder / "model.py").stat().st_mode)

    def module(self) -> torch.nn.Module:
        """In evaluation mode, with weights of its own that need no gradient."""
        import torch

        # The text is ours alone: a graph contributes only numbers and quoted strings to it.
        namespace: dict[str, Any] = {"__name__": "model", "__file__": "model.py"}
        exec(compile(self.source, "<recovered model.py>", "exec"), namespace)
        with torch.device("meta"), warnings.catch_warnings(action="ignore"):
            module: torch.nn.Module = namespace["Model"]()
        state = {name: torch.from_numpy(np.array(value, order="C")) for name, value in self.weights.items()}
        module.load_state_dict(state, assign=True)
        return module.eval().requires_grad_(False)


def lower(graph: Graph) -> Lowered:
    ports = [_describe("Input", tensor) for tensor in graph.inputs] + [_describe("Output", y) for y in graph.outputs]
    if quantised := any(tensor.op in QUANTISED for tensor in in_order(graph.outputs, graph.inputs)):
        graph = widened(Graph(graph.inputs, tuple(map(as_levels, graph.outputs))))
    scope = Namespace(graph)
    arguments = numbered("x", len(graph.inputs))
    statements = _Forward(graph, scope, arguments).statements()
    defined = definitions(scope.members) if quantised else ""
    source = _PROGRAM.format(
        ports="\n".join(ports + [_LEVELS] * quantised),
        typing="from typing import Any\n" * quantised,
        torch_names="Tensor, nn" if quantised else "nn",
        definitions=defined,
        functional="import torch.nn.functional as F\n" if any("F." in line for line in (*statements, defined)) else "",
        members="".join(f"        {line}\n" for line in scope.members),
        arguments=", ".join(arguments),
        statements="".join(f"        {line}\n" for line in statements),
    )
    return Lowered(source, scope.weights)


def _describe(role: str, tensor: Tensor) -> str:
    return f"{role}: {tensor.dtype.name} ({', '.join(['batch', *(str(int(n)) for n in tensor.shape[1:])])})"


class _Forward:
    """Writes `forward`. A value that is used once nests in its user, and a variable is reused once it is dead."""

    def __init__(self, graph: Graph, scope: Namespace, arguments: list[str]) -> None:
        self.graph, self.scope = graph, scope
        self.order = [tensor for tensor in in_order(graph.outputs, graph.inputs) if not is_constant(tensor)]
        self.remaining = Counter([source for tensor in self.order for source in tensor.inputs] + list(graph.outputs))
        self.live = dict(zip(graph.inputs, arguments, strict=True))
        scope.text.update(self.live)

    def statements(self) -> list[str]:
        lines = []
        for tensor, following in zip(self.order, [*self.order[1:], None], strict=False):
            if tensor.op not in _LOWERINGS:
                raise UnsupportedError(f"The operator {tensor.op!r} has no PyTorch form.")
            text = _LOWERINGS[tensor.op](self.scope, tensor)
            self._release(tensor)
            if self._nests(tensor, text, following):
                self.scope.text[tensor] = text
            else:
                self.scope.text[tensor] = self.live[tensor] = self._free_variable()
                lines.append(f"{self.live[tensor]} = {text}")
        return [*lines, f"return {', '.join(map(self.scope.rows, self.graph.outputs))}"]

    def _release(self, tensor: Tensor) -> None:
        for source in tensor.inputs:
            self.remaining[source] -= 1
            if not self.remaining[source]:
                self.live.pop(source, None)

    def _nests(self, tensor: Tensor, text: str, following: Tensor | None) -> bool:
        """Only into the very next operator, so that no variable in `text` is assigned in between."""
        if self.remaining[tensor] != 1:
            return False
        if following is None:
            return True
        starts_a_layer = following.op in _STARTS or "Pool" in following.op
        only_a_view = tensor.op in ("Reshape", "Slice", "Transpose") and "self." not in text
        return tensor in following.inputs and (only_a_view or not starts_a_layer) and len(text) < _NESTED_WIDTH

    def _free_variable(self) -> str:
        taken = set(self.live.values())
        return next(name for name in ("x", "y", "z", *(f"t{n + 1}" for n in range(len(taken)))) if name not in taken)
