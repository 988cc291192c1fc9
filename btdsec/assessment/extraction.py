"""The first step of an assessment: decompile the binary. A refusal is a result too."""

from __future__ import annotations

import logging
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any

import btdsec
from btdsec.tasks.settings import Settings
from btdsec.tasks.targets import recover, target_path
from btdsec.tracer.errors import LimitError, SpecialCaseError, StateError, UnsupportedError, VerificationError

if TYPE_CHECKING:
    from btdsec import Binary, Recovered

log = logging.getLogger(__name__)
DETAILS = "decompilation"  # the folder of the report that lists every kernel


@dataclass(frozen=True)
class Extraction:
    binary: Binary
    recovered: Recovered | None = None
    refusal: str | None = None
    special_cases: list[dict[str, str]] = field(default_factory=list)
    stateful: bool = False

    @property
    def report(self) -> dict[str, Any]:
        return self.recovered.report if self.recovered else {"target": self.binary.target}

    def record(self) -> dict[str, Any]:
        return {
            "recovered": self.recovered is not None,
            "seconds": sum(self.report["seconds"].values()) if self.recovered else None,
            "refusal": self.refusal,
            "special_cases": self.special_cases,
            "stateful": self.stateful,
        }


def extract(settings: Settings, stage: Path, folder: Path) -> Extraction:
    """Raises only if the binary cannot even be loaded. `stage` is where the run is written, on its way to `folder`."""
    path, hints = target_path(settings), settings.target.hints
    if not (settings.recover or path.is_dir()):
        return Extraction(btdsec.open_binary(path, **hints), None, "Extraction was switched off (recover=false).")
    try:
        recovered = recover(settings, stage / DETAILS)
    except (LimitError, UnsupportedError, VerificationError) as cause:
        if path.is_dir():
            raise
        binary, refusal = btdsec.open_binary(path, **hints), str(cause).replace(str(stage), str(folder))
        log.info("%s", refusal)
        cases = cause.cases if isinstance(cause, SpecialCaseError) else []
        return Extraction(binary, None, refusal, cases, isinstance(cause, StateError))
    reproduced = recovered.report["verification"].get("special_cases", [])  # an older run has no such key
    return Extraction(recovered.binary, recovered, special_cases=reproduced)
