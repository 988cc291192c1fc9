"""Find the images and their labels at once, and read the pixels when the network's input size is known."""

from __future__ import annotations

import hashlib
import os
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from btdsec.attacks.data import arrays, spreadsheet
from btdsec.attacks.data.classes import Classes
from btdsec.attacks.data.images import SUFFIXES, UNREADABLE, Shape, read_image
from btdsec.attacks.data.settings import DataSettings
from btdsec.attacks.notes import Notes, some
from btdsec.attacks.progress import progress
from btdsec.tracer.errors import InputError, LimitError

MAX_FILES = 2_000_000
MAX_VALUES = 2**29  # in all the images of one run, of which the measurement holds several copies
HIDDEN = (".", "__MACOSX", "@eaDir")


@dataclass(frozen=True)
class Dataset:
    images: np.ndarray  # uint8, NCHW
    labels: np.ndarray | None
    sources: np.ndarray  # of text

    @property
    def sha256(self) -> str:
        labels = b"" if self.labels is None else self.labels.tobytes()
        return hashlib.sha256(self.images.tobytes() + labels).hexdigest()


@dataclass(frozen=True)
class Listing:
    settings: DataSettings
    root: Path
    sources: list[str]
    labels: list[int] | None
    array: np.ndarray | None = None

    def read(self, shape: Shape, seed: int, notes: Notes) -> Dataset:
        wanted = min(self.settings.limit or len(self.sources), len(self.sources))
        if wanted * np.prod(shape) > MAX_VALUES:
            raise LimitError(f"The limit is {MAX_VALUES // np.prod(shape)} images of this size. Lower data.limit.")
        if wanted < len(self.sources):
            notes.warn(f"{wanted} of the {len(self.sources)} images were drawn at random; data.limit sets how many.")
        order = np.random.default_rng(seed).permutation(len(self.sources)).tolist()
        if self.array is None:
            chosen, images = self._read_files(order, wanted, shape, notes)
        else:
            chosen = sorted(order[:wanted])
            images = arrays.array_images(self.array[chosen], shape, self.settings, notes)
        resized = self.array is None or self.array[0].size != images[0].size
        if resized and self.settings.fit is None and self.settings.resize is None:
            notes.assume("data.fit", "crop", "an image of another size is scaled, and its centre is cropped")
        labels = None if self.labels is None else np.array(self.labels, np.int64)[chosen]
        return Dataset(images, labels, np.array([self.sources[index] for index in chosen]))

    def _read_files(self, order: list[int], wanted: int, shape: Shape, notes: Notes) -> tuple[list[int], np.ndarray]:
        images, unreadable = dict[int, np.ndarray](), []
        with progress("Reading images", wanted) as bar:
            for index in order:
                if len(images) == wanted:
                    break
                try:
                    images[index] = read_image(self.root / self.sources[index], shape, self.settings)
                    bar.update()
                except UNREADABLE:
                    unreadable.append(self.sources[index])
        if not images:
            raise InputError(f"None of the images in {self.root} can be read: {some(unreadable)}. Save them as PNG.")
        if unreadable:
            notes.warn(f"Left out as damaged or too large: {some(sorted(unreadable))}.")
        return sorted(images), np.stack([images[index] for index in sorted(images)])


def list_data(settings: DataSettings, classes: Classes, notes: Notes) -> Listing:
    path, array = data_path(settings), None
    if path.is_dir():
        root, (sources, texts) = path, _list_folder(path, settings, notes)
    elif path.suffix.lower() in SUFFIXES:
        root, (sources, texts) = path.parent, _label_files([path.name], [], settings, notes)
    else:
        array, texts = arrays.images_and_labels(path)
        root, sources = path.parent, [f"{path.name}[{row}]" for row in range(len(array))]
        if settings.labels and not settings.ignore_labels:
            texts = _label_rows(Path(settings.labels).expanduser(), len(array))
    if texts is None or settings.ignore_labels:
        return Listing(settings, root, sources, None, array)
    try:
        return Listing(settings, root, sources, classes.indices(texts, "The labels of data.path", notes), array)
    except InputError as cause:
        raise InputError(f"{cause} To use the binary's own answers, set data.ignore_labels=true.") from cause


def data_path(settings: DataSettings) -> Path:
    if settings.path is None:
        raise InputError("This attack needs images. Set data.path to a folder of them, or to an .npy or .npz file.")
    path = Path(settings.path).expanduser()
    if not (path.is_dir() or path.is_file()):
        raise InputError(f"data.path: {path} does not exist. Give a folder of images, or an .npy or .npz file.")
    return path


def _list_folder(root: Path, settings: DataSettings, notes: Notes) -> tuple[list[str], list[str] | None]:
    everything = _walk(root)
    files = [name for name in everything if Path(name).suffix.lower() in SUFFIXES]
    if not files:
        raise InputError(f"{root} holds no images (PNG, JPEG, BMP, GIF, TIFF, WebP, PPM). Check data.path.")
    sheets = [name for name in everything if name.lower().endswith(".csv") and "/" not in name]
    if strays := sorted(set(everything) - set(files) - set(sheets)):
        notes.warn(f"Left out as not images: {some(strays)}.")
    return _label_files(files, [root / name for name in sheets], settings, notes)


def _label_files(
    files: list[str], sheets: list[Path], settings: DataSettings, notes: Notes
) -> tuple[list[str], list[str] | None]:
    if settings.ignore_labels:
        return files, None
    labels = _from_sheet(files, sheets, settings, notes)
    if not labels:
        labels = {name: name.partition("/")[0] for name in files if "/" in name}
        loose = [name for name in files if name not in labels]
        if len(loose) >= len(labels):  # a flat folder, with perhaps a folder of thumbnails in it
            if labels:
                notes.warn(f"Left out as lying in subfolders of a flat folder: {some(list(labels))}.")
            return loose, None
    if unlabelled := [name for name in files if name not in labels]:
        notes.warn(f"Left out as having no label: {some(unlabelled)}.")
    return sorted(labels), [labels[name] for name in sorted(labels)]


def _from_sheet(files: list[str], sheets: list[Path], settings: DataSettings, notes: Notes) -> dict[str, str]:
    if settings.labels:
        if labels := spreadsheet.labels_by_file(Path(settings.labels).expanduser(), files):
            return labels
        raise InputError(f"{settings.labels} names none of the images, such as {files[0]}. Give file names and labels.")
    found = {sheet.name: labels for sheet in sheets if (labels := _stray_sheet(sheet, files, notes))}
    if len(found) > 1:
        raise InputError(f"Several files could hold the labels: {some(list(found))}. Choose one with data.labels.")
    for name in found:
        notes.assume("data.labels", name, "it lies among the images and names them")
    return next(iter(found.values()), {})


def _stray_sheet(sheet: Path, files: list[str], notes: Notes) -> dict[str, str]:
    try:
        return spreadsheet.labels_by_file(sheet, files)
    except InputError as cause:
        notes.warn(f"No labels were taken from {sheet.name}. {str(cause).replace(str(sheet), 'it')}")
        return {}


def _label_rows(path: Path, count: int) -> list[str]:
    if path.suffix.lower() == ".npy" and path.is_file():
        return arrays.label_texts(arrays.read_arrays(path)["images"], count, path)
    return spreadsheet.labels_in_order(path, count)


def _walk(root: Path) -> list[str]:
    """Relative paths. Data sets are often put together from links, so those are followed, but never in a circle."""
    files, seen = list[str](), set[str]()
    for folder, subfolders, names in os.walk(root, followlinks=True):
        if (real := os.path.realpath(folder)) in seen:
            subfolders.clear()
            continue
        seen.add(real)
        subfolders[:] = sorted(name for name in subfolders if not name.startswith(HIDDEN))
        paths = (Path(folder, name) for name in names if not name.startswith(HIDDEN))
        files += [path.relative_to(root).as_posix() for path in paths if path.is_file()]
        if len(files) > MAX_FILES:
            raise LimitError(f"{root} holds over {MAX_FILES:,} files, the limit. Give one of its subfolders.")
    return sorted(files)
