"""The one measurement of evasion. An attack only proposes candidates, and nothing that it claims is used."""

from __future__ import annotations

import io
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any

import numpy as np
from PIL import Image

from btdsec.attacks.budget import Budget
from btdsec.attacks.data.dataset import Dataset
from btdsec.attacks.data.images import as_picture
from btdsec.attacks.examples import Examples
from btdsec.attacks.notes import Notes
from btdsec.attacks.rates import Rate
from btdsec.attacks.victim import Victim

if TYPE_CHECKING:
    from btdsec.attacks.models import Model

JPEG_QUALITY = 75


@dataclass(frozen=True)
class Trial:
    """The inputs that count. The arrays have one row for each."""

    rows: np.ndarray  # where they lie in their data set
    clean: np.ndarray
    readings: np.ndarray  # the binary's, of `clean`
    aims: np.ndarray
    sources: np.ndarray
    references: np.ndarray | None = None  # the images that they are compared with
    reference_sources: np.ndarray | None = None
    accuracy: Rate | None = None  # None unless labels were given
    doubts: list[str] = field(default_factory=list)

    def only(self, rows: np.ndarray) -> Trial:
        return replace(self, **{key: each[rows] for key, each in vars(self).items() if isinstance(each, np.ndarray)})


@dataclass(frozen=True)
class Measurement:
    examples: Examples
    noise: np.ndarray  # whether noise succeeded on each input
    rates: dict[str, Rate]
    details: dict[str, Any]


def select(victim: Victim, data: Dataset, notes: Notes) -> Trial:
    readings = victim.readings(data.images, "clean inputs", remember=True)
    choice = victim.network.choose(readings, data, notes)
    rows, paired = choice.rows, choice.references
    trial = Trial(rows, data.images[rows], readings[rows], choice.aims, data.sources[rows])
    if paired is not None:
        trial = replace(trial, references=data.images[paired], reference_sources=data.sources[paired])
    return replace(trial, accuracy=choice.accuracy, doubts=choice.doubts)


def successes(victim: Victim, trial: Trial, candidates: np.ndarray, budget: Budget, what: str) -> np.ndarray:
    return victim.network.succeeded(victim.readings(budget.hold(trial.clean, candidates), what), trial.aims)


def measure(
    victim: Victim,
    trial: Trial,
    candidates: np.ndarray,
    budget: Budget,
    seed: int,
    model: Model | None = None,
    jpeg: bool = True,
) -> Measurement:
    network, images = victim.network, budget.hold(trial.clean, candidates)
    noise = budget.hold(trial.clean, budget.noise(trial.clean, images, np.random.default_rng(seed)))
    readings = {"binary": victim.readings(images, "examples"), "noise": victim.readings(noise, "noise")}
    if jpeg and victim.encoding.features is None:
        readings["jpeg"] = victim.readings(_through_jpeg(images), "examples after JPEG")
        readings["jpeg_alone"] = victim.readings(_through_jpeg(trial.clean), "clean images after JPEG", remember=True)
    if model is not None:
        readings["model"] = model.readings(network, images)
    outcomes = {name: network.succeeded(each, trial.aims) for name, each in readings.items()}
    rates = {name: Rate.of(outcome) for name, outcome in outcomes.items()}
    stages = {"before": trial.readings, "after": readings["binary"], "noise": readings["noise"]}
    figures = {name: network.figures(each, trial.aims) for name, each in stages.items()}
    examples = Examples(
        network.goal,
        images,
        network.labels(trial.aims),
        network.answers(readings["binary"], trial.aims),
        trial.sources,
        outcomes["binary"],
        trial.clean,
        network.answers(trial.readings, trial.aims),
        reference_images=trial.references,
        reference_sources=trial.reference_sources,
        readings_before=network.decided(trial.readings),
        readings_after=network.decided(readings["binary"]),
        figures={f"{key}_{name}": figures[name][key] for key in figures["before"] for name in stages},
    )
    details = network.details(readings["binary"], readings["noise"], trial.aims)
    if figures["before"] and len(images):
        details["medians"] = {
            k: {name: float(np.median(figures[name][k])) for name in stages} for k in figures["before"]
        }
    accuracy = {"clean_accuracy": trial.accuracy} if trial.accuracy else {}
    return Measurement(examples, outcomes["noise"], rates | accuracy, details)


def _through_jpeg(images: np.ndarray) -> np.ndarray:
    results = np.empty_like(images)
    for index, image in enumerate(images):
        stream = io.BytesIO()
        as_picture(image).save(stream, "JPEG", quality=JPEG_QUALITY)
        pixels = np.asarray(Image.open(stream))
        results[index] = pixels.transpose(2, 0, 1) if pixels.ndim == 3 else pixels.reshape(image.shape)
    return results
