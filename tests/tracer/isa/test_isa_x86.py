"""x86-64 against this processor. The encodings come from walking the opcode maps."""

import platform
import re
import subprocess
from collections import defaultdict
from itertools import product
from pathlib import Path

import capstone
import numpy as np
import pytest
from isa_model import Model, answers, floats, integers, same_floats, segment

from btdsec.tracer.isa import x86
from btdsec.tracer.isa.x86 import doubles, scalar, shuffles, vector

FEATURES = set(Path("/proc/cpuinfo").read_text().split()) if platform.machine() == "x86_64" else set()
pytestmark = pytest.mark.skipif(not {"avx2", "fma", "bmi2"} <= FEATURES, reason="needs an x86-64 host with AVX2")

CODE, DATA = 0x1000, 0x1000_0000
GENERAL = ["rax", "rcx", "rdx", "rbx", "rsp", "rbp", "rsi", "rdi", "r8", "r9", "r10", "r11", "r12", "r13", "r14", "r15"]
LANES = [f"v{n}.{k}" for n in range(16) for k in range(8)]
STATE = np.dtype(
    [
        ("general", "u8", 16),
        ("flags", "u8"),
        ("faulted", "u8"),
        ("vector", "u4", 128),
        ("code", "V32"),
        ("data", "u4", 256),
    ]
)
# These would upset the harness. The compiled kernels of test_isa_kernels.py use them.
CONTROL = {"push", "pop", "call", "ret", "jmp", "leave"}
PARITY = {f"{name}{n}p" for name in ("j", "set", "cmov") for n in ("", "n")}  # modelled only after comparing floats
ONLY_AVX512 = re.compile(r"pdp\w+|p(abs|m(ax|in)[su]|mull|srav?)q|ps(ll|rl|ra)vw")
FLOAT = re.compile(
    r"v?(h?(add|sub)|mul|div|max|min|cmp|sqrt|rcp|rsqrt|round|fn?m|u?comi|cvtt?[ps]s2)\w*?([ps]s|si|dq)$"
)
ESTIMATE = re.compile(r"v?(rcp|rsqrt)")
FORMS = 3  # encodings of each form


def opcodes():
    """Everything before the ModRM byte."""
    for prefix, wide, escape, opcode in product((b"", b"\x66", b"\xf3", b"\xf2"), (0x40, 0x48), range(4), range(256)):
        yield (
            prefix
            + bytes([wide]) * (wide > 0x40 or opcode % 3 == 0)
            + (b"", b"\x0f", b"\x0f\x38", b"\x0f\x3a")[escape]
            + bytes([opcode])
        )
    for escape, wide, length, prefix, opcode in product((1, 2, 3), (0, 0x80), (0, 4), range(4), range(256)):
        for source in (0x78, 0x28):  # none, and the tenth register
            yield bytes([0xC4, 0xE0 | escape, wide | source | length | prefix, opcode])
    yield from (b"\xf3\x0f\x1e\xfa", b"\xc5\xf8\x77")


def candidates(rng):
    for opcode in opcodes():
        grouped = opcode[-1] in b"\x0d\x18\x71\x72\x73\x80\x81\x83\xba\xc0\xc1\xd0\xd1\xd2\xd3\xf6\xf7\xfe\xff"
        tail, (register, other) = rng.bytes(8), rng.choice([0, 1, 2, 3, 5, 6], 2).tolist()
        tail = bytes([tail[0] % 40]) + tail[1:] if tail[7] & 1 else tail
        for field in range(8) if grouped else [register]:
            yield opcode + bytes([0xC0 | field << 3 | other]) + tail
            yield opcode + bytes([0x44 | field << 3, 0x9F, 0x20]) + tail  # [rdi + rbx * 4 + 32]
        if opcode[-1] == 0xC2:
            yield from (opcode + bytes([0xC0 | register << 3 | other, predicate]) for predicate in range(32))
    yield from (bytes([0x70 + condition, 1]) for condition in range(16))


def is_comparable(mnemonic, text, code):
    if (
        mnemonic not in x86.HANDLERS
        or mnemonic in CONTROL | PARITY
        or re.search(r"\b(r|e)?spl?\b|\b[c-gs]s\b|\bk\d", text)
    ):
        return False
    if mnemonic.removeprefix("v") in doubles.HANDLERS:  # they are rounded to floats; see test_isa_kernels.py
        return False
    if mnemonic[0] == "j":
        return len(code) == 2 and code[1] == 1
    undefined = mnemonic in ("shld", "shrd") and code[0] == 0x66  # for counts above 16
    wide_bit_string = mnemonic == "bt" and "[" in text
    repeated = code[0] in b"\xf2\xf3" and mnemonic in scalar.HANDLERS and not re.match("rep|endbr", mnemonic)
    string = "[rsi]" in text and not mnemonic.startswith("rep")
    return not (undefined or wide_bit_string or repeated or string)


def encodings(rng):
    cs, found = capstone.Cs(capstone.CS_ARCH_X86, capstone.CS_MODE_64), defaultdict(list)
    for code in candidates(rng):
        for _, size, mnemonic, text in cs.disasm_lite(code, CODE, 1):
            if is_comparable(mnemonic, text, code[:size]) and x86._instruction(CODE, size, mnemonic, text).next != CODE:
                shape = tuple(
                    [(type(x), getattr(x, "bits", 0)) for x in x86._instruction(CODE, size, mnemonic, text).operands]
                )
                found[mnemonic, shape].append((code[:size], mnemonic, text))
    return [rows[k] for rows in found.values() for k in rng.choice(len(rows), FORMS)]


def draw(rng, code, mnemonic, text):
    state = np.zeros((), STATE)
    words = floats(rng, 384, positive="sqrt" in mnemonic) if FLOAT.match(mnemonic) else integers(rng, 384)
    state["vector"], state["data"], general = words[:128], words[128:], integers(rng, 32).view(np.uint64)
    if "[" in text:
        general[[3, 7]] = 8, DATA + 256
    if mnemonic.startswith("rep"):
        general[[1, 6]] = 8, DATA + 512
    if mnemonic.endswith("div"):  # the dividend is only ever extended into its upper half
        general[[0, 2]] = rng.integers(128), 0
    if "gather" in mnemonic:
        state["vector"][24:32] = rng.integers(16, size=8) * ([1, 0] * 4 if "gatherq" in mnemonic else 1)
    if "blendvb" in mnemonic:  # its mask is read by words
        state["vector"] = np.where(state["vector"] >> 31, state["vector"] | 0x8080_8080, state["vector"] & 0x7F7F_7F7F)
    state["general"], state["flags"] = general, int(rng.integers(1 << 12)) & 0x8C1 | 2
    state["code"] = (code + (b"\xf5" if mnemonic[0] == "j" else b"") + b"\xc3").ljust(32, b"\0")  # a jump skips a cmc
    return state


def from_flags(bits):
    return answers(bits >> 6 & 1, bits >> 7 & 1, bits & 1, bits >> 11 & 1)


def registers(state):
    found = dict(zip(GENERAL + LANES, state["general"].tolist() + state["vector"].tolist(), strict=True))
    return {name: value for name, value in found.items() if name != "rsp"}


def differences(mnemonic, before, after, *, symbolic):
    code, data = segment(CODE, before["code"].tobytes(), executable=True), segment(DATA, before["data"].tobytes())
    start, end, flags = registers(before), registers(after), from_flags(int(before["flags"]))
    model = Model("x86-64", code, data, start, flags, symbolic=symbolic)
    following, expected = model.step(CODE), from_flags(int(after["flags"]))
    if mnemonic[0] == "j":
        return ["target"] * ((following == CODE + 3) != (flags["b"] == expected["b"]))
    wrong = []
    for name, value in start.items():
        ours = model.register(name, value) % (1 << (64 if name in GENERAL else 32))
        approximate = FLOAT.match(mnemonic) and name not in GENERAL and not re.search("cvt|cmp", mnemonic)
        if ours != end[name] and not (
            approximate and same_floats(ours, end[name], 0.01 * bool(ESTIMATE.match(mnemonic)))
        ):
            wrong.append(f"{name}: {ours:#x} for {end[name]:#x}")
    tested = ("eq", "b", "be") if "comi" in mnemonic else expected
    if not (re.match("sh[lr]d?$|sar$", mnemonic) and flags == expected):  # a shift by zero leaves them as they were
        wrong += [name for name, bit in model.flags().items() if name in tested and bit != expected[name]]
    memory = bytearray(data.data)
    for address, byte in model.written().items():
        memory[address - DATA] = byte
    return wrong + ["memory"] * (memory != after["data"].tobytes())


@pytest.fixture(scope="module")
def outcomes(tmp_path_factory):
    return compare(tmp_path_factory.mktemp("host"))


def compare(folder):
    rng, harness = np.random.default_rng(0), folder / "host"
    subprocess.run(["clang", f"-DDATA={DATA}", Path(__file__).with_name("isa_host.c"), "-o", harness], check=True)
    cases = encodings(rng)
    before = np.stack([draw(rng, *case) for case in cases])
    after = np.frombuffer(
        subprocess.run(harness, input=before.tobytes(), capture_output=True, check=True).stdout, STATE
    )
    return [
        (mnemonic, text, differences(mnemonic, start, end, symbolic=k % 2 and "rep" not in mnemonic))
        for k, ((_, mnemonic, text), start, end) in enumerate(zip(cases, before, after, strict=True))
        if not end["faulted"]
    ]


def test_instructions_do_what_this_processor_does(outcomes):
    assert not [row for row in outcomes if row[2]]


def missing(outcomes):
    compared = {mnemonic for mnemonic, _, _ in outcomes}
    packed = {name for name in (*shuffles.HANDLERS, *vector.HANDLERS) if not {name, f"v{name}"} & compared}
    return (set(scalar.HANDLERS) - compared - CONTROL - PARITY) | {
        name for name in packed if not ONLY_AVX512.fullmatch(name)
    }


def test_every_mnemonic_is_compared(outcomes):
    assert not missing(outcomes)
