"""Run a graph in onnxruntime."""

from __future__ import annotations

import os
from collections.abc import Sequence

import numpy as np
import onnxruntime
from onnx import helper

from btdsec.graph.ir import Graph
from btdsec.graph.onnx_file import element_type
from btdsec.graph.ops import contiguous
from btdsec.graph.to_onnx import export

# For a program that imported onnxruntime before btdsec could set ORT_DISABLE_TELEMETRY.
onnxruntime.disable_telemetry_events()


class Session:
    """The graph's ONNX form, ready to run. Its inputs may be any tensors: what lies before them is left out."""

    def __init__(self, graph: Graph) -> None:
        exported = export(graph, narrow=False)
        ports = exported.skeleton.graph.input
        self._inputs = [(port.name, tensor) for port, tensor in zip(ports, graph.inputs, strict=True)]
        # onnxruntime copies initializers, but reads inputs where they lie.
        self._weights = {name: contiguous(value) for name, value in exported.weights.items()}
        for name, value in self._weights.items():
            ports.append(helper.make_tensor_value_info(name, element_type(value.dtype), value.shape))
        options = onnxruntime.SessionOptions()
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
        options.enable_cpu_mem_arena = False
        options.log_severity_level = 4
        options.intra_op_num_threads = min(len(os.sched_getaffinity(0)), 8) if self._weights else 1
        options.add_session_config_entry("session.intra_op.allow_spinning", "0")
        self._session = onnxruntime.InferenceSession(
            exported.skeleton.SerializeToString(), options, providers=["CPUExecutionProvider"]
        )

    def __call__(self, inputs: Sequence[np.ndarray]) -> list[np.ndarray]:
        feeds = {
            name: np.ascontiguousarray(value, tensor.dtype).reshape(-1, *tensor.shape[1:])
            for (name, tensor), value in zip(self._inputs, inputs, strict=True)
        }
        return list(self._session.run(None, feeds | self._weights))


def evaluate(graph: Graph, inputs: Sequence[np.ndarray]) -> list[np.ndarray]:
    """The graph's outputs for a batch of each input."""
    return Session(graph)(inputs)
