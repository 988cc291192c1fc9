"""The client's report.html. It is made from the run's folder alone, so that an export can make it again."""

from __future__ import annotations

import os
from pathlib import Path

import jinja2
from markupsafe import Markup

from btdsec.assessment import severity
from btdsec.assessment.catalogue import ATLAS_URL, ATLAS_VERSION
from btdsec.assessment.findings import Record
from btdsec.attacks.report.plots import eps_text
from btdsec.run_folder import read_report

EXAMPLES, IMAGES = 2, 16  # shown for an evasion, and for an inversion
BAR_WIDTH = 1000


def page(folder: Path, report: Record) -> str:
    assessment = report["assessment"]
    loader = jinja2.ChoiceLoader([jinja2.PackageLoader(__package__), jinja2.PackageLoader("btdsec.report")])
    pages = jinja2.Environment(loader=loader, autoescape=True, trim_blocks=True)
    pages.filters |= {
        "basename": os.path.basename,
        "budget": lambda eps: "patch" if eps is None else eps_text(eps),
        "grouped": "{:,}".format,
    }
    return pages.get_template("assessment.html.j2").render(
        report=report,
        assessment=assessment,
        name=os.path.basename(report["target"]["path"]),
        attacks={attack["folder"]: attack for attack in assessment["attacks"]},
        galleries={each["folder"]: _gallery(folder, each) for each in assessment["attacks"] if each["severity"]},
        weight_maps=_weight_maps(assessment),
        assumptions=_by_reason(assessment["assumed"]),
        rule=severity.RULE,
        atlas=ATLAS_URL,
        atlas_version=ATLAS_VERSION,
    )


def _gallery(folder: Path, attack: Record) -> Markup:
    from btdsec.attacks.examples import Examples
    from btdsec.attacks.report.page import evidence

    run, most = folder / attack["folder"], IMAGES if attack["rule"] == "inversion" else EXAMPLES
    return evidence(read_report(run)["attack"], Examples.load(run), most=most)


def _by_reason(assumed: list[Record]) -> dict[str, list[str]]:
    grouped: dict[str, list[str]] = {}
    for each in assumed:
        grouped.setdefault(each["reason"], []).append(f"{each['key']}={each['value']}")
    return grouped


def _weight_maps(assessment: Record) -> list[Record]:
    """For each file that holds weights: how many bytes, their extent, and bars that show them on the file's length."""
    maps = []
    for path in dict.fromkeys(span["file"] for span in assessment["weights"]):
        spans = [(s["offset"], s["offset"] + s["bytes"]) for s in assessment["weights"] if s["file"] == path]
        stop = max(end for _, end in spans)
        size = max([stop, 1, *(file["bytes"] for file in assessment["files"] if file["path"] == path)])
        bars = {(BAR_WIDTH * start // size, max(1, -(-BAR_WIDTH * (end - start) // size))) for start, end in spans}
        facts = {"start": min(spans)[0], "stop": stop, "stored": sum(end - start for start, end in spans)}
        maps.append({"name": os.path.basename(path), "bytes": size, "bars": sorted(bars), **facts})
    return maps
