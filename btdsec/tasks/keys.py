"""The tasks, the keys that hold paths, and how a value is written for Hydra."""

from __future__ import annotations

import re

# The keys that the words after each task stand for.
TASKS = {
    "assess": ("target.path",),
    "inspect": ("target.path",),
    "decompile": ("target.path",),
    "explain": ("target.path",),
    "attack": ("target.path",),
    "replay": ("run", "target.path"),
    "recompile": ("target.path",),
    "diff": ("target.path", "against.path"),
    "patch": ("run",),
    "harden": ("target.path",),
    "export": ("run",),
}
PATHS = (
    "output_dir",
    "run",
    "target.path",
    "target.graph",
    "target.weights",
    "data.path",
    "data.labels",
    "patch.weights",
    "against.path",
    "against.graph",
    "against.weights",
)


def quoted(text: str) -> str:
    """`text` as a value that neither Hydra's grammar nor OmegaConf's interpolation changes."""
    from hydra.core.override_parser.types import Quote, QuotedString

    return QuotedString(re.sub(r"(\\*)\$\{", r"\1\1\\${", text), Quote.single).with_quotes()
