"""One attack on one binary: first everything that can be checked at once, then the long work."""

from __future__ import annotations

import random
import time
from collections.abc import Callable, Mapping
from dataclasses import asdict, dataclass
from typing import Any

import numpy as np
import torch
from torch import nn

from btdsec.attacks.data.classes import Classes
from btdsec.attacks.data.dataset import Dataset, list_data
from btdsec.attacks.data.preprocessing import arrangement, normalisation
from btdsec.attacks.data.settings import DataSettings
from btdsec.attacks.encoding import Encoding
from btdsec.attacks.estimators import choose_device, on_pixels
from btdsec.attacks.evasion.attack import Evasion
from btdsec.attacks.evasion.comparison import Comparison
from btdsec.attacks.notes import Notes
from btdsec.attacks.outcome import Attack, Outcome, Setup
from btdsec.attacks.pretrained import reference
from btdsec.attacks.stealing.distillation import Distillation
from btdsec.attacks.stealing.inversion import Inversion
from btdsec.attacks.victim import Binary, Victim, predict
from btdsec.conf.schema import one_of

KINDS: dict[str, Callable[[Mapping[str, Any]], Attack]] = {
    "evasion": Evasion.parse,
    "comparison": Comparison.parse,
    "inversion": Inversion.parse,
    "distillation": Distillation.parse,
}


@dataclass(frozen=True)
class Result:
    outcome: Outcome
    encoding: Encoding
    summary: dict[str, Any]  # "attack" in report.json


def parse_attack(keys: Mapping[str, Any]) -> Attack:
    kind = str(keys.get("kind", "evasion"))
    one_of(kind, KINDS, "attack.kind")
    return KINDS[kind]({key: value for key, value in keys.items() if key != "kind"})


class Assessment:
    """Making one needs only the number of classes, so a mistake shows before the binary is decompiled."""

    def __init__(
        self,
        keys: Mapping[str, Any],
        data: DataSettings,
        classes: int,
        *,
        seed: int = 0,
        device: str = "auto",
        judge: str | None = None,
        surrogate: str | None = None,
    ) -> None:
        self.keys, self.attack, self.settings, self.seed = keys, parse_attack(keys), data, seed
        self.device, self.notes, self.classes = choose_device(device), Notes(), Classes(classes, data.class_names)
        self.listing = list_data(data, self.classes, self.notes) if self.attack.needs_data else None
        self.attack.check(self.classes)
        key = self.attack.reference_key or ""
        self.reference_name = {"judge": judge, "surrogate": surrogate}.get(key)
        self.reference = reference(self.reference_name, key, classes, self.device) if self.reference_name else None

    def run(
        self, module: nn.Module, binary: Binary, input_shape: tuple[int, ...], decompile_seconds: float | None = None
    ) -> Result:
        """`module` takes the binary's input and returns logits."""
        started = time.perf_counter()
        data, encoding = self._inputs(module, input_shape)
        model = on_pixels(module, encoding, self.device)
        victim = Victim(binary, encoding, model)
        _seed_everything(self.seed)
        references = (self.reference, self.reference_name)
        outcome = self.attack.run(
            Setup(victim, model, self.classes, data, self.notes, self.seed, *references, decompile_seconds)
        )
        summary = {
            "name": self.keys.get("name") or str(self.keys.get("_target_", "")).rpartition(".")[2],
            "kind": self.keys.get("kind", "evasion"),
            **describe(outcome, victim, self.classes, self.notes),
            "data": {"images": len(data.images), "sha256": data.sha256} if self.listing else None,
            "device": self.device.type,
            "seconds": time.perf_counter() - started,
        }
        return Result(outcome, encoding, summary)

    def _inputs(self, module: nn.Module, input_shape: tuple[int, ...]) -> tuple[Dataset, Encoding]:
        base = arrangement(input_shape, self.settings, self.notes)
        data = Dataset(np.zeros((0, *base.image_shape), np.uint8), None, np.zeros(0, str))
        if self.listing:
            data = self.listing.read(base.image_shape, self.seed, self.notes)

        def logits(encoding: Encoding, images: np.ndarray) -> np.ndarray:
            return predict(on_pixels(module, encoding, self.device), images)

        return data, normalisation(base, self.settings, self.classes.count, data, logits, self.notes)


def describe(outcome: Outcome, victim: Victim, classes: Classes, notes: Notes) -> dict[str, Any]:
    examples = outcome.examples
    columns = (examples.labels, examples.answers, examples.true_labels, examples.judged)
    used = sorted({int(index) for column in columns if column is not None for index in column})
    return {
        **outcome.summary(),
        "queries": victim.queries,
        "classes": classes.count,
        "class_names": {str(index): classes.name(index) for index in used},
        "encoding": asdict(victim.encoding),
        **asdict(notes),
    }


def _seed_everything(seed: int) -> None:
    """ART draws from all three global generators."""
    random.seed(seed)
    np.random.seed(seed)
    torch.manual_seed(seed)
    torch.backends.cudnn.deterministic = True
