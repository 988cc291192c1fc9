"""The feature statistics that DeepInversion holds its images to."""

from __future__ import annotations

import math
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import nn

from btdsec.attacks.stealing.canvas import dead_leaves

DEPTH = 0.75  # the last layers' statistics describe classes, and would pull against the target class
SAMPLES = 64
DEAD = 1e-3  # a channel whose deviation is below this share of its layer's mean carries no signal
Moments = tuple[torch.Tensor, torch.Tensor]


class FeaturePrior:
    """Channel means and deviations: BatchNorm's own if the binary keeps them, or else those of synthetic images."""

    def __init__(self, model: nn.Module, shape: tuple[int, int, int], device: torch.device) -> None:
        self.norms = [layer for layer in model.modules() if isinstance(layer, nn.BatchNorm2d) and _has_data(layer)]
        convolutions = [layer for layer in model.modules() if isinstance(layer, nn.Conv2d)]
        layers = self.norms or convolutions
        self.layers = layers[: math.ceil(DEPTH * len(layers))]
        self.name = "batchnorm" if self.norms else "dead-leaves" if convolutions else "none"
        self.wanted = self._stored() if self.norms else self._sampled(model, shape, device)

    @contextmanager
    def watching(self) -> Iterator[dict[nn.Module, Moments]]:
        """Collect each layer's moments from the forward pass that runs inside."""
        seen: dict[nn.Module, Moments] = {}

        def record(layer: nn.Module, inputs: tuple[torch.Tensor, ...], output: torch.Tensor) -> None:
            mean, mean_square = _RawMoments.apply(inputs[0] if self.norms else output)
            seen[layer] = mean, (mean_square - mean * mean).clamp(min=1e-12).sqrt()

        with ExitStack() as hooks:
            for layer in self.layers:
                hooks.enter_context(layer.register_forward_hook(record))
            yield seen

    def error(self, seen: dict[nn.Module, Moments]) -> torch.Tensor | float:
        """The mean error of the moments, in units of the wanted deviation."""
        total: torch.Tensor | float = 0.0
        for layer, (mean, deviation) in seen.items():
            wanted_mean, unit = self.wanted[layer]
            alive = unit >= DEAD * unit.mean()
            errors = ((mean - wanted_mean).abs() + (deviation - unit).abs())[alive] / unit[alive]
            total = total + errors.mean() / len(seen)
        return total

    def _stored(self) -> dict[nn.Module, Moments]:
        return {
            norm: (norm.get_buffer("running_mean"), (norm.get_buffer("running_var") + norm.eps).sqrt())
            for norm in self.norms
        }

    def _sampled(self, model: nn.Module, shape: tuple[int, int, int], device: torch.device) -> dict[nn.Module, Moments]:
        with torch.no_grad(), self.watching() as seen:
            model(dead_leaves(SAMPLES, shape).to(device))
        return seen


class _RawMoments(torch.autograd.Function):
    """Each channel's mean and mean square. Autograd's own gradient takes six passes over the features, and this one."""

    @staticmethod
    def forward(context: Any, features: torch.Tensor) -> Moments:
        context.save_for_backward(features)
        return features.mean((0, 2, 3)), features.square().mean((0, 2, 3))

    @staticmethod
    def backward(context: Any, *gradients: torch.Tensor) -> torch.Tensor:
        (features,) = context.saved_tensors
        of_mean, of_square = (each.view(-1, 1, 1) / features[:, 0].numel() for each in gradients)
        return torch.addcmul(of_mean, features, 2 * of_square)


def _has_data(norm: nn.BatchNorm2d) -> bool:
    """A bare scale and shift can be written as a BatchNorm, with means of zero that describe no data."""
    return norm.running_mean is not None and bool(norm.running_mean.any())
