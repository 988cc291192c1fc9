"""Any kind of network as a classifier, which is what ART's attacks take."""

from __future__ import annotations

import numpy as np
import torch
from torch import nn

from btdsec.attacks.models import Model, batches, device_of
from btdsec.attacks.networks.base import Network
from btdsec.tracer.errors import InputError

# How far the top logit of a trained classifier lies above the mean, and at most above the second.
USUAL_LEAD, USUAL_MARGIN = 8.0, 6.0
SAMPLES = 4


class Head(nn.Module):
    """From pixels to a kind's `scores`, for the inputs at `rows` of a trial.

    ART cuts batches up without saying which inputs are left, and most kinds judge each input against an aim of its
    own. So a caller sets `rows`, and hands ART either one input or an attack that keeps the batch whole.
    """

    def __init__(self, model: Model, network: Network, aims: np.ndarray) -> None:
        super().__init__()
        self.model, self.network, self.aims = model, network, aims
        self.rows, self.gain = np.arange(len(aims)), 1.0

    @property
    def takes_any_batch(self) -> bool:
        return self.network.kind == "classifier"

    @torch.no_grad()
    def calibrate(self, clean: np.ndarray) -> None:
        """ART's margins and losses assume logits of about ten, and a gain on a classifier's changes no answer."""
        if self.network.kind == "classifier":
            logits = torch.cat([self(batch) for batch in batches(self, clean[:SAMPLES])]).sort(1).values
            lead, margin = (logits[:, -1] - logits.mean(1)).mean(), (logits[:, -1] - logits[:, -2]).mean()
            self.gain /= max(float(lead) / USUAL_LEAD, float(margin) / USUAL_MARGIN, 1e-12)

    def forward(self, pixels: torch.Tensor) -> torch.Tensor:
        return self.judge(pixels)[0]

    def judge(self, pixels: torch.Tensor) -> tuple[torch.Tensor, tuple[torch.Tensor, ...]]:
        """The scores, and the model's own outputs."""
        if not self.takes_any_batch and len(self.rows) not in (1, len(pixels)):
            raise InputError(f"This attack regroups its inputs, which network={self.network.kind} cannot follow.")
        outputs, raw = self.model(pixels)
        aims = torch.from_numpy(self.aims[self.rows]).float().to(device_of(self))
        return self.gain * self.network.scores(outputs, raw, aims), outputs

    def leads(self, scores: torch.Tensor) -> torch.Tensor:
        """How far each input is past the goal's boundary, in logits."""
        labels = torch.from_numpy(self.network.labels(self.aims[self.rows])).to(scores.device)[:, None]
        own = scores.gather(1, labels)[:, 0] - scores.scatter(1, labels, -torch.inf).amax(1)
        return own if self.network.goal == "hit" else -own

    def won(self, scores: torch.Tensor, outputs: tuple[torch.Tensor, ...]) -> np.ndarray:
        """`leads` where the kind's own rule finds a success on the model, and elsewhere minus infinity."""
        leads = self.leads(scores.detach()).cpu().numpy()
        if (leads > 0).any():
            readings = self.network.read(tuple(each.detach().cpu().numpy() for each in outputs))
            return np.where((leads > 0) & self.network.succeeded(readings, self.aims[self.rows]), leads, -np.inf)
        return np.full(len(leads), -np.inf)

    @torch.no_grad()
    def ties(self, pixels: np.ndarray) -> np.ndarray:
        """Whether each input is past the boundary ahead of the last rounding, but not after it."""
        scores, outputs = self.judge(torch.from_numpy(pixels).to(device_of(self)))
        return (self.leads(scores).cpu().numpy() > 0) & np.isneginf(self.won(scores, outputs))

    @torch.no_grad()
    def try_out(self, pixels: np.ndarray) -> np.ndarray:
        return self.won(*self.judge(torch.from_numpy(pixels).to(device_of(self))))
