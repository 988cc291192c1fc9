"""The two ART attacks that a YAML file alone cannot set up."""

from __future__ import annotations

import math

import numpy as np
from art.attacks import evasion
from art.estimators.classification import PyTorchClassifier

from btdsec.attacks.progress import progress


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
    members.append(evasion.DeepFool(estimator, max_iter=10, epsilon=0.02, nb_grads=3, verbose=False))
    members.append(evasion.SquareAttack(estimator, max_iter=square_iter, nb_restarts=1, **shared))
    return evasion.AutoAttack(estimator, norm=norm, eps=eps, eps_step=eps, attacks=members, batch_size=batch_size)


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
        return self.attack.apply_patch(x, self.scale)
