"""A linked ELF file with the libraries beside it, as a dynamic loader would bind them. None of their code runs here."""

from __future__ import annotations

import re
from contextlib import ExitStack
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from btdsec.tracer import limits
from btdsec.tracer.architectures import ARCHITECTURES
from btdsec.tracer.companions import head_of, named_beside
from btdsec.tracer.errors import InputError
from btdsec.tracer.formats.dynamic import Relocation
from btdsec.tracer.formats.elf_file import MAGIC, is_soft_float, isa_of, parsed
from btdsec.tracer.formats.elf_module import ElfModule
from btdsec.tracer.formats.imports import IMMATERIAL, Imports, unresolved
from btdsec.tracer.memory import GAP, align
from btdsec.tracer.program import Image, Linkage, Segment, Unknown
from btdsec.tracer.reader import map_file
from btdsec.tracer.runners.libc import is_served

IFUNC = "STT_LOOS"  # pyelftools' name for STT_GNU_IFUNC
# These need an operating system. btdsec supplies what kernels use of them, even where a vendor ships copies.
RUNTIMES = re.compile(r"ld-|lib(c|m|mvec|dl|rt|pthread|gcc_s|g?omp|stdc\+\+|c\+\+\w*|tvm\w*)[.-]")


class Indirect(NamedTuple):
    """A pointer that is what a resolver returns."""

    place: int
    resolver: int
    addend: int = 0


@dataclass(frozen=True, eq=False)
class Elf:
    """A loaded binary. PE, Mach-O and flash images are brought into the same form."""

    path: Path
    kind: str  # "library", "executable" (needs an operating system), "firmware", "flash image" or "object"
    image: Image
    symbols: dict[str, int] = field(default_factory=dict)
    functions: dict[str, int] = field(default_factory=dict)
    exports: tuple[str, ...] = ()  # the functions that other files may call
    entry: int = 0
    constructors: tuple[int, ...] = ()
    cleared: tuple[range, ...] = ()  # the memory that starts as zeros
    indirect: tuple[Indirect, ...] = ()
    resolved_late: tuple[str, ...] = ()  # the functions whose addresses are still those of their resolvers
    relocated: frozenset[int] = frozenset()  # where the loader wrote a pointer
    linkage: Linkage | None = None
    setup: tuple[int, ...] = ()  # the user's set-up functions that have run
    initialised: np.ndarray = field(default_factory=lambda: np.zeros(0, np.int64))  # the words that start-up changed
    starts: tuple[int, ...] = ()  # of functions without a name, where the container lists them
    initialisers: tuple[int, ...] = ()  # what a DLL's one constructor calls; they run alone if it cannot finish
    flash: tuple[Segment, ...] = ()  # of firmware: what a programmer writes to the chip, at its addresses there


class Loader:
    """`modules` are the file and then its libraries, in the order in which a symbol is looked up."""

    def __init__(self, modules: list[ElfModule]) -> None:
        self.modules, self.main = modules, modules[0]
        self.imports = Imports(max(module.end for module in modules))
        self.indirect: list[Indirect] = []
        self.relocated: set[int] = set()

    def load(self) -> Elf:
        main = self.main
        for module in reversed(self.modules):  # a copied variable may hold pointers
            rows = module.relocations()
            called = {row.symbol for row in rows if row.kind == "call"}
            for row in rows:
                self._relocate(module, row, row.symbol in called)
        symbols = {name: main.base + symbol["st_value"] for name, symbol in main.defined.items()}
        types = {name: symbol["st_info"]["type"] for name, symbol in main.defined.items()}
        late = tuple(name for name in symbols if types[name] == IFUNC)
        resolvers = {symbols[name] for name in late}
        functions = {name: at for name, at in symbols.items() if types[name] == "STT_FUNC" and at not in resolvers}
        functions |= {name: symbols[name] for name in late}
        # TVM's runtime fills these pointers in when it opens a library.
        provided = {at: name for name, at in symbols.items() if name.startswith("__TVM") and name not in functions}
        for address, name in provided.items():
            main.store(address, self.imports.function(name.removeprefix("__")))
        segments = [segment for module in self.modules for segment in module.segments]
        return Elf(
            main.path,
            main.kind,
            self.imports.image(main.isa, segments, main.base, is_soft_float(main.file)),
            symbols,
            functions,
            tuple(name for name in main.exported if name in functions),
            main.base + main.file["e_entry"],
            tuple(entry for module in self._dependencies_first(main, set()) for entry in module.constructors()),
            tuple(span for module in self.modules for span in module.cleared),
            tuple(self.indirect),
            late,
            frozenset(self.relocated),
            Linkage(main.path, tuple(module.path for module in self.modules[1:]), {}, tuple(provided)),
            flash=main.flash,
        )

    def _dependencies_first(self, module: ElfModule, seen: set[ElfModule]) -> list[ElfModule]:
        seen.add(module)
        needed = (other for other in reversed(self.modules) if other.path.name in module.needed and other not in seen)
        return [*(found for other in needed for found in self._dependencies_first(other, seen)), module]

    def _relocate(self, module: ElfModule, row: Relocation, is_function: bool) -> None:
        place = module.base + row.offset
        if row.kind == "copy":
            self._copy(place, module.dynamic.get_symbol(row.symbol))
            return
        self.relocated.add(place)
        addend = row.addend if row.addend is not None else 0 if row.kind in ("slot", "call") else module.word(place)
        if row.kind == "relative":
            module.store(place, module.base + addend)
        elif row.kind == "indirect":
            self.indirect.append(Indirect(place, module.base + addend))
        elif row.kind == "unknown":
            refusal = f"The binary uses a thread-local or specially relocated variable, through {row.offset:#x}."
            self._poison(place, module.width, InputError(f"{refusal} Use a build that keeps none."))
        else:
            address, is_resolver = self._resolve(module, module.dynamic.get_symbol(row.symbol), is_function)
            module.store(place, address + addend)
            self.indirect += [Indirect(place, address, addend)] * is_resolver

    def _resolve(self, module: ElfModule, symbol: Any, is_function: bool) -> tuple[int, bool]:
        """A symbol's address, and whether a resolver lies there."""
        own = symbol["st_shndx"] != "SHN_UNDEF"
        owner = next((other for other in self.modules if symbol.name in other.exported), None)
        if own and (owner in (None, module) or symbol["st_other"]["visibility"] != "STV_DEFAULT"):
            return module.base + symbol["st_value"], symbol["st_info"]["type"] == IFUNC
        if owner is not None:
            found = owner.exported[symbol.name]
            return owner.base + found["st_value"], found["st_info"]["type"] == IFUNC
        kind = symbol["st_info"]["type"]
        if kind == "STT_NOTYPE" and symbol["st_info"]["bind"] == "STB_WEAK":
            return 0, False
        if is_function or kind in ("STT_FUNC", IFUNC) or (kind == "STT_NOTYPE" and is_served(symbol.name)):
            return self.imports.function(symbol.name), False
        return self.imports.variable(symbol.name), False

    def _copy(self, place: int, symbol: Any) -> None:
        owner = next((other for other in self.modules[1:] if symbol.name in other.exported), None)
        if owner is not None:
            self.main.write(place, owner.read(owner.exported[symbol.name]["st_value"], symbol["st_size"]))
        elif symbol.name not in IMMATERIAL:
            self._poison(place, symbol["st_size"], unresolved(symbol.name))

    def _poison(self, start: int, size: int, refusal: InputError) -> None:
        self.imports.unknown.append(Unknown((range(start, start + size),), refusal))


def load_elf(path: Path, data: np.ndarray, *, alone: bool = False) -> Elf:
    """Unless it is loaded `alone`, the libraries that it names are taken from its folder, where they lie there."""
    with ExitStack() as stack:
        file = stack.enter_context(parsed(path, data))
        modules = [ElfModule(path, data, file, ARCHITECTURES[isa_of(path, file)].addresses.start)]
        for module in modules:  # breadth first, as it grows
            for name in () if alone else module.needed:
                is_new = all(name != other.path.name for other in modules) and not RUNTIMES.match(name)
                if is_new and (sibling := named_beside(path, name)) and head_of(sibling).startswith(MAGIC):
                    limits.LIBRARIES.check(len(modules))
                    modules += _sibling(sibling, modules)
        return Loader(modules).load()


def _sibling(path: Path, modules: list[ElfModule]) -> list[ElfModule]:
    """As a loader does, this passes over a library for another processor."""
    data, main = map_file(path), modules[0]
    with parsed(path, data) as file:
        if (file["e_machine"], file.elfclass, file["e_type"]) != (main.file["e_machine"], main.file.elfclass, "ET_DYN"):
            return []
        return [
            ElfModule(path, data, file, max(align(modules[-1].end, GAP) + GAP, ARCHITECTURES[main.isa].addresses.start))
        ]
