"""Edited weights, written back into a copy of the binary that they came from."""

from __future__ import annotations

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from btdsec.graph.pytorch import lower
from btdsec.patching import edits, record
from btdsec.patching.patcher import Patcher
from btdsec.pipeline import decompile
from btdsec.recovered import Recovered
from btdsec.report import stamped, write_report
from btdsec.run_folder import Location, check_free, staged
from btdsec.tracer.errors import InputError, UnsupportedError


def patch(
    recovered: Recovered, weights: Location | edits.Weights, *, output_dir: Location, overwrite: bool = False
) -> dict[str, Any]:
    """Write patched/, and the model in it, if the patched binary computes the edited network. Returns the report.

    `weights` is an edited model.safetensors, or its arrays.
    """
    folder = Path(output_dir).expanduser().absolute()
    check_apart(recovered, folder, overwrite)
    original = lower(recovered.graph).weights
    edited = weights if isinstance(weights, Mapping) else edits.read_weights(Path(weights).expanduser())
    edited = edits.checked(edited, original)
    with with_places(recovered) as fresh, staged(folder, overwrite) as stage:
        patcher = Patcher(fresh)
        edited = edited if fresh is recovered else edits.renamed(edited, original, patcher.weights)
        report = stamped(record.report_of(patcher, patcher.write(edited, stage / record.FOLDER), stage, folder))
        write_report(stage, report, sections=[record.section_of(report)])
    return report


def check_apart(recovered: Recovered, folder: Path, overwrite: bool) -> None:
    """Raise if `folder` is taken, or if writing it would replace the original."""
    check_free(folder, overwrite)
    if Path(recovered.report["target"]["path"]).resolve().is_relative_to((folder / record.FOLDER).resolve()):
        raise InputError(
            f"The binary lies in {folder / record.FOLDER}, and is never replaced. Choose another output_dir."
        )


def with_places(recovered: Recovered) -> Recovered:
    """A network that knows where its weights are stored. One from a run folder is decompiled again for that."""
    recovered.binary.check_unchanged()
    if "reference" in recovered.report["target"]:
        raise UnsupportedError("Weights are not written back into a TFLite or ONNX model. Convert the edited one anew.")
    if recovered.storage is not None:
        return recovered
    return decompile(recovered.report["target"]["path"], **recovered.report["target"]["settings"])
