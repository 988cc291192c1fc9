"""Adversarial fine-tuning with ART's trainers: PGD (Madry et al., 2018) and TRADES (Zhang et al., 2019)."""

from __future__ import annotations

import io
import math
from contextlib import redirect_stderr
from typing import Self

import numpy as np
import torch
from art.attacks.evasion import ProjectedGradientDescentPyTorch
from art.data_generators import DataGenerator
from art.defences.trainer import AdversarialTrainer, AdversarialTrainerTRADESPyTorch
from torch import nn

from btdsec.attacks.encoding import as_pixels
from btdsec.attacks.estimators import classifier
from btdsec.attacks.progress import progress
from btdsec.hardening.options import Options
from btdsec.hardening.trainable import Trainable

WARM_UP = 0.15  # of the steps, over which the budget grows; at once, it can collapse the network to one answer
REACH = 2.5  # budgets that the attack's steps add up to


class _Deployed(nn.Module):
    """Stays in evaluation mode, since a BatchNorm's statistics in the binary are fixed."""

    def __init__(self, logits: nn.Module) -> None:
        super().__init__()
        self.logits = logits.eval()

    def train(self, mode: bool = True) -> Self:
        return self

    def forward(self, pixels: torch.Tensor) -> torch.Tensor:
        return self.logits(pixels)


class _Batches(DataGenerator):
    """Random batches, as one epoch of so many steps."""

    def __init__(self, images: np.ndarray, labels: np.ndarray, options: Options, seed: int) -> None:
        super().__init__(options.steps * options.batch_size, options.batch_size)
        self.images, self.labels, self.rng = images, labels, np.random.default_rng(seed)

    def get_batch(self) -> tuple[np.ndarray, np.ndarray]:
        rows = self.rng.integers(len(self.images), size=self.batch_size)
        return as_pixels(self.images[rows]), self.labels[rows]


def fine_tune(
    logits: nn.Module,
    trainable: Trainable,
    images: np.ndarray,
    one_hot: np.ndarray,
    *,
    eps: float,
    options: Options,
    seed: int,
) -> None:
    """`logits` takes pixels, and holds the trainable weights."""
    np.random.seed(seed)  # ART draws from the global generators
    torch.manual_seed(seed)
    optimiser = torch.optim.Adam(trainable.groups(options.rate))
    decay = torch.optim.lr_scheduler.LambdaLR(
        optimiser, lambda step: (1 + math.cos(math.pi * step / options.steps)) / 2
    )
    estimator = classifier(_Deployed(logits), images.shape[1:], one_hot.shape[1], nn.CrossEntropyLoss(), optimiser)
    keys = {"max_iter": options.attack_steps, "num_random_init": 1, "batch_size": options.batch_size, "verbose": False}
    attack = ProjectedGradientDescentPyTorch(estimator, **keys)

    def set_budget(step: int) -> None:
        size = eps * min(1, (step + 1) / (WARM_UP * options.steps))
        attack.set_params(eps=size, eps_step=min(1, REACH / options.attack_steps) * size)

    def stepped(*_: object) -> None:
        decay.step()
        set_budget(decay.last_epoch)
        bar.update()

    set_budget(0)
    optimiser.register_step_post_hook(stepped)
    trainer = (
        AdversarialTrainerTRADESPyTorch(estimator, attack, options.beta)
        if options.trainer == "trades"
        else AdversarialTrainer(estimator, attack, ratio=1)
    )
    # ART's trainers draw bars of their own, which count epochs.
    with progress("Training", options.steps, "step") as bar, redirect_stderr(io.StringIO()):
        trainer.fit_generator(_Batches(images, one_hot, options, seed), nb_epochs=1)
