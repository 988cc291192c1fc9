"""Commands that repeat a finding, written as a person would type them."""

from __future__ import annotations

import os
import re
import shlex
from collections.abc import Mapping
from dataclasses import asdict
from pathlib import Path
from typing import Any

from btdsec.attacks.report.plots import eps_text
from btdsec.tasks.keys import PATHS, quoted
from btdsec.tasks.settings import Settings

_FOR_ATTACKS = ("data", "network", "seed", "device", "judge", "recover")


def decompile_command(target: Mapping[str, Any]) -> str:
    """From a report's `target`, which keeps the keys even if an earlier run did the decompiling."""
    keys = {f"target.{name}": value for name, value in target["settings"].items()}
    words = [f"{key}={short(value) if key in PATHS else _as_typed(value)}" for key, value in keys.items()]
    return _joined(["decompile", short(target["path"]), *words])


def attack_command(
    settings: Settings, attack: str, goal: str | None, limit: int | None, keys: Mapping[str, Any]
) -> str:
    words = ["attack", short(settings.target.path or ""), f"attack={attack}", *[f"goal={goal}"] * bool(goal)]
    words += [f"attack.{key}={eps_text(value) if key == 'eps' else value}" for key, value in keys.items()]
    given = _given(settings, ("target", *_FOR_ATTACKS))
    if settings.demo:  # it stands in for the files that were not given
        given.append(f"demo={settings.demo}")
    return _joined([*words, *given, *[f"data.limit={limit or 'null'}"] * bool(settings.data.path)])


def short(path: str) -> str:
    """Relative to the current folder, if it lies in there."""
    inside = Path(path).is_relative_to(Path.cwd())
    text = os.path.relpath(path) if inside else path
    return f"./{text}" if text.startswith(("-", "~")) else text


def _given(settings: Settings, groups: tuple[str, ...]) -> list[str]:
    """The user's own keys in these groups, without the quoting that Hydra needed."""
    values, words = asdict(settings), []
    for word in settings.overrides:
        key, _, value = word.lstrip("+").partition("=")
        group, _, name = key.partition(".")
        if group in groups and key not in ("target.path", "data.limit"):
            if (key in PATHS or key == "data.class_names") and isinstance(values[group][name], str):
                value = short(values[group][name])
            words.append(f"{key}={value}")
    return words


def _as_typed(value: Any) -> str:
    if isinstance(value, list):
        return f"[{','.join(map(_as_typed, value))}]"
    return quoted(value) if isinstance(value, str) and not re.fullmatch(r"[@A-Za-z_][\w.]*", value) else str(value)


def _joined(words: list[str]) -> str:
    return shlex.join(["btdsec", *words])
