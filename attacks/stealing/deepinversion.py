"""DeepInversion (Yin et al., 2020) as an ART attack: images of a class, from the weights alone."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from art.attacks.attack import InferenceAttack
from art.estimators.classification import PyTorchClassifier
from torch.nn import functional

from btdsec.attacks.stealing.canvas import Canvas, jitter, total_variation
from btdsec.attacks.stealing.prior import FeaturePrior

SMALLEST_HALVED = 128  # below this side, a half-size image loses the detail that tells classes apart
GRAIN = 0.03  # noise that drowns faint patterns, which only the attacked network would respond to
ExtraLoss = Callable[[torch.Tensor, torch.Tensor], torch.Tensor]


class DeepInversion(InferenceAttack):
    """`infer(None, classes)` returns one image per class. The model must take NCHW pixels from 0 to 1."""

    _estimator_requirements = (PyTorchClassifier,)

    def __init__(
        self,
        estimator: PyTorchClassifier,
        *,
        coarse_steps: int = 380,
        fine_steps: int = 70,
        coarse_rate: float = 0.07,
        fine_rate: float = 0.04,
        prior_weight: float = 8.0,
        smoothness: float = 12.0,
        logit_weight: float = 1.0,
        smallest_crop: float = 0.7,
        spread: float = 0.01,
    ) -> None:
        super().__init__(estimator)
        self.model, self.device = estimator.model.eval(), estimator.device
        self.shape: tuple[int, int, int] = tuple(estimator.input_shape)
        self.stages = [(self._coarse_shape(), coarse_steps, coarse_rate)] if coarse_steps else []
        self.stages.append((self.shape, fine_steps, fine_rate))
        self.prior = FeaturePrior(self.model, self.shape, self.device)
        self.prior_weight, self.smoothness, self.logit_weight = prior_weight, smoothness, logit_weight
        self.smallest_crop, self.spread = smallest_crop, spread

    def infer(self, x: np.ndarray | None, y: np.ndarray | None = None, **kwargs: Any) -> np.ndarray:
        """`extra_loss(images, logits)` is added to the loss; `on_step(share)` hears what share each step has done."""
        on_step = kwargs.get("on_step", lambda share: None)
        classes = torch.as_tensor(np.arange(self.estimator.nb_classes) if y is None else y, device=self.device)
        canvas = Canvas(len(classes), self.stages[0][0], self.spread).to(self.device)
        work = sum(steps * shape[1] * shape[2] for shape, steps, _ in self.stages)
        for shape, steps, rate in self.stages:
            canvas = canvas.resized(shape)
            optimiser = torch.optim.Adam(canvas.parameters(), rate, betas=(0.9, 0.99))
            decay = torch.optim.lr_scheduler.CosineAnnealingLR(optimiser, steps)
            for _ in range(steps):
                optimiser.zero_grad()
                self._loss(canvas(), classes, kwargs.get("extra_loss")).backward()
                optimiser.step()
                decay.step()
                on_step(shape[1] * shape[2] / work)
        return canvas().detach().cpu().numpy()

    def _loss(self, images: torch.Tensor, classes: torch.Tensor, extra: ExtraLoss | None) -> torch.Tensor:
        # Grey classifiers mostly read writing, which a mirror changes.
        views = jitter(images, flip=self.shape[0] == 3, smallest_crop=self.smallest_crop)
        views = views + GRAIN * torch.randn_like(views)
        with self.prior.watching() as seen:
            logits = self.model(views.contiguous(memory_format=torch.channels_last))
        lead = logits.gather(1, classes[:, None]).mean() - logits.mean()
        loss = functional.cross_entropy(logits, classes) - self.logit_weight * lead
        loss = loss + self.prior_weight * self.prior.error(seen) + self.smoothness * total_variation(images)
        return loss + extra(views, logits) if extra else loss

    def _coarse_shape(self) -> tuple[int, int, int]:
        """Half the size, at a quarter of the cost, if the network takes it."""
        channels, height, width = self.shape
        if min(height, width) < SMALLEST_HALVED:
            return self.shape
        half = (channels, height // 2, width // 2)
        try:
            logits = self.model(torch.zeros(4, *half, device=self.device))
        except (RuntimeError, IndexError):  # a layer after a flatten fixes the size
            return self.shape
        return half if logits.shape == (4, self.estimator.nb_classes) else self.shape
