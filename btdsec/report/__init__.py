"""report.json, and report.html, which shows the same to people in one file that needs no network."""

from __future__ import annotations

import json
import math
import platform
from collections.abc import Sequence
from dataclasses import dataclass
from importlib import metadata
from pathlib import Path
from typing import Any

import jinja2
from markupsafe import Markup

import btdsec
from btdsec.report.diagram import lay_out
from btdsec.run_folder import REPORT, SCHEMA_VERSION

__all__ = ["SCHEMA_VERSION", "Section", "fragment", "stamped", "write_json", "write_report"]

_LIBRARIES = ("capstone", "numpy", "onnx", "onnxruntime", "sympy", "unicorn")


@dataclass(frozen=True)
class Section:
    title: str
    html: Markup  # a plain str would be shown as text


def stamped(report: dict[str, Any]) -> dict[str, Any]:
    """With the versions of the schema and of the software."""
    versions = {"btdsec": btdsec.__version__, "python": platform.python_version()}
    versions |= {name: metadata.version(name) for name in _LIBRARIES}
    return {"schema_version": SCHEMA_VERSION, **report, "versions": report.get("versions", {}) | versions}


def write_report(
    folder: Path,
    report: dict[str, Any],
    *,
    headline: str | None = None,
    tone: str | None = None,
    sections: Sequence[Section] = (),
) -> None:
    """The page has the headline, then `sections`, then whichever parts of a decompilation the report holds."""
    report = _strict(stamped(report))
    passed = report.get("verification", {}).get("passed")
    tone = tone or {True: "good", False: "bad", None: "neutral"}[passed]
    page = fragment(
        __name__,
        "report.html.j2",
        report=report,
        headline=headline or report.get("verdict", ""),
        tone=tone,
        sections=sections,
        name=Path(report.get("target", {}).get("path") or "").name,
        diagram=lay_out(report["model"]) if "model" in report else None,
    )
    (folder / "report.html").write_text(page, encoding="utf-8", errors="replace")
    write_json(folder, report)


def fragment(package: str, template: str, **values: Any) -> Markup:
    """One of a package's templates, filled in. Every value is escaped."""
    pages = jinja2.Environment(loader=jinja2.PackageLoader(package), autoescape=True, trim_blocks=True)
    pages.filters["figure"] = lambda value: "" if value is None else f"{value:.1e}" if value else "0"
    return Markup(pages.get_template(template).render(**values))


def write_json(folder: Path, report: dict[str, Any]) -> None:
    (folder / REPORT).write_text(json.dumps(_strict(report), indent=1, allow_nan=False) + "\n")


def _strict(value: Any) -> Any:
    """JSON has no NaN or infinity, so they become null."""
    if isinstance(value, dict):
        return {key: _strict(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_strict(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value
