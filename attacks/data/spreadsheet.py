"""Labels in a CSV file, as a spreadsheet saves it."""

from __future__ import annotations

import codecs
import csv
import io
import unicodedata
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path, PurePosixPath

from btdsec.attacks.data.folders import File
from btdsec.tracer.errors import InputError, LimitError

MAX_TEXT_BYTES = 256 * 2**20
LABEL_HEADINGS = ("label", "labels", "class", "class_id", "class_name", "category", "target", "y")
Rows = list[list[str]]


def read_text(path: File, key: str) -> str:
    if not path.is_file():
        raise InputError(f"{key}: the file {path} does not exist. Check the path.")
    with path.open("rb") as stream:
        raw = stream.read(MAX_TEXT_BYTES + 1)
    if len(raw) > MAX_TEXT_BYTES:
        raise LimitError(f"{key}: {path} is over the limit of {MAX_TEXT_BYTES >> 20} MiB. Give a part of it.")
    if raw.startswith((b"PK\3\4", b"\xd0\xcf\x11\xe0")):
        raise InputError(f"{key}: {path} is a workbook or an archive, not text. Save it as CSV.")
    if raw.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        return raw.decode("utf-16", "replace")
    try:
        return raw.decode("utf-8-sig")
    except UnicodeDecodeError:
        return raw.decode("cp1252", "replace")  # Excel's plain "CSV" on Windows


def readings(path: File, key: str, delimiters: str = "\t;,") -> Iterator[Rows]:
    """The rows that hold anything, under each delimiter that the file may have."""
    text = read_text(path, key)
    if text.startswith("sep="):
        text = text[5:]
    if not text.strip():
        raise InputError(f"{path} is empty. Check {key}.")
    for delimiter in [each for each in delimiters if each in text] or ",":
        reader = csv.reader(io.StringIO(text, newline=""), delimiter=delimiter, skipinitialspace=True)
        try:
            yield [[cell.strip() for cell in row] for row in reader if any(cell.strip() for cell in row)]
        except csv.Error as cause:
            raise InputError(f"{path} is not a CSV file ({cause}). Save it again as CSV.") from cause


def labels_by_file(path: File, files: list[str]) -> dict[str, str]:
    """Empty if no column names any of `files`. Rows that name none, as titles and comments, are passed over."""
    index = _FileIndex(files)
    candidates = [_naming(rows, index) for rows in readings(path, "data.labels")]
    named, heading, body = max(candidates, key=lambda each: (len(each[2]), min(map(len, each[2]), default=0)))
    if not body:
        return {}
    column, labels = _label_column(path, heading, body, named), dict[str, str]()
    for row in body:
        found, label = index[row[named]], "".join(row[column : column + 1])
        if len(found) > 1:
            raise InputError(f"{path}: {row[named]} could be {found[0]} or {found[1]}. Write the whole path.")
        if label and labels.setdefault(found[0], label) != label:
            raise InputError(f"{path} gives {found[0]} two different labels. Remove one of the rows.")
    return labels


def labels_in_order(path: Path, count: int) -> list[str]:
    rows = max(readings(path, "data.labels"), key=lambda rows: min(map(len, rows[-count:]), default=0))
    rows = [row for row in rows if not row[0].startswith("#") or _is_heading(row)]
    headed = [index + 1 for index, row in enumerate(rows[: max(1, len(rows) - count)]) if _is_heading(row)]
    start = headed[-1] if headed else max(0, len(rows) - count)
    heading, body = rows[start - 1] if headed else [], rows[start:]
    column = _label_column(path, heading, body, None)
    labels = ["".join(row[column : column + 1]) for row in rows]
    if not headed and any(label in labels[start:] or label.isdigit() for label in labels[:start]):
        start = 0  # those are labels, not a title
    if len(labels) - start != count:
        raise InputError(f"{path} has {len(labels) - start} labels for {count} images. Give one row for each image.")
    return labels[start:]


def _is_heading(row: list[str]) -> bool:
    return any(cell.lstrip("# ").lower() in LABEL_HEADINGS for cell in row)


def _naming(rows: Rows, index: _FileIndex) -> tuple[int, list[str], Rows]:
    """The column that names the most files, the heading, and the rows in which it names one."""
    heading = next((row for row in rows if _is_heading(row) and not any(index[cell] for cell in row)), [])
    files: dict[int, set[str]] = defaultdict(set)
    for row in rows:
        for column, cell in enumerate(row):
            if not _is_heading(heading[column : column + 1]):
                files[column].update(index[cell])
    named = max(files, key=lambda column: len(files[column]), default=0)
    return named, heading, [row for row in rows if len(row) > named and index[row[named]]]


def _label_column(path: File, heading: list[str], body: Rows, taken: int | None) -> int:
    others = sorted({column for row in body for column, cell in enumerate(row) if cell} - {taken})
    names = {column: cell.lstrip("# ").lower() for column, cell in enumerate(heading)}
    headed = [column for name in LABEL_HEADINGS for column in others if names.get(column) == name]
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
