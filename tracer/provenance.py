"""How a binary was built, with the evidence for it. This informs people, and never steers recovery."""

from __future__ import annotations

import re
from collections import Counter
from dataclasses import dataclass

from btdsec.tracer.disassembly import FLOAT_PRODUCT, Disassembled, extensions, sweep
from btdsec.tracer.program import Call, Program, View

SAMPLE, SAMPLED_KERNELS = 16_000, 16  # instructions in all, and the most kernels that they come from
TOOLS = re.compile(rb"(GCC: \([ -~]{1,80}\) [\d.]+|clang version [\d.]+|LLVM version [\d.]+)")
VECTOR = re.compile(r"\w+ps |.* v\d+\.[24]s|.*\bq\d")
UNSEEN_FUSION = {
    "stages": ("one function", "every layer runs inside a single call"),
    "steps": ("unknown", "its kernels are found only when it is decompiled"),
}
# format: (compiler family, what shows it)
FAMILIES = {
    "TVM Relax library": ("TVM (Relax)", "a serialised Relax executable, and kernels with tvm-ffi's packed arguments"),
    "TVM Relax executable": ("TVM (Relax)", "it registers a Relax executable as TVM's system library"),
    "TVM graph executor library": ("TVM (Relay or NNVM)", "kernels with packed arguments, called by a JSON graph"),
    "IREE module": ("IREE", "a VM bytecode module that embeds an executable library"),
    "executable, run whole": ("NNFusion, or a wrapper like it", "a program that loads weights and calls its kernels"),
    "Glow bundle": ("Glow", "one function over three areas: weights, inputs and outputs, and activations"),
}


@dataclass(frozen=True)
class Finding:
    topic: str
    verdict: str
    evidence: str


def describe(program: Program) -> list[Finding]:
    entries = list(dict.fromkeys(call.frame.entry for call in program.calls))
    entries = entries[:: -(-len(entries) // SAMPLED_KERNELS)]
    share = SAMPLE // len(entries)
    code = [row for entry in entries for row in sweep(program.image, [entry], share)]
    return [_isa(program, code), _compiler(program), _fusion(program), _schedule(program, code)]


def _isa(program: Program, code: list[Disassembled]) -> Finding:
    found = extensions(program.image.isa, code)
    verdict = program.image.isa + (f" with {', '.join(found)}" if found else "")
    counts = "".join(f", {count:,} {name}" for name, count in found.items())
    return Finding("ISA", verdict, f"the file's header; of {len(code):,} instructions sampled from the kernels{counts}")


def _compiler(program: Program) -> Finding:
    frame = program.calls[0].frame
    one_function = program.partition == "stages"
    three_areas = one_function and frame.memory and frame.arguments[1:] and frame.arguments[1] <= min(frame.addresses)
    shared = three_areas and max(frame.addresses) < frame.arguments[2]
    generic = ("a C code generator", "one function holds every layer, with no runtime and no graph")
    verdict, evidence = FAMILIES.get(program.format, FAMILIES["Glow bundle"] if shared else generic)
    with program.path.open("rb") as file:  # linkers leave their notes at the end
        file.seek(max(program.path.stat().st_size - (1 << 16), 0))
        notes = Counter(note.decode() for note in TOOLS.findall(file.read()))
    return Finding("Compiler", verdict, evidence + "".join(f"; a note names {note}" for note in list(notes)[:2]))


def _fusion(program: Program) -> Finding:
    if program.partition in UNSEEN_FUSION:
        return Finding("Fusion", *UNSEEN_FUSION[program.partition])
    varying = {view.buffer for view in program.inputs}
    weighted: list[Call] = []
    for call in program.calls:
        if any(view.buffer in varying for view in call.inputs):
            weighted += [call] if any(view.buffer not in varying and _is_matrix(view) for view in call.inputs) else []
            varying.update(view.buffer for view in call.outputs)
    if not weighted:
        return Finding("Fusion", "unknown", "the container gives no kernel a matrix of weights")
    fused = sum(len(call.inputs) > 2 for call in weighted)
    evidence = f"{fused} of {len(weighted)} kernels that take a matrix of weights also take a bias or another tensor"
    return Finding("Fusion", "fused" if 3 * fused >= len(weighted) else "unfused", evidence)


def _is_matrix(view: View) -> bool:
    return sum(length > 1 for length in view.shape or ()) > 1


def _schedule(program: Program, code: list[Disassembled]) -> Finding:
    products = [text for row in code if FLOAT_PRODUCT.match(text := f"{row.mnemonic} {row.operands}")]
    vectors = sum(bool(VECTOR.match(text)) for text in products)
    parallel = "TVMBackendParallelLaunch" in program.image.imports.values()
    evidence = f"{vectors:,} of {len(products):,} sampled multiplications work on vectors"
    if program.partition != "steps":  # whose thread pool is its own
        evidence += "; loops are launched in parallel" if parallel else "; no loop is launched in parallel"
    # TVM's untuned kernels are plain loop nests, although LLVM unrolls and vectorises some of them.
    tiled = parallel if program.format.startswith("TVM") else 2 * vectors > len(products)
    tuned = "tuned or hand-scheduled" if parallel else "vectorised"
    return Finding("Schedule", tuned if tiled else "not tuned", evidence)
