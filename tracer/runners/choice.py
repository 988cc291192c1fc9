"""Chooses the machine for a program. There is no unconfined one to choose."""

from __future__ import annotations

import logging
import os
import shutil
import sys

from btdsec.tracer.errors import RunError
from btdsec.tracer.instructions import has_vex
from btdsec.tracer.program import Program
from btdsec.tracer.runners.emulator import Emulator, Workspace
from btdsec.tracer.runners.guest import GUESTS
from btdsec.tracer.runners.machine import Machine, UnconfinableError
from btdsec.tracer.runners.native import Native
from btdsec.tracer.runners.placement import Placement, buffers_of, size_of
from btdsec.tracer.runners.qemu import Qemu
from btdsec.tracer.runners.space import Space

log = logging.getLogger(__name__)
NATIVE, UNICORN, QEMU = "native, confined", "Unicorn", "qemu-user, confined"
LARGE = 1 << 20  # bytes of tensors from which qemu-user repays its start and its slower library calls


def qemu_for(program: Program) -> str | None:
    """Firmware stays in Unicorn, since a Linux process cannot map low addresses."""
    image = program.image
    if sys.platform != "linux" or image.isa not in GUESTS or not image.base or any(a & 1 for a in image.imports):
        return None
    command = GUESTS[image.isa].command
    found = shutil.which(command) or shutil.which(f"{command}-static")
    large = sum(size_of(buffer) for call in program.calls for buffer in buffers_of(call)) >= LARGE
    return os.path.realpath(found) if found and large else None


class Engine:
    def __init__(self, program: Program) -> None:
        self.image, self.qemu = program.image, qemu_for(program)
        self.entries = [call.frame.entry for call in program.calls]
        self.name = NATIVE if self.image.isa == "x86-64" else QEMU if self.qemu else UNICORN

    def space(self, placement: Placement) -> Space:
        self.workspace = Workspace.reserve(self.image, placement.addresses)
        return Space(self.image, placement.addresses, [*placement.spans, *self.workspace.spans()])

    def start(self, space: Space) -> Machine:
        try:
            if self.name == NATIVE:
                return Native(space)
            if self.name == QEMU and self.qemu:
                return Qemu(self.qemu, space, self.workspace)
        except UnconfinableError as cause:
            if self.image.isa == "x86-64" and has_vex(self.image, self.entries):
                raise RunError(
                    f"{cause}, and the emulator cannot run AVX code. Use an x86-64 Linux host that allows seccomp."
                ) from cause
            log.warning("%s, so the binary is emulated, which is slower.", cause)
            self.name = UNICORN
        return Emulator(space, self.workspace)
