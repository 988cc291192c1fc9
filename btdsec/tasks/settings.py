"""Compose a run's settings with Hydra, and check them before any work starts."""

from __future__ import annotations

import time
import uuid
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import hydra
import yaml
from hydra.errors import HydraException, MissingConfigException, OverrideParseException
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from btdsec.attacks.data.settings import DataSettings
from btdsec.attacks.networks.settings import NetworkSettings
from btdsec.conf.schema import build, one_of, within
from btdsec.tasks.keys import TASKS
from btdsec.tracer.errors import InputError

CONFIG_MODULE = "btdsec.conf"


@dataclass(frozen=True)
class TargetSettings:
    path: str | None
    entry: str | int | None
    input_shape: list | None
    graph: str | None
    weights: str | None
    args: list | None
    setup: str | int | list | None = None
    call: list | None = None
    member: str | int | None = None

    def __post_init__(self) -> None:
        shape = self.input_shape
        if shape is not None and not (shape and all(type(side) is int and side > 0 for side in shape)):
            raise InputError(f"target.input_shape={shape} is not a shape. Write it like [1,3,224,224].")

    @property
    def hints(self) -> dict[str, Any]:
        """The keyword arguments of `btdsec.decompile` that the user gave."""
        hints = {
            "entry": self.entry,
            "input_shape": self.input_shape and tuple(self.input_shape),
            "graph": self.graph and Path(self.graph),
            "weights": self.weights and Path(self.weights),
            "args": None if self.args is None else tuple(map(str, self.args)),
            "setup": self.setup,
            "call": self.call,
            "member": self.member,
        }
        return {key: value for key, value in hints.items() if value is not None}


@dataclass(frozen=True)
class RecompileSettings:
    cpu: str


@dataclass(frozen=True)
class PatchSettings:
    weights: str | None = None


@dataclass(frozen=True)
class Settings:
    task: str
    seed: int
    output_dir: str | None
    overwrite: bool
    device: str
    target: TargetSettings
    run: str | None
    demo: str | None
    data: DataSettings
    judge: str | None
    surrogate: str | None
    recompile: RecompileSettings
    attack: dict = field(default_factory=dict)
    network: NetworkSettings = field(default_factory=NetworkSettings)
    goal: str | None = None
    recover: bool = True
    fail_on: str | None = None
    assess: dict = field(default_factory=dict)
    against: dict = field(default_factory=dict)
    patch: PatchSettings = field(default_factory=PatchSettings)
    harden: dict = field(default_factory=dict)
    kernel: int | None = None
    lines: int | None = None
    overrides: list = field(default_factory=list)  # what the settings were composed from, for the report

    def __post_init__(self) -> None:
        one_of(self.task, TASKS, "task")
        within(self.seed, "seed", 0, 2**32 - 1)
        one_of(self.device, ("auto", "cpu", "cuda"), "device")
        within(self.lines, "lines", 1)
        if (self.kernel is None) == (self.task == "explain"):
            raise InputError("explain, and no other task, takes a kernel's number. Write: btdsec explain FILE kernel=3")
        self.network.stated_kind(self.goal)
        form = f"btdsec {self.task} " + " ".join("DIR" if key == "run" else "FILE" for key in TASKS[self.task])
        if "run" in TASKS[self.task] and self.run is None:
            raise InputError(f"{self.task} needs the folder of an earlier run. Write: {form}")
        if "target.path" in TASKS[self.task] and self.target.path is None and self.demo is None:
            raise InputError(f"No file was given. Write: {form}")
        if (self.task == "patch") != (self.patch.weights is not None):
            raise InputError("patch, and no other task, takes weights. Write: btdsec patch DIR patch.weights=FILE")
        if (self.task == "diff") != (self.second_target.path is not None):
            raise InputError("diff, and no other task, takes a second network. Write: btdsec diff A B")

    @property
    def second_target(self) -> TargetSettings:
        return build(TargetSettings, dict.fromkeys(vars(self.target)) | self.against, "against.")

    def folder(self) -> Path:
        """`output_dir`, or else a new name each time."""
        fresh = f"outputs/{time.strftime('%Y-%m-%d_%H-%M-%S')}_{self.task}_{uuid.uuid4().hex[:4]}"
        return Path(self.output_dir or fresh).expanduser().absolute()


def compose(overrides: Sequence[str]) -> Settings:
    with plain_errors():
        return checked(_composed(overrides), overrides)


def checked(config: DictConfig, overrides: Sequence[str]) -> Settings:
    values = OmegaConf.to_container(config, resolve=True, throw_on_missing=True)
    try:
        return replace(build(Settings, values), overrides=list(overrides))
    except TypeError as cause:
        raise InputError(f"A key was deleted with ~ ({cause}). Set it to null instead.") from cause


def as_yaml(overrides: Sequence[str]) -> str:
    with plain_errors():
        return OmegaConf.to_yaml(_composed(overrides), resolve=True)


@contextmanager
def plain_errors() -> Iterator[None]:
    try:
        yield
    except MissingConfigException as cause:
        choices = f"Choose one of {', '.join(cause.options)}." if cause.options else "Check the name and --config-dir."
        extra = " Ray's launcher comes with the extra [ray]." if "launcher/ray" in str(cause.missing_cfg_file) else ""
        raise InputError(f"There is no config {cause.missing_cfg_file}. {choices}{extra}") from cause
    except OverrideParseException as cause:
        word = cause.override.lstrip("+")
        raise InputError(
            f"Cannot read {word}. Write a list as [1,2], and put other text in quotes: \"'...'\"."
        ) from cause
    except (HydraException, OmegaConfBaseException, yaml.YAMLError) as cause:
        reason = f"{cause}\n{cause.__cause__}" if cause.__cause__ else str(cause)
        if reason.startswith("Ambiguous value"):
            word = reason.splitlines()[0].partition("argument ")[2].replace("++", "", 1)
            reason = f"{word} has several values. Add --multirun to sweep over them, or write a list as [1,2]."
        raise InputError(f"The settings do not compose: {reason}") from cause


def _composed(overrides: Sequence[str]) -> DictConfig:
    with hydra.initialize_config_module(CONFIG_MODULE, version_base="1.3"):
        return hydra.compose("config", list(overrides))
