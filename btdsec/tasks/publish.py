"""An attack's report, and the task `export`, which writes it again for sharing."""

from __future__ import annotations

import os
import re
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from jinja2 import UndefinedError

from btdsec.attacks import examples
from btdsec.attacks.report import files, page
from btdsec.report import Section, write_report
from btdsec.run_folder import read_report, staged
from btdsec.tasks.settings import Settings
from btdsec.tracer.errors import InputError

TONES = {"vulnerable": "bad", "resisted": "good"}
# Only what is named here leaves, so a new kind of file cannot leak by default.
SHAREABLE = (examples.FILE, files.TABLE, files.PLOT)
PATH_KEYS = ("path", "file", "graph", "weights", "labels", "class_names", "output_dir", "run")
ABSOLUTE = re.compile(r"(?<![^\s'\"=])~?/(?:[^/\s]+/)+")  # the folders of a path inside a sentence


def publish(folder: Path, report: dict[str, Any]) -> None:
    """`folder` holds the examples already."""
    attack = report["attack"]
    sections = [Section(title, html) for title, html in page.sections(report, examples.Examples.load(folder))]
    tone = TONES.get(attack["verdict"], "neutral")
    write_report(folder, report | {"verdict": attack["headline"]}, tone=tone, sections=sections)


def export(settings: Settings, folder: Path) -> str:
    source = Path(settings.run or "").expanduser()
    if folder.resolve() == source.resolve():
        raise InputError("output_dir is the run being exported, whose weights would be lost. Choose another.")
    with damaged(source), staged(folder, settings.overwrite) as stage:
        report = without_paths(read_report(source))
        if "attack" not in report:
            write_report(stage, report)
        else:
            report["repeat"].pop("command", None)
            _copy_examples(source, stage)
            publish(stage, report)
    return "Exported, without weights and local paths. Any examples are still in it, and they show your images."


@contextmanager
def damaged(source: Path) -> Iterator[None]:
    try:
        yield
    except (AttributeError, LookupError, TypeError, ValueError, UndefinedError) as cause:
        raise InputError(f"The run in {source} is damaged ({cause!r}). Repeat the run that wrote it.") from cause


def _copy_examples(source: Path, stage: Path) -> None:
    (stage / files.PICTURES).mkdir()
    for path in [*(source / name for name in SHAREABLE), *(source / files.PICTURES).glob("*.png")]:
        if path.is_file() and path.resolve().is_relative_to(source.resolve()):
            shutil.copyfile(path, stage / path.relative_to(source))


def without_paths(value: Any, key: str = "") -> Any:
    """Each path becomes its last part."""
    if isinstance(value, dict):
        return {name: without_paths(item, name) for name, item in value.items()}
    if isinstance(value, list):
        return [without_paths(item) for item in value]
    if not isinstance(value, str):
        return value
    return Path(value).name if key in PATH_KEYS or os.path.isabs(value) else ABSOLUTE.sub("", value)
