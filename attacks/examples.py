"""The inputs behind a run's figure, and examples.npz."""

from __future__ import annotations

from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import Any

import numpy as np

from btdsec.attacks.data.arrays import read_arrays
from btdsec.attacks.encoding import Encoding
from btdsec.attacks.networks.settings import GOALS
from btdsec.tracer.errors import InputError

FILE = "examples.npz"
STAGES = ("_before", "_after", "_noise")
TENSORS = {"inputs": "images", "clean": "clean_images", "references": "reference_images"}


@dataclass(frozen=True)
class Examples:
    """One row for each input that the success figure counts.

    Only a classifier has classes. For other kinds the label is 0, and the answer is 1 where the attack succeeded.
    """

    goal: str
    images: np.ndarray  # as in a Dataset
    labels: np.ndarray  # to "hit" or to "miss"
    answers: np.ndarray  # the binary's
    sources: np.ndarray
    successes: np.ndarray
    clean_images: np.ndarray | None = None
    true_labels: np.ndarray | None = None
    judged: np.ndarray | None = None  # an independent classifier's answers
    reference_images: np.ndarray | None = None
    reference_sources: np.ndarray | None = None
    readings_before: np.ndarray | None = None
    readings_after: np.ndarray | None = None
    figures: dict[str, np.ndarray] = field(default_factory=dict)  # such as cosine_before and cosine_after

    def save(self, folder: Path, encoding: Encoding) -> None:
        arrays: dict[str, Any] = {key: value for key, value in vars(self).items() if value is not None}
        arrays |= arrays.pop("figures")
        arrays |= {name: encoding.tensors(arrays[key]) for name, key in TENSORS.items() if key in arrays}
        np.savez_compressed(folder / FILE, **arrays)

    @classmethod
    def load(cls, folder: Path) -> Examples:
        path = folder / FILE
        if not path.is_file():
            raise InputError(f"{folder} holds no {FILE}. Give the output_dir of an attack.")
        stored = read_arrays(path)
        arrays: dict[str, Any] = {each.name: stored.get(each.name) for each in fields(cls)[:-1]}
        goal = str(arrays.pop("goal"))
        figures = {key: value for key, value in stored.items() if key.endswith(STAGES) and key not in arrays}
        if not _whole(arrays | figures) or not any(goal in goals for goals in GOALS.values()):
            raise InputError(f"{path} lacks arrays, or they do not fit each other. Repeat the run that wrote it.")
        if arrays["successes"] is None:  # version 0.1 stored none
            arrays["successes"] = (arrays["answers"] == arrays["labels"]) == (goal == "hit")
        return cls(goal, **arrays, figures=figures)


def _whole(arrays: dict[str, Any]) -> bool:
    images = arrays["images"]
    if images is None or images.ndim != 4 or images.dtype not in (np.uint8, np.float64):
        return False
    columns = ["labels", "answers", "sources"] + ([] if arrays["clean_images"] is None else ["true_labels"])
    others = [arrays[key] for key in ("clean_images", "reference_images") if arrays[key] is not None]
    return (
        all(np.shape(arrays[key]) == images.shape[:1] for key in columns)
        and all(each is None or each.shape[:1] == images.shape[:1] for each in arrays.values())
        and all((each.shape, each.dtype) == (images.shape, images.dtype) for each in others)
    )
