"""The tasks `attack` and `replay`, where the decompiler and the attacks meet."""

from __future__ import annotations

import hashlib
import logging
import shlex
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict
from importlib import metadata
from pathlib import Path
from typing import Any

from filelock import FileLock

import btdsec
from btdsec.attacks import replay as replaying
from btdsec.attacks.assessment import Assessment, Result, parse_attack
from btdsec.attacks.data.dataset import data_path
from btdsec.attacks.data.preprocessing import image_layout
from btdsec.attacks.examples import Examples
from btdsec.attacks.report.files import write_files
from btdsec.attacks.victim import classes_of, count_classes
from btdsec.cli.publish import damaged, publish
from btdsec.cli.settings import Settings
from btdsec.cli.tasks import recover, target_path, with_demo
from btdsec.run_folder import read_report, staged
from btdsec.tracer.errors import InputError

log = logging.getLogger(__name__)
LIBRARIES = ("adversarial-robustness-toolbox", "hydra-core", "pillow", "torch")
CROPS = (
    "The images are overlapping crops of twelve photographs. They are not independent, so the intervals are too narrow."
)


def planned(settings: Settings) -> None:
    """Raise for whatever is wrong with the settings alone."""
    if parse_attack(settings.attack).needs_data and (settings.data.path or not settings.demo):
        data_path(settings.data)


def attack(settings: Settings, folder: Path, shared: Path | None = None) -> str:
    planned(settings)
    given, settings = settings, with_demo(settings)
    classes = _first_look(settings)
    options = {key: getattr(settings, key) for key in ("seed", "device", "judge", "surrogate")}
    assessment = Assessment(settings.attack, settings.data, classes, **options)
    if given.demo == "resnet18" and given.data.path is None and assessment.listing:
        assessment.notes.warn(CROPS)
    with _recovered(settings, shared) as (recovered, seconds):
        log.info("%s", recovered.report["verdict"])
        classes_of(list(recovered.output_shapes))  # a file may not tell the shapes that its code does
        result = assessment.run(recovered.logits, recovered.binary, recovered.input_shape, seconds)
        with staged(folder, settings.overwrite) as stage:
            if shared is None:
                recovered.write_model(stage)
            return _write(stage, recovered.report, result, given)


def replay(settings: Settings, folder: Path) -> str:
    source = Path(settings.run or "").expanduser()
    if folder.resolve() == source.resolve():
        raise InputError("output_dir is the run being replayed. Choose another.")
    earlier, examples = read_report(source), Examples.load(source)
    with btdsec.open_binary(target_path(with_demo(settings)), **settings.target.hints) as binary:
        classes = count_classes(binary, binary.input_shape, binary.input_dtype)
        with damaged(source):
            arguments = (binary, binary.input_shape, classes, settings.data, settings.seed)
            result = replaying.replay(earlier["attack"], examples, *arguments)
            result.summary["replayed_from"] = earlier["target"]["sha256"]
        with staged(folder, settings.overwrite) as stage:
            return _write(stage, {"target": binary.target}, result, settings)


def _first_look(settings: Settings) -> int:
    """The number of classes. Raises if the binary is no image classifier, or the settings do not fit it."""
    path = target_path(settings)
    with recover(settings).binary if path.is_dir() else btdsec.open_binary(path, **settings.target.hints) as binary:
        classes = count_classes(binary, binary.input_shape, binary.input_dtype)
        if len(binary.input_shape) > 2:  # a flat input gets its shape from decompiling
            image_layout(binary.input_shape, settings.data)
        return classes


@contextmanager
def _recovered(settings: Settings, shared: Path | None) -> Iterator[tuple[btdsec.Recovered, float | None]]:
    """With the seconds that decompiling took, if it happened for this run alone."""
    path, started = target_path(settings), time.perf_counter()
    if shared is None or path.is_dir():
        with recover(settings) as recovered:
            yield recovered, None if path.is_dir() else time.perf_counter() - started
        return
    with btdsec.open_binary(path, **settings.target.hints) as binary:
        folder = shared / hashlib.sha256(repr(binary.target).encode()).hexdigest()[:12]
    shared.mkdir(exist_ok=True)
    with FileLock(f"{folder}.lock"):  # the first job decompiles, and the others wait for it
        if not (folder / "model.onnx").exists():
            btdsec.decompile(path, **settings.target.hints, output_dir=folder, overwrite=True).close()
    with btdsec.load(folder) as recovered:
        yield recovered, None


def _write(stage: Path, report: dict[str, Any], result: Result, settings: Settings) -> str:
    write_files(stage, result)
    config = asdict(settings)
    words = [word.removeprefix("++") for word in config.pop("overrides")]
    words = [word for word in words if not word.startswith(("output_dir=", "overwrite="))]
    versions = report.get("versions", {}) | {name: metadata.version(name) for name in LIBRARIES}
    repeat = {"command": shlex.join(["btdsec", *words]), "config": config}
    publish(stage, report | {"attack": result.summary, "repeat": repeat, "versions": versions})
    return result.outcome.verdict.text
