"""Chooses the machine for some code. There is no unconfined one to choose."""

from __future__ import annotations

import logging
import os
import shutil
import sys
from collections.abc import Sequence

from btdsec.tracer import limits
from btdsec.tracer.disassembly import has_vex
from btdsec.tracer.errors import LimitError, RunError, UnconfinableError
from btdsec.tracer.memory import AddressSpace
from btdsec.tracer.program import Image, Linkage
from btdsec.tracer.runners.base import SYSTEM
from btdsec.tracer.runners.emulator import Emulator, Workspace
from btdsec.tracer.runners.guest import GUESTS
from btdsec.tracer.runners.machine import Executor
from btdsec.tracer.runners.native import Native
from btdsec.tracer.runners.qemu import Qemu
from btdsec.tracer.runners.space import Space, Span, stubs_of

log = logging.getLogger(__name__)
NATIVE, UNICORN, QEMU = "native, confined", "Unicorn", "qemu-user, confined"
LARGE = 8 << 20  # bytes of tensors from which qemu-user repays its start and its slower library calls


def qemu_for(image: Image) -> str | None:
    """Firmware stays in Unicorn, since a Linux process cannot map low addresses, and so do Thumb stubs."""
    if sys.platform != "linux" or image.isa not in GUESTS or not image.base or any(a & 1 for a in stubs_of(image)):
        return None
    command = GUESTS[image.isa].command
    found = shutil.which(command) or shutil.which(f"{command}-static")
    return found and os.path.realpath(found)


class Engine:
    """With a `linkage`, the system's loader opens an x86-64 library, if it can.

    If it `keeps_heap`, what the code allocates lies in the space, where it can be read and outlasts a machine.
    """

    def __init__(
        self,
        image: Image,
        entries: list[int],
        tensor_bytes: int = 0,
        *,
        linkage: Linkage | None = None,
        keeps_heap: bool = False,
    ) -> None:
        self.image, self.entries, self.linkage, self.keeps_heap = image, entries, linkage, keeps_heap
        self.qemu = qemu_for(image) if tensor_bytes >= LARGE else None
        self.name = (SYSTEM if linkage else NATIVE) if image.isa == "x86-64" else QEMU if self.qemu else UNICORN

    @property
    def probe_seconds(self) -> limits.Limit:
        return limits.PROBE_SECONDS if self.name == NATIVE else limits.EMULATED_PROBE_SECONDS

    def space(self, addresses: AddressSpace, spans: Sequence[Span]) -> Space:
        self.workspace = Workspace.reserve(self.image, addresses)
        return Space(self.image, addresses, [*spans, *self.workspace.spans()])

    def start(self, space: Space) -> Executor:
        if self.name == SYSTEM:
            try:
                return Native(space, linkage=self.linkage)
            except (RunError, LimitError) as cause:
                log.info("btdsec's own loader stands in for the system's. %s", cause)
                self.name = NATIVE
        try:
            if self.name == NATIVE:
                return Native(space, heap=self.workspace.heap if self.keeps_heap else None)
            if self.name == QEMU and self.qemu:
                return Qemu(self.qemu, space, self.workspace)
        except UnconfinableError as cause:
            if has_vex(self.image, self.entries):
                raise RunError(
                    f"{cause}, and the emulator cannot run AVX code. Use an x86-64 Linux host that allows seccomp."
                ) from cause
            log.warning("%s, so the binary is emulated, which is slower.", cause)
            self.name = UNICORN
        return Emulator(space, self.workspace)
