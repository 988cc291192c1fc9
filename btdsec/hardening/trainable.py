"""The weights of a module that can be written back, made trainable. All others stay frozen."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping
from functools import partial

import numpy as np
import torch
from torch import nn
from torch.nn.utils import parametrize

from btdsec.attacks.networks.base import steered
from btdsec.patching.patcher import Patcher

LEVELS = 127  # an int8 weight keeps within this, unless it began outside


class _Rounded(nn.Module):
    """Whole numbers within bounds, with the gradient passed straight through."""

    def __init__(self, low: float, high: float) -> None:
        super().__init__()
        self.low, self.high = low, high

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return steered(x.round().clamp(self.low, self.high), x)


def writable_masks(patcher: Patcher) -> dict[str, np.ndarray]:
    """For each layer's weight and bias, the elements that may change. Statistics and scales are kept."""
    users = Counter(patcher.constants.values())
    own = {key: tensor for key, tensor in patcher.constants.items() if key.endswith((".weight", ".bias"))}
    own = {key: tensor for key, tensor in own.items() if tensor.dtype != np.int64 and "quantize" not in key}
    masks = patcher.writable(own.values())
    return {key: masks[t].reshape(patcher.weights[key].shape) & (users[t] == 1) for key, t in own.items()}


class Trainable:
    """`module` holds the tensors under the names of model.safetensors."""

    def __init__(self, module: nn.Module, masks: Mapping[str, np.ndarray]) -> None:
        self._module, self.parameters = module, dict[str, torch.Tensor]()
        for key, mask in masks.items():
            if mask.any():
                self.parameters[key] = parameter = self._released(*self._owner(key))
                parameter.register_hook(partial(torch.mul, torch.from_numpy(mask).to(parameter.device)))

    def groups(self, rate: float) -> list[dict[str, object]]:
        """For an optimiser. Folding leaves each layer at a scale of its own, so each steps in proportion to it."""
        sizes = {key: float(each.detach().square().mean().sqrt()) for key, each in self.parameters.items()}
        return [{"params": [self.parameters[key]], "lr": rate * size} for key, size in sizes.items()]

    def values(self, like: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
        trained = {key: getattr(*self._owner(key)).detach().cpu().numpy() for key in self.parameters}
        return {**like, **{key: value.astype(like[key].dtype) for key, value in trained.items()}}

    def _owner(self, key: str) -> tuple[nn.Module, str]:
        layer, _, role = key.rpartition(".")
        return self._module.get_submodule(layer), role

    @staticmethod
    def _released(layer: nn.Module, role: str) -> torch.Tensor:
        tensor = getattr(layer, role)
        parameter = nn.Parameter(tensor.detach() if tensor.is_floating_point() else tensor.float())
        delattr(layer, role)
        layer.register_parameter(role, parameter)
        if not tensor.is_floating_point():
            bound = LEVELS if tensor.dtype == torch.int8 else 2**30
            parametrize.register_parametrization(layer, role, _Rounded(min(-bound, int(tensor.min())), bound))
        return parameter
