"""The one rule for how severe a finding is. docs/assess.md and the report state it in words."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

LEVELS = ("info", "low", "medium", "high", "critical")
EXTRACTION = SPECIAL_CASE = "high"
SMALL = 8 / 255  # of a value's range: the usual bound for a change that people overlook
MOST = 0.5
QUERY_ONLY = ("scores", "labels")

RULE = {
    "critical": "As for high, and the attacker needs only queries, or passes as somebody else.",
    "high": "The model was extracted; or the code holds a special case; or a change of at most 8/255 of the input's "
    "range beats noise, and the 95% interval of its success lies at or above one half.",
    "medium": "Any other attack that clearly beats its control.",
    "low": "An attack that sometimes succeeds, but does not clearly beat its control.",
    "info": "Images were drawn from the weights, and no judge said what they show.",
}


def rank(level: str | None) -> int:
    """For ordering. None, for no finding, is below every level."""
    return -1 if level is None else LEVELS.index(level)


def of_attack(summary: Mapping[str, Any]) -> str | None:
    """The severity of one attack at one budget, from the `attack` part of its report."""
    verdict = summary["verdict"]
    if verdict == "inconclusive" and summary["kind"] == "inversion":
        return "info"
    if verdict != "vulnerable":
        return "low" if verdict == "weak" else None
    eps = summary.get("budget", {}).get("eps")
    if eps is None or eps > SMALL + 1e-9 or summary["rates"]["binary"]["low"] < MOST:
        return "medium"
    return "critical" if summary["access"] in QUERY_ONLY or summary["goal"] == "impersonate" else "high"


def fails(report: Mapping[str, Any], least: str | None) -> bool:
    """Whether a finding is at least as severe as `fail_on`."""
    levels = (finding["severity"] for finding in report["assessment"]["findings"])
    return least is not None and any(rank(level) >= rank(least) for level in levels)
