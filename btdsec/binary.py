"""The original binary as a function of batches. It runs only under confinement."""

from __future__ import annotations

import dataclasses
import hashlib
import json
import math
import weakref
from collections.abc import Sequence
from functools import cached_property
from pathlib import Path
from typing import Any, Self

import numpy as np

from btdsec.graph.ir import Graph, Shape
from btdsec.run_folder import Location
from btdsec.tracer import formats, runners
from btdsec.tracer.companions import files_below
from btdsec.tracer.errors import InputError
from btdsec.tracer.program import Program, View
from btdsec.tracer.target import Target


def make_target(
    path: Location,
    *,
    entry: str | int | None = None,
    input_shape: Sequence[int] | None = None,
    graph: Location | None = None,
    weights: Location | None = None,
    args: Sequence[str] | None = None,
    setup: str | int | Sequence[str | int] | None = None,
    call: Sequence[str | int | float] | None = None,
    member: str | int | None = None,
) -> Target:
    if input_shape is not None and not (len(input_shape) and all(_is_length(length) for length in input_shape)):
        raise InputError(f"target.input_shape is {input_shape!r}. Give positive whole numbers, as in [1,3,224,224].")
    if isinstance(args, str):
        raise InputError(f"target.args is the text {args!r}. Give a list, as in [@input,@output].")
    if isinstance(call, str):
        raise InputError(f"target.call is the text {call!r}. Give a list, as in [@input,64,@output].")
    setup = [setup] if isinstance(setup, str | int) else setup
    return Target(
        _absolute(path),
        entry,
        None if input_shape is None else tuple(map(int, input_shape)),
        None if graph is None else _absolute(graph),
        None if weights is None else _absolute(weights),
        None if args is None else tuple(map(str, args)),
        None if setup is None else tuple(name if isinstance(name, int) else str(name) for name in setup),
        None if call is None else tuple(word if isinstance(word, int | float) else str(word) for word in call),
        f"{member:#x}" if isinstance(member, int) else member,
    )


def sha256_of(path: Path) -> str:
    """Of a folder, it is that of its files' names and hashes."""
    if path.is_dir():
        rows = [[str(file.relative_to(path)), sha256_of(file)] for file in files_below(path)]
        return hashlib.sha256(json.dumps(rows).encode()).hexdigest()
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def batch_shape(view: View) -> Shape:
    """With a leading batch axis of length 1, whether or not the container has one."""
    shape = view.shape or (view.buffer.size,)
    return shape if len(shape) > 1 and shape[0] == 1 else (1, *shape)


class Binary:
    """Call it with a batch of inputs. It returns a batch of outputs, or a tuple of those if there are several."""

    def __init__(self, target: Target, recorded: dict[str, Any] | None = None) -> None:
        """`recorded` is what an earlier run's report says of the target. Files that differ from it are refused."""
        self._target, self._recorded = target, recorded
        self._graph: Graph | None = None

    @staticmethod
    def from_report(recorded: dict[str, Any]) -> Binary:
        return Binary(make_target(recorded["path"], **recorded["settings"]), recorded)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __call__(self, *batches: Any) -> Any:
        rows = self._rows(batches)
        results = [self.runner.run(sample) for sample in zip(*rows, strict=True)]
        outputs = tuple(
            np.array([result[index] for result in results], view.buffer.dtype).reshape(len(results), *shape[1:])
            for index, (view, shape) in enumerate(zip(self.program.outputs, self.output_shapes, strict=True))
        )
        return outputs if len(outputs) > 1 else outputs[0]

    def close(self) -> None:
        if "runner" in vars(self):
            self.runner.close()

    def shape_like(self, graph: Graph) -> None:
        """Take the shapes from the recovered network, which knows them even where the file does not."""
        self._graph = graph

    def check_unchanged(self) -> None:
        """Raise if a file is no longer the one that the report describes."""
        for file in (self.target, *self.target["companions"].values()):
            _check_unchanged(Path(file["path"]), file["sha256"])

    @cached_property
    def program(self) -> Program:
        if self._recorded is not None:
            self.check_unchanged()
        return formats.load(self._target)

    @cached_property
    def runner(self) -> runners.Runner:
        runner = runners.start(self.program)
        weakref.finalize(self, runner.close)
        return runner

    @property
    def runner_name(self) -> str:
        return self.runner.name

    @property
    def disclaimer(self) -> str:
        """What a verdict must end with if an interpreter stood in for the product: a space and a sentence."""
        return f" {self.target['reference']}" if "reference" in self.target else ""

    @property
    def input_shape(self) -> Shape:
        return self._graph.inputs[0].shape if self._graph else batch_shape(self.program.inputs[0])

    @property
    def input_dtype(self) -> np.dtype:
        return self._graph.inputs[0].dtype if self._graph else self.program.inputs[0].buffer.dtype

    @property
    def output_shapes(self) -> tuple[Shape, ...]:
        if self._graph:
            return tuple(output.shape for output in self._graph.outputs)
        return tuple(map(batch_shape, self.program.outputs))

    @cached_property
    def target(self) -> dict[str, Any]:
        """What a report says of the binary: enough to find it, recognise it and load it again."""
        if self._recorded is not None:
            return self._recorded
        given = {key: value for key, value in dataclasses.asdict(self._target).items() if value is not None}
        path, program = given.pop("path"), self.program
        return {
            **_identify(path),
            "format": program.format,
            **({"member": program.member} if program.member else {}),
            **({"reference": program.embedded.scope} if program.embedded else {}),
            "isa": program.image.isa,
            "settings": {key: _json_form(value) for key, value in given.items()},
            "companions": {role: _identify(file) for role, file in program.companions.items() if file.exists()},
        }

    def _rows(self, batches: Sequence[Any]) -> list[np.ndarray]:
        views, arrays = self.program.inputs, [np.asarray(batch) for batch in batches]
        if len(arrays) != len(views) or len({array.shape[:1] for array in arrays}) > 1:
            raise InputError(f"The binary takes {len(views)} input(s). Give one batch for each, all equally long.")
        for index, (view, array) in enumerate(zip(views, arrays, strict=True)):
            wanted = self._graph.inputs[index].shape[1:] if self._graph else batch_shape(view)[1:]
            # The same elements in another shape, as NHWC for NCHW, would give a wrong answer and no error.
            flat = 1 in (array.ndim - 1, len(wanted)) and math.prod(array.shape[1:]) == view.buffer.size
            if array.ndim < 2 or not (flat or _squeezed(array.shape[1:]) == _squeezed(wanted)):
                raise InputError(
                    f"The binary takes a batch of shape {('N', *wanted)}, and was given {array.shape}. "
                    "For one input x, pass x[None]."
                )
        return arrays


def open_binary(path: Location, **target: Any) -> Binary:
    """The confined binary alone, without decompiling it. The keywords are those of `decompile`'s target."""
    from btdsec.recovery.inlined import check_call  # slow to import, and decompiling starts the binary first

    binary = Binary(make_target(path, **target))
    if binary.program.embedded is None:
        check_call(binary.program)  # so a file that cannot be loaded or called fails here, not at the first query
    return binary


def _is_length(value: Any) -> bool:
    return isinstance(value, int | np.integer) and not isinstance(value, bool) and bool(value > 0)


def _absolute(path: Location) -> Path:
    return Path(path).expanduser().absolute()


def _squeezed(shape: Shape) -> Shape:
    return tuple(length for length in shape if length != 1)


def _json_form(value: Any) -> Any:
    return str(value) if isinstance(value, Path) else list(value) if isinstance(value, tuple) else value


def _identify(path: Path) -> dict[str, Any]:
    size = sum(file.stat().st_size for file in files_below(path))
    return {"path": str(path.absolute()), "sha256": sha256_of(path), "bytes": size}


def _check_unchanged(path: Path, sha256: str) -> None:
    if not path.exists():
        raise InputError(
            f"{path} was decompiled, but is no longer there. Put it back, or decompile it where it is now."
        )
    if sha256_of(path) != sha256:
        raise InputError(f"{path} has changed since it was decompiled. Decompile it again.")
