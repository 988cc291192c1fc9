"""The files of an attack's run: examples.npz, a PNG and a CSV row for each example, and any student."""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from btdsec.attacks.budget import sizes
from btdsec.attacks.data.images import as_picture
from btdsec.attacks.examples import Examples
from btdsec.attacks.report.plots import comparison_plot
from btdsec.attacks.report.tables import write_csv

if TYPE_CHECKING:
    from btdsec.attacks.outcome import Result

TABLE, PICTURES, PLOT, STUDENT = "examples.csv", "examples", "comparison.png", "student.safetensors"


def write_files(folder: Path, result: Result) -> None:
    examples, student = result.outcome.examples, result.outcome.student
    examples.save(folder, result.encoding)
    columns = example_columns(examples, result.summary["class_names"])
    write_csv(folder / TABLE, list(columns), zip(*columns.values(), strict=True))
    if "file" in columns:
        (folder / PICTURES).mkdir()
        for name, image in zip(columns["file"], examples.images, strict=True):
            as_picture(image).save(folder / name)
    if "comparison" in result.summary:
        (folder / PLOT).write_bytes(comparison_plot(result.summary["comparison"]["rows"]))
    if student is not None:
        from safetensors.torch import save_file

        save_file({key: value.cpu().contiguous() for key, value in student.state_dict().items()}, folder / STUDENT)


def example_columns(examples: Examples, names: dict[str, str]) -> dict[str, list[Any]]:
    files = [f"{PICTURES}/{row:05}.png" for row in range(len(examples.images))]
    columns: dict[str, list[Any]] = {
        **({"file": files} if examples.images.dtype == np.uint8 else {}),
        "source": examples.sources.tolist(),
        "success": examples.successes.tolist(),
    }
    classes = {
        "label": examples.labels,
        "answer": examples.answers,
        "true": examples.true_labels,
        "judge": examples.judged,
    }
    for heading, indices in classes.items():
        if indices is not None and examples.goal in ("hit", "miss"):
            columns |= {heading: indices.tolist(), f"{heading}_name": [names[str(index)] for index in indices]}
    if examples.reference_sources is not None:
        columns["reference"] = examples.reference_sources.tolist()
    columns |= {key: values.round(6).tolist() for key, values in examples.figures.items()}
    if examples.clean_images is not None:
        columns |= {
            key: values.round(6).tolist() for key, values in sizes(examples.clean_images, examples.images).items()
        }
    return columns
