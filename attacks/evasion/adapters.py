"""The ART attacks that a YAML file alone cannot set up."""

from __future__ import annotations

import math
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any
from unittest.mock import patch

import numpy as np
import torch
from art.attacks import evasion
from art.estimators.classification import PyTorchClassifier
from torch import nn

from btdsec.attacks.encoding import LEVELS
from btdsec.attacks.estimators import classifier
from btdsec.attacks.evasion.head import Head
from btdsec.attacks.evasion.oracle import black_box
from btdsec.attacks.models import device_of
from btdsec.attacks.progress import progress

PLACEMENTS = 8
SMALLEST_CANVAS = 10  # Square starts an L2 search from five by five tiles, and a tile of one pixel divides by zero
MOST_OBLONG = 8


@contextmanager
def seeded() -> Iterator[None]:
    """Some of ART's attacks start a generator of their own from the system's entropy, and so ignore `seed`."""

    class Derived(np.random.RandomState):
        def __init__(self, seed: Any = None) -> None:
            super().__init__(np.random.randint(2**31) if seed is None else seed)

    with patch.object(np.random, "RandomState", Derived):
        yield


class Square(evasion.SquareAttack):
    """ART's fails where its largest square does not fit, as in an oblong or a small image or a row of features.

    Such an input is searched on a square canvas, from which each of its values takes its change.
    """

    def generate(self, x: np.ndarray, y: np.ndarray | None = None, **kwargs: Any) -> np.ndarray:
        height, width = x.shape[2:]
        fits = math.sqrt(self.p_init * height * width) + 2 < min(height, width)
        if fits and (self.norm != 2 or SMALLEST_CANVAS <= height <= width):
            return super().generate(x, y, **kwargs)
        labels = self.estimator.predict(x) if y is None else y
        return np.concatenate([self._on_canvas(image, label) for image, label in zip(x, labels, strict=True)])

    def _on_canvas(self, image: np.ndarray, label: np.ndarray) -> np.ndarray:
        channels, height, width = image.shape
        columns = (
            math.ceil(math.sqrt(height * width)) if max(height, width) > MOST_OBLONG * min(height, width) else width
        )
        rows = math.ceil(height * width / columns)
        side, cell = max(rows, columns, SMALLEST_CANVAS), np.arange(height * width).reshape(height, width)
        down, across = cell // columns * side // rows, cell % columns * side // columns
        shrink = 0.25 / self.eps  # so that no change leaves the canvas, which is grey

        def painted(canvas: np.ndarray) -> np.ndarray:
            change = np.nan_to_num(canvas - 0.5)[:, :, down, across] / shrink
            if self.norm == 2:
                change *= self.eps / np.sqrt(np.square(change).sum((1, 2, 3), keepdims=True)).clip(1e-12)
            return (image + change).clip(0, 1).astype(np.float32)

        shape = (channels, side, side)
        estimator = black_box(lambda canvas: self.estimator.predict(painted(canvas)), shape, len(label))
        search = {"max_iter": self.max_iter, "nb_restarts": self.nb_restarts, "verbose": False}
        attack = evasion.SquareAttack(estimator, self.norm, eps=0.25, p_init=min(self.p_init, 0.45), **search)
        return painted(attack.generate(np.full((1, *shape), 0.5, np.float32), label[None]))


class HopSkipJump(evasion.HopSkipJump):
    """ART's probes the boundary with steps far below one 8-bit level, which rounding would erase."""

    def _compute_delta(
        self, current_sample: np.ndarray, original_sample: np.ndarray, *args: Any, **kwargs: Any
    ) -> float:
        delta = super()._compute_delta(current_sample, original_sample, *args, **kwargs)
        on_grid = np.allclose(original_sample * LEVELS, np.rint(original_sample * LEVELS), atol=1e-3)
        return max(delta, math.sqrt(current_sample.size) / LEVELS) if on_grid else delta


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
    members.append(Square(estimator, max_iter=square_iter, nb_restarts=1, **shared))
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
        head: Head = self.attack.estimator.model
        places = self._places(head, x.shape[2:])
        # ART counts passes over the data, so the patch's quality would depend on the number of images.
        with progress("patch", self.steps, "step") as bar:
            for _ in range(self.steps):
                head.rows = rows = np.random.permutation(len(x))[: self.batch_size if head.takes_any_batch else 1]
                self.attack.generate(x[rows], y[rows], mask=None if places is None else places[rows])
                bar.update()
        return np.stack([self._placed(head, row, image, places) for row, image in enumerate(x)])

    def _places(self, head: Head, size: tuple[int, ...]) -> np.ndarray | None:
        """For each image, where the patch's centre may lie: near the object, if the goal is about one."""
        if (sites := head.network.sites(head.aims)) is None:
            return None
        side = math.ceil(self.scale * min(size))
        centres = np.rint(sites[:, ::-1]).clip(side // 2, np.subtract(size, side - side // 2 + 1))
        return np.abs(np.indices(size) - centres[:, :, None, None]).max(1) <= side // 4

    @torch.no_grad()
    def _placed(self, head: Head, row: int, image: np.ndarray, places: np.ndarray | None) -> np.ndarray:
        """The best of a few random placements: an attacker with the network can try them beforehand."""
        head.rows, mask = np.array([row]), None if places is None else places[[row]]
        tries = [self.attack.apply_patch(image[None], self.scale, mask=mask) for _ in range(PLACEMENTS)]
        return max(tries, key=lambda patched: float(head.leads(head(torch.tensor(patched).to(device_of(head))))))[0]
