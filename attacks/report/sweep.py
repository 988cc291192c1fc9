"""One table and one plot for all the jobs of a sweep."""

from __future__ import annotations

from pathlib import Path
from typing import Any

from btdsec.attacks.report.page import templates
from btdsec.attacks.report.plots import Point, success_plot
from btdsec.attacks.report.tables import write_csv

SweepJob = tuple[dict[str, str], dict[str, Any] | None]  # the swept values, and the report if the job finished


def write_summary(folder: Path, jobs: list[SweepJob]) -> str:
    """Returns the table as text."""
    rows = [{"job": number, **values, **_figures(report)} for number, (values, report) in enumerate(jobs)]
    headings = list(dict.fromkeys(heading for row in rows for heading in row))
    cells = [[row.get(heading, "") for heading in headings] for row in rows]
    plot = _plot(jobs)
    write_csv(folder / "summary.csv", headings, cells)
    (folder / "summary.png").write_bytes(plot)
    page = templates().get_template("sweep.html.j2").render(headings=headings, rows=rows, plot=plot)
    (folder / "summary.html").write_text(page, encoding="utf-8", errors="replace")
    lines = [[str(cell) for cell in line] for line in (headings, *cells)]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    return "\n".join("  ".join(map(str.ljust, line, widths)).rstrip() for line in lines)


def _figures(report: dict[str, Any] | None) -> dict[str, Any]:
    if report is None or "attack" not in report:
        return {"verdict": "failed" if report is None else "done"}
    attack = report["attack"]
    binary = attack["rates"]["binary"]
    shares = {
        "success_on_binary": binary["share"],
        "low": binary["low"],
        "high": binary["high"],
        "noise": attack["rates"].get("noise", {}).get("share"),
    }
    figures = {key: round(share, 4) for key, share in shares.items() if share is not None}
    counts = {"successes": binary["count"], "counted": binary["total"]}
    return {"verdict": attack["verdict"], **counts, **figures, "seconds": round(attack["seconds"], 1)}


def _plot(jobs: list[SweepJob]) -> bytes:
    """Across is eps if it was swept, or else the first swept key. Each mix of the other keys is one line."""
    keys = list(jobs[0][0])
    across = "attack.eps" if "attack.eps" in keys else next(iter(keys), "job")
    series: dict[str, list[Point]] = {}
    for values, report in jobs:
        if report is not None and "attack" in report:
            others = ", ".join(f"{key}={value}" for key, value in values.items() if key != across)
            point = values.get(across, "0"), report["attack"]["rates"]["binary"]
            series.setdefault(others or "the attack", []).append(point)
    return success_plot(series, across, [values.get(across, "0") for values, _ in jobs])
