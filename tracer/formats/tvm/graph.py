"""The JSON graph of TVM's graph executor, as Relay and NNVM write it."""

from __future__ import annotations

import json
from dataclasses import dataclass
from typing import Any

import numpy as np

from btdsec.tracer import limits
from btdsec.tracer.errors import InputError
from btdsec.tracer.formats.tensors import checked_shape, dtype_named
from btdsec.tracer.reader import printable


@dataclass(frozen=True)
class Entry:
    """One output of one node."""

    shape: tuple[int, ...]
    dtype: np.dtype
    storage: int


@dataclass(frozen=True)
class CallNode:
    name: str
    function: str | None  # None for an input or a parameter
    inputs: tuple[int, ...]  # indices of entries
    outputs: range
    flat: bool  # the kernel takes each tensor as a vector


@dataclass(frozen=True)
class KernelGraph:
    nodes: list[CallNode]
    entries: list[Entry]
    outputs: tuple[int, ...]


def read_graph(data: np.ndarray, what: str) -> KernelGraph:
    limits.GRAPH_SIZE.check(len(data))
    try:
        return _graph(json.loads(data.tobytes()))
    except (ValueError, TypeError, LookupError, AttributeError, RecursionError, OverflowError) as cause:
        raise InputError(
            f"{what} is damaged, or is not a TVM graph ({printable(repr(cause))}). "
            "Name the JSON file that was built with the library as target.graph."
        ) from cause


def _graph(document: Any) -> KernelGraph:
    columns = [document["attrs"][name][1] for name in ("shape", "dltype", "storage_id")]
    entries = []
    for shape, name, storage in zip(*columns, strict=True):
        dtype = dtype_named("bool" if name == "uint1" else str(name))
        entries.append(Entry(checked_shape(shape, dtype), dtype, int(storage)))
    nodes: list[CallNode] = []

    def entry(reference: list[int]) -> int:
        return nodes[reference[0]].outputs[reference[1]]

    for node in document["nodes"]:
        attributes, first = node.get("attrs") or node.get("attr") or {}, nodes[-1].outputs.stop if nodes else 0
        function = None if node["op"] == "null" else str(attributes["func_name"])
        count = int(attributes["num_outputs"]) if function is not None else 1
        if not 0 < count <= len(entries) - first:
            raise ValueError("a node's outputs have no shapes")
        flat = int(attributes.get("flatten_data", 0)) == 1
        inputs = tuple(map(entry, node["inputs"]))
        nodes.append(CallNode(str(node["name"]), function, inputs, range(first, first + count), flat))
    return KernelGraph(nodes, entries, tuple(map(entry, document["heads"])))
