"""An engagement whose data is parted, so that a network is trained on some inputs and attacked on the others."""

from __future__ import annotations

from typing import TYPE_CHECKING

import numpy as np

from btdsec.attacks.data.dataset import Dataset
from btdsec.attacks.encoding import Encoding
from btdsec.attacks.engagement import Engagement
from btdsec.attacks.outcome import as_classifier
from btdsec.attacks.victim import Victim

if TYPE_CHECKING:
    from torch import nn

    from btdsec.attacks.models import Logits
    from btdsec.recovered import Recovered


class Holdout(Engagement):
    @property
    def data(self) -> Dataset:
        return self._data

    @property
    def encoding(self) -> Encoding:
        return self._encoding

    def on(self, target: Recovered, data: Dataset) -> Holdout:
        """The same for another binary and some of the inputs. What was assumed about preprocessing is kept."""
        keys = {"seed": self.seed, "device": self.device, **self.references}
        other = Holdout(target, self.settings, self.subject.wishes.network, **keys)  # type: ignore[arg-type]
        other._data, other._encoding = data, self._encoding
        return other

    def answers(self, images: np.ndarray) -> np.ndarray:
        """The binary's own classes."""
        victim = Victim(self.binary, self._encoding, self._first, self._known)
        return self._first.decided(victim.readings(images, "clean inputs", remember=True))

    def logits(self) -> tuple[Logits, nn.Module]:
        """The function from pixels to logits, and the module inside it that holds the weights of model.safetensors."""
        from btdsec.attacks.models import Logits

        assert self._model is not None
        return Logits(self._model, as_classifier(self._first, "harden")), self._module
