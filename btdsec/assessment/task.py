"""The steps of an assessment, and the run folder that it leaves."""

from __future__ import annotations

import json
from dataclasses import asdict, dataclass, field, replace
from datetime import UTC, datetime
from functools import cache
from pathlib import Path

from btdsec.assessment import attack_runs, sarif
from btdsec.assessment.campaign import Campaign
from btdsec.assessment.clock import Clock
from btdsec.assessment.commands import decompile_command, short
from btdsec.assessment.effort import Costs, gradient_seconds
from btdsec.assessment.extraction import DETAILS, Extraction, extract
from btdsec.assessment.findings import Record, findings_of, summary_of, tally
from btdsec.assessment.options import Options, given_keys
from btdsec.assessment.page import page
from btdsec.assessment.series import Series
from btdsec.attacks.engagement import Engagement
from btdsec.report import stamped, write_json, write_report
from btdsec.run_folder import staged
from btdsec.tasks.attack import CROPS, first_look
from btdsec.tasks.settings import Settings
from btdsec.tasks.targets import with_demo
from btdsec.tracer.errors import BtdsecError

NO_DATA = "Changed inputs: no test data was given (data.path)."
STATEFUL = (
    "The binary's outputs depend on its earlier calls, so the attacks' figures may change with the order of inputs."
)


@dataclass(frozen=True)
class Attacked:
    network: Record | None = None  # its kind, and why
    plan: list[Series] = field(default_factory=list)
    gaps: list[str] = field(default_factory=list)  # what was left untested


def assess(given: Settings, folder: Path) -> Record:
    """Writes the run, and returns its report."""
    options, settings = Options.of(given), with_demo(given)
    clock, date = Clock(options.seconds), datetime.now(UTC).strftime("%Y-%m-%dT%H:%M:%SZ")
    if settings.data.path or settings.network.stated_kind(settings.goal):
        first_look(settings)
    with staged(folder, settings.overwrite) as stage, clock.shown():
        clock.doing("decompiling")
        extraction = extract(settings, stage, folder)
        with extraction.binary:
            if extraction.recovered:
                extraction.recovered.write_model(stage)
                (stage / DETAILS).mkdir()
                write_report(stage / DETAILS, extraction.report)
            clock.doing("choosing the attacks")
            attacked = _attack(settings, options, extraction, clock)
        clock.doing("writing the report")
        assessment = {"date": date, **_record(stage, settings, extraction, attacked)}
        assessment["warnings"] += [CROPS] * (given.demo == "resnet18" and not given.data.path)
        assessment["seconds"] = {"budget": options.seconds, "used": clock.used}
        report = extraction.report | {"assessment": assessment}
        assessment["findings"] = findings_of(report, decompile_command(report["target"]))
        assessment["summary"] = summary_of(assessment)
        report = stamped(report | {"verdict": tally(assessment["findings"]) + extraction.binary.disclaimer})
        write_documents(stage, report)
    return report


def write_documents(folder: Path, report: Record) -> None:
    """`folder` holds the attacks' runs already."""
    (folder / "report.html").write_text(page(folder, report), encoding="utf-8", errors="replace")
    (folder / sarif.FILE).write_text(json.dumps(sarif.sarif(report), indent=1) + "\n")
    write_json(folder, report)


def _attack(settings: Settings, options: Options, extraction: Extraction, clock: Clock) -> Attacked:
    recovered, keys = extraction.recovered, {key: getattr(settings, key) for key in ("goal", "seed", "device", "judge")}

    @cache
    def engagement(limit: int | None) -> Engagement:
        return Engagement(recovered or extraction.binary, replace(settings.data, limit=limit), settings.network, **keys)

    gaps = [] if settings.data.path else [NO_DATA]
    try:
        first = engagement(settings.data.limit)
        network = asdict(first.proposal)
        if not first.proposal.sure:  # no run could have a verdict
            return Attacked(network, [], [f"Any attack: {first.proposal.doubt}.", *gaps])
        pairs = ((name, settings.goal or goal) for name, goal in first.suitable() if goal or not settings.goal)
        plan = [Series.of(name, goal, options.sizes(first.pictures)) for name, goal in dict.fromkeys(pairs)]
        if plan:
            needs_gradients = any(series.rule != "query-evasion" for series in plan)
            gradient = gradient_seconds(recovered) if recovered and needs_gradients else 0.0
            costs = Costs(first.query_seconds, gradient, 10 if first.kind == "classifier" else 40)
            Campaign(engagement, costs, clock).run(plan, settings.data.limit, "data.limit" not in given_keys(settings))
    except BtdsecError as cause:  # the extraction is still worth its report
        return Attacked(gaps=[f"Any attack: none could run. {cause}"])
    return Attacked(network, plan, gaps + [gap for series in plan for gap in series.gaps()])


def _record(stage: Path, settings: Settings, extraction: Extraction, attacked: Attacked) -> Record:
    target, plan = extraction.report["target"], attacked.plan
    attacks = [attack_runs.written(stage, settings, target, series) for series in plan if series.shown]
    stored = extraction.report.get("model", {}).get("stored", [])
    verdicts = {attack["verdict"] for attack in attacks} - {"inconclusive"}
    unrecovered = [f"Attacks that need the model. {extraction.refusal}"] if extraction.refusal else []
    return {
        "files": [
            {"role": role, "path": short(file["path"]), "sha256": file["sha256"], "bytes": file["bytes"]}
            for role, file in {"binary": target, **target["companions"]}.items()
        ],
        "weights": [span | {"file": short(span["file"])} for span in stored],
        "data": settings.data.path,
        "network": attacked.network,
        "extraction": extraction.record(),
        "attacks": attacks,
        "measured": bool(extraction.recovered or extraction.special_cases or verdicts),
        "not_tested": [*unrecovered, *attacked.gaps],
        "assumed": attack_runs.assumptions_of(plan),
        "warnings": [*[STATEFUL] * extraction.stateful, *attack_runs.warnings_of(plan)],
    }
