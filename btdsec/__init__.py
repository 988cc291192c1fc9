"""Recover a neural network from its compiled binary, and measure attacks on that binary."""

from __future__ import annotations

import importlib
import os
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from btdsec.binary import Binary, open_binary
    from btdsec.difference import diff
    from btdsec.explanation import explain
    from btdsec.inspection import inspect
    from btdsec.patching import patch
    from btdsec.pipeline import decompile
    from btdsec.recompilation import recompile
    from btdsec.recovered import Recovered, load
    from btdsec.tracer.errors import BtdsecError

__version__ = "0.1.0"
__all__ = [
    "Binary",
    "BtdsecError",
    "Recovered",
    "decompile",
    "diff",
    "explain",
    "inspect",
    "load",
    "open_binary",
    "patch",
    "recompile",
]

# A client's model is confidential. These libraries read their switch when they are imported, and workers inherit it.
os.environ.update(ORT_DISABLE_TELEMETRY="1", HF_HUB_DISABLE_TELEMETRY="1", RAY_USAGE_STATS_ENABLED="0")

# In a zip download, the links to the three top-level subpackages are text files. The folders lie one level up.
if os.path.isfile(os.path.join(__path__[0], "tracer")):
    __path__.append(os.path.dirname(__path__[0]))

# Each is imported on first use, so that a command pays only for the libraries that it needs.
_HOMES = {
    "Binary": "binary",
    "BtdsecError": "tracer.errors",
    "Recovered": "recovered",
    "decompile": "pipeline",
    "diff": "difference",
    "explain": "explanation",
    "inspect": "inspection",
    "load": "recovered",
    "open_binary": "binary",
    "patch": "patching",
    "recompile": "recompilation",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'btdsec' has no attribute {name!r}")
    try:
        return getattr(importlib.import_module(f"btdsec.{_HOMES[name]}"), name)
    except ModuleNotFoundError:
        from btdsec.tracer.linux import require_linux

        require_linux()  # Windows lacks parts of the standard library
        raise


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
