"""Models as ART should see them: pixels in, logits of an ordinary size out."""

from __future__ import annotations

import numpy as np
import torch
from art.estimators.classification import PyTorchClassifier
from torch import nn

from btdsec.attacks.models import BATCH, device_of, predict

# How far the top logit of a trained classifier lies above the mean, and above the second.
USUAL_LEAD = (3.0, 12.0)
USUAL_MARGIN = 6.0


class Scaled(nn.Module):
    def __init__(self, model: nn.Module, factor: float) -> None:
        super().__init__()
        self.model, self.factor = model, factor

    def forward(self, pixels: torch.Tensor) -> torch.Tensor:
        return self.model(pixels) * self.factor


class LogOdds(nn.Module):
    """`log((1 - p) / p)` for the label's probability.

    Cross-entropy is the softplus of this, so each image's gradient points the same way. Unlike
    cross-entropy's, it does not round to zero where the model is very sure.
    """

    def forward(self, logits: torch.Tensor, one_hot: torch.Tensor) -> torch.Tensor:
        chosen = one_hot > 0.5
        return (logits.masked_fill(chosen, -torch.inf).logsumexp(1) - logits[chosen]).sum()


def white_box(model: nn.Module, samples: np.ndarray) -> PyTorchClassifier:
    """ART's margins and losses assume logits of about ten, so others are scaled to that on `samples`."""
    logits = np.sort(predict(model, samples[:BATCH]), axis=1)
    lead = max(float(np.median(logits[:, -1] - logits.mean(1))), 1e-12)
    margin = max(float(np.median(logits[:, -1] - logits[:, -2])), 1e-12)
    factor = min(float(np.clip(lead, *USUAL_LEAD)) / lead, USUAL_MARGIN / margin)
    return classifier(Scaled(model, factor), samples.shape[1:], logits.shape[1])


def classifier(
    model: nn.Module,
    shape: tuple[int, ...],
    classes: int,
    loss: nn.Module | None = None,
    optimiser: torch.optim.Optimizer | None = None,
) -> PyTorchClassifier:
    device = "cpu" if device_of(model).type == "cpu" else "gpu"
    return PyTorchClassifier(
        model.eval(), loss or LogOdds(), shape, classes, optimiser, clip_values=(0.0, 1.0), device_type=device
    )
