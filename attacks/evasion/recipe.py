"""An evasion attack's YAML file: our keys, and the arguments of an ART class."""

from __future__ import annotations

import inspect
import math
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field, fields
from typing import Any

import numpy as np
from hydra.utils import get_object

from btdsec.attacks.budget import Budget, budget_for
from btdsec.attacks.data.features import Features
from btdsec.attacks.encoding import LEVELS
from btdsec.attacks.networks.base import Network
from btdsec.conf.schema import build, number, one_of, refuse_unknown, within
from btdsec.tracer.errors import BtdsecError, InputError

USUAL_LINF = 8 / LEVELS
USUAL_RMS = 4 / LEVELS  # an L2 budget means little until the number of pixels is known
# ART's own classes, and those that mend them.
MENDED = {"SquareAttack": "Square", "HopSkipJump": "HopSkipJump"}
# These take a limit for each value.
TAKE_LIMITS = ("FastGradientMethod", "BasicIterativeMethod", "MomentumIterativeMethod", "ProjectedGradientDescent")


@dataclass(frozen=True)
class Recipe:
    _target_: str = ""
    name: str = ""
    access: str = "weights"  # or only the binary's "scores", or only its "labels"
    eps: Any = "auto"
    norm: Any = "inf"
    area: float | None = None
    target_class: int | str | None = None
    step: float = 0.25
    queries: int = 1000
    batch_size: int = 16
    minimal: bool = False  # it stops on the decision boundary
    universal: bool = False  # it needs all images at once
    margin: Any = None  # in logits: PGD leaves an input once it has succeeded by this much
    options: dict = field(default_factory=dict)

    @classmethod
    def parse(cls, values: Mapping[str, Any], prefix: str = "attack.") -> Recipe:
        """Quick, as it imports no ART class. `check_options` does."""
        ours = cls._ours()
        options = {key: value for key, value in values.items() if key not in ours}
        recipe = build(cls, {key: values[key] for key in ours if key in values} | {"options": options}, prefix)
        if "targeted" in options:
            raise InputError(f"There is no key {prefix}targeted. Name the class to hit in {prefix}target_class.")
        return recipe

    @classmethod
    def _ours(cls) -> list[str]:
        return [each.name for each in fields(cls) if each.name != "options"]

    def check_options(self, prefix: str = "attack.") -> None:
        refuse_unknown(self.options, [*self._ours(), *self.parameters], prefix)
        if self.target_class is not None and "targeted" not in self.parameters:
            raise InputError(f"{self.title} cannot aim at a class. Drop {prefix}target_class, or use attack=pgd.")
        if self.eps is None and ("eps" in self.parameters or self.access != "weights"):
            raise InputError(f"{self.title} needs a budget. Set attack.eps, for example to 8/255.")

    def check_data(self, *, pictures: bool) -> None:
        if pictures and self.eps not in (None, "auto") and number(self.eps, "attack.eps") * LEVELS < 1 - 1e-4:
            raise InputError(
                f"attack.eps={self.eps} is below one 8-bit level, so no pixel could change. Give 1/255 or more."
            )
        if not pictures and self._target_.endswith(".Patch"):
            raise InputError("attack=patch needs pictures, and data.path holds features. Try attack=pgd.")

    def __post_init__(self) -> None:
        one_of(self.access, ("weights", "scores", "labels"), "attack.access")
        one_of(self.norm, ("inf", math.inf, 2), "attack.norm")
        within(self.area, "attack.area", 0.001, 1)
        within(self.step, "attack.step", 0.001, 2)
        within(self.queries, "attack.queries", 1)
        within(self.batch_size, "attack.batch_size", 1)
        if self.margin not in (None, "auto") and not (type(self.margin) in (int, float) and self.margin >= 0):
            raise InputError(f"attack.margin={self.margin} is not possible. Give auto, null, or a number from 0.")
        if self.eps not in (None, "auto"):
            _check_units(self.eps, self.norm == 2)

    @property
    def title(self) -> str:
        return self.name or self._target_.rpartition(".")[2]

    @property
    def maker(self) -> Callable[..., Any]:
        name = self._target_.rpartition(".")[2]
        mended = self._target_.startswith("art.") and name in MENDED
        try:
            return get_object(f"btdsec.attacks.evasion.adapters.{MENDED[name]}" if mended else self._target_)
        except (ImportError, ValueError) as cause:
            advice = "Name a class such as art.attacks.evasion.BasicIterativeMethod."
            raise InputError(f"attack._target_={self._target_!r} cannot be imported. {advice}") from cause

    @property
    def parameters(self) -> list[str]:
        """Those of the ART class, after its estimator."""
        return list(inspect.signature(self.maker).parameters)[1:]

    def budget(self, image_shape: tuple[int, ...], features: Features | None = None) -> Budget:
        if self.eps == "auto":
            eps = USUAL_RMS * math.sqrt(math.prod(image_shape)) if self.norm == 2 else USUAL_LINF
        else:
            eps = self.eps and number(self.eps, "attack.eps")
        return budget_for(features, eps, "2" if self.norm == 2 else "inf", self.area)

    def build(self, estimator: Any, budget: Budget, network: Network) -> Any:
        """The ART attack. It is handed the budget under whichever of ART's usual names it takes."""
        eps: Any = budget.usable_eps
        if np.ndim(budget.limits) and budget.norm == "inf" and self._target_.rpartition(".")[2].startswith(TAKE_LIMITS):
            eps = np.maximum(budget.limits, 1e-12).astype(np.float32)
        offered = {
            "eps": eps,
            "eps_step": None if eps is None else eps * self.step,
            "norm": 2 if budget.norm == "2" else np.inf,
            "area": budget.area,
            "targeted": self.target_class is not None,
            "batch_size": self.batch_size,
            "verbose": False,
        }
        arguments = {key: value for key, value in offered.items() if key in self.parameters and value is not None}
        steps = {"max_iter": network.steps} if self.options.get("max_iter") == "auto" else {}
        with self.blamed():
            return self.maker(estimator, **arguments | self.options | steps)

    @contextmanager
    def blamed(self) -> Iterator[None]:
        try:
            yield
        except (BtdsecError, MemoryError):
            raise
        except Exception as cause:  # ART has no error class of its own for a bad argument
            raise InputError(f"ART's {self.title} failed: {cause}\nCheck the attack's keys with --cfg.") from cause


def _check_units(written: object, l2: bool) -> None:
    eps = number(written, "attack.eps")
    if eps >= 1 and not l2:
        raise InputError(
            f"attack.eps={written} would allow any image, as eps is in pixel units from 0 to 1. "
            f"For {eps:g} levels of 255, write attack.eps={eps:g}/255."
        )
    if eps <= 0:
        raise InputError(f"attack.eps={written} allows no change. Give a budget such as 8/255.")
