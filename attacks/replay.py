"""Measure a run's stored examples on another binary."""

from __future__ import annotations

import math
import time
from dataclasses import replace
from typing import Any

import numpy as np

from btdsec.attacks.assessment import Result, describe
from btdsec.attacks.budget import Budget
from btdsec.attacks.data.classes import Classes
from btdsec.attacks.data.dataset import Dataset
from btdsec.attacks.data.preprocessing import arrangement
from btdsec.attacks.data.settings import DataSettings
from btdsec.attacks.encoding import Encoding, as_pixels
from btdsec.attacks.evasion import verdict
from btdsec.attacks.examples import Examples
from btdsec.attacks.measurement import measure, select
from btdsec.attacks.notes import Notes
from btdsec.attacks.outcome import Outcome, Verdict
from btdsec.attacks.rates import Rate
from btdsec.attacks.victim import Binary, Victim
from btdsec.tracer.errors import InputError

THREAT_MODEL = (
    "The attacker made these examples on another binary, and reuses them unchanged. If they fail here, that shows "
    "only that they are stale: an attacker with this binary can make new ones. Run `btdsec attack` on it as well."
)


def replay(
    earlier: dict[str, Any],
    examples: Examples,
    binary: Binary,
    input_shape: tuple[int, ...],
    classes: int,
    data: DataSettings,
    seed: int = 0,
) -> Result:
    """`earlier` is the run's summary. Its preprocessing holds, except where `data` states another."""
    if classes != earlier["classes"]:
        raise InputError(f"This binary has {classes} classes, and the run's had {earlier['classes']}. Attack it anew.")
    started, notes = time.perf_counter(), Notes(list(earlier["assumed"]))
    victim = Victim(binary, _encoding(earlier["encoding"], input_shape, data, notes))
    if examples.clean_images is None:
        outcome = _unchanged_images(victim, examples)
    else:
        stored = Dataset(examples.clean_images, examples.true_labels, examples.sources)
        outcome = _evasion(victim, stored, examples, earlier, seed)
    names = Classes(classes, [earlier["class_names"].get(str(index), index) for index in range(classes)])
    summary = {
        "name": f"replay of {earlier['name']}",
        "kind": "replay",
        **describe(outcome, victim, names, notes),
        "seconds": time.perf_counter() - started,
    }
    summary["rates"]["earlier"] = earlier["rates"]["binary"]
    return Result(outcome, victim.encoding, summary)


def _evasion(victim: Victim, stored: Dataset, examples: Examples, earlier: dict[str, Any], seed: int) -> Outcome:
    trial, budget = select(victim, stored, earlier["target_class"]), Budget(**earlier["budget"])
    measurement = measure(victim, trial, as_pixels(examples.images[trial.rows]), budget, seed)
    details = {key: earlier[key] for key in ("budget", "target_class")} | {"norms": verdict.norms(measurement.examples)}
    finding = verdict.judge(trial, measurement, budget)
    return Outcome(finding, THREAT_MODEL, measurement.examples, measurement.rates, details)


def _unchanged_images(victim: Victim, examples: Examples) -> Outcome:
    examples = replace(examples, answers=victim.answers(examples.images, "stored images"))
    rate = Rate.of(examples.successes)
    text = f"This binary gives the stored class to {rate}. Only a new attack can give a verdict."
    return Outcome(Verdict("inconclusive", text), THREAT_MODEL, examples, {"binary": rate})


def _encoding(stored: dict[str, Any], input_shape: tuple[int, ...], data: DataSettings, notes: Notes) -> Encoding:
    fields: dict[str, Any] = {key: tuple(value) if isinstance(value, list) else value for key, value in stored.items()}
    earlier = Encoding(**fields)
    data.check_channels(earlier.image_shape[0])
    flat = np.count_nonzero(np.array(input_shape) > 1) == 1 and math.prod(input_shape) == math.prod(earlier.image_shape)
    if flat or input_shape == earlier.input_shape:
        layout = data.layout or earlier.layout
    else:
        fresh = arrangement(input_shape, data, notes)
        if fresh.image_shape != earlier.image_shape:
            raise InputError(
                f"This binary takes {list(input_shape)}, and the examples have shape {list(earlier.image_shape)}. "
                "Resizing would change them, so attack it anew."
            )
        layout = fresh.layout
    stated: dict[str, Any] = {key: data.per_channel(key) for key in ("mean", "std")}
    stated = {
        key: value for key, value in (stated | {"scale": data.scale, "bgr": data.bgr}).items() if value is not None
    }
    return replace(earlier, input_shape=input_shape, layout=layout, **stated)
