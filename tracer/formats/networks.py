"""Which of an archive's members are networks, and which of several networks is meant."""

from __future__ import annotations

import logging
import re
import time
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from itertools import groupby
from pathlib import Path

from btdsec.tracer import limits
from btdsec.tracer.companions import head_of
from btdsec.tracer.errors import BtdsecError, InputError, UnsupportedError
from btdsec.tracer.formats import containers
from btdsec.tracer.formats.elf import RUNTIMES
from btdsec.tracer.formats.objects import is_elf_object
from btdsec.tracer.program import Program
from btdsec.tracer.reader import Member, outermost, printable
from btdsec.tracer.target import Target

log = logging.getLogger(__name__)
Loader = Callable[[Target, list[Path]], Program]  # the files are the target's, or objects to link together
FASTEST = ("x86-64", "aarch64", "arm")
INSIDE = "@"  # between a member's name and that of one of the networks in it
PROCESSOR = re.compile(r"arm64(-v8a)?|aarch64|armeabi(-v7a)?|armv7\w*|x86[_-]64|amd64|x64")
SHOWN = 6  # of the reasons why members failed


class SeveralNetworksError(InputError):
    """The file holds more than one network. `programs` has each by the name that `target.member` takes."""

    def __init__(self, path: Path, programs: Mapping[str, Program]) -> None:
        rows = ", ".join(f"{name} ({ports_of(program)})" for name, program in programs.items())
        super().__init__(f"{path} holds several networks: {rows}. Choose one with target.member.")
        self.programs = dict(programs)


def ports_of(program: Program) -> str:
    inputs, outputs = (sum(view.buffer.size for view in views) for views in (program.inputs, program.outputs))
    return f"{inputs:,} in, {outputs:,} out"


def name_of(member: Path) -> str:
    return str(member.relative_to(outermost(member)))


def search(target: Target, is_binary: Callable[[Path], bool], load: Loader) -> Program:
    """The one network among the members. Builds of one file for several processors count as one."""
    files = containers.leaves(target.path, is_binary)
    wanted, _, inner = (target.member or "").partition(INSIDE)
    groups = list(_groups([file for file in files if is_binary(file)]))
    if wanted and not (groups := _named(groups, wanted)):
        names = printable(", ".join(name_of(file) for file in files if is_binary(file)), 600) or "none"
        raise InputError(f"{target.path.name} has no binary {printable(wanted)}. For target.member it offers: {names}.")
    found, failures = _loaded(replace(target, member=inner or None), groups, load)
    if not found:
        raise _nothing(target.path, failures, len(files))
    builds = {(PROCESSOR.sub("", name), ports_of(program)) for name, program in found.items()}
    if len(builds) > 1 or len({program.image.isa for program in found.values()}) < len(found):
        raise SeveralNetworksError(target.path, found)
    name = min(found, key=lambda name: FASTEST.index(found[name].image.isa))
    others = tuple(other for other in found if other != name)
    if others:
        log.warning("%s is taken. target.member chooses another processor's build: %s.", name, ", ".join(others))
    return replace(found[name], other_builds=others)


def _groups(binaries: list[Path]) -> Iterator[list[Path]]:
    """The objects of one folder are linked together, as TVM's exported tar files need. The largest files come first."""
    objects = sorted(file for file in binaries if is_elf_object(head_of(file)))
    groups = [[*group] for _, group in groupby(objects, key=lambda file: file.parts[:-1])]
    groups += [[file] for file in sorted(set(binaries) - set(objects))]
    yield from sorted(groups, key=lambda group: (bool(RUNTIMES.match(group[0].name)), -sum(map(_size, group))))


def _size(file: Path) -> int:
    return file.part.size if isinstance(file, Member) else file.stat().st_size


def _named(groups: list[list[Path]], wanted: str) -> list[list[Path]]:
    """Those with a member of this name, or else with one whose name has these steps in it."""
    exact = [group for group in groups if wanted in map(name_of, group)]
    return exact or [group for group in groups if any(f"/{wanted}/" in f"/{name_of(file)}/" for file in group)]


def _loaded(target: Target, groups: list[list[Path]], load: Loader) -> tuple[dict[str, Program], list[BtdsecError]]:
    found, failures, start = dict[str, Program](), list[BtdsecError](), time.monotonic()
    for number, group in enumerate(groups):
        if time.monotonic() - start > limits.SEARCH_SECONDS.maximum:
            left = printable(", ".join(name_of(rest[0]) for rest in groups[number:]), 300)
            log.warning("The search ran out of time before %s. Name one with target.member to try it.", left)
            break
        name = name_of(group[0])
        try:
            programs = {name: load(replace(target, path=group[0]), group)}
        except SeveralNetworksError as several:
            programs = {f"{name}{INSIDE}{inner}": program for inner, program in several.programs.items()}
        except BtdsecError as failure:
            failures.append(failure)
            continue
        found |= {name: _rehomed(program, name) for name, program in programs.items()}
    return found, failures


def _rehomed(program: Program, name: str) -> Program:
    """The system's loader cannot open a member, and the hash of the archive covers the companions in it."""
    companions = {role: file for role, file in program.companions.items() if not isinstance(file, Member)}
    return replace(program, path=outermost(program.path), member=name, companions=companions, linkage=None)


def _nothing(path: Path, failures: list[BtdsecError], count: int) -> BtdsecError:
    if len(failures) == 1:
        return failures[0]
    if not failures:
        return UnsupportedError(f"{path} holds no compiled code among its {count:,} files.")
    reasons = "".join(f"\n  {str(failure).replace(f'{path}/', '')}" for failure in failures[:SHOWN])
    rest = f"\n  Name one of the other {len(failures) - SHOWN} with target.member to see why." * (len(failures) > SHOWN)
    return UnsupportedError(f"No network was found in the {len(failures)} binaries of {path}:{reasons}{rest}")
