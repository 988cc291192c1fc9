"""Rows of features in a CSV file."""

from __future__ import annotations

import re
from collections import Counter
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from btdsec.attacks.data.spreadsheet import LABEL_HEADINGS, Rows, readings
from btdsec.attacks.notes import Notes, some
from btdsec.tracer.errors import InputError

SUFFIXES = (".csv", ".tsv", ".txt")
ROW_NAMES = ("", "id", "index", "unnamed: 0", "time", "timestamp")
NUMBER = re.compile(r"[-+]?(\d+[.,]?\d*|[.,]\d+)([eE][-+]?\d+)?", re.ASCII)
THOUSANDS = re.compile(r"[-+]?[1-9]\d{0,2},\d{3}")


@dataclass(frozen=True)
class Table:
    values: np.ndarray  # [rows, features]
    names: list[str] | None
    labels: list[str] | None


def read_table(path: Path, width: int, notes: Notes) -> Table:
    """`width` is the number of values that the binary takes."""
    rows = max(readings(path, "data.path", "\t;, "), key=lambda rows: _likeness(rows, width))
    rows = [row for index, row in enumerate(rows) if index == 0 or not row[0].startswith("#")]
    first = next((index for index, row in enumerate(rows) if _is_data(row, rows)), None)
    if first is None:
        raise InputError(f"{path} holds no rows of numbers. Give one input to a row, with {width} values.")
    body, count = rows[first:], max(map(len, rows[first:]))
    above = [row for row in rows[:first] if sum(map(bool, row)) >= min(width, 2)]
    heading = [cell.lstrip("# ") for cell in above[-1]] if above else []
    if len(heading) < width:  # a title
        heading = []
    heading, *body = (row + [""] * (count - len(row)) for row in (heading, *body))
    body = [row for row in body if row != heading]
    columns = [column for column in range(count) if any(row[column] for row in body)]
    label = next((c for name in LABEL_HEADINGS for c in columns if heading[c].lower() == name), None)
    if label is not None and len(columns) == width and _is_numeric(body, label):  # a feature called y
        label = None
    features = _features(path, heading, body, [column for column in columns if column != label], width, notes)
    names = [heading[column] for column in features]
    values = np.array([_numbers(path, body, column, heading[column]) for column in features]).T
    return Table(values, names if all(names) else None, None if label is None else [row[label] for row in body])


def _likeness(rows: Rows, width: int) -> int:
    """How many of the wanted numbers a delimiter finds in a usual row."""
    numbers = Counter(sum(bool(NUMBER.fullmatch(cell)) for cell in row) for row in rows[-200:]).most_common(1)
    return min(numbers[0][0], width) if numbers else 0


def _is_data(row: list[str], rows: Rows) -> bool:
    """A heading has few numbers in it, unless it counts the columns off."""
    cells = [cell for cell in row if cell and cell.lower() not in LABEL_HEADINGS]
    counts_off = len(cells) > 2 and cells == [str(index) for index in range(len(cells))]
    numbers, usual = (sum(bool(NUMBER.fullmatch(cell)) for cell in each) for each in (row, rows[len(rows) // 2]))
    return 2 * numbers > max(usual, len(cells) // 2) and not counts_off


def _is_numeric(body: Rows, column: int) -> bool:
    return 2 * sum(bool(NUMBER.fullmatch(row[column])) for row in body) > len(body)


def _features(path: Path, heading: list[str], body: Rows, columns: list[int], width: int, notes: Notes) -> list[int]:
    kept = columns
    if len(kept) > width:
        kept = [column for column in kept if _is_numeric(body, column)]
    if len(kept) > width and any(heading):
        kept = [column for column in kept if heading[column].lower() not in ROW_NAMES]
    if len(kept) != width:
        advice = "Head the labels 'label', and remove other columns" if len(kept) > width else "Give all of them"
        raise InputError(f"{path} has {len(kept)} columns of features, and the binary takes {width}. {advice}.")
    if dropped := [heading[column] or f"column {column + 1}" for column in columns if column not in kept]:
        notes.warn(f"Left out as not features: {some(dropped)}.")
    return kept


def _numbers(path: Path, body: Rows, column: int, name: str) -> list[float]:
    cells, where = [row[column] for row in body], f"{path}, column {name or column + 1}"
    for index, cell in enumerate(cells):
        if not NUMBER.fullmatch(cell):
            raise InputError(f"{where}, row {index + 1} of the data: {cell!r} is no number. Write it like 1234.5.")
    commas = [cell for cell in cells if "," in cell]
    if commas and (all(map(THOUSANDS.fullmatch, commas)) or any("." in cell for cell in cells)):
        raise InputError(f"{where}: the comma in {commas[0]!r} may part thousands or decimals. Write it like 1234.5.")
    return [float(cell.replace(",", ".")) for cell in cells]
