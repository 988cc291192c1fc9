"""The tasks `attack` and `replay`, where the decompiler and the attacks meet."""

from __future__ import annotations

import hashlib
import logging
import shlex
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict, replace
from importlib import metadata
from pathlib import Path
from typing import Any

from filelock import FileLock

import btdsec
from btdsec.attacks import catalogue
from btdsec.attacks import replay as replaying
from btdsec.attacks.data.dataset import data_path
from btdsec.attacks.engagement import Engagement
from btdsec.attacks.evasion.recipe import Recipe
from btdsec.attacks.examples import Examples
from btdsec.attacks.networks.base import Misfit, Network
from btdsec.attacks.notes import Unheard
from btdsec.attacks.outcome import Result
from btdsec.attacks.subject import Subject, Wishes
from btdsec.run_folder import read_report, staged
from btdsec.tasks.publish import damaged, publish
from btdsec.tasks.settings import Settings
from btdsec.tasks.targets import recover, target_path, with_demo
from btdsec.tracer.errors import BtdsecError, InputError

log = logging.getLogger(__name__)
LIBRARIES = ("adversarial-robustness-toolbox", "hydra-core", "pillow", "torch")
CROPS = (
    "The images are overlapping crops of twelve photographs. They are not independent, so the intervals are too narrow."
)


def planned(settings: Settings) -> None:
    """Raise for whatever is wrong with the settings alone."""
    _check_quickly(settings)
    catalogue.parse_attack(settings.attack)


def attack(settings: Settings, folder: Path, shared: Path | None = None) -> str:
    _check_quickly(settings)
    given, settings = settings, with_demo(settings)
    if not catalogue.needs_data(settings.attack) and given.data.path is None:
        settings = replace(settings, data=replace(settings.data, path=None))
    _check_attack(settings, first_look(settings))
    with _target(settings, folder, shared) as (target, seconds, failure):
        recovered = target if isinstance(target, btdsec.Recovered) else None
        keys = ("goal", "seed", "device", "judge", "surrogate")
        options = {key: getattr(settings, key) for key in keys}
        needs_classes = catalogue.needs_classes(settings.attack)
        engagement = Engagement(target, settings.data, settings.network, **options, needs_classes=needs_classes)
        if given.demo == "resnet18" and given.data.path is None and settings.data.path:
            engagement.notes.warn(CROPS)
        if failure:
            engagement.notes.warn(f"Decompiling failed. {failure}")
        result = engagement.run(settings.attack, decompile_seconds=seconds)
        with staged(folder, settings.overwrite) as stage:
            if recovered and shared is None:
                recovered.write_model(stage)
            return write_run(
                stage, recovered.report if recovered else {"target": engagement.binary.target}, result, given
            )


def replay(settings: Settings, folder: Path) -> str:
    source = Path(settings.run or "").expanduser()
    if folder.resolve() == source.resolve():
        raise InputError("output_dir is the run being replayed. Choose another.")
    earlier, examples = read_report(source), Examples.load(source)
    with btdsec.open_binary(target_path(with_demo(settings)), **settings.target.hints) as binary:
        with damaged(source):
            arguments = (binary, settings.data, settings.network, settings.seed)
            result = replaying.replay(earlier["attack"], examples, *arguments)
            result.summary["replayed_from"] = earlier["target"]["sha256"]
        with staged(folder, settings.overwrite) as stage:
            return write_run(stage, {"target": binary.target}, result, settings)


def first_look(settings: Settings) -> Network | None:
    """Raise if the data or the kind of network does not fit the binary, without decompiling it or importing torch.

    Returns the network, unless only its graph can tell what it is.
    """
    path, attack = target_path(settings), settings.attack
    recovered = recover(settings) if path.is_dir() else None
    with recovered.binary if recovered else btdsec.open_binary(path, **settings.target.hints) as binary:
        wishes = Wishes(settings.network, settings.goal, catalogue.needs_classes(attack), settings.judge is not None)
        try:
            subject = Subject(binary, recovered.graph if recovered else None, settings.data, wishes, Unheard())
            network = subject.network(settings.goal, Unheard())
        except Misfit as misfit:
            # A file may not tell the shapes that its code does, and a detector's scores may show only in its graph.
            if recovered or (len(binary.input_shape) > 2 and not misfit.graph_may_help):
                raise
            return None
    if catalogue.kind_of(attack) == "evasion":
        Recipe.parse(catalogue.own_keys(attack)).check_data(pictures=subject.base.features is None)
    if not (recovered or subject.proposal.sure or subject.proposal.kind == "classifier"):
        return None
    subject.labelled(network, Unheard())
    return network


def _check_quickly(settings: Settings) -> None:
    if catalogue.kind_of(settings.attack) == "evasion":
        Recipe.parse(catalogue.own_keys(settings.attack))
    if catalogue.needs_data(settings.attack) and (settings.data.path or not settings.demo):
        data_path(settings.data)
    if not settings.recover and not catalogue.only_queries(settings.attack):
        raise InputError("This attack needs the recovered network. Drop recover=false, or use attack=square.")


def _check_attack(settings: Settings, network: Network | None) -> None:
    """What only ART, torch or the model hub can check, still before decompiling."""
    from btdsec.attacks.models import choose_device
    from btdsec.attacks.pretrained import reference

    parsed, device = catalogue.parse_attack(settings.attack), choose_device(settings.device)
    if network is not None:
        parsed.check(network)
        name = parsed.reference_key and getattr(settings, parsed.reference_key)
        if name and network.kind == "classifier":
            reference(name, str(parsed.reference_key), network.classes, device)


@contextmanager
def _target(
    settings: Settings, folder: Path, shared: Path | None
) -> Iterator[tuple[btdsec.Recovered | btdsec.Binary, float | None, str | None]]:
    """With the seconds that decompiling took, if it happened for this run alone, and why it failed, if it did."""
    path, started, failure = target_path(settings), time.perf_counter(), None
    if settings.recover or path.is_dir():
        optional = catalogue.only_queries(settings.attack) and not path.is_dir()
        try:
            recovered = _recover(settings, None if optional else folder, shared)
        except BtdsecError as cause:
            if not optional:
                raise
            failure = str(cause).partition(" Give an output_dir")[0]
        else:
            log.info("%s", recovered.report["verdict"])
            with recovered:
                yield recovered, None if path.is_dir() or shared else time.perf_counter() - started, None
            return
    with btdsec.open_binary(path, **settings.target.hints) as binary:
        yield binary, None, failure


def _recover(settings: Settings, failure_dir: Path | None, shared: Path | None) -> btdsec.Recovered:
    path, hints = target_path(settings), settings.target.hints
    if path.is_dir():
        return recover(settings)
    if shared is None:
        return btdsec.decompile(path, **hints, failure_dir=failure_dir, overwrite=settings.overwrite)
    with btdsec.open_binary(path, **hints) as binary:
        folder = shared / hashlib.sha256(repr(binary.target).encode()).hexdigest()[:12]
    shared.mkdir(exist_ok=True)
    with FileLock(f"{folder}.lock"):  # the first job decompiles, and the others wait for it
        if not (folder / "model.onnx").exists():
            btdsec.decompile(path, **hints, output_dir=folder, overwrite=True).close()
    return btdsec.load(folder)


def write_run(stage: Path, report: dict[str, Any], result: Result, settings: Settings) -> str:
    from btdsec.attacks.report.files import write_files

    write_files(stage, result)
    config = asdict(settings)
    words = [word.removeprefix("++") for word in config.pop("overrides")]
    words = [word for word in words if not word.startswith(("output_dir=", "overwrite="))]
    versions = report.get("versions", {}) | {name: metadata.version(name) for name in LIBRARIES}
    repeat = {"command": shlex.join(["btdsec", *words]), "config": config}
    publish(stage, report | {"attack": result.summary, "repeat": repeat, "versions": versions})
    return str(result.summary["headline"])
