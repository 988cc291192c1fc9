"""Class names, and which output of the network a label means."""

from __future__ import annotations

import difflib
import json
import re
import unicodedata
from collections import defaultdict
from pathlib import Path

from btdsec.attacks.data.spreadsheet import read_text
from btdsec.attacks.notes import Notes, some
from btdsec.tracer.errors import InputError

NUMBER = re.compile(r"(-?[0-9]{1,9})([.,]0*)?")  # a spreadsheet may write 3 as 3.0 or 3,0


class Classes:
    def __init__(self, count: int, names: list | dict | str | None = None) -> None:
        if isinstance(names, str):
            names = _read_names(Path(names).expanduser())
        elif isinstance(names, dict):
            names = _in_order(names, "data.class_names")
        if names is not None and len(names) != count:
            raise InputError(
                f"data.class_names has {len(names)} names, and the binary has {count} classes. "
                "Give one name for each, in the order of its outputs."
            )
        self.count = count
        self._adopt([str(name) for name in names or ()])

    def name(self, index: int) -> str:
        return self.names[index] if self.names else str(index)

    def index(self, label: object, where: str) -> int:
        """`label` is a name or a number."""
        text = str(label).strip()
        named = self._by_name.get(_plain(text), [])
        if len(named) > 1:
            raise InputError(f"{where}: {text!r} is the name of classes {named}. Give the number instead.")
        if named:
            return named[0]
        if number := NUMBER.fullmatch(text):
            if not 0 <= int(number[1]) < self.count:
                raise InputError(f"{where}: there is no class {text}. Number the classes from 0 to {self.count - 1}.")
            return int(number[1])
        close = difflib.get_close_matches(text, self.names, 1)
        advice = f"Did you mean {close[0]!r}?" if close else "Use class numbers, or list the names in data.class_names."
        raise InputError(f"{where}: no class is called {text!r}. {advice}")

    def indices(self, labels: list[str], where: str, notes: Notes) -> list[int]:
        """With no names given, a full set of names is taken in sorted order, as training code does with folders."""
        distinct = sorted(set(labels))
        if not self.names and len(distinct) == self.count and not any(map(NUMBER.fullmatch, distinct)):
            self._adopt(distinct)
            notes.assume("data.class_names", some(distinct), "the labels, in sorted order")
        found = {label: self.index(label, where) for label in distinct}
        return [found[label] for label in labels]

    def _adopt(self, names: list[str]) -> None:
        self.names = names
        self._by_name: dict[str, list[int]] = defaultdict(list)
        for index, name in enumerate(names):
            self._by_name[_plain(name)].append(index)


def _plain(name: str) -> str:
    return unicodedata.normalize("NFC", name).casefold().replace("_", " ")


def _read_names(path: Path) -> list:
    """One name to a line, a JSON list, or a JSON object from numbers to names or from names to numbers."""
    text = read_text(path, "data.class_names").strip()
    if not text.startswith(("[", "{")):
        return [line.strip() for line in text.splitlines() if line.strip()]
    try:
        names = json.loads(text)
    except (ValueError, RecursionError) as cause:
        raise InputError(f"{path} is not valid JSON ({cause}). Write one class name to a line.") from cause
    return names if isinstance(names, list) else _in_order(names, str(path))


def _in_order(names: dict, where: str) -> list:
    inner = [value for value in names.values() if isinstance(value, list | dict)]
    if "id2label" in names or len(inner) == len(names) == 1:  # a model's config.json, or {"classes": [...]}
        found = names["id2label"] if "id2label" in names else inner[0]
        return _in_order(found, where) if isinstance(found, dict) else found if isinstance(found, list) else []
    if all(type(value) is int for value in names.values()):
        names = {value: key for key, value in names.items()}
    # Keras gives each class a pair: its WordNet id, and its name.
    by_number = {str(key): value[-1] if value and isinstance(value, list) else value for key, value in names.items()}
    if by_number.keys() != set(map(str, range(len(names)))):
        raise InputError(f'{where} does not number its names from 0 without a gap. Write it like {{"0": "cat"}}.')
    return [by_number[str(index)] for index in range(len(names))]
