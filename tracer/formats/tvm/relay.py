"""A library of TVM's graph executor (Relay or NNVM). Its graph and parameters are linked in or lie beside it."""

from __future__ import annotations

import math
import re
import struct
from contextlib import closing
from dataclasses import replace
from pathlib import Path

import numpy as np

from btdsec.tracer import limits
from btdsec.tracer.companions import beside, head_of
from btdsec.tracer.disassembly import has_vex
from btdsec.tracer.errors import InputError, UnsupportedError
from btdsec.tracer.formats.elf import Elf
from btdsec.tracer.formats.tensors import constant_view, new_view, reshaped
from btdsec.tracer.formats.tvm.graph import CallNode, KernelGraph, read_graph
from btdsec.tracer.formats.tvm.packed import PackedCalls
from btdsec.tracer.formats.tvm.serial import PARAMS_MAGIC, embedded, read_params, read_tensor
from btdsec.tracer.memory import bytes_from, without
from btdsec.tracer.program import Image, Program, View
from btdsec.tracer.reader import Reader, map_file, printable
from btdsec.tracer.runners.emulator import Emulator
from btdsec.tracer.runners.machine import Invocation
from btdsec.tracer.target import Target

MODULES, LOOKUP = "__tvm_dev_mblob", "_lookup_linked_param"
MARKS = (MODULES, "__tvm_main__", "__tvm_module_ctx", "__TVMAPISetLastError")
FACTORIES = ("GraphExecutorFactory", "GraphRuntimeFactory")
ALIASES = ("__nop", "__copy")  # the executor's own functions: the output is the input
Parameters = dict[str, np.ndarray]


def claims(elf: Elf) -> bool:
    return any(mark in elf.symbols for mark in MARKS)


def load(elf: Elf, target: Target) -> Program:
    image, graph, parameters = _linked_in(elf) if MODULES in elf.symbols else (elf.image, None, {})
    companions = {}
    if path := target.graph or (graph is None and beside(elf.path, "graph", _is_graph)):
        graph, companions["graph"] = read_graph(map_file(path), str(path)), path
    if graph is None:
        raise InputError(f"{elf.path} is a TVM library without its graph. Name the JSON file with target.graph.")
    if LOOKUP in elf.functions:
        parameters |= _looked_up(elf, graph)
    lacking = sum(node.function is None and node.name not in parameters for node in graph.nodes) > 1
    if path := target.weights or (lacking and beside(elf.path, "weights", _is_params)):
        parameters, companions["weights"] = parameters | read_params(Reader(map_file(path), str(path))), path
    return replace(assemble(elf, image, graph, parameters), companions=companions)


def _is_graph(path: Path) -> bool:
    head = head_of(path).replace(b"\0", b"")  # as UTF-16 would have it
    return (
        re.match(rb'\W*\{\s*"(nodes|arg_nodes|heads|attrs|node_row_ptr)"', head) is not None and b'"param"' not in head
    )


def _is_params(path: Path) -> bool:
    return head_of(path).startswith(struct.pack("<Q", PARAMS_MAGIC))


def _linked_in(elf: Elf) -> tuple[Image, KernelGraph | None, Parameters]:
    reader, graph, parameters = embedded(elf, elf.symbols[MODULES]), None, {}
    for _ in range(reader.count()):
        kind = reader.text()
        if kind in FACTORIES:
            graph, _count = read_graph(reader.block(), reader.what), reader.count()
            parameters = {name: read_tensor(reader) for name in reader.texts()}
            reader.text()
        elif kind == "_import_tree":
            _rows, _children = reader.integers(), reader.integers()
        elif kind != "_lib":
            raise UnsupportedError(
                f"{elf.path} holds a TVM module of the kind {printable(kind)}. Use a graph executor build for a CPU."
            )
    return without(elf.image, range(elf.symbols[MODULES], elf.symbols[MODULES] + len(reader.data))), graph, parameters


def _looked_up(elf: Elf, graph: KernelGraph) -> Parameters:
    """With `link-params`, a packed function turns a storage id into the address of its tensor."""
    found: Parameters = {}
    if has_vex(elf.image, [elf.functions[LOOKUP]]):
        return found
    with closing(Emulator.of(elf.image)) as emulator:
        at = emulator.library.heap.allocate(32)  # the id, its tag, the result, its tag
        for node in (node for node in graph.nodes if node.function is None):
            entry = graph.entries[node.outputs[0]]
            emulator.space.write(at, struct.pack("<Q24x", entry.storage % 2**64))
            step = Invocation(elf.functions[LOOKUP], (at, at + 8, 1, at + 16, at + 24, 0))
            emulator.execute([step], limits.PROBE_SECONDS)
            if address := emulator.space.integer(at + 16, emulator.width):
                reader = Reader(bytes_from(elf.image, address), str(elf.path))
                data = reader.take(math.prod(entry.shape) * entry.dtype.itemsize)
                found[node.name] = data.view(entry.dtype).reshape(entry.shape)
    return found


def assemble(elf: Elf, image: Image, graph: KernelGraph, parameters: Parameters) -> Program:
    sources, calls = _input_nodes(graph, parameters), PackedCalls(image, legacy=True)
    views: list[View] = []
    for node in graph.nodes:
        entries = [graph.entries[index] for index in node.outputs]
        if node.function is None and node not in sources:
            views.append(_parameter(node.name, parameters[node.name], entries[0].shape, entries[0].dtype))
        elif node.function in ALIASES and node.inputs:
            views += [reshaped(views[node.inputs[0]], entry.shape) for entry in entries]
        else:
            views += [new_view(entry.shape, entry.dtype) for entry in entries]
            if node.function is not None:
                arguments = [views[index] for index in (*node.inputs, *node.outputs)]
                calls.add(_kernel(elf, node), arguments, range(len(node.inputs), len(arguments)), flat=node.flat)
    outputs = tuple(views[index] for index in graph.outputs)
    inputs = tuple(views[source.outputs[0]] for source in sources)
    return Program(elf.path, "TVM graph executor library", image, tuple(calls.calls), inputs, outputs)


def _input_nodes(graph: KernelGraph, parameters: Parameters) -> list[CallNode]:
    """The nodes for which no value is given, as the graph marks inputs and parameters alike. Inputs come first."""
    free = [node for node in graph.nodes if node.function is None]
    missing = [node for node in free if node.name not in parameters] or free[:1]
    lost = [node for node in missing if node is not free[0] and re.fullmatch(r"p\d+", node.name)]
    if len(missing) > 1 and (lost or missing == free or missing != free[: len(missing)]):
        names = printable(", ".join(node.name for node in missing[:8]), 300) + (", ..." if len(missing) > 8 else "")
        raise InputError(
            f"The graph has {len(missing)} tensors without a value ({names}), and they cannot all be its inputs. "
            "Name the parameter file that was built with it as target.weights."
        )
    if lost:
        raise InputError(f"The parameters lack the tensor {lost[0].name}. Check target.weights.")
    return missing


def _parameter(name: str, array: np.ndarray, shape: tuple[int, ...], dtype: np.dtype) -> View:
    if array.dtype != dtype or np.squeeze(array).shape != tuple(length for length in shape if length != 1):
        raise InputError(
            f"The parameter {printable(name)} is {array.dtype}{list(array.shape)}, but the graph needs "
            f"{dtype}{list(shape)}. Name the parameter file that was built with it as target.weights."
        )
    return constant_view(array.reshape(shape))


def _kernel(elf: Elf, node: CallNode) -> int:
    if node.function not in elf.functions:
        raise InputError(
            f"The graph calls {printable(str(node.function))}, which {elf.path.name} lacks. "
            "Name the graph that was built with this library as target.graph."
        )
    return elf.functions[node.function]
