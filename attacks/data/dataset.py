"""Find the inputs and their labels at once, and read the pixels when the network's input size is known."""

from __future__ import annotations

import hashlib
import math
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from btdsec.attacks.data import arrays, folders, spreadsheet, table
from btdsec.attacks.data.classes import Classes
from btdsec.attacks.data.features import Features, describe, holds_features
from btdsec.attacks.data.folders import File
from btdsec.attacks.data.images import SUFFIXES, UNREADABLE, ImageShape, read_image
from btdsec.attacks.data.settings import DataSettings
from btdsec.attacks.notes import Notes, some
from btdsec.attacks.progress import progress
from btdsec.tracer.errors import InputError, LimitError

MAX_VALUES = 2**29  # in all the images of one run, of which the measurement holds several copies


@dataclass(frozen=True)
class Dataset:
    images: np.ndarray  # NCHW: uint8, or for features float64 shares of their ranges
    labels: np.ndarray | None  # classes
    sources: np.ndarray  # of text
    groups: np.ndarray | None = None  # the labels as they were written, such as whose face each is
    partners: np.ndarray | None = None  # the row that each is to be paired with, or -1, if that is settled

    @property
    def sha256(self) -> str:
        labels = b"" if self.labels is None else self.labels.tobytes()
        return hashlib.sha256(self.images.tobytes() + labels).hexdigest()

    def sample(self, count: int | None, seed: int) -> Dataset:
        """At most `count` rows, which are among those of any larger count."""
        rows = np.sort(np.random.default_rng(seed).permutation(len(self.images))[:count])
        return replace(self, **{key: value[rows] for key, value in vars(self).items() if value is not None})


@dataclass(frozen=True)
class Listing:
    settings: DataSettings
    root: File
    sources: list[str]
    texts: list[str] | None  # the labels as they were written
    array: np.ndarray | None = None
    features: Features | None = None
    labels: list[int] | None = None

    def labelled(self, classes: Classes, notes: Notes) -> Listing:
        if self.texts is None:
            return self
        try:
            return replace(self, labels=classes.indices(self.texts, "The labels of data.path", notes))
        except InputError as cause:
            advice = "To use the binary's own answers, set data.ignore_labels=true; if it is no classifier, network=."
            raise InputError(f"{cause} {advice}") from cause

    def on_integers(self, dtype: np.dtype) -> Listing:
        """For a binary that takes integers. Features that reach it as they are must stay whole numbers."""
        if self.array is None or not self.features or (self.settings.mean, self.settings.std) != (None, None):
            return self
        low, high, kind = min(self.features.low), max(self.features.high), np.iinfo(dtype)
        if (self.array % 1).any() or low < kind.min or high > kind.max:
            raise InputError(
                f"The binary takes {dtype} levels, and data.path holds other values, from {low:g} to {high:g}. Give "
                "levels, or set data.std to the input's scale and data.mean to -zero_point * scale."
            )
        return replace(self, features=replace(self.features, integer=(True,) * len(self.features.names)))

    def read(self, shape: ImageShape, seed: int, notes: Notes) -> Dataset:
        wanted = min(self.settings.limit or len(self.sources), len(self.sources))
        if wanted * np.prod(shape) > MAX_VALUES:
            raise LimitError(f"The limit is {MAX_VALUES // np.prod(shape)} images of this size. Lower data.limit.")
        if wanted < len(self.sources):
            notes.warn(f"{wanted} of the {len(self.sources)} inputs were drawn at random; data.limit sets how many.")
        order = np.random.default_rng(seed).permutation(len(self.sources)).tolist()
        chosen = sorted(order[:wanted])
        if self.array is None:
            chosen, images = self._read_files(order, wanted, shape, notes)
        elif self.features:
            images = self.features.shares(self.array[chosen])
        else:
            images = arrays.array_images(self.array[chosen], shape, self.settings, notes)
        resized = self.array is None or self.array[0].size != images[0].size
        if resized and self.settings.fit is None and self.settings.resize is None:
            notes.assume("data.fit", "crop", "an image of another size is scaled, and its centre is cropped")
        labels = None if self.labels is None else np.array(self.labels, np.int64)[chosen]
        groups = None if self.texts is None else np.array([self.texts[index] for index in chosen])
        return Dataset(images, labels, np.array([self.sources[index] for index in chosen]), groups)

    def _read_files(
        self, order: list[int], wanted: int, shape: ImageShape, notes: Notes
    ) -> tuple[list[int], np.ndarray]:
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


def list_data(
    settings: DataSettings, classes: Classes | None, notes: Notes, input_shape: tuple[int, ...] = (1, 0)
) -> Listing:
    """With no `classes`, labels stay text. `input_shape` is the binary's, by which features are told from pictures."""
    path = data_path(settings)
    if path.suffix.lower() in SUFFIXES and path.is_file():
        listing = Listing(settings, path.parent, *_label_files([path.name], "", [], settings, notes))
    elif folders.is_folder(path):
        listing = _list_folder(path, settings, classes.names if classes else [], notes)
    else:
        listing = _list_rows(path, settings, input_shape, notes)
    if listing.array is None and settings.stated_kind == "features":
        raise InputError(f"{path} holds pictures, and the data keys are those of features. Give a CSV or an array.")
    return listing.labelled(classes, notes) if classes else listing


def data_path(settings: DataSettings) -> Path:
    forms = "a folder or a zip of images, a CSV of features, or an .npy or .npz file"
    if settings.path is None:
        raise InputError(f"This attack needs inputs. Set data.path to {forms}.")
    path = Path(settings.path).expanduser()
    if not (path.is_dir() or path.is_file()):
        raise InputError(f"data.path: {path} does not exist. Give {forms}.")
    return path


def _list_rows(path: Path, settings: DataSettings, input_shape: tuple[int, ...], notes: Notes) -> Listing:
    size, names, features = math.prod(input_shape), None, None
    if path.suffix.lower() in table.SUFFIXES:
        read = table.read_table(path, size, notes)
        array, names, texts = read.values, read.names, read.labels
    else:
        array, texts = arrays.images_and_labels(path, size)
    if settings.labels and not settings.ignore_labels:
        texts = _label_rows(Path(settings.labels).expanduser(), len(array))
    # A table is taken for pictures, one to a row, only where the binary's input has rows and columns too.
    flat_table = path.suffix.lower() in table.SUFFIXES and len(input_shape) < 4 and not settings.stated_kind
    if flat_table or holds_features(array, settings, size):
        features = describe(array, names, input_shape, settings, notes)
    if not settings.stated_kind and (features or len(input_shape) < 4):
        reason = f"its rows have shape {list(array.shape[1:])} and values from {array.min():.3g} to {array.max():.3g}"
        notes.assume("data.kind", "features" if features else "pictures", reason)
    if features and settings.scale not in (None, 1):
        raise InputError("data.scale is for pictures, and these are features. Drop it, or set data.kind=pictures.")
    sources = [f"{path.name}[{row}]" for row in range(len(array))]
    return Listing(settings, path.parent, sources, None if settings.ignore_labels else texts, array, features)


def _list_folder(path: Path, settings: DataSettings, classes: list[str], notes: Notes) -> Listing:
    root, everything = folders.list_files(path)
    files = [name for name in everything if Path(name).suffix.lower() in SUFFIXES]
    if not files:
        raise InputError(f"{path} holds no images (PNG, JPEG, BMP, GIF, TIFF, WebP, PPM). Check data.path.")
    # A sheet that the user names decides which images take part, in whichever folders they lie.
    top = "" if settings.labels else folders.top_of(files, classes, not path.is_dir(), notes)
    tables = [name for name in everything if name.lower().endswith(".csv")]
    sheets = [name for name in tables if top.startswith(name[: name.rfind("/") + 1])]
    if strays := sorted(set(everything) - set(files) - set(sheets)):
        notes.warn(f"Left out as not images: {some(strays)}.")
    files = [name for name in files if name.startswith(top)]
    return Listing(settings, root, *_label_files(files, top, [root / name for name in sheets], settings, notes))


def _label_files(
    files: list[str], top: str, sheets: list[File], settings: DataSettings, notes: Notes
) -> tuple[list[str], list[str] | None]:
    if settings.ignore_labels:
        return files, None
    labels = _from_sheet(files, sheets, settings, notes)
    if not labels:
        labels = {name: name.removeprefix(top).partition("/")[0] for name in files if "/" in name.removeprefix(top)}
        loose = [name for name in files if name not in labels]
        if len(loose) >= len(labels):  # a flat folder, with perhaps a folder of thumbnails in it
            if labels:
                notes.warn(f"Left out as lying in subfolders of a flat folder: {some(list(labels))}.")
            return loose, None
    if unlabelled := [name for name in files if name not in labels]:
        notes.warn(f"Left out as having no label: {some(unlabelled)}.")
    return sorted(labels), [labels[name] for name in sorted(labels)]


def _from_sheet(files: list[str], sheets: list[File], settings: DataSettings, notes: Notes) -> dict[str, str]:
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


def _stray_sheet(sheet: File, files: list[str], notes: Notes) -> dict[str, str]:
    try:
        return spreadsheet.labels_by_file(sheet, files)
    except InputError as cause:
        notes.warn(f"No labels were taken from {sheet.name}. {str(cause).replace(str(sheet), 'it')}")
        return {}


def _label_rows(path: Path, count: int) -> list[str]:
    if path.suffix.lower() == ".npy" and path.is_file():
        return arrays.label_texts(arrays.read_arrays(path)["images"], count, path)
    return spreadsheet.labels_in_order(path, count)
