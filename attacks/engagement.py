"""Attacks on one binary, which share its data, its preprocessing and its clean answers."""

from __future__ import annotations

import random
import time
from collections.abc import Mapping
from dataclasses import asdict, replace
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np

from btdsec.attacks.catalogue import attack_keys, kind_of, parse_attack
from btdsec.attacks.data.dataset import Dataset, data_path
from btdsec.attacks.data.first_layers import expectation
from btdsec.attacks.data.preprocessing import normalisation, width_of
from btdsec.attacks.data.settings import DataSettings
from btdsec.attacks.encoding import Encoding
from btdsec.attacks.networks.classifier import Classifier
from btdsec.attacks.networks.settings import GOALS, NetworkSettings
from btdsec.attacks.networks.unrounding import takes_levels
from btdsec.attacks.notes import Notes, Unheard
from btdsec.attacks.outcome import NOT_RECOVERED, Result, Setup
from btdsec.attacks.subject import Subject, Wishes
from btdsec.attacks.victim import Victim
from btdsec.binary import Binary
from btdsec.conf.schema import one_of

if TYPE_CHECKING:
    from torch import nn

    from btdsec.attacks.models import Model
    from btdsec.recovered import Recovered


class Engagement:
    """On a bare `Binary`, only query attacks can run. A `goal` serves to tell the kind of network, if that is open."""

    def __init__(
        self,
        target: Recovered | Binary,
        data: DataSettings,
        network: NetworkSettings | None = None,
        *,
        goal: str | None = None,
        seed: int = 0,
        device: str = "auto",
        judge: str | None = None,
        surrogate: str | None = None,
        needs_classes: bool = False,
    ) -> None:
        one_of(device, ("auto", "cpu", "cuda"), "device")
        self.binary: Binary = target if isinstance(target, Binary) else target.binary
        self.graph = None if isinstance(target, Binary) else target.graph
        self.settings, self.seed, self.device, self.notes = data, seed, device, Notes()
        self.references = {"judge": judge, "surrogate": surrogate}
        wishes = Wishes(network or NetworkSettings(), goal, needs_classes, judge is not None)
        self.subject = Subject(self.binary, self.graph, data, wishes, self.notes)
        self.proposal, self.kind = self.subject.proposal, self.subject.kind
        self.pictures = self.subject.base.features is None
        if wishes.network.stated_kind(goal) is None:
            self.notes.assume("network", self.kind, self.proposal.reason if self.proposal.sure else "it is unclear")
        self._first = self.subject.network(goal, Unheard())
        self._listing = self.subject.labelled(self._first, self.notes)
        self._known: dict[bytes, np.ndarray] = {}
        self._expected = expectation(self.graph) if self.graph and self.pictures else None
        is_float = self.binary.input_dtype.kind == "f"
        self._takes_levels = self.graph is not None and not is_float and takes_levels(self.graph)
        self._differentiable = self.graph is not None and (is_float or self._takes_levels)

    def suitable(self) -> list[tuple[str, str | None]]:
        """The attacks and goals that suit the kind, the data and what was recovered, the most telling first."""
        goals = ["miss"] if self.kind == "classifier" else ["shift"] if self.kind == "regressor" else GOALS[self.kind]
        gradients = self._differentiable
        found: list[tuple[str, str | None]] = []
        if self._listing:
            found += [("pgd", goal) for goal in goals if gradients] + [("square", goals[0])]
            if gradients and self.pictures and self.kind in ("classifier", "detector"):
                found += [("patch", goal) for goal in goals]
        return found + [("deepinversion", None)] * (gradients and self.pictures and self.kind == "classifier")

    @cached_property
    def query_seconds(self) -> float:
        """Of one call of the binary, which is running already."""
        started = time.perf_counter()
        self.binary(np.ones(self.binary.input_shape, self.binary.input_dtype))
        return time.perf_counter() - started

    def run(
        self,
        attack: str | Mapping[str, Any],
        *,
        goal: str | None = None,
        limit: int | None = None,
        deadline: float | None = None,
        jpeg: bool = True,
        decompile_seconds: float | None = None,
        **changes: Any,
    ) -> Result:
        """`attack` is a name or a mapping of `attack` keys, and `changes` override those.

        `limit` takes a part of the data. An evasion starts on no further input once measuring the others would take
        it past `deadline`, which is a value of `time.monotonic()`.
        """
        from btdsec.attacks.models import choose_device
        from btdsec.attacks.pretrained import reference

        keys, device = attack_keys(attack, changes), choose_device(self.device)
        parsed, started = parse_attack(keys), time.perf_counter()
        if parsed.needs_data:
            data_path(self.settings)
        encoding, model = self._encoding, self._model  # their notes belong to every run
        notes = self.notes.copy()
        network = self.subject.network(goal or self.subject.wishes.goal, notes)
        if isinstance(network, Classifier) and isinstance(self._first, Classifier):
            network.names = self._first.names  # the labels may have given them
        network = parsed.check(network)
        name = self.references.get(parsed.reference_key or "") if isinstance(network, Classifier) else None
        judge = reference(name, parsed.reference_key or "", network.classes, device) if name else None
        if model is None:
            notes.warn(NOT_RECOVERED)
        data, victim = self._data.sample(limit, self.seed), Victim(self.binary, encoding, network, self._known)
        timing = {"deadline": deadline, "query_seconds": self.query_seconds} if deadline is not None else {}
        _seed_everything(self.seed)
        setup = Setup(victim, model, data, notes, self.seed, self._doubts(), judge, name, decompile_seconds, jpeg=jpeg)
        outcome = parsed.run(replace(setup, **timing))  # type: ignore[arg-type]
        summary = {
            "name": keys.get("name") or str(keys.get("_target_", "")).rpartition(".")[2],
            "kind": kind_of(keys),
            **outcome.summary(victim, notes, asdict(self.proposal) | {"proposed": self.proposal.kind}),
            "recovered": model is not None,
            "data": {"images": len(data.images), "sha256": data.sha256} if parsed.needs_data else None,
            "device": device.type,
            "seconds": time.perf_counter() - started,
        }
        if model is None:
            summary["headline"] += f" {NOT_RECOVERED}"
        summary["headline"] += self.binary.disclaimer
        return Result(outcome, encoding, summary)

    def _doubts(self) -> list[str]:
        doubts, expected = [] if self.proposal.sure else [self.proposal.doubt], self._expected
        if expected and expected.stated and expected.contradicts(width_of(self._encoding)):
            doubts.append(
                f"{expected.reason}, which suits pixels from 0 to {expected.white}, but it was given a range of "
                f"{width_of(self._encoding):.3g} (check data.scale, mean and std)"
            )
        return doubts

    @cached_property
    def _data(self) -> Dataset:
        shape = self.subject.base.image_shape
        if self._listing is None:
            return Dataset(np.zeros((0, *shape), np.uint8), None, np.zeros(0, str))
        return self._listing.read(shape, self.seed, self.notes)

    @cached_property
    def _encoding(self) -> Encoding:
        def answers(encoding: Encoding, images: np.ndarray) -> np.ndarray:
            if self.graph is None:
                readings = Victim(self.binary, encoding, self._first).readings(images, "a trial of the preprocessing")
            else:
                readings = self._on_pixels(encoding).readings(self._first, images)
            return self._first.decided(readings)

        base, data, classes = self.subject.base, self._data, self._first.classes
        if base.features:
            return base
        return normalisation(base, self.settings, classes, data, answers, self.notes, self._expected)

    @cached_property
    def _module(self) -> nn.Module:
        from btdsec.attacks.models import with_raw_outputs

        assert self.graph is not None
        return with_raw_outputs(self.graph)

    @cached_property
    def _model(self) -> Model | None:
        return None if self.graph is None else self._on_pixels(self._encoding)

    def _on_pixels(self, encoding: Encoding) -> Model:
        from btdsec.attacks.models import Model, choose_device, on_pixels

        module = on_pixels(self._module, encoding, choose_device(self.device), self._takes_levels)
        return Model(module, len(self.binary.output_shapes), self._differentiable)


def _seed_everything(seed: int) -> None:
    """ART draws from all three global generators."""
    import torch

    random.seed(seed)
    np.random.seed(seed)
    torch.manual_seed(seed)
    torch.backends.cudnn.deterministic = True
