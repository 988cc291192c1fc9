"""Accounts for all of a kernel's code, where raising looked at a sample of its elements.

The summary sorts every element by the non-linear code behind it (`Variants`). If all are alike, the sample stands for
them. Otherwise one witness of each variant must agree with the recovered operators. Code that is left over is refused
as a special case, unless it is only sums and products, which can be transcribed.
"""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from contextlib import suppress
from enum import Enum, auto
from functools import cached_property

import numpy as np

from btdsec.graph.ir import FLOAT, in_order
from btdsec.raising.audit import witnesses
from btdsec.raising.layouts.layout import Layout
from btdsec.raising.operators.transcription import transcribed
from btdsec.raising.sampling.sampled_tensor import Mismatch, require
from btdsec.raising.sampling.scope import Region, Scope
from btdsec.raising.search.explanation import Explanation, Output, Rounds
from btdsec.raising.search.shapes import FEW_PROBES, probes
from btdsec.tracer.errors import BtdsecError, LimitError, UnsupportedError
from btdsec.tracer.summary.audit.accounting import gates
from btdsec.tracer.summary.audit.special_cases import SIGNS, Case, argument_in, listing, nodes_behind, special_case
from btdsec.tracer.summary.audit.variants import Motif, Variants
from btdsec.tracer.summary.formulas.formula import NO_ADDRESSES, Formula
from btdsec.tracer.summary.summary import Summary
from btdsec.tracer.symbolic.memory import Memory
from btdsec.tracer.symbolic.values import Node

MAX_FOLLOWED = 1 << 25  # weighted terms of all elements, which take minutes
FEW = 8  # tests outside all loops; more are a layer that was unrolled
SMALL = 1 << 14  # elements of a tensor that can be looked at one by one
TINY = 1 << 11  # the same, on a faint suspicion
LARGE = 1 << 18  # the same, where nothing else would show what a test does


class Effort(Enum):
    """How far a small tensor is followed. Where its shape was guessed, a wrong one may fit the sample."""

    SAMPLED = auto()  # a witness that disagrees is a special case
    MENDING = auto()  # other shapes are tried then, and a transcription
    EXHAUSTIVE = auto()  # and every element is a witness, which also finds a special case that is linear


class Audit:
    """One tensor that a kernel, or a stretch of one, leaves at `addresses`. The other arguments are `Output`'s."""

    def __init__(
        self,
        summary: Summary,
        addresses: np.ndarray,
        regions: Sequence[Region],
        constants: Memory,
        *,
        until: int | None = None,
        aliases: np.ndarray | None = None,
        effort: Effort = Effort.SAMPLED,
        dtype: np.dtype = FLOAT,
        seams: Sequence[int] = (),
    ) -> None:
        self._summary, self._addresses, self._regions, self._constants = summary, addresses, regions, constants
        self._until, self._cuts = until, None if aliases is None else aliases > 0
        self._output = Output(
            summary, addresses.take, regions, constants, seams, until=until, aliases=aliases, dtype=dtype
        )
        self.dtype = dtype
        self._effort = effort if len(addresses) <= SMALL else Effort.SAMPLED
        self.recovered: list[Case] = []  # the special cases that became part of the model
        self.is_transcribed = False

    @property
    def _all(self) -> np.ndarray:
        return np.arange(len(self._addresses))

    def explain(self, rounds: Rounds, known: Explanation | None = None) -> Explanation:
        """`Output.explain`, for every element. A failure names the special case or the state that caused it.

        `known` takes the place of the search, and is audited all the same.
        """
        try:
            found = known or self._output.explain(rounds)
        except (Mismatch, UnsupportedError, LimitError, RecursionError) as failure:
            with suppress(LimitError, RecursionError):
                if cause := self._cause():
                    raise cause from failure
            if isinstance(failure, RecursionError):
                raise LimitError("its conditions are nested too deeply to follow") from None
            if not isinstance(failure, Mismatch) or (written := self._transcribed()) is None:
                raise
            found = written
        else:
            if len(wrong := self._disagreeing(found, self._witnesses(found))):
                found = self._mended(found, rounds, wrong)
        steps = in_order([found.tensor], [region.placed.tensor for region in found.regions])
        ops = {step.op for step in steps if {x.op for x in step.inputs[1:]} != {"Ceil", "Floor"}}  # but for roundf
        if ops & {"Equal", "Where"} and (rare := self._rare()):
            if "Equal" in ops and any(self._summary.wording.is_equality(node) for node in rare):
                raise special_case(self._cases(rare))
            cases = self._cases([node for node in self._unexplained(rare) if self._is_isolated(node)])
            if cases and self._until is not None and not self.is_transcribed:
                # No random input sets it off, so constants that were read from a sample would go unchecked.
                if (written := self._transcribed()) is None:
                    raise special_case(cases)
                found = written
            self.recovered += cases
        return found

    def likeliest(self, rounds: Rounds) -> Layout | None:
        """The first layout that `explain` would try. That takes the formulas of a few elements, and no operators."""
        with suppress(Mismatch, BtdsecError, RecursionError):
            return next((layout for some in rounds(self._output.readings[0]) for _, layout in some), None)
        return None

    def check_other_rows(self, batch: int) -> None:
        """The tensor is the first row of a batch. Refuse code that only other rows have."""
        count, size = len(self._addresses), self.dtype.itemsize
        addresses = self._addresses[0] + size * np.arange(batch * count)
        variants = self._summary.variants(addresses, size, self._constants, self._until, self._cuts)
        if len(odd := np.flatnonzero(~np.isin(variants.of_elements, variants.of_elements[:count]))):
            address = self._summary.where(self._summary.writers.stores[variants.last[odd[0]]].at)
            place = f"the sample is number {odd[0] // count + 1} of its batch"
            raise special_case([{"address": address, "condition": place, "elements": f"{len(odd):,} element(s)"}])

    @property
    def compared(self) -> set[float]:
        """The constants that the code compares its data against, but for where levels saturate on any large input."""
        tests = {motif: node for node, motif in self._variants.motifs.items() if node.op in SIGNS}
        types = {self.dtype, *[region.placed.buffer.dtype for region in self._regions]}
        limits = [np.iinfo(dtype) for dtype in types if dtype.itemsize == 1 and dtype.kind in "iu"]
        numbers = {number for node in tests.values() for number in self._summary.wording.constants(node)}
        return numbers.difference(*[(own.min, own.max) for own in limits])

    @property
    def constants_read(self) -> list[range]:
        """Bounds on the addresses that the tensor depends on directly, and that the call never writes."""
        return self._variants.graph.constants_read()

    @property
    def stores(self) -> list[int]:
        """The positions of the stores that the tensor depends on, back to the tensors before it."""
        return self._variants.graph.stores

    def middle(self) -> tuple[int, Formula]:
        """The offset of an element near the middle, and its formula."""
        offset = len(self._addresses) * 9 // 16
        return offset, self._output.readings[0].at([offset], True)[0]

    def some(self) -> list[Formula]:
        """The formulas of a few elements."""
        return self._output.readings[0].at(probes(len(self._addresses))[:FEW_PROBES], True)

    @property
    def is_constant(self) -> bool:
        """Whether a few elements read no tensor."""
        with suppress(BtdsecError):
            (first,) = self._output.readings[0].at(probes(len(self._addresses))[:1], True)
            return first.bits is not None and all(formula.bits is not None for formula in self.some())
        return False

    @property
    def has_silent_tests(self) -> bool:
        """Whether a sampled element ran a test to no effect, as in `h[i] += triggered * pattern[i]`."""
        return bool(self._output.silenced)

    @property
    def _reads_only_integers(self) -> bool:
        """Masks and indices are tested for equality all the time, so that is no sign of a special case."""
        return all(region.placed.tensor.dtype != FLOAT for region in self._regions)

    @cached_property
    def _variants(self) -> Variants:
        return self._summary.variants(self._addresses, self.dtype.itemsize, self._constants, self._until, self._cuts)

    def _witnesses(self, found: Explanation) -> np.ndarray:
        if self._effort is Effort.EXHAUSTIVE or (self.has_silent_tests and len(self._addresses) <= TINY):
            return self._all
        silent = [test for test in self._output.silenced if not witnesses.is_absorbed(test, self._output.absorbed)]
        if silent and witnesses.unseen(silent, self._output.readings):
            if len(self._addresses) > LARGE:
                raise self._cause() or LimitError(f"a test in it has an effect on few of over {LARGE:,} elements")
            if len(self._addresses) * self._output.readings[0].longest > MAX_FOLLOWED:
                raise self._cause() or LimitError(f"a test in it has an effect on few of over {MAX_FOLLOWED:,} terms")
            return self._all
        variants, terms = self._variants.of_elements, self._output.readings[0].longest
        return witnesses.chosen(variants, found.layout, terms) if np.ptp(variants) else NO_ADDRESSES

    def _disagreeing(self, found: Explanation, offsets: np.ndarray) -> np.ndarray:
        for elements in self._output.readings:
            offsets = witnesses.disagreeing(elements, offsets, found) if len(offsets) else offsets
        return offsets

    def _mended(self, found: Explanation, rounds: Rounds, wrong: np.ndarray) -> Explanation:
        """An explanation that also holds for the `wrong` elements. A wrong shape may have fitted the sample."""
        if cause := self._unknown_origin(wrong[:FEW]):
            raise cause
        if self._effort is Effort.SAMPLED:
            require(not self._reads_only_integers, "its elements are not all computed alike")
            raise special_case([self._blamed(self._witnesses(found), wrong)[0]])
        with suppress(Mismatch):
            return self._output.explain(
                rounds, lambda other: not any(len(self._disagreeing(other, some)) for some in (wrong, self._all))
            )
        wrong = self._disagreeing(found, self._all)
        case, has_own_code = self._blamed(self._all, wrong)
        if has_own_code or (written := self._transcribed()) is None:
            raise special_case([case])
        self.recovered += [case] * (len(wrong) <= FEW)
        return written

    def _transcribed(self) -> Explanation | None:
        if self._effort is not Effort.SAMPLED:
            with suppress(Mismatch, LimitError, RecursionError):
                regions, formulas = tuple(self._regions), self._output.readings[0].at(self._all.tolist(), True)
                if (tensor := transcribed(formulas, Scope(regions, self._constants))).op != "Constant":
                    self.is_transcribed = True
                    return Explanation(tensor, Layout.plain(self._addresses.shape), regions)
        return None

    def _blamed(self, offsets: np.ndarray, wrong: np.ndarray) -> tuple[Case, bool]:
        """What sets the `wrong` offsets apart from the others, and whether that is code which only they have."""
        variants = self._variants
        right = np.setdiff1d(offsets, wrong)
        blamed, usual = (
            frozenset().union(*[variants.sets[n] for n in variants.of_elements[own]]) for own in (wrong, right)
        )
        motifs = {
            motif[: len(own)]
            for motif in (blamed - usual or blamed)
            for own in {*variants.motifs.values()}
            if motif[: len(own)] == own
        }
        nodes = [node for node, motif in variants.motifs.items() if motif in motifs]
        nodes = list(filter(self._summary.wording.is_telling, nodes)) or [n for n in nodes if n.op in SIGNS] or nodes
        patches = [store for store, motif in variants.patches.items() if motif in blamed - usual]
        store = variants.graph.nonlinear[nodes[0]] if nodes else (patches or [variants.last[wrong[0]]])[0]
        alike = np.flatnonzero(np.isin(variants.of_elements, variants.of_elements[wrong])) if blamed - usual else wrong
        if not (blamed - usual) and len(right):  # all elements run the same code, though perhaps not to any effect
            nodes = self._rare() * self.has_silent_tests
        return self._case(store, nodes, alike), bool(blamed - usual)

    def _cause(self) -> BtdsecError | None:
        variants, summary = self._variants, self._summary
        if missing := argument_in(variants.motifs):
            return missing
        if self._reads_only_integers:
            return None
        for loop, guard in gates(variants.graph):
            tests = [node for node in nodes_behind([guard]) if node.op in SIGNS and node.op[0] == "f"]
            if tests := list(filter(summary.wording.is_telling, tests)) or tests[:1] * (len(tests) == 1):
                case = {"address": summary.where(loop.address), "condition": summary.wording.condition(tests)}
                return special_case([case | {"elements": "a whole loop"}])
        some = np.unique([0, len(self._addresses) // 2, *np.unique(variants.of_elements, return_index=True)[1][:FEW]])
        rare = self._unexplained(self._rare())
        return special_case(self._cases(rare)) if rare else self._unknown_origin(some) or self._patched()

    def _patched(self) -> BtdsecError | None:
        """A constant that is stored into one element, outside all loops."""
        variants = self._variants
        stores = [store for store, motif in variants.patches.items() if isinstance(motif[1], int)]
        cases = [self._case(store, [], variants.touched([variants.patches[store]])) for store in stores[: FEW + 1]]
        return special_case(cases) if 0 < len(cases) <= FEW else None

    def _unknown_origin(self, offsets: np.ndarray) -> BtdsecError | None:
        formulas = self._output.readings[0].at(offsets.tolist(), True)
        parts = witnesses.parts(formulas)
        if witnesses.has_unknown(parts) and (missing := argument_in(self._variants.motifs)):
            return missing
        read = witnesses.reads(parts)
        for region in self._regions:
            read = read[(read < region.address) | (read >= region.end)]
        return self._summary.unexplained(read)

    def _is_isolated(self, node: Node) -> bool:
        """Whether its motif occurs just a few times, outside all loops."""
        motifs, graph = self._variants.motifs, self._variants.graph
        alike = self._by_motif[motifs[node]]
        return len(alike) <= min(FEW, max(len(self._addresses) - 1, 1)) and all(
            graph.runs_once(other) for other in alike
        )

    @cached_property
    def _by_motif(self) -> dict[Motif, list[Node]]:
        found: dict[Motif, list[Node]] = {}
        for node, motif in self._variants.motifs.items():
            found.setdefault(motif, []).append(node)
        return found

    def _rare(self) -> list[Node]:
        """The tests that no activation or pool would make, and that are isolated or touch few elements."""
        wording, alike, rare = self._summary.wording, dict[Hashable, list[Motif]](), []
        for motif, (node, *_) in self._by_motif.items():
            if wording.is_telling(node):
                # A compiler spells one clamp as a branch in one place and as a minimum, or negated, in another.
                bounds = frozenset(map(abs, wording.constants(node)))
                alike.setdefault(motif if wording.is_equality(node) else bounds, []).append(motif)
        for motifs in alike.values():
            nodes = [node for motif in motifs for node in self._by_motif[motif]]
            share = len(self._variants.touched(motifs)) / len(self._addresses)
            usual = 1 if wording.is_equality(nodes[0]) else 0.25
            if share and (share < usual or all(self._is_isolated(self._by_motif[motif][0]) for motif in motifs)):
                rare += nodes
        return rare

    def _unexplained(self, tests: list[Node]) -> list[Node]:
        """Without those that are like the tests of an inlined maths function which was recognised."""
        constants, absorbed = self._summary.wording.constants, self._output.absorbed
        return [node for node in tests if not (constants(node) and absorbed.issuperset(map(abs, constants(node))))]

    def _cases(self, tests: list[Node]) -> list[Case]:
        """One for each store that depends on some of the tests."""
        by_store: dict[int, list[Node]] = {}
        for node in tests:
            by_store.setdefault(self._variants.graph.nonlinear[node], []).append(node)
        motifs = self._variants.motifs
        return [
            self._case(store, nodes, self._variants.touched({motifs[node] for node in nodes}))
            for store, nodes in list(by_store.items())[:FEW]
        ]

    def _case(self, store: int, tests: list[Node], elements: np.ndarray) -> Case:
        size, own = len(self._addresses), self._summary.writers.stores[store]
        some = f"element{'s' * (len(elements) > 1)} {listing(list(map(str, elements.tolist())))}"
        return {
            "address": self._summary.where(own.at),
            "condition": self._summary.wording.condition(tests[: 8 * FEW]),
            "elements": f"{some if len(elements) < size else 'every element'} of a tensor of {size:,}",
        }
