"""An assessment for the client's hands: the same report, without weights and local paths."""

from __future__ import annotations

import os
import shlex
from dataclasses import replace
from pathlib import Path

from btdsec.assessment.attack_runs import FOLDER
from btdsec.assessment.extraction import DETAILS
from btdsec.assessment.task import write_documents
from btdsec.run_folder import REPORT, read_report, staged
from btdsec.tasks import publish
from btdsec.tasks.keys import PATHS
from btdsec.tasks.settings import Settings
from btdsec.tracer.errors import InputError


def export(settings: Settings, folder: Path) -> str:
    source = Path(settings.run or "").expanduser()
    if folder.resolve() == source.resolve():
        raise InputError("output_dir is the run being exported, whose weights would be lost. Choose another.")
    with publish.damaged(source), staged(folder, settings.overwrite) as stage:
        report = read_report(source)
        assessment = report["assessment"]
        for each in (*assessment["findings"], *assessment["attacks"]):
            each["command"] = _without_folders(each["command"])
        for span in (*assessment["weights"], *report.get("model", {}).get("stored", [])):
            span["file"] = os.path.basename(span["file"])
        runs = [f"{FOLDER}/{os.path.basename(attack['folder'])}" for attack in assessment["attacks"]]
        if runs != [attack["folder"] for attack in assessment["attacks"]]:
            raise ValueError("an attack's folder lies outside the run")
        for name in [*runs, *[DETAILS] * (source / DETAILS / REPORT).is_file()]:
            publish.export(replace(settings, run=str(source / name)), stage / name)
        write_documents(stage, publish.without_paths(report))
    return "Exported, without weights and local paths. The examples are still in it, and they show your inputs."


def _without_folders(command: str) -> str:
    program, task, file, *words = shlex.split(command)
    for index, (key, _, value) in enumerate(word.partition("=") for word in words):
        if key in PATHS or (key == "data.class_names" and not value.startswith("[")):
            words[index] = f"{key}={os.path.basename(value)}"
    return shlex.join([program, task, os.path.basename(file), *words])
