"""Measure a run's stored examples on another binary."""

from __future__ import annotations

import math
import time
from dataclasses import replace
from typing import Any

import numpy as np

from btdsec.attacks.budget import budget_for
from btdsec.attacks.data.classes import Classes
from btdsec.attacks.data.dataset import Dataset
from btdsec.attacks.data.preprocessing import arrangement
from btdsec.attacks.data.settings import DataSettings
from btdsec.attacks.encoding import LEVELS, Encoding
from btdsec.attacks.evasion import verdict
from btdsec.attacks.examples import Examples
from btdsec.attacks.measurement import measure, select
from btdsec.attacks.networks.base import Context, Network
from btdsec.attacks.networks.classifier import Classifier
from btdsec.attacks.networks.decoders import DECODERS
from btdsec.attacks.networks.proposal import KINDS
from btdsec.attacks.networks.settings import NetworkSettings
from btdsec.attacks.notes import Notes, Unheard
from btdsec.attacks.outcome import Outcome, Result
from btdsec.attacks.rates import Rate
from btdsec.attacks.subject import check_input, probe
from btdsec.attacks.verdicts import Verdict, paired_p
from btdsec.attacks.victim import Victim
from btdsec.binary import Binary
from btdsec.tracer.errors import InputError

NOT_RECOVERED = "This binary's model was not recovered, as a replay only runs it."
THREAT_MODEL = (
    "The attacker made these examples on another binary, and reuses them unchanged. If they fail here, that shows "
    "only that they are stale: an attacker with this binary can make new ones. Run `btdsec attack` on it as well."
)


def replay(
    earlier: dict[str, Any],
    examples: Examples,
    binary: Binary,
    data: DataSettings,
    stated: NetworkSettings,
    seed: int = 0,
) -> Result:
    """`earlier` is the run's summary. Its preprocessing and `network` keys hold, except where others are stated."""
    check_input(binary)
    started, notes = time.perf_counter(), Notes(list(earlier["assumed"]), [NOT_RECOVERED])
    encoding = replace(_encoding(earlier["encoding"], binary.input_shape, data, notes), dtype=binary.input_dtype.name)
    context = Context(probe(binary, None, encoding.units), encoding.image_shape[1:])
    victim = Victim(binary, encoding, _network(earlier, examples.goal, stated, context))
    # A run of version 0.1 does not say what showed that its outputs are classes. Labels or names would have.
    named = any(index != name for index, name in earlier["class_names"].items())
    proposed = earlier.get("network") or {"reason": "", "sure": named or "clean_accuracy" in earlier["rates"]}
    sure = proposed["sure"] or stated.kind is not None or _ends_in_softmax(context)
    if examples.clean_images is None:
        outcome = _unchanged_images(victim, examples)
    else:
        doubts = [] if sure else ["nothing shows what the outputs mean, so set network= to their kind"]
        outcome = _evasion(victim, examples, earlier, seed, doubts)
    summary = {
        "name": f"replay of {earlier['name']}",
        "kind": "replay",
        **outcome.summary(victim, notes, {"reason": proposed["reason"], "sure": sure}),
        "recovered": False,
        "seconds": time.perf_counter() - started,
    }
    summary["rates"]["earlier"] = earlier["rates"]["binary"]
    summary["headline"] += f" {NOT_RECOVERED}{binary.disclaimer}"
    return Result(outcome, encoding, summary)


def _ends_in_softmax(context: Context) -> bool:
    return len(context.ends.shapes) == 1 and context.ends.sums_to_one(0)


def _network(earlier: dict[str, Any], goal: str, stated: NetworkSettings, context: Context) -> Network:
    stored = earlier.get("network", {"kind": "classifier", "settings": {}})
    if stated.kind not in (None, stored["kind"]):
        raise InputError(f"The examples were made for network={stored['kind']}. Attack this binary anew.")
    given = {key: value for key, value in vars(stated).items() if value is not None}
    settings = NetworkSettings(**stored["settings"] | given)
    settings.check_for(stored["kind"])
    if settings.decoder not in (None, stated.decoder, *DECODERS):  # nothing that a run folder names is imported
        raise InputError(f"The run used its own network.decoder, {settings.decoder}. If you trust it, name it again.")
    if stored.get("scores_from_graph") and not given:
        raise InputError("The run found its scores in the graph, which a replay lacks. Set network.output or .decoder.")
    network = KINDS[stored["kind"]](settings, goal, context, Unheard())
    if not isinstance(network, Classifier):
        return network
    if (count := network.classes) != earlier["classes"]:
        raise InputError(f"This binary has {count} classes, and the run's had {earlier['classes']}. Attack it anew.")
    target = earlier.get("target_class")
    network = network if target is None else network.aimed_at(target)
    network.names = Classes(count, [earlier["class_names"].get(str(index), index) for index in range(count)])
    return network


def _evasion(victim: Victim, examples: Examples, earlier: dict[str, Any], seed: int, doubts: list[str]) -> Outcome:
    trial = select(victim, _clean_data(examples), Unheard())
    budget = budget_for(victim.encoding.features, **earlier["budget"])
    images = examples.images[trial.rows]
    measurement = measure(victim, trial, images / LEVELS if images.dtype == np.uint8 else images, budget, seed)
    details = {key: earlier[key] for key in ("budget", "target_class")} | measurement.details
    details["norms"] = verdict.norms(measurement.examples)
    details["p_value"] = paired_p(measurement.examples.successes, measurement.noise)
    finding = verdict.judge(measurement, budget, victim.network, doubts + trial.doubts)
    return Outcome(finding, THREAT_MODEL, measurement.examples, measurement.rates, details)


def _clean_data(examples: Examples) -> Dataset:
    assert examples.clean_images is not None
    if examples.reference_images is None:
        return Dataset(examples.clean_images, examples.true_labels, examples.sources)
    count, sources = len(examples.images), np.concatenate([examples.sources, np.asarray(examples.reference_sources)])
    partners = np.concatenate([count + np.arange(count), np.full(count, -1)])
    return Dataset(np.concatenate([examples.clean_images, examples.reference_images]), None, sources, sources, partners)


def _unchanged_images(victim: Victim, examples: Examples) -> Outcome:
    network, readings = victim.network, victim.readings(examples.images, "stored images")
    answers, successes = network.answers(readings, examples.labels), network.succeeded(readings, examples.labels)
    examples = replace(examples, answers=answers, successes=successes)
    rate = Rate.of(examples.successes)
    text = f"This binary gives the stored class to {rate}. Only a new attack can give a verdict."
    return Outcome(Verdict("inconclusive", text), THREAT_MODEL, examples, {"binary": rate})


def _encoding(stored: dict[str, Any], input_shape: tuple[int, ...], data: DataSettings, notes: Notes) -> Encoding:
    earlier = Encoding.from_report(stored)
    if earlier.features and math.prod(input_shape) != math.prod(earlier.input_shape):
        raise InputError(f"This binary takes {list(input_shape)}, not {list(earlier.input_shape)}. Attack it anew.")
    data.check_channels(len(earlier.features.names) if earlier.features else earlier.image_shape[0])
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
