"""One kernel at each stage of its recovery, as far as that got."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from btdsec.binary import Binary, make_target
from btdsec.graph import specification
from btdsec.graph.ir import Graph, detached
from btdsec.graph.rewrites import simplify
from btdsec.raising.result import Kernel
from btdsec.raising.sampling.sampled_tensor import Mismatch
from btdsec.recovery.driver import recover
from btdsec.recovery.sites import Code, KernelSite
from btdsec.report.formula import KernelFormulas
from btdsec.run_folder import Location
from btdsec.tracer.architectures import thumb_bit
from btdsec.tracer.disassembly import Disassembled, decode, sweep, target_of
from btdsec.tracer.errors import BtdsecError, InputError
from btdsec.tracer.memory import is_code
from btdsec.tracer.program import Image, Program
from btdsec.tracer.summary.printing import Printer, formula_text

MOST_LINES = 40  # of each part


@dataclass(frozen=True)
class KernelExplanation:
    title: str
    parts: dict[str, list[str]]

    def __str__(self) -> str:
        parts = ("\n".join([heading, *[f"  {line}" for line in lines]]) for heading, lines in self.parts.items())
        return "\n\n".join([self.title, *parts])


class _Reached(Exception):
    """The kernels after the wanted one need not be recovered."""


def explain(path: Location, kernel: int, *, lines: int | None = MOST_LINES, **target: Any) -> KernelExplanation:
    """Kernels count from 1, as in a report. Each part is cut to so many `lines`. The keywords are `decompile`'s."""
    if type(kernel) is not int or kernel < 1:
        raise InputError(f"kernel={kernel} is no kernel's number. They count from 1, as in report.html.")
    with Binary(make_target(path, **target)) as binary:
        program = binary.program
        if program.embedded is not None:
            raise InputError(f"{program.path.name} holds a model as data, with no kernels. Use btdsec decompile.")
        site, found = _find(binary, kernel)
        parts: dict[str, Iterable[str]] = {"Instructions": _instructions(program.image, found.address, None)}
        if site is not None:
            parts |= _of_code(program, site, found)
        parts |= _of_operators(found)
        cut = {heading: _cut(text, lines) for heading, text in parts.items()}
    outcome = f"not recovered: {found.failure}" if found.failure else f"recovered by {found.method}"
    title = f"Kernel {kernel}, at {found.address:#x}, was {outcome}."
    return KernelExplanation(title, {heading: text for heading, text in cut.items() if text})


def _find(binary: Binary, number: int) -> tuple[KernelSite | None, Kernel]:
    """The kernel with this number, and its site unless it is a step of a running process."""
    sites: dict[int, tuple[KernelSite, Kernel]] = {}

    def watch(site: KernelSite, kernel: Kernel) -> None:
        sites[id(kernel)] = site, kernel
        if len(sites) == number and binary.program.partition == "calls":  # stages may start over, and be renumbered
            raise _Reached

    try:
        kernels = recover(binary.program, binary.runner, watch=watch).kernels
    except _Reached:
        return [*sites.values()][-1]
    if number > len(kernels):
        raise InputError(f"kernel={number}, but the binary has {len(kernels)}. Give a number up to that.")
    return sites.get(id(kernels[number - 1]), (None, kernels[number - 1]))


def _of_code(program: Program, site: KernelSite, kernel: Kernel) -> dict[str, Iterable[str]]:
    try:
        stores = (code := site.code()).output.stores
    except (BtdsecError, Mismatch):
        return {}  # the kernel's attempts say why
    printer = Printer(code.summary, stores, partial(_address_name, program, code))
    parts: dict[str, Iterable[str]] = {
        "Instructions": _instructions(program.image, kernel.address, _addresses(code, program)),
        "Loops": printer.loops(),
        "Summary": printer.lines(),
    }
    with suppress(BtdsecError, Mismatch):
        offset, formula = code.output.middle()
        parts["One element"] = [f"y[{offset}] = {formula_text(formula, partial(_element_name, code))}"]
    return parts


def _of_operators(kernel: Kernel) -> dict[str, Iterable[str]]:
    parts: dict[str, Iterable[str]] = {"Tried in vain": kernel.attempts}
    if not kernel.failure:
        graph = Graph(*(tuple(dict.fromkeys(p.tensor for p in side)) for side in (kernel.inputs, kernel.outputs)))
        parts |= {"Formula": [KernelFormulas().of(graph)], "Operators": specification.lines(graph)}
        parts["Layers"] = specification.lines(simplify(detached(graph)))
    parts["Stored in"] = [
        f"{ascii(path.name)[1:-1]}: {len(at):,} bytes from {at.start:#x}" for path, at in kernel.stored
    ]
    return parts


def _addresses(code: Code, program: Program) -> list[int]:
    """Those of the kernel's instructions. A stage has its loops', or if it has none, all of its function's."""
    stores = (code.summary.writers.stores[position] for position in code.output.stores)
    loops = {store.site.nest[0].address for store in stores if store.site.loop}
    return (program.partition == "stages" and code.summary.instructions(loops)) or code.summary.instructions()


def _instructions(image: Image, entry: int, addresses: list[int] | None) -> Iterator[str]:
    rows: Iterable[Disassembled]
    if addresses is None:
        rows = sorted(sweep(image, [image.base + entry], 100_000))
    else:
        rows = (row for address in addresses for row in itertools.islice(decode(image, address, 16), 1))
    for row in rows:
        shown = row.address - thumb_bit(image.isa, row.address) - image.base
        target, operands = target_of(row), row.operands
        if target is not None and image.base and is_code(image, target):
            operands = operands.replace(f"{target:#x}", f"{target - image.base:#x}")
        yield f"{shown:#x}  {row.mnemonic} {operands}".rstrip()


def _letter(number: int) -> str:
    return f"x{number}" if number > 1 else "x"


def _element_name(code: Code, address: int) -> str | None:
    for number, region in enumerate(code.regions, 1):
        if region.address <= address < region.end:
            index = np.unravel_index(region.indices(np.array([address]))[0], region.placed.layout.shape)
            return f"{_letter(number)}[{', '.join(map(str, index))}]"
    return None


def _address_name(program: Program, code: Code, address: int) -> str | None:
    for margin in (0, 1):  # a loop over padding starts before its tensor
        for name, span in code.buffers.items():
            if span.start - margin * (span.stop - span.start) <= address < span.stop:
                return name + f"{address - span.start:+}" * (address != span.start)
    inside = any(segment.address <= address < segment.end for segment in program.image.segments)
    return f"{address - program.image.base:#x}" if inside else None


def _cut(lines: Iterable[str], most: int | None) -> list[str]:
    kept = list(itertools.islice(lines, None if most is None else most + 1))
    return kept if most is None or len(kept) <= most else [*kept[:most], "… (lines=null shows the rest)"]
