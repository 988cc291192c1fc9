"""The report of a patch: that of the patched binary, and what sets it apart from the original."""

from __future__ import annotations

from pathlib import Path
from typing import Any

import numpy as np
from markupsafe import Markup

from btdsec.binary import sha256_of
from btdsec.patching import signatures
from btdsec.patching.copies import Copies
from btdsec.patching.edits import listing
from btdsec.patching.patcher import Patched, Patcher
from btdsec.report import Section, fragment
from btdsec.tracer.reader import Member, map_file

FOLDER = "patched"


def report_of(patcher: Patcher, patched: Patched, stage: Path, folder: Path) -> dict[str, Any]:
    """Also writes the patched binary's model. Its paths are those that the files will have in `folder`."""
    patched.recovered.write_model(stage)
    tensors: list[dict[str, Any]] = [
        {
            "name": patcher.keys[tensor],
            "changed": int((value != tensor.value).sum()),
            "elements": value.size,
            "rounding": patched.rounding.get(patcher.keys[tensor], 0.0),
            "stored": [place.record() for place in patcher.storage.places[tensor]],
        }
        for tensor, value in patched.changes.items()
    ]
    files = [_file(path, stage / FOLDER / path.name) for path in Copies(patcher.recovered.binary).originals]
    error = max(difference.absolute for difference in patched.differences if difference.input == "ordinary")
    caveats = _caveats(patcher, patched)
    summary = (
        f"Patched: {sum(row['changed'] for row in tensors):,} weights of {len(tensors)} tensor(s) were written, in "
        f"{sum(file['changed_bytes'] for file in files):,} bytes. On ordinary inputs, {FOLDER}/{files[0]['name']} "
        f"agrees with the edited model to {error:.1e}."
    )
    facts = {"summary": " ".join([summary, *caveats]), "caveats": caveats, "max_abs_error": error}
    facts |= {"original": patcher.recovered.report["target"], "files": files, "tensors": tensors}
    report = _moved(patched.recovered.report, str(stage), str(folder))
    return {**report, "verdict": facts["summary"], "patch": facts}


def section_of(report: dict[str, Any]) -> Section:
    html: Markup = fragment(__package__, "patch.html.j2", patch=report["patch"])
    return Section("The patch", html)


def _file(original: Path, copy: Path) -> dict[str, Any]:
    before, after = sha256_of(original), sha256_of(copy)
    changed = 0 if before == after else int(np.count_nonzero(map_file(original) != map_file(copy)))
    return {"name": copy.name, "original_sha256": before, "sha256": after, "changed_bytes": changed}


def _caveats(patcher: Patcher, patched: Patched) -> list[str]:
    files: dict[Path, None] = {}
    for file in (place.file for tensor in patched.changes for place in patcher.storage.places[tensor]):
        files[file] = None
        while isinstance(file, Member):
            files[file := file.container] = None
    caveats = [sentence for file in files for sentence in signatures.broken_by_changing(file)]
    coarse = [
        patcher.keys[tensor]
        for tensor, value in patched.changes.items()
        if patched.rounding.get(patcher.keys[tensor], 0) > 1e-5 * np.abs(value).max()
    ]
    if coarse:
        caveats.append(f"{listing(coarse)} had to be rounded to the stored type, and was verified as rounded.")
    if patched.unlike:
        caveats.append(f"The outputs agree, but decompiling again gives another {listing(patched.unlike)}.")
    return caveats


def _moved(value: Any, old: str, new: str) -> Any:
    if isinstance(value, dict):
        return {key: _moved(item, old, new) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_moved(item, old, new) for item in value]
    return new + value.removeprefix(old) if isinstance(value, str) and value.startswith(old) else value
