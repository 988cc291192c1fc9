"""Whether two graphs are one network, whatever a compiler has done to either."""

from __future__ import annotations

from dataclasses import dataclass

from btdsec.comparison.checking import Change, changes
from btdsec.comparison.forms import PRODUCTS
from btdsec.comparison.normalising import normal_form
from btdsec.comparison.witness import Witness, have_same_ports, witnesses
from btdsec.graph.ir import Graph

_GROSS = 0.02  # of the signal. Float networks that are the same layer by layer lie far closer


@dataclass(frozen=True)
class Comparison:
    changes: tuple[Change, ...]
    layers: int  # with weights, in the first network
    rounded: tuple[bool, bool]  # whether each is narrower than float32
    witness: Witness | None  # where they disagree; for a rounded pair that is the same, how far rounding goes
    sampled: bool  # whether one input fits both

    @property
    def same(self) -> bool:
        return not self.changes


def compare(first: Graph, second: Graph) -> Comparison:
    forms = normal_form(first), normal_form(second)
    rounded, sampled = (forms[0].rounded, forms[1].rounded), have_same_ports(first, second)
    found = changes(*forms, fit_units=True)
    if found:  # a fitted unit passes a layer's changed scale on to later layers, so the plainer account may be better
        plain = changes(*forms, fit_units=False)
        found = min(found, plain, key=len) if any(rounded) else plain
    witness = None
    if sampled and any(rounded):
        witness = next((each for each in witnesses(first, second) if each.distance or not found), None)
    elif sampled:
        clear = (each for each in witnesses(first, second) if each.is_clear)
        witness = next((each for each in clear if found or each.share > _GROSS), None)
        if witness and not found:
            found = [Change("output", "output", "value", "differs, though each layer agrees to within rounding")]
    layers = len({layer.name for layer in forms[0].layers if layer.op in PRODUCTS})
    return Comparison(tuple(found), layers, rounded, witness, sampled)
