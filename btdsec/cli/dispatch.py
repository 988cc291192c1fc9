"""What each task word does."""

from __future__ import annotations

from pathlib import Path

import btdsec
from btdsec.cli.console import say
from btdsec.run_folder import check_free, read_report
from btdsec.tasks.settings import Settings
from btdsec.tasks.targets import recover, target_path, with_demo
from btdsec.tracer.errors import InputError, UnsupportedError

PRINTING = ("inspect", "explain")  # these write nothing
FINDINGS = 3  # the exit status when a finding reaches fail_on, or when two networks differ


def run(settings: Settings, shared: Path | None = None) -> int:
    """Returns the exit status. `shared` is where the jobs of a sweep keep the targets that they have decompiled."""
    if settings.fail_on is not None and settings.task != "assess":
        raise InputError(f"{settings.task} rates no findings, so fail_on would never fail. Use btdsec assess.")
    if settings.task in PRINTING:
        path, hints, kernel = target_path(with_demo(settings)), settings.target.hints, settings.kernel
        say(
            btdsec.inspect(path, **hints)
            if kernel is None
            else btdsec.explain(path, kernel, lines=settings.lines, **hints)
        )
        return 0
    folder = settings.folder()
    check_free(folder, settings.overwrite)
    if settings.task == "diff":
        return _diff(settings, folder)
    if settings.task == "assess":
        return _assess(settings, folder)
    if settings.task in ("decompile", "recompile"):
        verdict = (_decompile if settings.task == "decompile" else _recompile)(with_demo(settings), folder)
    elif settings.task in ("patch", "harden"):
        verdict = (_patch if settings.task == "patch" else _harden)(settings, folder)
    elif settings.task == "export" and "assessment" in read_report(settings.run or ""):
        from btdsec.assessment.export import export

        verdict = export(settings, folder)
    else:
        from btdsec.tasks import attack, publish  # torch and ART

        if settings.task == "attack":
            verdict = attack.attack(settings, folder, shared)
        else:
            verdict = (attack.replay if settings.task == "replay" else publish.export)(settings, folder)
    say(f"{verdict}\nReport: {folder / 'report.html'}")
    return 0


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


def _diff(settings: Settings, folder: Path) -> int:
    first, second = settings.target, settings.second_target
    found = btdsec.diff(first.path or "", second.path or "", target=first.hints, against=second.hints)
    say(found)
    if settings.output_dir or (found.comparison.witness and not found.same):
        found.save(folder, settings.overwrite)
        say(f"Details: {folder}")
    return 0 if found.same else FINDINGS


def _decompile(settings: Settings, folder: Path) -> str:
    path, hints = target_path(settings), settings.target.hints
    with btdsec.decompile(path, **hints, output_dir=folder, overwrite=settings.overwrite) as recovered:
        return str(recovered.report["verdict"])


def _patch(settings: Settings, folder: Path) -> str:
    if folder.resolve() == Path(settings.run or "").expanduser().resolve():
        raise InputError("output_dir is the run being patched, whose weights would be lost. Choose another.")
    with btdsec.load(settings.run or "") as recovered:
        report = btdsec.patch(recovered, settings.patch.weights or "", output_dir=folder, overwrite=settings.overwrite)
    return str(report["verdict"])


def _harden(settings: Settings, folder: Path) -> str:
    from btdsec.hardening.task import harden

    report = harden(settings, folder)
    lines = [f"  {each['status']:<12}  {each['title']}" for each in report["harden"]["findings"]]
    return "\n".join([report["verdict"], *lines, f"Binary: {report['target']['path']}"])


def _recompile(settings: Settings, folder: Path) -> str:
    from btdsec.compiling import linker_for

    linker_for(settings.recompile.cpu)  # refuses an unknown CPU or a missing compiler before the long work
    with recover(settings, folder) as recovered:
        report = btdsec.recompile(
            recovered, cpu=settings.recompile.cpu, output_dir=folder, overwrite=settings.overwrite
        )
    return str(report["recompile"]["summary"])
