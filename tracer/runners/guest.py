"""The few instructions that run inside qemu-user beside a binary. Each listing gives a word, then its meaning.

`boot` maps the rows of mmap arguments that follow the code. `trap` sends the registers to the parent, reads new
ones and continues with those. Every import's `stub` jumps to it, so the parent serves imports as it does for Unicorn.
"""

from __future__ import annotations

from dataclasses import dataclass

from btdsec.tracer.program import Isa


def assemble(listing: str) -> bytes:
    return b"".join(int(line.split()[0], 16).to_bytes(4, "little") for line in listing.splitlines() if line.strip())


@dataclass(frozen=True)
class Guest:
    command: str
    machine: int  # ELF's e_machine
    arguments: int  # how many travel in registers; the record is those, pc, lr, sp, and three doubles
    offset_unit: int  # of mmap's file offset
    boot: str
    trap: str
    stub: str  # the address of `trap` follows it


GUESTS: dict[Isa, Guest] = {
    "aarch64": Guest(
        command="qemu-aarch64",
        machine=183,
        arguments=8,
        offset_unit=1,
        boot="""
        10000473  adr x19, #0x8c
        a8c10660  ldp x0, x1, [x19], #0x10
        a8c10e62  ldp x2, x3, [x19], #0x10
        a8c11664  ldp x4, x5, [x19], #0x10
        b4000081  cbz x1, #0x20
        d2801bc8  mov x8, #0xde
        d4000001  svc #0
        17fffffa  b #4
        """,
        trap="""
        d101c3ff  sub sp, sp, #0x70
        a90007e0  stp x0, x1, [sp]
        a9010fe2  stp x2, x3, [sp, #0x10]
        a90217e4  stp x4, x5, [sp, #0x20]
        a9031fe6  stp x6, x7, [sp, #0x30]
        a9047bf1  stp x17, x30, [sp, #0x40]
        6d0587e0  stp d0, d1, [sp, #0x58]
        fd0037e2  str d2, [sp, #0x68]
        9101c3e0  add x0, sp, #0x70
        f9002be0  str x0, [sp, #0x50]
        d2800020  mov x0, #1
        910003e1  mov x1, sp
        d2800e02  mov x2, #0x70
        d2800808  mov x8, #0x40
        d4000001  svc #0
        d2800000  mov x0, #0
        d28007e8  mov x8, #0x3f
        d4000001  svc #0
        a94007e0  ldp x0, x1, [sp]
        a9410fe2  ldp x2, x3, [sp, #0x10]
        a94217e4  ldp x4, x5, [sp, #0x20]
        a9431fe6  ldp x6, x7, [sp, #0x30]
        a9447bf1  ldp x17, x30, [sp, #0x40]
        fd402fe0  ldr d0, [sp, #0x58]
        f9402bf0  ldr x16, [sp, #0x50]
        9100021f  mov sp, x16
        d61f0220  br x17
        """,
        stub="""
        10000011  adr x17, #0
        58000070  ldr x16, #0x10
        d61f0200  br x16
        d503201f  nop
        """,
    ),
    "arm": Guest(
        command="qemu-arm",
        machine=40,
        arguments=4,
        offset_unit=4096,
        boot="""
        e28f6058  add r6, pc, #0x58
        e8b6003f  ldm r6!, {r0, r1, r2, r3, r4, r5}
        e3a070c0  mov r7, #0xc0
        e3510000  cmp r1, #0
        1f000000  svcne #0
        1afffffa  bne #4
        """,
        trap="""
        e92d0180  push {r7, r8}
        ed2d0b06  vpush {d0, d1, d2}
        e28d7020  add r7, sp, #0x20
        e52d7004  str r7, [sp, #-4]!
        e92d500f  push {r0, r1, r2, r3, ip, lr}
        e3a00001  mov r0, #1
        e1a0100d  mov r1, sp
        e3a02034  mov r2, #0x34
        e3a07004  mov r7, #4
        ef000000  svc #0
        e3a00000  mov r0, #0
        e3a07003  mov r7, #3
        ef000000  svc #0
        e59d7034  ldr r7, [sp, #0x34]
        ed9d0b07  vldr d0, [sp, #0x1c]
        e8bd500f  pop {r0, r1, r2, r3, ip, lr}
        e59dd000  ldr sp, [sp]
        e12fff1c  bx ip
        """,
        stub="""
        e24fc008  sub ip, pc, #8
        e51ff004  ldr pc, [pc, #-4]
        """,
    ),
}
