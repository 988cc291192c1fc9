"""What a run had to assume, and what its reader should be wary of."""

from __future__ import annotations

import logging
from dataclasses import dataclass, field

log = logging.getLogger(__name__)


@dataclass
class Notes:
    assumed: list[dict[str, str]] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)

    def copy(self) -> Notes:
        return Notes(list(self.assumed), list(self.warnings))

    def assume(self, key: str, value: object, reason: str) -> None:
        text = str(value).lower() if isinstance(value, bool) else str(value)
        self.assumed.append({"key": key, "value": text, "reason": reason})
        log.info("Assumed %s=%s: %s", key, text, reason)

    def warn(self, text: str) -> None:
        self.warnings.append(text)
        log.warning("Note: %s", text)


class Unheard(Notes):
    """For a trial of steps that are taken again later."""

    def assume(self, key: str, value: object, reason: str) -> None:
        pass

    def warn(self, text: str) -> None:
        pass


def some(names: list[str]) -> str:
    """The first few of a list that may be long."""
    return ", ".join(names[:3]) + (f" and {len(names) - 3} more" if len(names) > 3 else "")
