"""Labels in a CSV file, as a spreadsheet saves it."""

from __future__ import annotations

import codecs
import csv
import io
import unicodedata
from collections import defaultdict
from pathlib import Path, PurePosixPath

from btdsec.tracer.errors import InputError, LimitError

MAX_TEXT_BYTES = 256 * 2**20
LABEL_HEADINGS = ("label", "labels", "class", "class_id", "class_name", "category", "target", "y")
Rows = list[list[str]]


def read_text(path: Path, key: str) -> str:
    if not path.is_file():
        raise InputError(f"{key}: the file {path} does not exist. Check the path.")
    if path.stat().st_size > MAX_TEXT_BYTES:
        raise LimitError(f"{key}: {path} is over the limit of {MAX_TEXT_BYTES >> 20} MiB. Give a part of it.")
    raw = path.read_bytes()
    if raw.startswith((b"PK\3\4", b"\xd0\xcf\x11\xe0")):
        raise InputError(f"{key}: {path} is a workbook or an archive, not text. Save it as CSV.")
    if raw.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        return raw.decode("utf-16", "replace")
    try:
        return raw.decode("utf-8-sig")
    except UnicodeDecodeError:
        return raw.decode("cp1252", "replace")  # Excel's plain "CSV" on Windows


def read_rows(path: Path) -> Rows:
    """The rows that hold anything, without the columns that hold nothing."""
    text = read_text(path, "data.labels")
    if text.startswith("sep="):
        text = text[5:]
    try:
        rows = max((_split(text, delimiter) for delimiter in "\t;,"), key=lambda rows: min(map(len, rows), default=0))
    except csv.Error as cause:
        raise InputError(f"{path} is not a CSV file ({cause}). Save it again as CSV.") from cause
    if not rows:
        raise InputError(f"{path} is empty. Give each image's file name and label, one image to a row.")
    width = max(map(len, rows))
    rows = [row + [""] * (width - len(row)) for row in rows]
    used = [column for column in range(width) if any(row[column] for row in rows)]
    return [[row[column] for column in used] for row in rows]


def labels_by_file(path: Path, files: list[str]) -> dict[str, str]:
    """Empty if no column names any of `files`."""
    rows, index = read_rows(path), _FileIndex(files)
    heading = [cell.lower() for cell in rows[0]]
    columns = [column for column, name in enumerate(heading) if name not in LABEL_HEADINGS]
    named = max(columns, key=lambda column: len({file for row in rows for file in index[row[column]]}), default=None)
    if named is None or not any(index[row[named]] for row in rows):
        return {}
    column, labels = _label_column(path, rows, named), dict[str, str]()
    for row in rows:
        found = index[row[named]]
        if len(found) > 1:
            raise InputError(f"{path}: {row[named]} could be {found[0]} or {found[1]}. Write the whole path.")
        if found and row[column] and labels.setdefault(found[0], row[column]) != row[column]:
            raise InputError(f"{path} gives {found[0]} two different labels. Remove one of the rows.")
    return labels


def labels_in_order(path: Path, count: int) -> list[str]:
    rows = read_rows(path)
    column = _label_column(path, rows, None)
    labels = [row[column] for row in rows]
    if labels[0].lower() in LABEL_HEADINGS or (len(labels) == count + 1 and not labels[0][:1].isdigit()):
        labels = labels[1:]
    if len(labels) != count:
        raise InputError(f"{path} has {len(labels)} labels for {count} images. Give one row for each image.")
    return labels


def _split(text: str, delimiter: str) -> Rows:
    reader = csv.reader(io.StringIO(text, newline=""), delimiter=delimiter, skipinitialspace=True)
    return [[cell.strip() for cell in row] for row in reader if any(cell.strip() for cell in row)]


def _label_column(path: Path, rows: Rows, taken: int | None) -> int:
    others = [column for column in range(len(rows[0])) if column != taken]
    headed = [column for name in LABEL_HEADINGS for column in others if rows[0][column].lower() == name]
    if not headed and len(others) != 1:
        raise InputError(f"Cannot tell which column of {path} holds the labels. Give it the heading 'label'.")
    return (headed or others)[0]


class _FileIndex:
    """Finds files by path, name or stem, in any case, with either kind of slash."""

    def __init__(self, files: list[str]) -> None:
        self.exact = set(files)
        self.loose: dict[str, list[str]] = defaultdict(list)
        for file in files:
            path = self._plain(file)
            for key in {str(path), str(path.with_suffix("")), path.name, path.stem}:
                self.loose[key].append(file)

    def __getitem__(self, cell: str) -> list[str]:
        if cell in self.exact:
            return [cell]
        parts = self._plain(cell).parts  # the sheet may give folders above the one that holds the images
        tails = ("/".join(parts[start:]) for start in range(len(parts)))
        return next((self.loose[tail] for tail in tails if tail in self.loose), [])

    @staticmethod
    def _plain(name: str) -> PurePosixPath:
        return PurePosixPath(unicodedata.normalize("NFC", name).replace("\\", "/").casefold())
