"""What each task word does."""

from __future__ import annotations

from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

import btdsec
from btdsec.cli.console import say
from btdsec.cli.settings import Settings
from btdsec.run_folder import check_free
from btdsec.tracer.errors import InputError

if TYPE_CHECKING:
    from btdsec import Recovered


def run(settings: Settings, shared: Path | None = None) -> None:
    """`shared` is where the jobs of a sweep keep the targets that they have decompiled."""
    if settings.task == "inspect":
        settings = with_demo(settings)
        say(btdsec.inspect(target_path(settings), **settings.target.hints))
        return
    folder = settings.folder()
    check_free(folder, settings.overwrite)
    if settings.task in ("decompile", "recompile"):
        verdict = (_decompile if settings.task == "decompile" else _recompile)(with_demo(settings), folder)
    else:
        from btdsec.cli import assess, publish  # torch and ART

        if settings.task == "attack":
            verdict = assess.attack(settings, folder, shared)
        else:
            verdict = (assess.replay if settings.task == "replay" else publish.export)(settings, folder)
    say(f"{verdict}\nReport: {folder / 'report.html'}")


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


def recover(settings: Settings) -> Recovered:
    """From a binary, or from the folder of an earlier run."""
    path, hints = target_path(settings), settings.target.hints
    if not path.is_dir():
        return btdsec.decompile(path, **hints)
    if hints:
        key = next(iter(hints))
        raise InputError(
            f"{path} is decompiled already, so target.{key} would change nothing. Give the binary instead."
        )
    return btdsec.load(path)


def _decompile(settings: Settings, folder: Path) -> str:
    path, hints = target_path(settings), settings.target.hints
    with btdsec.decompile(path, **hints, output_dir=folder, overwrite=settings.overwrite) as recovered:
        return str(recovered.report["verdict"])


def _recompile(settings: Settings, folder: Path) -> str:
    from btdsec.compiling import linker_for

    linker_for(settings.recompile.cpu)  # refuses an unknown CPU or a missing compiler before the long work
    with recover(settings) as recovered:
        report = btdsec.recompile(
            recovered, cpu=settings.recompile.cpu, output_dir=folder, overwrite=settings.overwrite
        )
    return str(report["recompile"]["summary"])
