"""A verified network, beside the binary that it came from."""

from __future__ import annotations

from concurrent.futures import ThreadPoolExecutor
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

import onnx
from google.protobuf.message import DecodeError
from onnx.checker import ValidationError

from btdsec.binary import Binary, sha256_of
from btdsec.graph.from_onnx import read_graph
from btdsec.graph.ir import Graph, Shape, reshape
from btdsec.graph.onnx_file import data_beside
from btdsec.graph.pytorch import lower
from btdsec.graph.rewrites import simplify
from btdsec.graph.to_onnx import export
from btdsec.report import write_report
from btdsec.run_folder import Location, read_report, staged
from btdsec.tracer.errors import InputError

if TYPE_CHECKING:
    import torch

    from btdsec.storage import Storage

# The parts of a report that decompiling wrote. A later run adds its own.
_DECOMPILED = ("target", "model", "verification", "kernels", "provenance", "seconds")


class Recovered:
    def __init__(self, graph: Graph, binary: Binary, report: dict[str, Any], storage: Storage | None = None) -> None:
        self.graph, self.binary, self.report = graph, binary, report
        self.storage = storage  # where its weights lie, which only decompiling tells
        binary.shape_like(graph)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"<Recovered {self.report['target']['path']}: {self.input_shape} to {self.output_shapes}>"

    @property
    def input_shape(self) -> Shape:
        return self.graph.inputs[0].shape

    @property
    def input_shapes(self) -> tuple[Shape, ...]:
        return tuple(source.shape for source in self.graph.inputs)

    @property
    def output_shapes(self) -> tuple[Shape, ...]:
        return tuple(output.shape for output in self.graph.outputs)

    @cached_property
    def module(self) -> torch.nn.Module:
        """The class in model.py, in evaluation mode. It is differentiable, and takes any batch size."""
        return lower(self.graph).module()

    @property
    def final_activation(self) -> str | None:
        """Softmax or LogSoftmax, if the network's one output comes from either."""
        last = self.graph.outputs[0]
        last = last.inputs[0] if last.op == "Reshape" else last
        return last.op if len(self.graph.outputs) == 1 and last.op in ("Softmax", "LogSoftmax") else None

    @cached_property
    def logits(self) -> torch.nn.Module:
        """`module` without its final activation."""
        if self.final_activation is None:
            return self.module
        (output,) = self.graph.outputs
        scores = (output.inputs[0] if output.op == "Reshape" else output).inputs[0]
        return lower(Graph(self.graph.inputs, (reshape(scores, output.shape),))).module()

    def save(self, folder: Location, overwrite: bool = False) -> None:
        with staged(folder, overwrite) as stage:
            self.write_model(stage)
            write_report(stage, self.report)

    def write_model(self, folder: Path) -> None:
        """Write the three model files, and note the ONNX file's hash in `report`."""
        with ThreadPoolExecutor(1) as pool:
            digest = pool.submit(export(self.graph).save, folder / "model.onnx")
            lower(self.graph).save(folder)
        self.report["model"]["sha256"] = digest.result()
        if (data := data_beside(folder / "model.onnx")).exists():
            self.report["model"]["data_sha256"] = sha256_of(data)

    def close(self) -> None:
        """Stop the binary. The next query starts it again."""
        self.binary.close()


def load(folder: Location) -> Recovered:
    """The network of an earlier run, from its model.onnx and report.json. Nothing in the folder is executed."""
    path, stored = Path(folder).expanduser() / "model.onnx", read_report(folder)
    if not path.is_file():
        raise InputError(f"{path.parent} holds no model.onnx. Give the output_dir of a decompile run that succeeded.")
    try:
        report = {key: stored[key] for key in ("schema_version", "versions", *_DECOMPILED)}
        report["verdict"] = report["verification"]["summary"]
        if sha256_of(path) != report["model"].get("sha256"):
            raise InputError(f"{path} is not the file that was verified. Decompile the binary again.")
        data = report["model"].get("data_sha256")
        if data and sha256_of(data_beside(path)) != data:
            raise InputError(f"{data_beside(path)} is not the file that was verified. Decompile the binary again.")
        binary = Binary.from_report(report["target"])
        graph = simplify(read_graph(onnx.load(path, load_external_data=bool(data))))
    except (AttributeError, DecodeError, LookupError, OSError, TypeError, ValueError, ValidationError) as cause:
        raise InputError(f"The run in {path.parent} is damaged ({cause!r}). Decompile the binary again.") from cause
    return Recovered(graph, binary, report)
