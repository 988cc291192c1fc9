"""The ART attacks that a YAML file alone cannot set up."""

from __future__ import annotations

import math
from typing import Any

import numpy as np
import torch
from art.attacks import evasion
from art.estimators.classification import PyTorchClassifier
from torch import nn

from btdsec.attacks.estimators import classifier
from btdsec.attacks.progress import progress

PLACEMENTS = 8


def auto_attack(
    estimator: PyTorchClassifier, *, eps: float, norm: float, batch_size: int, max_iter: int, square_iter: int
) -> evasion.AutoAttack:
    """ART's own ensemble fails on two classes, steps by 0.1 whatever the budget, and takes days on a CPU."""
    shared = {"norm": norm, "eps": eps, "batch_size": batch_size, "verbose": False}
    losses = ["cross_entropy", "difference_logits_ratio"][: estimator.nb_classes - 1]  # the second needs three
    members = [
        evasion.AutoProjectedGradientDescent(
            estimator, eps_step=2 * eps, max_iter=max_iter, nb_random_init=1, loss_type=loss, **shared
        )
        for loss in losses
    ]
    members.append(DeepFool(estimator, max_iter=10, epsilon=0.02, nb_grads=3, verbose=False))
    members.append(evasion.SquareAttack(estimator, max_iter=square_iter, nb_restarts=1, **shared))
    return evasion.AutoAttack(estimator, norm=norm, eps=eps, eps_step=eps, attacks=members, batch_size=batch_size)


class DeepFool(evasion.DeepFool):
    """With fewer gradients than classes, ART 1.20 subtracts the wrong class's logit, and may not move at all.

    So each image is attacked on a model that has only its `nb_grads` likeliest classes.
    """

    def generate(self, x: np.ndarray, y: np.ndarray | None = None, **kwargs: Any) -> np.ndarray:
        results = []
        for image, logits in zip(x, self.estimator.predict(x), strict=True):
            likeliest = np.argsort(-logits)[: max(2, self.nb_grads)].tolist()
            few = classifier(_Columns(self.estimator.model, likeliest), image.shape, len(likeliest))
            attack = evasion.DeepFool(few, self.max_iter, self.epsilon, len(likeliest), verbose=False)
            results.append(attack.generate(image[None]))
        return np.concatenate(results)


class _Columns(nn.Module):
    def __init__(self, model: nn.Module, columns: list[int]) -> None:
        super().__init__()
        self.model, self.columns = model, columns

    def forward(self, pixels: torch.Tensor) -> torch.Tensor:
        return self.model(pixels)[:, self.columns]


class Patch:
    """ART's patch attack, sized by area, which returns patched images and not the patch."""

    def __init__(
        self,
        estimator: PyTorchClassifier,
        *,
        area: float,
        targeted: bool,
        batch_size: int,
        steps: int,
        learning_rate: float,
        rotation_max: float,
    ) -> None:
        channels, height, width = estimator.input_shape
        side = max(1, min(int(math.sqrt(area * height * width)), height - 1, width - 1))
        self.scale, self.steps, self.batch_size = side / min(height, width), steps, batch_size
        self.attack = evasion.AdversarialPatchPyTorch(
            estimator,
            rotation_max=rotation_max,
            scale_min=self.scale * 0.999,  # ART wants a range
            scale_max=self.scale,
            learning_rate=learning_rate,
            max_iter=1,
            batch_size=batch_size,
            patch_shape=(channels, side, side),
            patch_type="square",
            targeted=targeted,
            verbose=False,
        )

    def generate(self, x: np.ndarray, y: np.ndarray) -> np.ndarray:
        # ART counts passes over the data, so the patch's quality would depend on the number of images.
        with progress("patch", self.steps, "step") as bar:
            for _ in range(self.steps):
                rows = np.random.permutation(len(x))[: self.batch_size]
                self.attack.generate(x[rows], y[rows])
                bar.update()
        return self._placed(x, y)

    def _placed(self, x: np.ndarray, y: np.ndarray) -> np.ndarray:
        """The best of a few random placements: an attacker with the network can try them beforehand."""
        best, strongest = x.copy(), np.full(len(x), -np.inf)
        for _ in range(PLACEMENTS):
            patched = self.attack.apply_patch(x, self.scale)
            logits = self.attack.estimator.predict(patched, batch_size=self.batch_size)
            lead = logits[y > 0] - np.where(y > 0, -np.inf, logits).max(1)
            strength = lead if self.attack.targeted else -lead
            best[strength > strongest] = patched[strength > strongest]
            strongest = np.maximum(strength, strongest)
        return best
