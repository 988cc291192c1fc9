"""What every kind of network provides. Budgets, controls and the measurement on the binary are common to all."""

from __future__ import annotations

from abc import ABC, abstractmethod
from dataclasses import asdict, dataclass, field
from typing import TYPE_CHECKING, Any, ClassVar, NoReturn

import numpy as np

from btdsec.attacks.data.dataset import Dataset
from btdsec.attacks.networks.ends import Ends, Outputs
from btdsec.attacks.networks.settings import NetworkSettings
from btdsec.attacks.notes import Notes
from btdsec.attacks.rates import Rate
from btdsec.tracer.errors import InputError

if TYPE_CHECKING:  # a mistake is refused before torch is imported
    from torch import Tensor

    Tensors = tuple[Tensor, ...]

ONE_ANSWER = "the binary gives every input the same answer, so the preprocessing (data.scale, mean, std) may be wrong"


class Misfit(InputError):
    """The outputs are not those of the kind, or of any kind."""

    def __init__(self, message: str, graph_may_help: bool = False) -> None:
        super().__init__(message)
        self.graph_may_help = graph_may_help


@dataclass(frozen=True)
class Choice:
    """The inputs that count, because they need the attack."""

    rows: np.ndarray  # in the data set
    aims: np.ndarray  # for each, what its reading is compared with: a label, a reference's embedding, a clean mask
    references: np.ndarray | None = None  # for each, the row that it is paired with
    accuracy: Rate | None = None
    doubts: list[str] = field(default_factory=list)  # why no verdict can rest on these inputs


@dataclass(frozen=True)
class Context:
    ends: Ends
    size: tuple[int, int]  # the input's height and width
    class_names: list | dict | str | None = None


class Network(ABC):
    """One kind of network, with one goal, fitted to the outputs of one binary. Making one raises if they do not fit."""

    kind: ClassVar[str]
    steps: ClassVar[int] = 40  # of an attack whose max_iter is auto
    margin: ClassVar[float] = 0.5  # the lead in `scores` at which an attack whose margin is auto stops
    classes = 2  # of `scores`

    def __init__(self, settings: NetworkSettings, goal: str, context: Context, notes: Notes) -> None:
        self.settings, self.goal, self.context, self.ends = settings, goal, context, context.ends

    @abstractmethod
    def read(self, outputs: Outputs) -> np.ndarray:
        """What an application would make of the outputs: one *reading* for each input."""

    @abstractmethod
    def choose(self, readings: np.ndarray, data: Dataset, notes: Notes) -> Choice:
        """From the readings of the clean data. This also settles whatever is taken from the data, as a threshold."""

    @abstractmethod
    def succeeded(self, readings: np.ndarray, aims: np.ndarray) -> np.ndarray:
        """The one definition of success."""

    @abstractmethod
    def scores(self, outputs: Tensors, raw: Tensors, aims: Tensor) -> Tensor:
        """The loss, as the logits of a classifier that ART can attack. `raw` lies ahead of any monotonic last layer."""

    @property
    @abstractmethod
    def aim(self) -> str:
        """Words that complete "They win with"."""

    def decided(self, readings: np.ndarray) -> np.ndarray:
        """The readings with each tie given to the first class, as an application's argmax does."""
        return readings

    def labels(self, aims: np.ndarray) -> np.ndarray:
        """The class of `scores` to miss, or under the goal "hit" to hit."""
        return np.zeros(len(aims), np.int64)

    def answers(self, readings: np.ndarray, aims: np.ndarray) -> np.ndarray:
        """The class of `scores` that each reading stands for."""
        return self.succeeded(readings, aims).astype(np.int64)

    def figures(self, readings: np.ndarray, aims: np.ndarray) -> dict[str, np.ndarray]:
        """Numbers for each input, which the report gives for the clean input, the example and noise."""
        return {}

    def details(self, examples: np.ndarray, noise: np.ndarray, aims: np.ndarray) -> dict[str, Any]:
        """More for report.json, from the readings of the examples and of noise."""
        return {}

    def sites(self, aims: np.ndarray) -> np.ndarray | None:
        """For each input, the (x, y) at which a patch belongs. None if any place will do."""
        return None

    def record(self) -> dict[str, Any]:
        """For report.json. `settings` are enough to make this again, with what the data has settled."""
        threshold = {"threshold": self.threshold} if hasattr(self, "threshold") else {}
        return {"kind": self.kind, "aim": self.aim, **threshold, "settings": asdict(self.settings)}

    def aimed_at(self, target: int | str | None) -> Network:
        if target is not None:
            raise InputError(f"attack.target_class needs network=classifier. For network={self.kind}, set goal.")
        return self

    def refuse(self, wanted: str) -> NoReturn:
        article = "an" if self.kind[0] in "aeiou" else "a"
        raise Misfit(
            f"This is not {article} {self.kind}: {self.ends.describe()}, not {wanted}. Name its kind with network=.",
            graph_may_help=self.kind == "detector" and self.settings.decoder is None and len(self.ends.quiet) > 1,
        )

    def only_output(self, fitting: list[int], wanted: str, notes: Notes) -> int:
        """`network.output`, or else the only one among `fitting`."""
        stated, count = self.settings.output, len(self.ends.shapes)
        if stated is not None and stated >= count:
            raise InputError(f"network.output={stated}, but the binary has {count} output(s). They count from 0.")
        if not fitting or stated not in (None, *fitting):
            self.refuse(wanted if stated is None else f"{wanted} in output {stated}")
        if stated is None and len(fitting) > 1:
            message = f"The binary has {count} outputs: {self.ends.describe()}. Set network.output, counted from 0."
            raise Misfit(message, graph_may_help=self.kind == "classifier")
        if stated is None and count > 1:
            notes.assume("network.output", fitting[0], f"no other output holds {wanted}")
        return fitting[0] if stated is None else stated

    def elements_of(self, width: int) -> list[int]:
        """`network.elements`, or else all."""
        elements = self.settings.elements or list(range(width))
        if max(elements) >= width:
            raise InputError(f"network.elements has {max(elements)}, but there are only {width}. They count from 0.")
        return elements


def two_classes(lead: Tensor) -> Tensor:
    """Logits in which class 1, "the attack has succeeded", is `lead` ahead of class 0."""
    return lead[:, None] * lead.new_tensor([-0.5, 0.5])


def steered(value: Tensor, by: Tensor) -> Tensor:
    """`value`, with the gradient of `by`. Success is a hard rule, whose own gradient is a poor guide."""
    return value.detach() + (by - by.detach())


def all_alike(readings: np.ndarray) -> bool:
    return len(readings) > 1 and bool(np.allclose(readings, readings[0], rtol=1e-4, atol=0, equal_nan=True))
