"""Bridges between the host's System V calls and Windows x64 code. See Microsoft's "x64 calling convention".

Windows passes four arguments in rcx, rdx, r8 and r9, and leaves four free words below the rest. Its callees also
preserve rsi, rdi and xmm6 to xmm15. The bridges and the thread's block lie in the page that a runner has for itself.
"""

from __future__ import annotations

import struct

from btdsec.tracer.runners.machine import Invocation
from btdsec.tracer.runners.space import Space

INTO, OUT_OF, THREAD = 0x100, 0x200, 0x800  # offsets in the runner's page
SELF = 0x30  # in a thread's environment block, its own address
BRIDGED_STUB = 24  # bytes of a stub that lead to the bridge; the System V code follows them

# Takes the function, then its first four arguments: mov r9, r8; mov r8, rcx; mov rcx, rsi; jmp rdi
_INTO = bytes.fromhex("4d89c1 4989c8 4889f1 ffe7")


def _vectors(opcode: int) -> bytes:
    """movups between xmm6 to xmm15 and the stack."""
    return b"".join(
        b"\x44" * (n > 7) + bytes([0x0F, opcode, 0x84 | n % 8 << 3, 0x24]) + struct.pack("<I", 16 * (n - 6))
        for n in range(6, 16)
    )


# Calls the System V function in rax.
_OUT_OF = b"".join([
    bytes.fromhex("57 56 4881eca8000000"),  # push rdi; push rsi; sub rsp, 0xa8
    _vectors(0x11),
    bytes.fromhex("4889cf 4889d6 4c89c2 4c89c9"),  # mov rdi, rcx; mov rsi, rdx; mov rdx, r8; mov rcx, r9
    bytes.fromhex("4c8b8424e0000000 4c8b8c24e8000000 ffd0"),  # mov r8, [rsp + 0xe0]; mov r9, [rsp + 0xe8]; call rax
    _vectors(0x10),
    bytes.fromhex("4881c4a8000000 5e 5f c3"),  # add rsp, 0xa8; pop rsi; pop rdi; ret
])  # fmt: skip


def write_bridges(space: Space) -> int:
    """The address of the bridge into Windows code."""
    space.write(space.exit + INTO, _INTO)
    space.write(space.exit + OUT_OF, _OUT_OF)
    return space.exit + INTO


def thread_block(space: Space) -> int:
    """The address for the gs register. Start-up code reads the block's own address, and zeros will do for the rest."""
    space.write(space.exit + THREAD + SELF, struct.pack("<Q", space.exit + THREAD))
    return space.exit + THREAD


def bridge_stub(space: Space, stub: int) -> int:
    """Where the System V code of an import belongs, once its stub leads there through the bridge."""
    # lea rax, [stub + 24]; jmp [the word that follows]
    space.write(stub, bytes.fromhex("488d0511000000 ff2500000000") + struct.pack("<Q", space.exit + OUT_OF))
    return stub + BRIDGED_STUB


def bridged(space: Space, step: Invocation) -> Invocation:
    """The System V call that makes this Windows call. One word fills the sixth register, and four are left free."""
    first, rest = (*step.arguments, 0, 0, 0, 0)[:4], step.arguments[4:]
    return step._replace(entry=space.exit + INTO, arguments=(step.entry, *first, *[0] * 5, *rest))
