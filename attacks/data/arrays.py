"""Images and labels in .npy and .npz files."""

from __future__ import annotations

import math
import zipfile
import zlib
from pathlib import Path

import numpy as np
from PIL import Image

from btdsec.attacks.data.images import ImageShape, fitted
from btdsec.attacks.data.settings import DataSettings
from btdsec.attacks.encoding import as_bytes
from btdsec.attacks.notes import Notes
from btdsec.tracer.errors import InputError, LimitError

MAX_ARCHIVE_BYTES = 8 * 2**30
IMAGE_KEYS = ("images", "x", "data", "inputs", "features")
LABEL_KEYS = ("labels", "y", "label", "target", "targets")
CHANNELS = (1, 3, 4)


def read_arrays(path: Path) -> dict[str, np.ndarray]:
    try:
        if not zipfile.is_zipfile(path):
            return {"images": np.load(path, mmap_mode="r", allow_pickle=False)}
        with np.load(path, allow_pickle=False) as archive:
            if sum(member.file_size for member in archive.zip.infolist()) > MAX_ARCHIVE_BYTES:
                raise LimitError(f"{path} unpacks to over {MAX_ARCHIVE_BYTES >> 30} GiB, the limit. Save it as .npy.")
            return {key: np.asarray(archive[key]) for key in archive}
    except (ValueError, EOFError, zipfile.BadZipFile, zlib.error) as cause:
        reason = "it is damaged, of another format, or holds Python objects, which are never unpickled"
        advice = "Give a folder or a zip of images, a CSV, or plain arrays from numpy.save or savez."
        raise InputError(f"Cannot read {path}: {reason}. {advice}") from cause


def images_and_labels(path: Path, input_size: int) -> tuple[np.ndarray, list[str] | None]:
    arrays = read_arrays(path)
    key = _choose(path, arrays, IMAGE_KEYS, [key for key, array in arrays.items() if array.ndim > 2])
    key = key or _choose(path, arrays, IMAGE_KEYS, [k for k, a in arrays.items() if a.shape[1:] == (input_size,)])
    images = arrays.pop(key) if key else max(arrays.values(), key=np.size, default=np.zeros(0))
    if images.ndim < 2 or images.dtype.kind not in "buif" or not images.size:
        raise InputError(f"{path} holds {images.dtype} of shape {list(images.shape)}. Give images such as [N,H,W,3].")
    if images.ndim == 3 and images.shape[2] == 3 and images.shape[1] > 4 and images[0].size != input_size:
        images = images[None]  # one colour picture
    matching = [key for key, array in arrays.items() if array is not images and array.shape[:1] == images.shape[:1]]
    key = _choose(path, arrays, LABEL_KEYS, matching)
    return images, None if key is None else label_texts(arrays[key], len(images), path)


def label_texts(labels: np.ndarray, count: int, path: Path) -> list[str]:
    if labels.ndim not in (1, 2) or len(labels) != count:
        raise InputError(f"{path} has labels of shape {list(labels.shape)} for {count} images. Give one for each.")
    if labels.ndim == 2:
        labels = labels[:, 0] if labels.shape[1] == 1 else labels.argmax(1)
    return labels.astype(str).tolist()


def array_images(rows: np.ndarray, shape: ImageShape, settings: DataSettings, notes: Notes) -> np.ndarray:
    rows = _channels_first(_eight_bit(rows, notes), shape)
    if rows.shape[1:] == shape and not settings.resize:
        return np.ascontiguousarray(rows)
    pictures = (Image.fromarray(row[0] if len(row) == 1 else row.transpose(1, 2, 0)) for row in rows)
    return np.stack([fitted(picture, shape, settings) for picture in pictures])


def _choose(path: Path, arrays: dict[str, np.ndarray], names: tuple[str, ...], fitting: list[str]) -> str | None:
    keys = [key for name in names for key in arrays if key.lower() == name][:1] or fitting
    if len(keys) > 1:
        raise InputError(f"{path} has several arrays that could be the {names[0]}: {keys}. Name one {names[0]!r}.")
    return keys[0] if keys else None


def _eight_bit(rows: np.ndarray, notes: Notes) -> np.ndarray:
    if rows.dtype == np.uint8 and rows.max() > 1:
        return np.array(rows)
    low, high = float(rows.min()), float(rows.max())
    if not (low >= 0 and high <= (65535 if rows.dtype == np.uint16 else 255)):
        raise InputError(
            f"The images hold values from {low:.3g} to {high:.3g}, which are not pixels. Give them as they were "
            "before normalisation, from 0 to 1 or from 0 to 255, and set data.mean and data.std. If they are no "
            "pictures, set data.kind=features."
        )
    white = 1 if high <= 1 else 255 if high <= 255 else 65535
    notes.assume("white in the array", white, f"its largest value is {high:.4g}")
    return as_bytes(rows.astype(np.float32) / white)


def _channels_first(rows: np.ndarray, shape: ImageShape) -> np.ndarray:
    channels, height, width = shape
    if rows.ndim == 3:
        return rows[:, None]
    if rows.ndim == 2 and rows.shape[1] == math.prod(shape) and channels == 1:
        return rows.reshape(-1, *shape)
    if rows.shape[1:] == shape:
        return rows
    if rows.shape[1:] == (height, width, channels) or (rows.ndim == 4 and rows.shape[3] in CHANNELS):
        return rows.transpose(0, 3, 1, 2)
    if rows.ndim == 4 and rows.shape[1] in CHANNELS:
        return rows
    raise InputError(f"The images have shape {list(rows.shape[1:])}. Give them as [N,{height},{width},{channels}].")
