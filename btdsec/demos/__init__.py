"""Targets for the experiments: built once with TVM, stripped and cached. Afterwards only the binary is read."""

from __future__ import annotations

import importlib
import logging
import os
import tempfile
from dataclasses import dataclass
from pathlib import Path

from filelock import FileLock

from btdsec.compiling import linker_for, native_cpu
from btdsec.conf.schema import one_of
from btdsec.tracer.errors import InputError

log = logging.getLogger(__name__)
NAMES = ("resnet18", "digits", "digits_int8")
REVISION = 1  # raise it when a builder changes, or caches will keep the old target


@dataclass(frozen=True)
class Demo:
    folder: Path

    @property
    def binary(self) -> Path:
        return self.folder / "model.so"

    @property
    def data(self) -> Path:
        return self.folder / "images.npz"

    @property
    def class_names(self) -> Path:
        return self.folder / "classes.txt"


def prepare(name: str) -> Demo:
    one_of(name, NAMES, "demo")
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "btdsec"
    cache.mkdir(parents=True, exist_ok=True)
    folder = cache / f"{name}-{native_cpu()}-{REVISION}"
    with FileLock(f"{folder}.lock"):  # the jobs of a sweep all arrive here at once
        if not folder.exists():
            _build(name, folder)
    return Demo(folder)


def _build(name: str, folder: Path) -> None:
    log.info("Building the demo target %s, once, in %s", name, folder)
    try:
        builder = importlib.import_module(f"{__name__}.{name}")
    except ModuleNotFoundError as cause:
        raise InputError(
            f'The demos need {cause.name}. Install btdsec with its extra: pip install ".[demo]".'
        ) from cause
    linker_for(native_cpu())
    with tempfile.TemporaryDirectory(dir=folder.parent) as scratch:
        demo = Demo(Path(scratch) / name)
        demo.folder.mkdir()
        builder.build(demo)
        demo.folder.rename(folder)
