"""AArch64, A32 and Thumb against Unicorn. The encodings come from a search, so rare forms occur too."""

import re
from collections import Counter, defaultdict
from functools import cache

import capstone
import numpy as np
import pytest
import unicorn
from isa_model import Model, answers, floats, integers, same_floats, segment
from unicorn import arm64_const, arm_const

from btdsec.tracer.isa import aarch64, arm, instruction_set
from btdsec.tracer.isa.arm_shared.operands import Doubles, Halves
from btdsec.tracer.program import Image

MODES = ("aarch64", "a32", "thumb")
CODE, DATA, DATA_SIZE = 0x4000_0000, 0x1_0000, 0x24_0000
NOP = {"aarch64": "1f2003d5", "a32": "00f020e3", "thumb": "00bf00bf"}
FLOAT = re.compile(r"f(?!mov)|v(?!mov|cvt\w*\.f32)\w+\..*f32")
ESTIMATE = re.compile(r"[fv](recp|rsqrt)e")
MEMORY = re.compile(r"v?(ld|st|push|pop)|bl?[xr]$")


def disassembler(mode):
    if mode == "aarch64":
        return capstone.Cs(capstone.CS_ARCH_ARM64, capstone.CS_MODE_ARM)
    return capstone.Cs(capstone.CS_ARCH_ARM, capstone.CS_MODE_V8 | capstone.CS_MODE_THUMB * (mode == "thumb"))


BETWEEN_PRECISIONS = {"fcvt", "fcvtl", "fcvtl2", "fcvtn", "fcvtn2"}
BLURRED = {
    r"(?<=[ldrq])\d+(, [a-z]+\d*)+\}": "}",  # how long a list is
    r"\b(sb|sl|fp|ip|lr|sp)\b": "r",
    r"\b(eq|ne|hs|lo|mi|pl|v[sc]|hi|l[ste]|g[et])$": "condition",
    r"\b(ls[lr]|asr|ror|[su]xt[bhwx])\b": "shift",
    r"0x\w+|(?<![.\d])\d+(\.\d+(e.\d+)?)?|zr|-|:": "",
}
# These have too few neighbours to be found: vmrs, vmovl and bx, then AArch64's br, blr and some of its aliases.
ISOLATED = """eef1fa10 f2a00a10 f3a00a10 e12fff13 d61f0060 d63f0060 1a9f17e0 5a9f13e0 93407c20 13003c20 13001c20
53003c20 53001c20 5a0103e0 7a0103e0 52a00000 12a00000 e7e70251 4e829420 6e829420 e6e10072
5ac00020 5ac00820 1a810420"""
FORMS = 6  # of one mnemonic, drawn at random


def form(mnemonic, text):
    for pattern, replacement in BLURRED.items():
        text = re.sub(pattern, replacement, text)
    return mnemonic, text


def is_predictable(mnemonic, text):
    """The manual leaves some encodings open. Compilers emit none of them."""
    registers = re.findall(r"\b(?:[rxw](\d+)|(sb|sl|fp|ip|sp|lr|pc))\b", text)
    repeated = len(set(registers)) < len(registers)
    if repeated and re.match(r"ld|st|[su]m(ull|lal|aal)|vmov", mnemonic):
        return False
    if re.match("v(zip|uzp|trn)", mnemonic) and len(set(text.split(", "))) == 1:
        return False
    listed = [int(number) for number in re.findall(r"d(\d+)", text)] if re.match(r"v(ld|st)", mnemonic) else []
    if listed != sorted(listed):
        return False
    if re.match(r"\w\w\ws|tst|teq", mnemonic) and re.search(r"#\w+, #", text) and "bf" not in mnemonic:
        return False
    if "pc" in text:
        allowed = (
            r"(v?ldr\S* \w+, \[pc(, #\S+)?\]|(add|sub)w? r\d, pc, #\w+|add r\d, (r\d, )?pc|pop \S.*|ldr pc, \[[^p]*)"
        )
        return bool(re.fullmatch(allowed, f"{mnemonic} {text}"))
    fraction = re.search(r"#(\w+)$", text) if "cvt" in mnemonic else None
    return not (fraction and int(fraction[1], 0) > 24)


@cache
def encodings(mode):
    """A few of each form that the tables accept. Flipping bits leads from common forms to the rare ones."""
    rng, cs, found = np.random.default_rng(0), disassembler(mode), defaultdict(list)
    todo, seen, tried = (
        [*rng.integers(0, 1 << 32, 20_000).tolist(), *[int(x, 16) for x in ISOLATED.split()]],
        set(),
        Counter(),
    )
    while todo:
        word = todo.pop()
        word = word & ~(1 << 28) | 0xE << 28 if mode == "a32" and word >> 28 != 0xF else word
        for _, size, mnemonic, text in cs.disasm_lite(code := word.to_bytes(4, "little"), CODE, 1):
            if re.search(r"\b(z|p|za|c)\d|\^", text) or re.match("it[te]*$|mrs|msr|sys|cpy|set|cas", mnemonic):
                continue
            if (key := form(mnemonic, text)) not in seen:
                seen.add(key)
                tried[mnemonic] += 1
                todo += [word ^ 1 << bit for bit in range(32) if tried[mnemonic] <= 4 * FORMS]
            twice = mode == "thumb" and size == 4 and re.match("rev|rbit|clz", mnemonic)  # they name the source twice
            if is_predictable(mnemonic, text) and not (twice and (code[0] ^ code[2]) & 15):
                found[key].append((code[:size], mnemonic, text))
    by_mnemonic = defaultdict(list)
    for (mnemonic, _), rows in found.items():
        if is_supported(mode, (row := rows[rng.integers(len(rows))])[0]):
            by_mnemonic[mnemonic].append(row)
    return [row for rows in by_mnemonic.values() for row in 2 * [rows[k] for k in rng.permutation(len(rows))[:FORMS]]]


def is_supported(mode, code):
    image = Image("aarch64" if mode == "aarch64" else "arm", (segment(CODE, code, executable=True),), {})
    instruction = instruction_set(image).decode(CODE + (mode == "thumb"))
    rounded = any(isinstance(operand, Doubles | Halves) for operand in instruction.operands)  # see test_isa_kernels.py
    return instruction.next != instruction.address and not rounded


class Emulator:
    def __init__(self, mode, rng):
        self.mode, self.at, self.written = mode, CODE + 0x10_0000, {}
        if mode == "aarch64":
            self.uc = unicorn.Uc(unicorn.UC_ARCH_ARM64, unicorn.UC_MODE_ARM, cpu=arm64_const.UC_CPU_ARM64_MAX)
            names = {**{f"x{n}": f"X{n}" for n in range(31)}, "sp": "SP", "nzcv": "NZCV", "pc": "PC"}
            self.ids = {name: getattr(arm64_const, f"UC_ARM64_REG_{own}") for name, own in names.items()}
            self.vectors = {arm64_const.UC_ARM64_REG_Q0 + n: [f"v{n}.{k}" for k in range(4)] for n in range(32)}
        else:
            self.uc = unicorn.Uc(unicorn.UC_ARCH_ARM, unicorn.UC_MODE_ARM, cpu=arm_const.UC_CPU_ARM_MAX)
            self.uc.reg_write(arm_const.UC_ARM_REG_FPEXC, 1 << 30)
            names = {**{f"r{n}": f"R{n}" for n in (*range(13), 14)}, "sp": "SP", "nzcv": "APSR_NZCV", "pc": "PC"}
            self.ids = {name: getattr(arm_const, f"UC_ARM_REG_{own}") for name, own in names.items()}
            self.vectors = {arm_const.UC_ARM_REG_D0 + n: [f"f{2 * n}", f"f{2 * n + 1}"] for n in range(32)}
        self.general = list(self.ids)[:-2]
        self.data = segment(DATA, rng.bytes(DATA_SIZE))
        self.code = bytearray(rng.bytes(0x40_0000).replace(b"\xbf", b"\0"))  # Unicorn cannot stop at an IT
        for address, contents in ((DATA, self.data.data.tobytes()), (CODE, bytes(self.code))):
            self.uc.mem_map(address, len(contents))
            self.uc.mem_write(address, contents)
        self._fresh = self.uc.context_save()
        self.uc.hook_add(unicorn.UC_HOOK_MEM_WRITE, self._note)

    def _note(self, uc, access, address, size, value, user):
        self.written |= {address + k: value >> 8 * k & 0xFF for k in range(size)}

    def place(self, code):
        self.uc.mem_write(self.at, bytes(16))  # a branch must not land on an earlier IT
        self.code[self.at - CODE : self.at - CODE + 16] = bytes(16)
        self.uc.ctl_remove_cache(self.at, self.at + 32)  # nor may a translation of the old bytes survive
        self.at += 16
        code += bytes.fromhex(NOP[self.mode])
        self.code[self.at - CODE : self.at - CODE + len(code)] = code
        self.uc.mem_write(self.at, code)
        return self.at + (self.mode == "thumb")

    def run(self, start, length, registers, nzcv, count):
        """The registers after it, or None if it faults."""
        self.written = {}
        self.uc.context_restore(self._fresh)  # a fault may have left an IT block open
        self.uc.reg_write_batch([(self.ids[name], registers[name]) for name in self.general])
        self.uc.reg_write(self.ids["nzcv"], nzcv << 28)
        for register, names in self.vectors.items():
            self.uc.reg_write(register, sum(registers[name] << 32 * k for k, name in enumerate(names)))
        if self.mode != "aarch64":
            self.uc.reg_write(arm_const.UC_ARM_REG_FPSCR, nzcv << 28)
        try:
            self.uc.emu_start(start, self.at + length, count=count)
        except unicorn.UcError as error:
            if error.errno != unicorn.UC_ERR_FETCH_UNMAPPED:
                return None
        finally:
            for address in self.written:
                if DATA <= address < self.data.end:
                    self.uc.mem_write(address, self.data.data[address - DATA].tobytes())
        after = {name: self.uc.reg_read(register) for name, register in self.ids.items()}
        for register, names in self.vectors.items():
            value = self.uc.reg_read(register)
            after |= {name: value >> 32 * k & 0xFFFF_FFFF for k, name in enumerate(names)}
        return after


def draw(emulator, rng, mnemonic):
    lanes, count = [name for names in emulator.vectors.values() for name in names], len(emulator.general)
    unsigned = bool(re.match(r"fcvt.u|vcvt.?\.u32", mnemonic))
    words = floats(rng, len(lanes), positive=unsigned) if FLOAT.match(mnemonic) else integers(rng, len(lanes))
    if MEMORY.match(mnemonic):
        general = rng.integers(0x900, 0x1000, count) * 32
    else:
        general = integers(rng, 2 * count).view(np.uint64) if emulator.mode == "aarch64" else integers(rng, count)
    if mnemonic == "ucvtf":  # integers are taken to be below 2^63
        general >>= 1
    registers = dict(zip([*lanes, *emulator.general], [*words.tolist(), *general.tolist()], strict=True))
    return registers | {"sp": 0x1_8000}


def from_nzcv(bits):
    return answers(bits >> 2 & 1, bits >> 3 & 1, 1 - (bits >> 1 & 1), bits & 1)


def with_condition(mode, rng, code, mnemonic, text):
    """Makes every other instruction of 32-bit ARM conditional."""
    condition = int(rng.integers(28))
    if mode == "a32" and condition < 14 and code[3] >> 4 == 0xE and mnemonic not in ("udf", "bkpt", "trap"):
        return code[:3] + bytes([code[3] & 0xF | condition << 4]), 1
    branches = re.match(r"c?b(?!ic|f)|vsel|v\w+nm|vrint|vcvt[amnp]|movs", mnemonic) or "pc" in text
    if mode == "thumb" and condition < 14 and not branches:
        return bytes([condition << 4 | 8, 0xBF]) + code, 2
    return code, 1


def differences(emulator, rng, code, mnemonic, text, *, symbolic):
    mode, (code, steps) = emulator.mode, with_condition(emulator.mode, rng, code, mnemonic, text)
    before, nzcv, at = draw(emulator, rng, mnemonic), int(rng.integers(16)), emulator.place(code)
    after = emulator.run(at, len(code), before, nzcv, 4 if steps > 1 else 1)
    if after is None:
        return None
    program = segment(CODE, emulator.code, executable=True)
    isa = "aarch64" if mode == "aarch64" else "arm"
    model = Model(isa, program, emulator.data, before, from_nzcv(nzcv), symbolic=symbolic)
    for _ in range(steps):
        at = model.step(at)
    wrong = [] if at is None or model.isa.shown(at) & -4 == after["pc"] & -4 else [f"pc: {at:#x} for {after['pc']:#x}"]
    for name, value in before.items():
        ours = model.register(name, value) % (1 << (model.isa.address_bits if name in emulator.general else 32))
        approximate = FLOAT.match(mnemonic) and name not in emulator.general and "cvt" not in mnemonic
        if ours != after[name] and not (
            approximate and same_floats(ours, after[name], (ESTIMATE.match(mnemonic) and 0.01) or 0)
        ):
            wrong.append(f"{name}: {ours:#x} for {after[name]:#x}")
    flags, expected = model.flags(), from_nzcv(after["nzcv"] >> 28)
    wrong += [name for name in expected if flags.get(name, expected[name] if "b" in name else None) != expected[name]]
    return wrong + ["memory"] * (model.written() != emulator.written)


@cache
def outcomes(mode):
    rng = np.random.default_rng(1)
    emulator = Emulator(mode, rng)
    return [
        (mnemonic, text, differences(emulator, rng, code, mnemonic, text, symbolic=bool(rng.integers(2))))
        for code, mnemonic, text in encodings(mode)
    ]


@pytest.mark.parametrize("mode", MODES)
def test_instructions_do_what_unicorn_does(mode):
    assert not [row for row in outcomes(mode) if row[2]]


def compared(*modes):
    return {mnemonic for mode in modes for mnemonic, _, wrong in outcomes(mode) if wrong is not None}


def test_every_aarch64_mnemonic_is_compared():
    assert {*aarch64.FLOAT, *aarch64.VECTOR, *aarch64.scalar.HANDLERS} <= compared("aarch64") | BETWEEN_PRECISIONS


def test_every_arm_mnemonic_is_compared():
    names = {name for mnemonic in compared("a32", "thumb") for name in (mnemonic, mnemonic.removesuffix(".w"))}
    kinds = {re.sub(r"\d+$", "", name) if "." in name else f"{name}." for name in names}
    assert {*arm.scalar.HANDLERS, *arm.vector.FLOAT, *arm.vector.TYPED} <= names | kinds
