"""What each task word does."""

from __future__ import annotations

from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

import btdsec
from btdsec.cli.console import say
from btdsec.cli.settings import Settings
from btdsec.run_folder import check_free, read_report
from btdsec.tracer.errors import InputError, UnsupportedError

if TYPE_CHECKING:
    from btdsec import Recovered

FINDINGS = 3  # the exit status when a finding reaches fail_on


def run(settings: Settings, shared: Path | None = None) -> int:
    """Returns the exit status. `shared` is where the jobs of a sweep keep the targets that they have decompiled."""
    if settings.fail_on is not None and settings.task != "assess":
        raise InputError(f"{settings.task} rates no findings, so fail_on would never fail. Use btdsec assess.")
    if settings.task == "inspect":
        settings = with_demo(settings)
        say(btdsec.inspect(target_path(settings), **settings.target.hints))
        return 0
    folder = settings.folder()
    check_free(folder, settings.overwrite)
    if settings.task == "assess":
        return _assess(settings, folder)
    if settings.task in ("decompile", "recompile"):
        verdict = (_decompile if settings.task == "decompile" else _recompile)(with_demo(settings), folder)
    elif settings.task == "export" and "assessment" in read_report(settings.run or ""):
        from btdsec.assessment.export import export

        verdict = export(settings, folder)
    else:
        from btdsec.cli import assess, publish  # torch and ART

        if settings.task == "attack":
            verdict = assess.attack(settings, folder, shared)
        else:
            verdict = (assess.replay if settings.task == "replay" else publish.export)(settings, folder)
    say(f"{verdict}\nReport: {folder / 'report.html'}")
    return 0


def with_demo(settings: Settings) -> Settings:
    """Build the demo, if one is chosen, and let its files stand in for those that the user did not give."""
    if settings.demo is None:
        return settings
    from btdsec import demos

    demo, data = demos.prepare(settings.demo), settings.data
    return replace(
        settings,
        target=replace(settings.target, path=settings.target.path or str(demo.binary)),
        data=replace(data, path=data.path or str(demo.data), class_names=data.class_names or str(demo.class_names)),
    )


def target_path(settings: Settings) -> Path:
    return Path(settings.target.path or "").expanduser()


def recover(settings: Settings, failure_dir: Path | None = None) -> Recovered:
    """From a binary, or from the folder of an earlier run. `failure_dir` gets the report of a failed decompilation."""
    path, hints = target_path(settings), settings.target.hints
    if not path.is_dir():
        return btdsec.decompile(path, **hints, failure_dir=failure_dir, overwrite=settings.overwrite)
    if hints:
        key = next(iter(hints))
        raise InputError(
            f"{path} is decompiled already, so target.{key} would change nothing. Give the binary instead."
        )
    return btdsec.load(path)


def _assess(settings: Settings, folder: Path) -> int:
    from btdsec.assessment.findings import evasion_verdicts
    from btdsec.assessment.severity import fails
    from btdsec.assessment.task import assess

    report = assess(settings, folder)
    assessment = report["assessment"]
    lines = [f"  {each['id']}  {each['severity']:<8}  {each['title']}" for each in assessment["findings"]]
    lines += [f"Not tested: {text}" for text in assessment["not_tested"]]
    say("\n".join([report["verdict"], *lines, f"Report: {folder / 'report.html'}"]))
    if not assessment["measured"]:  # a CI job must not pass on this
        raise UnsupportedError("Nothing was assessed: the model was not recovered, and no attack reached a verdict.")
    if fails(report, settings.fail_on):
        return FINDINGS
    if settings.fail_on and assessment["data"] and evasion_verdicts(assessment) <= {"inconclusive"}:
        raise UnsupportedError("No attack on the data reached a verdict, so fail_on cannot pass. The report says why.")
    return 0


def _decompile(settings: Settings, folder: Path) -> str:
    path, hints = target_path(settings), settings.target.hints
    with btdsec.decompile(path, **hints, output_dir=folder, overwrite=settings.overwrite) as recovered:
        return str(recovered.report["verdict"])


def _recompile(settings: Settings, folder: Path) -> str:
    from btdsec.compiling import linker_for

    linker_for(settings.recompile.cpu)  # refuses an unknown CPU or a missing compiler before the long work
    with recover(settings, folder) as recovered:
        report = btdsec.recompile(
            recovered, cpu=settings.recompile.cpu, output_dir=folder, overwrite=settings.overwrite
        )
    return str(report["recompile"]["summary"])
