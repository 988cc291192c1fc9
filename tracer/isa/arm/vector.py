"""VFP and 32-bit NEON. Most are AArch64's operations under other names, with the lanes given by a suffix."""

from __future__ import annotations

from typing import Any

from btdsec.tracer.isa.arm import scalar
from btdsec.tracer.isa.arm.syntax import parse
from btdsec.tracer.isa.arm_shared import core, floats, integers, shuffles
from btdsec.tracer.isa.arm_shared.operands import Address, Immediate, Vector, as_floats
from btdsec.tracer.isa.base import Handler, Instruction
from btdsec.tracer.symbolic.machine import Machine
from btdsec.tracer.symbolic.values import Node
from btdsec.tracer.symbolic.words import choice, deposit, field


def _words(m: Machine, i: Instruction) -> None:
    """vmov between two core registers and two words of the other bank"""
    sources = 2 if len(i.operands) == 4 or isinstance(i.operands[0], Vector) else 1
    words = [w for x in i.operands[-sources:] for w in (x.words(m) if isinstance(x, Vector) else x.lanes(m))]
    for target in i.operands[:-sources]:
        if isinstance(target, Vector):
            target.put(m, [words.pop(0) for _ in target.names])
        else:
            target.write(m, words.pop(0))


def _both(name: str) -> Handler:
    def execute(m: Machine, i: Instruction) -> None:
        a, b = i.operands
        results = [b.words(m), a.words(m)] if name == "swp" else [shuffles.permuted(m, name, a, b, k) for k in (0, 1)]
        a.put(m, results[0])
        b.put(m, results[1])

    return execute


def _select(condition: str) -> Handler:
    def execute(m: Machine, i: Instruction) -> None:
        target, a, b = i.operands
        target.assign(m, [choice(m.flags()(condition), a.lanes(m)[0], b.lanes(m)[0])])

    return execute


def _compare(m: Machine, i: Instruction) -> None:
    kept = m.state["flags"]
    floats.HANDLERS["fcmp"](m, i)
    m.state["float flags"], m.state["flags"] = m.state["flags"], kept


def _from_half(shift: int) -> Handler:
    return lambda m, i: i.operands[0].assign(m, [Node("htof", field(i.operands[1].lanes(m)[0], shift, 16))])


def _to_half(shift: int) -> Handler:
    def execute(m: Machine, i: Instruction) -> None:
        old, source = (operand.lanes(m)[0] for operand in i.operands)
        i.operands[0].assign(m, [deposit(old, Node("ftoh", source), shift, 16)])

    return execute


def _copy_flags(m: Machine, i: Instruction) -> None:
    m.state["flags"] = m.state["float flags"]


_FLOAT_NAMES = {
    **{
        name: f"f{name}"
        for name in [
            "add",
            "sub",
            "mul",
            "div",
            "nmul",
            "neg",
            "abs",
            "abd",
            "sqrt",
            "max",
            "min",
            "maxnm",
            "minnm",
            "mla",
            "mls",
        ]
    },
    **{name: f"f{name}" for name in ("recpe", "recps", "rsqrte", "rsqrts", "acge", "acgt")},
    **{f"p{name}": f"f{name}p" for name in ("add", "max", "min")},
    **{f"c{name}": f"fcm{name}" for name in ("eq", "ge", "gt", "le", "lt")},
    **{f"rint{mode}": f"frint{mode}" for mode in "amnpxz"},
    **{"fma": "fmla", "fms": "fmls", "rintr": "frinti"},
}
FLOAT: dict[str, Handler] = {
    **{f"v{name}.f32": floats.HANDLERS[other] for name, other in _FLOAT_NAMES.items()},
    **dict.fromkeys(("vnmla.f32", "vfnma.f32"), floats.accumulating("fnmadd")),
    **dict.fromkeys(("vnmls.f32", "vfnms.f32"), floats.accumulating("fnmsub")),
    **dict.fromkeys(("vcmp.f32", "vcmpe.f32"), _compare),
    **{f"vsel{name}.f32": _select(core.CONDITIONS[name]) for name in ("eq", "ge", "gt", "vs")},
    **{f"vcvt{half}.f32.f16": _from_half(shift) for half, shift in {"b": 0, "t": 16}.items()},
    **{f"vcvt{half}.f16.f32": _to_half(shift) for half, shift in {"b": 0, "t": 16}.items()},
    **{f"vcvt.f32.{sign}32": floats.HANDLERS[f"{sign}cvtf"] for sign in "su"},
    **{
        f"vcvt{name}.{sign}32.f32": floats.HANDLERS[f"fcvt{mode}{sign}"]
        for name, mode in {"": "z", "r": "n", "a": "a", "m": "m", "n": "n", "p": "p"}.items()
        for sign in "su"
    },
}
# By the name and the kind of lane: signed, unsigned, integer of either kind, or only a size
_INTEGER_NAMES = {
    **{f"{name}.i": name for name in ("add", "sub", "mul", "mla", "mls", "shl", "addhn", "shrn", "shll", "clz")},
    **{"neg.s": "neg", "abs.s": "abs", "padd.i": "addp", "movn.i": "xtn", "qmovn.s": "sqxtn", "qmovun.s": "sqxtun"},
    **{"qmovn.u": "uqxtn", "qdmulh.s": "sqdmulh", "qrdmulh.s": "sqrdmulh", "rshrn.i": "rshrn"},
    **{f"q{r}shr{u}n.s": f"sq{r}shr{u}n" for r in ("", "r") for u in ("", "u")},
    **{f"{name}.{sign}": sign + name for name in ("qadd", "qsub", "rhadd", "rshr", "rshl") for sign in "su"},
    **{"ceq.i": "cmeq", "cge.s": "cmge", "cgt.s": "cmgt", "cle.s": "cmle", "clt.s": "cmlt"},
    **{"cge.u": "cmhs", "cgt.u": "cmhi", "tst.": "cmtst", "sli.": "sli", "sri.": "sri"},
    **{"mov.i": "movi", "mvn.i": "mvni", "orr.i": "orr", "bic.i": "bic"},
    **{f"{name}.": name for name in ["and", "orr", "eor", "bic", "orn", "mvn", "bsl", "bit", "bif"]},
    **{
        f"{name}.{sign}": sign + other
        for sign in "su"
        for name, other in {
            **{
                name: name
                for name in [
                    "max",
                    "min",
                    "abd",
                    "hadd",
                    "shr",
                    "sra",
                    "shl",
                    "addl",
                    "addw",
                    "subl",
                    "subw",
                    "mull",
                    "mlal",
                    "mlsl",
                    "shll",
                ]
            },
            **{"movl": "shll", "pmax": "maxp", "pmin": "minp", "paddl": "addlp", "padal": "adalp"},
        }.items()
    },
}
TYPED: dict[str, Handler] = {
    **{f"v{name}": integers.HANDLERS[other] for name, other in _INTEGER_NAMES.items()},
    **{f"v{name}.": shuffles.HANDLERS[name] for name in ("mov", "dup", "ext", "tbl", "tbx", "rev16", "rev32", "rev64")},
    **{f"v{kind}{n}.": shuffles.HANDLERS[f"{kind}{n}"] for kind in ("ld", "st") for n in range(1, 5)},
    **{f"v{name}.": _both(name) for name in ("zip", "uzp", "trn", "swp")},
    **dict.fromkeys(("vmov.f", "vmov.u"), shuffles.move),
    "vmov.s": shuffles.HANDLERS["smov"],
    "vldr.": core.transfer("load"),
    "vstr.": core.transfer("store"),
    **dict.fromkeys(("vldmia.", "vpop."), scalar.multiple("load", up=True)),
    **dict.fromkeys(("vstmdb.", "vpush."), scalar.multiple("store", up=False)),
    "vldmdb.": scalar.multiple("load", up=False),
    "vstmia.": scalar.multiple("store", up=True),
    "vmrs.": _copy_flags,
}
NAMES = {name.partition(".")[0] for name in (*FLOAT, *TYPED)}
# The lanes of the first operands, in halves of the size in the suffix
_HALVES = {
    **dict.fromkeys(["vaddl", "vsubl", "vmull", "vmlal", "vmlsl", "vshll", "vmovl", "vpaddl", "vpadal"], (4, 2)),
    **dict.fromkeys(("vaddw", "vsubw"), (4, 4, 2)),
    **dict.fromkeys(("vmovn", "vqmovn", "vqmovun", "vshrn", "vaddhn", "vrshrn"), (1, 2)),
    **dict.fromkeys(("vqshrn", "vqshrun", "vqrshrn", "vqrshrun"), (1, 2)),
}


def _structures(name: str, text: str, operands: tuple[Any, ...]) -> tuple[Handler, tuple[Any, ...]]:
    registers, address = operands
    repeats = "[]" in text
    if address.writes_back and address.offset is None:
        size = int(name[3]) * registers[0].bits // 8 if repeats else sum(register.size for register in registers)
        address = address.then(Immediate(size))
    return shuffles.HANDLERS[name[1:] + "r" * repeats], (registers, address)


def decode(name: str, suffix: str, text: str, pc: int) -> tuple[Handler, tuple[Any, ...]]:
    if f"{name}.{suffix}" in FLOAT:
        return FLOAT[f"{name}.{suffix}"], parse(text, (32,), pc)
    if "f64" in suffix and name != "vmov":
        single = f"{name}.{suffix.replace('f64', 'f32')}"
        handler = floats.HANDLERS["fcvt"] if single == "vcvt.f32.f32" else FLOAT[single]
        return handler, as_floats(parse(text, (64,), pc), allows_doubles=name[:4] != "vcvt" or "#" not in text)
    if (name, text) == ("vmrs", "apsr_nzcv, fpscr"):
        return _copy_flags, ()
    kind, bits = suffix.rstrip("0123456789"), int(suffix.lstrip("isuf") or 32)
    if kind == "f" and bits == 16:
        raise ValueError("half precision is not modelled")
    handler = TYPED[f"{name}.{kind}"]
    operands = parse(text, tuple([bits * half // 2 for half in _HALVES.get(name, (2,))]), pc)
    if isinstance(operands[0], tuple) and isinstance(operands[-1], Address):
        return _structures(name, text, operands)
    if name == "vmov" and len(operands) > 2:
        return _words, operands
    if name == "vshl" and isinstance(operands[-1], Immediate):
        return integers.HANDLERS["shl"], operands
    return integers.checked(handler, operands), operands
