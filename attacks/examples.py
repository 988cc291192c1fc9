"""The images behind a run's figure, and examples.npz."""

from __future__ import annotations

from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any

import numpy as np

from btdsec.attacks.data.arrays import read_arrays
from btdsec.attacks.encoding import Encoding
from btdsec.tracer.errors import InputError

FILE = "examples.npz"


@dataclass(frozen=True)
class Examples:
    """One row for each input that the success figure counts."""

    goal: str  # to "hit" or to "miss" the label
    images: np.ndarray  # uint8, NCHW
    labels: np.ndarray
    answers: np.ndarray  # the binary's
    sources: np.ndarray
    clean_images: np.ndarray | None = None
    true_labels: np.ndarray | None = None
    judged: np.ndarray | None = None  # an independent classifier's answers

    @property
    def successes(self) -> np.ndarray:
        return (self.answers == self.labels) == (self.goal == "hit")

    def save(self, folder: Path, encoding: Encoding) -> None:
        arrays: dict[str, Any] = {key: value for key, value in vars(self).items() if value is not None}
        arrays["inputs"] = encoding.tensors(self.images)
        if self.clean_images is not None:
            arrays["clean"] = encoding.tensors(self.clean_images)
        np.savez_compressed(folder / FILE, **arrays)

    @classmethod
    def load(cls, folder: Path) -> Examples:
        path = folder / FILE
        if not path.is_file():
            raise InputError(f"{folder} holds no {FILE}. Give the output_dir of an attack.")
        stored = read_arrays(path)
        arrays: dict[str, Any] = {field.name: stored.get(field.name) for field in fields(cls)}
        if not _whole(arrays):
            raise InputError(f"{path} lacks arrays, or they do not fit each other. Repeat the run that wrote it.")
        return cls(str(arrays.pop("goal")), **arrays)


def _whole(arrays: dict[str, Any]) -> bool:
    images, clean = arrays["images"], arrays["clean_images"]
    if images is None or images.ndim != 4 or images.dtype != np.uint8 or str(arrays["goal"]) not in ("hit", "miss"):
        return False
    columns = ["labels", "answers", "sources"] + ([] if clean is None else ["true_labels"])
    return all(np.shape(arrays[key]) == images.shape[:1] for key in columns) and (
        clean is None or (clean.shape, clean.dtype) == (images.shape, images.dtype)
    )
