"""From a run's settings to the binary, or the recovered network, that it works on."""

from __future__ import annotations

from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

import btdsec
from btdsec.tasks.settings import Settings
from btdsec.tracer.errors import InputError

if TYPE_CHECKING:
    from btdsec import Recovered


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
