"""What a binary takes and gives, and which data there is for it. None of this needs torch, so a refusal is quick."""

from __future__ import annotations

from contextlib import suppress
from dataclasses import dataclass, replace

import numpy as np

from btdsec.attacks.data.classes import Classes
from btdsec.attacks.data.dataset import Listing, list_data
from btdsec.attacks.data.preprocessing import arrangement
from btdsec.attacks.data.settings import DataSettings
from btdsec.attacks.encoding import Encoding, Unit
from btdsec.attacks.networks.base import Context, Network
from btdsec.attacks.networks.classifier import Classifier
from btdsec.attacks.networks.embedding import check_pairs
from btdsec.attacks.networks.ends import Ends
from btdsec.attacks.networks.proposal import KINDS, Proposal, propose
from btdsec.attacks.networks.settings import GOALS, NetworkSettings
from btdsec.attacks.networks.unrounding import units
from btdsec.attacks.notes import Notes, Unheard
from btdsec.attacks.victim import as_outputs
from btdsec.binary import Binary
from btdsec.graph.ir import Graph
from btdsec.tracer.errors import InputError


@dataclass(frozen=True)
class Wishes:
    """What the user has said about the network, besides the data."""

    network: NetworkSettings
    goal: str | None = None
    needs_classes: bool = False  # the attack does
    judged: bool = False  # a classifier with the same classes was named


class Subject:
    def __init__(self, binary: Binary, graph: Graph | None, data: DataSettings, wishes: Wishes, notes: Notes) -> None:
        self.data, self.wishes, self.notes = data, wishes, notes
        stated = wishes.network.stated_kind(wishes.goal)
        check_input(binary)
        self.listing = list_data(data, None, notes, binary.input_shape) if data.path else None
        if self.listing and binary.input_dtype.kind != "f":
            self.listing = self.listing.on_integers(binary.input_dtype)
        self.base = replace(self._arrangement(binary.input_shape), dtype=binary.input_dtype.name)
        self.base = replace(self.base, units=units(graph) if graph else ())
        self.context = Context(probe(binary, graph, self.base.units), self.base.image_shape[1:], data.class_names)
        if stated:
            self.proposal = Proposal(stated, "it was stated", True)
        else:
            self.proposal = propose(self.context, wishes.network.output, self._classes_shown())
        self.kind = self.proposal.kind if self.proposal.sure else self._kind_to_try()
        wishes.network.check_for(self.kind)

    def network(self, goal: str | None, notes: Notes) -> Network:
        replace(self.wishes.network, kind=self.kind).stated_kind(goal)
        network = KINDS[self.kind](self.wishes.network, goal or GOALS[self.kind][0], self.context, notes)
        if self.listing and self.kind == "embedding":
            people = self.listing.texts or self.listing.sources
            check_pairs(self.wishes.network, network.goal, people, self.listing.texts is not None)
        return network

    def labelled(self, network: Network, notes: Notes) -> Listing | None:
        return (
            self.listing.labelled(network.names, notes)
            if self.listing and isinstance(network, Classifier)
            else self.listing
        )

    def _arrangement(self, input_shape: tuple[int, ...]) -> Encoding:
        if self.listing is None or (features := self.listing.features) is None:
            return arrangement(input_shape, self.data, self.notes)
        mean, std = self.data.per_channel("mean") or (0.0,), self.data.per_channel("std") or (1.0,)
        if self.data.mean is None and self.data.std is None:
            self.notes.assume("data.mean, data.std", "0, 1", "the features reach the binary as they are in data.path")
        return Encoding(input_shape, features.image_shape, mean=mean, std=std, features=features)

    def _classes_shown(self) -> str | None:
        if self.data.class_names is not None:
            return "data.class_names was given"
        if self.wishes.judged:
            return "a judge with the same classes was named"
        if self.listing and self.listing.texts:
            # A folder for each person, or a column of ages, is no list of this network's classes.
            with suppress(InputError):
                self.listing.labelled(Classes(max(2, *(each.size for each in self.context.ends.positions))), Unheard())
                return "the data has labels that fit the outputs"
        return None

    def _kind_to_try(self) -> str:
        """One vector of scores has always been attacked as classes, and still is until the user says otherwise."""
        ends, output = self.context.ends, self.wishes.network.output
        scores = (len(ends.shapes) == 1 or output is not None) and ends.is_vector(output or 0)
        several = scores and ends.positions[output or 0].size > 1
        unlabelled = not (self.listing and self.listing.texts)
        plain = self.wishes.network.threshold is None and (unlabelled or self.proposal.kind == "classifier")
        return "classifier" if self.wishes.needs_classes or (several and plain) else self.proposal.kind


def check_input(binary: Binary) -> None:
    advice = "It can still be decompiled and recompiled."
    if (count := len(binary.program.inputs)) != 1:
        raise InputError(f"The attacks need a network with one input, and this one has {count}. {advice}")
    if binary.input_dtype.kind != "f" and binary.input_dtype.itemsize > 2:
        raise InputError(f"The network takes {binary.input_dtype} values, not pixels or measurements. {advice}")


def probe(binary: Binary, graph: Graph | None, units: tuple[Unit, ...]) -> Ends:
    """The binary's answers to noise of several sizes, which show whether an output is bounded."""
    noise, dtype = np.random.default_rng(0).random(binary.input_shape), binary.input_dtype
    inputs = np.concatenate([noise, 8 * noise - 4, 255 * noise])
    return Ends(as_outputs(binary((inputs if dtype.kind == "f" else inputs.astype(int)).astype(dtype)), units), graph)
