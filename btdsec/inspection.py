"""What a file is, without decompiling it."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from btdsec.binary import make_target
from btdsec.run_folder import Location
from btdsec.tracer import formats, provenance
from btdsec.tracer.formats.networks import SeveralNetworksError
from btdsec.tracer.program import Program, View


@dataclass(frozen=True)
class Inspection:
    facts: dict[str, str]
    provenance: list[provenance.Finding]

    def __str__(self) -> str:
        rows = [*self.facts.items(), *((f.topic, f"{f.verdict} ({f.evidence})") for f in self.provenance)]
        width = max(len(topic) for topic, _ in rows)
        return "\n".join(_printable(f"{topic:<{width}}  {text}") for topic, text in rows)


def inspect(path: Location, **target: Any) -> Inspection:
    """The keywords are those of `decompile`'s target."""
    try:
        program = formats.load(make_target(path, **target))
    except SeveralNetworksError as several:
        return _listing(several)
    facts = {
        "File": f"{program.path} ({program.path.stat().st_size:,} bytes)",
        **({"Member": program.member} if program.member else {}),
        **({"Other builds": ", ".join(program.other_builds)} if program.other_builds else {}),
        "Format": program.format,
        **{role.capitalize(): str(file) for role, file in program.companions.items()},
        "Input": ", ".join(map(_port, program.inputs)),
        "Output": ", ".join(map(_port, program.outputs)),
        **_contents(program),
    }
    return Inspection(facts, [] if program.embedded else list(provenance.describe(program)))


def _listing(several: SeveralNetworksError) -> Inspection:
    path = next(iter(several.programs.values())).path
    facts = {
        "File": f"{path} ({path.stat().st_size:,} bytes)",
        "Networks": f"{len(several.programs)}; choose one with target.member",
    }
    for number, (name, program) in enumerate(several.programs.items(), 1):
        ports = (", ".join(map(_port, views)) for views in (program.inputs, program.outputs))
        facts[f"Network {number}"] = f"{name}: {program.format}, {program.image.isa}, {' to '.join(ports)}"
    return Inspection(facts, [])


def _port(view: View) -> str:
    size = f"{view.buffer.size:,} elements" if view.shape is None else list(view.shape)
    return f"{view.buffer.dtype.name} {size}"


def _contents(program: Program) -> dict[str, str]:
    if program.embedded is not None:
        span = program.embedded.weights[1]
        return {"Weights": f"{len(span):,} bytes at {span.start:#x}", "Reference": program.embedded.scope}
    start = program.calls[0].frame.entry - program.image.base
    where = {"steps": f"in the code that runs from {start:#x} on", "stages": f"inlined into the function at {start:#x}"}
    if program.partition in where:
        return {"Kernels": where[program.partition]}
    constants = {view.buffer for call in program.calls for view in call.inputs if view.buffer.data is not None}
    return {
        "Kernels": f"{len({call.frame.entry for call in program.calls})}, in {len(program.calls)} calls",
        "Constants": f"{sum(buffer.size for buffer in constants):,} values in {len(constants)} tensors",
    }


def _printable(text: str) -> str:
    """Text from a binary must not drive the terminal."""
    return "".join(character if character.isprintable() else ascii(character)[1:-1] for character in text)
