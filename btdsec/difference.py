"""Is the shipped network the one that was approved? Each side is a binary, a run folder or a model file."""

from __future__ import annotations

import dataclasses
import json
import math
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from btdsec.binary import sha256_of
from btdsec.comparison import Comparison, compare
from btdsec.graph.ir import Graph
from btdsec.pipeline import decompile
from btdsec.recovered import load
from btdsec.run_folder import Location, staged
from btdsec.tracer.errors import InputError

REPORT, WITNESS = "diff.json", "disagreement.npz"
_SHOWN = 40
Hints = dict[str, Any]


@dataclass(frozen=True)
class Side:
    path: Path
    graph: Graph
    caveats: tuple[str, ...] = ()


@dataclass(frozen=True)
class Difference:
    sides: tuple[Side, Side]
    comparison: Comparison

    @property
    def same(self) -> bool:
        return self.comparison.same

    @property
    def verdict(self) -> str:
        found = self.comparison
        if not self.same:
            count = len({(change.first, change.second) for change in found.changes})
            return f"Different: {count} layer{'s differ' if count > 1 else ' differs'}."
        agreed = f"all layers match, {found.layers} of them with weights"
        if not any(found.rounded):
            return f"The same network: {agreed}, to within float32 rounding."
        narrow = " and ".join(name for name, rounded in zip("AB", found.rounded, strict=True) if rounded)
        return (
            f"The same network but for rounding in {narrow}: {agreed}, each to within half a step of its grid. "
            "Whether the ranges of the activations suit your data was not checked."
        )

    def __str__(self) -> str:
        changes = self.comparison.changes
        lines = [self.verdict, *(f"  {change}" for change in changes[:_SHOWN])]
        lines += [f"  and {len(changes) - _SHOWN} more, which output_dir gets"] * (len(changes) > _SHOWN)
        lines += [f"{name}: {caveat}" for name, side in zip("AB", self.sides, strict=True) for caveat in side.caveats]
        return "\n".join([*lines, *self._on_samples()])

    def _on_samples(self) -> list[str]:
        found, witness = self.comparison, self.comparison.witness
        if witness is not None:
            cause = ", rounding included" if any(found.rounded) else ""
            return [
                f"On one random input the outputs differ by {witness.distance:.3g}{cause}. "
                f"That is {witness.share:.2g} times what such inputs move them by."
            ]
        if not found.sampled:
            return ["Their inputs or outputs differ in size or type, so no input was tried on both."]
        return [] if self.same else ["No random input showed it. That is so of a trigger, and of a respelling."]

    def save(self, folder: Location, overwrite: bool = False) -> None:
        witness = self.comparison.witness
        report = {
            "same": self.same,
            "verdict": self.verdict,
            "sides": [{"path": str(s.path), "sha256": sha256_of(s.path), "caveats": s.caveats} for s in self.sides],
            "changes": [dataclasses.asdict(change, dict_factory=_finite) for change in self.comparison.changes],
        }
        with staged(folder, overwrite) as stage:
            (stage / REPORT).write_text(json.dumps(report, indent=2) + "\n")
            if witness is not None and not self.same:
                names = ["inputs", *(f"inputs{number}" for number in range(2, len(witness.inputs) + 1))]
                arrays: dict[str, Any] = dict(zip(names, witness.inputs, strict=True))
                np.savez(stage / WITNESS, **arrays, outputs_a=witness.outputs[0], outputs_b=witness.outputs[1])


def diff(first: Location, second: Location, *, target: Hints | None = None, against: Hints | None = None) -> Difference:
    """`target` and `against` hold the keywords that `decompile` needs for the first and for the second, if any."""
    paths = [Path(path).expanduser().absolute() for path in (first, second)]
    for path in paths:
        if not path.exists():
            raise InputError(f"{path} does not exist. Give a binary, a run folder or an ONNX file.")
    sides = _side(paths[0], target or {}), _side(paths[1], against or {})
    return Difference(sides, compare(sides[0].graph, sides[1].graph))


def _side(path: Path, target: Hints) -> Side:
    with load(path) if path.is_dir() else decompile(path, **target) as recovered:
        caveats, target = recovered.report["verification"].get("caveats", ()), recovered.report["target"]
        unsaid = None if "member" in target else target.get("reference")  # a model file alone is in no product
        return Side(path, recovered.graph, tuple(caveat for caveat in caveats if caveat != unsaid))


def _finite(fields: list[tuple[str, Any]]) -> dict[str, Any]:
    """JSON has no infinity."""
    return {key: None if isinstance(value, float) and not math.isfinite(value) else value for key, value in fields}
