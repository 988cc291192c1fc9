"""Recover a neural network from its compiled binary, and measure attacks on that binary."""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from btdsec.binary import Binary, open_binary
    from btdsec.inspection import inspect
    from btdsec.pipeline import decompile
    from btdsec.recompilation import recompile
    from btdsec.recovered import Recovered, load
    from btdsec.tracer.errors import BtdsecError

__version__ = "0.1.0"
__all__ = ["Binary", "BtdsecError", "Recovered", "decompile", "inspect", "load", "open_binary", "recompile"]

# Each is imported on first use, so that a command pays only for the libraries that it needs.
_HOMES = {
    "Binary": "binary",
    "BtdsecError": "tracer.errors",
    "Recovered": "recovered",
    "decompile": "pipeline",
    "inspect": "inspection",
    "load": "recovered",
    "open_binary": "binary",
    "recompile": "recompilation",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'btdsec' has no attribute {name!r}")
    return getattr(importlib.import_module(f"btdsec.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
