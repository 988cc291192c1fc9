"""Projected gradient descent in which each input stops as soon as it has succeeded with a margin.

ART's own takes every step for every input, and then runs the network twice more for a line in its log.
"""

from __future__ import annotations

import numpy as np
import torch
from art.attacks.evasion import ProjectedGradientDescentPyTorch
from torch.nn import functional

from btdsec.attacks.budget import Budget
from btdsec.attacks.encoding import as_pixels
from btdsec.attacks.estimators import LogOdds
from btdsec.attacks.evasion.head import Head
from btdsec.attacks.models import device_of


def is_plain(attack: object) -> bool:
    """Whether this is ART's PGD with none of the options that `descend` lacks."""
    extras = ("decay", "num_random_init", "random_eps", "summary_writer")
    return type(attack) is ProjectedGradientDescentPyTorch and not any(getattr(attack, key) for key in extras)


def descend(
    attack: ProjectedGradientDescentPyTorch, head: Head, clean: np.ndarray, budget: Budget, margin: float
) -> np.ndarray:
    """For the inputs at `head.rows`: the best success among the steps, or else the last step."""
    rows, start = head.rows, torch.from_numpy(as_pixels(clean)).to(device_of(head))
    labels = torch.from_numpy(head.network.labels(head.aims[rows])).to(start.device)
    wanted, sign = functional.one_hot(labels, head.network.classes), -1 if attack.targeted else 1
    best, best_leads = as_pixels(clean), np.full(len(clean), -np.inf)
    x, active = start, np.arange(len(clean))
    for _ in range(attack.max_iter):
        head.rows = rows[active]
        scores, outputs = head.judge(x.requires_grad_())
        leads, pixels = head.won(scores, outputs), x.detach().cpu().numpy()
        if (leads > best_leads[active]).any():
            held = as_pixels(budget.hold(clean[active], pixels))
            if np.abs(held - pixels).max() > 1e-6:  # a step between two levels succeeds only if it does when rounded
                leads = head.try_out(held)
            better = leads > best_leads[active]
            best[active[better]], best_leads[active[better]] = held[better], leads[better]
        going = best_leads[active] < margin
        if not going.any():
            return best
        (gradient,) = torch.autograd.grad(sign * LogOdds()(scores, wanted[active.tolist()]), x)
        active, kept = active[going], going.tolist()
        x = _step(attack, start[active.tolist()], x.detach()[kept], gradient[kept].nan_to_num())
    unsolved = best_leads[active] == -np.inf
    best[active[unsolved]] = x.detach().cpu().numpy()[unsolved]
    return best


def _step(
    attack: ProjectedGradientDescentPyTorch, start: torch.Tensor, x: torch.Tensor, gradient: torch.Tensor
) -> torch.Tensor:
    eps, stride = x.new_tensor(attack.eps), x.new_tensor(attack.eps_step)
    if attack.norm == 2:
        gradient = functional.normalize(gradient.double().flatten(1), eps=1e-300).float().view_as(x)
        return start + ((x + stride * gradient).clamp(0, 1) - start).renorm(2, 0, float(eps))
    return start + ((x + stride * gradient.sign()).clamp(0, 1) - start).clamp(-eps, eps)
