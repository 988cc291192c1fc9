"""The names that model.safetensors gives to a network's constants."""

from __future__ import annotations

from btdsec.graph.ir import Graph, Tensor, in_order
from btdsec.graph.names import name_tensors, parameters
from btdsec.graph.ops import is_constant


def constants_by_key(network: Graph) -> dict[str, Tensor]:
    """Equal weights of two layers are one tensor under two keys. A scalar is left out, unless it is a layer's own."""
    names, found = name_tensors(network), dict[str, Tensor]()
    for tensor in in_order(network.outputs, network.inputs):
        if own := parameters(tensor):
            found |= {f"{names[tensor]}.{role}": parameter for role, parameter in own.items()}
        else:
            found |= {names[x].replace(".", "_"): x for x in tensor.inputs if is_constant(x) and x.shape}
    return found
