"""Each attack's run folder inside an assessment, and its record."""

from __future__ import annotations

from dataclasses import asdict, replace
from pathlib import Path

from btdsec.assessment.commands import attack_command
from btdsec.assessment.findings import Record
from btdsec.assessment.series import Attempt, Series
from btdsec.attacks.catalogue import attack_keys
from btdsec.tasks.publish import publish
from btdsec.tasks.settings import Settings

FOLDER = "attacks"


def written(stage: Path, settings: Settings, target: Record, series: Series) -> Record:
    """The record of all of a series' trials. The most telling one is written as an ordinary attack's run."""
    from btdsec.attacks.report.files import write_files

    assert series.shown
    trial, result = series.shown
    name = f"{FOLDER}/{series.name}" + (f"-{series.goal}" if series.goal else "")
    repeat = _repeat(settings, series, trial)
    (stage / name).mkdir(parents=True)
    write_files(stage / name, result)
    publish(stage / name, {"target": target, "attack": result.summary, "repeat": repeat})
    return {
        **{key: getattr(series, key) for key in ("name", "goal", "rule", "label")},
        **{key: result.summary[key] for key in ("verdict", "headline", "threat_model")},
        "folder": name,
        "severity": trial.severity,
        "eps": trial.eps,
        "command": repeat["command"],
        "points": [_point(each) for each in sorted(series.trials, key=lambda each: each.eps or 0)],
    }


def warnings_of(plan: list[Series]) -> list[str]:
    """Each of the runs' warnings once. One that only some attacks gave says which."""
    labels: dict[str, dict[str, None]] = {}
    for series in plan:
        for text in (text for trial in series.trials for text in trial.summary["warnings"]):
            labels.setdefault(text, {})[series.label.lower()] = None
    ran = sum(bool(series.trials) for series in plan)
    return [text if len(some) == ran else f"{text} (For {'; '.join(some)}.)" for text, some in labels.items()]


def assumptions_of(plan: list[Series]) -> list[Record]:
    """Each assumed value once, with the first reason that a run gave for it."""
    found: dict[tuple[str, str], Record] = {}
    for each in (each for series in plan for trial in series.trials for each in trial.summary["assumed"]):
        found.setdefault((each["key"], str(each["value"])), each)
    return list(found.values())


def _repeat(settings: Settings, series: Series, trial: Attempt) -> Record:
    keys, data = attack_keys(series.name, trial.keys), replace(settings.data, limit=trial.limit)
    config = asdict(replace(settings, task="attack", attack=dict(keys), goal=series.goal, data=data, fail_on=None))
    del config["overrides"]
    return {"command": attack_command(settings, series.name, series.goal, trial.limit, trial.keys), "config": config}


def _point(trial: Attempt) -> Record:
    rates = trial.summary["rates"]
    facts = {"eps": trial.eps, "verdict": trial.summary["verdict"], "severity": trial.severity}
    return facts | {"binary": rates["binary"], "noise": rates.get("noise")}
