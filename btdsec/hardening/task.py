"""The steps of hardening, and the run folder that it leaves."""

from __future__ import annotations

import logging
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict, replace
from pathlib import Path

import numpy as np

from btdsec.assessment.options import given_keys
from btdsec.attacks.data.dataset import Dataset, data_path
from btdsec.attacks.evasion.recipe import Recipe
from btdsec.attacks.holdout import Holdout
from btdsec.attacks.rates import Rate
from btdsec.hardening import page, retest
from btdsec.hardening.options import Options
from btdsec.hardening.retest import Record
from btdsec.patching import check_apart, record, with_places
from btdsec.patching.edits import Weights
from btdsec.patching.patcher import Patcher
from btdsec.report import stamped, write_report
from btdsec.run_folder import staged
from btdsec.tasks.attack import first_look
from btdsec.tasks.settings import Settings
from btdsec.tasks.targets import recover, with_demo
from btdsec.tracer.errors import InputError, UnsupportedError, VerificationError

log = logging.getLogger(__name__)
TINY = 1024  # values in one input
FEWEST_HELD_OUT = 24  # a verdict needs 16 that count
MOST_HELD_OUT = 1000  # more would narrow the intervals little, and each is run many times


def harden(given: Settings, folder: Path) -> Record:
    """Writes the run, and returns its report."""
    options, recipe = Options.of(given), Recipe.parse({"eps": given.attack["eps"]})
    settings = with_demo(given)
    data_path(settings.data)
    if "data.limit" not in given_keys(settings):  # the default suits an attack, and is far too few to train on
        settings = replace(settings, data=replace(settings.data, limit=None))
    if network := first_look(settings):
        _check_kind(network.kind)
    with with_places(recover(settings, folder)) as recovered:
        check_apart(recovered, folder, settings.overwrite)
        keys = {key: getattr(settings, key) for key in ("seed", "device", "judge")}
        whole, patcher = Holdout(recovered, settings.data, settings.network, **keys), Patcher(recovered)
        _check_kind(whole.kind)
        recipe.check_data(pictures=whole.pictures)
        training, held_out = split(whole.data, options.holdout, settings.seed)
        eps = float(recipe.budget(whole.encoding.image_shape).eps or 0)
        with _threads_for(training), staged(folder, settings.overwrite) as stage:
            weights, facts = _trained(whole, patcher, training, eps, options)
            patched = patcher.write(weights, stage / record.FOLDER)
            with patched.recovered:
                before, after = whole.on(recovered, held_out), whole.on(patched.recovered, held_out)
                facts["clean"] = _clean_accuracy(before, after, options)
                facts["attacks"] = _retested(before, after, eps, options)
            has_cases = bool(recovered.report["verification"]["special_cases"])
            facts["findings"] = retest.findings(facts["attacks"], before, has_cases)
            facts |= {"masked_gradients": retest.is_masked(facts["attacks"]), **asdict(whole.notes)}
            report = record.report_of(patcher, patched, stage, folder)
            facts["summary"] = page.summary(facts, report["patch"]["caveats"])
            report = stamped(report | {"verdict": facts["summary"], "harden": facts})
            write_report(stage, report, tone="neutral", sections=[page.section_of(facts), record.section_of(report)])
    return report


def split(data: Dataset, share: float, seed: int) -> tuple[Dataset, Dataset]:
    """The inputs to train on, and those to test on. Copies of one input all fall on one side."""
    numbers: dict[bytes, int] = {}
    originals = np.array([numbers.setdefault(image.tobytes(), len(numbers)) for image in data.images])
    count = int(np.clip(round(share * len(numbers)), FEWEST_HELD_OUT, MOST_HELD_OUT))
    if len(numbers) < count + FEWEST_HELD_OUT:
        raise InputError(
            f"data.path gives {len(numbers)} different inputs. Hardening tests on {count} that it does not train on, "
            f"so give at least {count + FEWEST_HELD_OUT}, and hundreds if you can."
        )
    is_held_out = np.random.default_rng(seed).permutation(len(numbers))[originals] < count
    sides = (
        replace(data, **{key: value[rows] for key, value in vars(data).items() if value is not None})
        for rows in (~is_held_out, is_held_out)
    )
    return next(sides), next(sides)


@contextmanager
def _threads_for(data: Dataset) -> Iterator[None]:
    """Threads gain nothing on tiny inputs, and on a busy machine they wait for each other at every small operator."""
    import torch

    usual = torch.get_num_threads()
    torch.set_num_threads(1 if data.images[0].size <= TINY else usual)
    try:
        yield
    finally:
        torch.set_num_threads(usual)


def _check_kind(kind: str) -> None:
    if kind != "classifier":
        raise UnsupportedError(
            f"harden trains classifiers, and this network's kind is {kind}. If that is wrong, set network=classifier. "
            "Otherwise train its model.py yourself, and write the weights back with btdsec patch."
        )


def _trained(whole: Holdout, patcher: Patcher, data: Dataset, eps: float, options: Options) -> tuple[Weights, Record]:
    from btdsec.attacks.models import device_of  # torch and ART
    from btdsec.hardening.trainable import Trainable, writable_masks
    from btdsec.hardening.training import fine_tune

    masks, started = writable_masks(patcher), time.perf_counter()
    if not any(mask.any() for mask in masks.values()):
        raise UnsupportedError("No weight of this binary can be written, so it cannot be hardened. Rebuild it instead.")
    labels = whole.answers(data.images) if data.labels is None else data.labels
    logits, module = whole.logits()
    trainable, one_hot = Trainable(module, masks), np.eye(logits.network.classes, dtype=np.float32)[labels]
    log.info("Training with %s on %s inputs, on the %s", options.trainer, len(labels), device_of(logits).type.upper())
    fine_tune(logits, trainable, data.images, one_hot, eps=eps, options=options, seed=whole.seed)
    return trainable.values(patcher.weights), {
        "options": asdict(options),
        "eps": eps,
        "labels": "the binary's own answers" if data.labels is None else "given",
        "training_inputs": len(labels),
        "frozen": {key: int((~mask).sum()) for key, mask in masks.items() if not mask.all()},
        "device": device_of(logits).type,
        "training_seconds": time.perf_counter() - started,
    }


def _clean_accuracy(before: Holdout, after: Holdout, options: Options) -> Record:
    """On the two binaries. Raises if it has fallen too far."""
    data = before.data
    answers = [each.answers(data.images) for each in (before, after)]
    old, new = (Rate.of(each == (answers[0] if data.labels is None else data.labels)) for each in answers)
    if old.count - new.count > options.max_drop * old.total:
        what = "Agreement with the original's answers" if data.labels is None else "Clean accuracy"
        raise VerificationError(
            f"{what} fell from {old.share:.1%} to {new.share:.1%} on {old.total} held-out inputs, which is more than "
            f"harden.max_drop={options.max_drop:g} allows, so no binary was written. "
            "Give more data, lower attack.eps or harden.rate, or raise harden.max_drop."
        )
    return {"before": asdict(old), "after": asdict(new)}


def _retested(before: Holdout, after: Holdout, eps: float, options: Options) -> list[Record]:
    log.info("Attacking both binaries, on %s inputs that were kept out of training", len(before.data.images))
    attacks = logging.getLogger("btdsec.attacks")
    level = attacks.level
    attacks.setLevel(logging.ERROR)  # every run would repeat the same notes
    try:
        return retest.attacked(retest.plan(before, eps, options), before, after)
    finally:
        attacks.setLevel(level)
