"""What hardening achieved, in words and as a section of the report."""

from __future__ import annotations

import base64

from btdsec.attacks.report.plots import eps_text, success_plot
from btdsec.hardening.retest import EXTRACTION, MASKED, SIDES, Record
from btdsec.report import Section, fragment


def summary(facts: Record, caveats: list[str]) -> str:
    clean = [facts["clean"][side] for side in SIDES]
    what = "Clean accuracy" if facts["labels"] == "given" else "Agreement with the original's clean answers"
    trained = [row for row in facts["attacks"] if row["eps"] == facts["eps"]]
    old, new = (max((row[side]["binary"] for row in trained), key=lambda r: r["share"] or 0) for side in SIDES)
    opening = "Hardened." if new["high"] < old["low"] else "Patched, but not clearly harder to fool."
    figures = (
        f"{what} went from {clean[0]['share']:.1%} to {clean[1]['share']:.1%} on {clean[0]['total']} held-out inputs. "
        f"At {eps_text(facts['eps'])}, the strongest attack fooled the original on {old['count']} of {old['total']} "
        f"inputs that it had right, and the patched binary on {new['count']} of {new['total']}."
    )
    return " ".join([opening, figures, *[MASKED] * facts["masked_gradients"], EXTRACTION, *caveats])


def section_of(facts: Record) -> Section:
    sweep = [row for row in facts["attacks"] if row["name"] == "pgd"]
    plot = success_plot({side: [(eps_text(row["eps"]), row[side]["binary"]) for row in sweep] for side in SIDES}, "eps")
    values = {"harden": facts, "plot": base64.b64encode(plot).decode(), "eps": eps_text, "sides": SIDES}
    return Section("Before and after", fragment(__package__, "harden.html.j2", **values))
