"""Names for tensors, shared by model.onnx, model.py and the report."""

from __future__ import annotations

from collections import Counter

from btdsec.graph.ir import Graph, Tensor, in_order
from btdsec.graph.ops import is_constant

_STEMS = {
    "AveragePool": "avgpool",
    "BatchNormalization": "bn",
    "ChannelShuffle": "shuffle",
    "ConvTranspose": "deconv",
    "GlobalAveragePool": "avgpool",
    "GlobalMaxPool": "maxpool",
    "InstanceNormalization": "norm",
    "LayerNormalization": "norm",
    "Linear": "fc",
    "QuantConv": "conv",
    "QuantLinear": "fc",
    "Resize": "upsample",
}
_ROLES = ("weight", "bias", "running_mean", "running_var")
_OWN_ROLES = {
    "Dequantize": ("scale", "bias"),
    "Lookup": ("table",),
    "Quantize": ("scale",),
    "Rescale": ("bias", "multiplier", "shift"),
}
_LAYERS = (
    *_OWN_ROLES,
    "QuantConv",
    "QuantLinear",
    "Conv",
    "ConvTranspose",
    "Linear",
    "PRelu",
    "BatchNormalization",
    "InstanceNormalization",
    "LayerNormalization",
)


def is_embedding(tensor: Tensor) -> bool:
    table = tensor.inputs[0] if tensor.op == "Gather" else None
    return table is not None and is_constant(table) and len(table.shape) == 2 and tensor.attrs.get("axis", 0) == 0


def parameters(tensor: Tensor) -> dict[str, Tensor]:
    """A layer's constants, under the names that PyTorch gives them."""
    if is_embedding(tensor):
        return {"weight": tensor.inputs[0]}
    if tensor.op in _LAYERS and all(map(is_constant, tensor.inputs[1:])):
        return dict(zip(_OWN_ROLES.get(tensor.op, _ROLES), tensor.inputs[1:], strict=False))
    return {}


def name_tensors(graph: Graph) -> dict[Tensor, str]:
    """conv1, conv1.weight, relu1 and so on, in the order of computation."""
    names = dict(zip(graph.inputs, numbered("input", len(graph.inputs)), strict=True))
    counts: Counter[str] = Counter()

    def fresh(stem: str) -> str:
        counts[stem] += 1
        return f"{stem}{counts[stem]}"

    order = in_order(graph.outputs, graph.inputs)
    for tensor in order:
        if not is_constant(tensor):
            names[tensor] = fresh("embedding" if is_embedding(tensor) else _STEMS.get(tensor.op, tensor.op.lower()))
            for role, parameter in parameters(tensor).items():
                names.setdefault(parameter, f"{names[tensor]}.{role}")
    return names | {tensor: fresh("constant") for tensor in order if tensor not in names}


def numbered(stem: str, count: int) -> list[str]:
    return [stem] if count == 1 else [f"{stem}{index + 1}" for index in range(count)]
