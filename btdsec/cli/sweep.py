"""`--multirun`: Hydra launches the jobs. Here they get their folders, one decompilation and one summary."""

from __future__ import annotations

import argparse
import itertools
import os
import sys
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from unittest.mock import patch

import hydra
from hydra.core.hydra_config import HydraConfig
from hydra.core.override_parser.overrides_parser import OverridesParser
from omegaconf import DictConfig

from btdsec.assessment.options import Options
from btdsec.assessment.severity import fails
from btdsec.cli import dispatch, launchers
from btdsec.cli.console import say, show_log
from btdsec.run_folder import REPORT, check_free, read_report
from btdsec.tasks.keys import quoted
from btdsec.tasks.settings import CONFIG_MODULE, Settings, checked, compose, plain_errors
from btdsec.tracer.errors import InputError, LimitError

MAX_JOBS = 10_000
STARTED = "multirun.yaml"  # Hydra writes it before the first job
SHARED = "decompiled"


def run(overrides: Sequence[str]) -> int:
    """Returns the exit status."""
    jobs = _expand(overrides)
    settings = [compose(job) for job in jobs]
    folder = settings[0].folder()
    _check(settings, folder)
    words = [*launchers.defaults(overrides), *overrides, f"hydra.sweep.dir={quoted(str(folder))}"]
    launch = hydra.main(f"pkg://{CONFIG_MODULE}", "config", version_base="1.3")(_job)
    with (
        # hydra.main reads sys.argv, and without the variable it prints a job's traceback and exits.
        patch.object(sys, "argv", ["btdsec", "--multirun", *words]),
        patch.dict(os.environ, HYDRA_FULL_ERROR="1"),
        # From Python 3.14, argparse rejects one of Hydra's help texts, which is no str. Nobody sees those here.
        patch.object(argparse.ArgumentParser, "_check_help", create=True),
        launchers.contained(jobs[0]),
    ):
        try:
            with plain_errors():
                launch()
        finally:
            _sum_up(folder, jobs)
    gated = [(read_report(folder / str(number)), job.fail_on) for number, job in enumerate(settings) if job.fail_on]
    return dispatch.FINDINGS if any(fails(report, least) for report, least in gated) else 0


def _job(config: DictConfig) -> None:
    job = HydraConfig.get()
    folder = Path(job.runtime.output_dir)
    overrides = [*job.overrides.task, *(word for word in job.overrides.hydra if word.startswith("hydra.searchpath="))]
    with show_log():  # this may be another process, or another machine
        dispatch.run(replace(checked(config, overrides), output_dir=str(folder)), shared=folder.parent / SHARED)


def _expand(overrides: Sequence[str]) -> list[tuple[str, ...]]:
    """Each job's overrides, in the order in which Hydra numbers the jobs."""
    with plain_errors():
        parsed = OverridesParser.create().parse_overrides(list(overrides))
        choices = [
            [
                f"{each.get_key_element()}={value}"
                for value in itertools.islice(each.sweep_string_iterator(), MAX_JOBS + 1)
            ]
            if each.is_sweep_override()
            else [word]
            for word, each in zip(overrides, parsed, strict=True)
        ]
    jobs = list(itertools.islice(itertools.product(*choices), MAX_JOBS + 1))
    if not 0 < len(jobs) <= MAX_JOBS:
        raise LimitError(f"A sweep has from 1 to {MAX_JOBS} jobs. Change the values that this one sweeps over.")
    return jobs


def _check(jobs: list[Settings], folder: Path) -> None:
    """A mistake in the last job's settings should not wait until the others have run."""
    for job in jobs:
        if job.task in dispatch.PRINTING:
            raise InputError(f"{job.task} writes nothing that a sweep could sum up. Run it on each file.")
        if job.task == "attack":
            from btdsec.tasks.attack import planned

            planned(job)
        elif job.task == "assess":
            Options.of(job)
    check_free(folder, jobs[0].overwrite)
    if (folder / STARTED).exists() and not jobs[0].overwrite:
        raise InputError(f"{folder} already holds a sweep. Choose another output_dir, or set overwrite=true.")


def _sum_up(folder: Path, jobs: list[tuple[str, ...]]) -> None:
    from btdsec.attacks.report.sweep import write_summary

    if not (folder / STARTED).exists():
        return
    started = (folder / STARTED).stat().st_mtime
    swept = [index for index, words in enumerate(zip(*jobs, strict=True)) if len(set(words)) > 1]
    results = []
    for number, job in enumerate(jobs):
        report = folder / str(number) / REPORT
        finished = report.exists() and report.stat().st_mtime >= started  # an overwritten sweep's report is older
        values = {key.lstrip("+"): value.strip("'") for key, _, value in (job[i].partition("=") for i in swept)}
        results.append((values, read_report(report.parent) if finished else None))
    say(f"{write_summary(folder, results)}\nSummary: {folder / 'summary.html'}")
