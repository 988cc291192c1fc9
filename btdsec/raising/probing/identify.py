"""From a probe to operators."""

from __future__ import annotations

from contextlib import suppress

import numpy as np

from btdsec.raising.probing import layers
from btdsec.raising.probing.copies import Copy
from btdsec.raising.probing.probe import Identity, Probe
from btdsec.raising.sampling.sampled_tensor import Mismatch, require


def identify(probe: Probe) -> Identity | Copy:
    """A copy is left as it is, since the kernel that reads it may be simpler in terms of the original."""
    with np.errstate(all="ignore"):
        probe = probe.pruned()
        require(probe.sources, "its result does not depend on its inputs")
        if copy := Copy.of(probe):
            return copy
        with suppress(Mismatch):
            return layers.softmax(probe)
        return layers.layer(probe)
