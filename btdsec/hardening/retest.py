"""The same attacks on the original binary and on the patched one, each made afresh from that binary's own network."""

from __future__ import annotations

import logging
from dataclasses import dataclass, field
from typing import Any

from btdsec.assessment import severity
from btdsec.assessment.catalogue import ATTACKS, RULES
from btdsec.assessment.series import Series
from btdsec.attacks.engagement import Engagement
from btdsec.attacks.report.plots import eps_text
from btdsec.hardening.options import Options

log = logging.getLogger(__name__)
Record = dict[str, Any]
SIDES = ("before", "after")
SHARES = (0.25, 0.5, 1, 1.5)  # of the budget that was trained against
PGD_STEPS = 40
# AutoAttack's last member is a search by queries, which also runs by itself here.
SHORTER: dict[str, Record] = {"autoattack": {"square_iter": 100, "batch_size": 64}, "patch": {"steps": 60}}
# By whether there is a finding before, and after.
STATUS = {(True, True): "still open", (True, False): "fixed", (False, True): "new", (False, False): "not found"}
EXTRACTION = "Hardening does not stop extraction: the patched binary gives its model away just as the original does."
MASKED = (
    "Queries alone fooled the patched binary more often than gradients did, so its gradients may be masked. "
    "Trust the higher figure."
)


@dataclass(frozen=True)
class Run:
    name: str
    eps: float | None
    limit: int | None  # inputs
    keys: Record = field(default_factory=dict)


def plan(engagement: Engagement, eps: float, options: Options) -> list[Run]:
    """PGD over some budgets, the dearer attacks at the one that was trained against, and what else assess would try."""
    budgets = {max(round(eps * share * 255), 1) / 255 if engagement.pictures else eps * share for share in SHARES}
    budgets = {each for each in budgets if each < 1 and abs(each - eps) > 0.02 * eps} | {eps}
    runs = [Run("pgd", each, None, {"max_iter": PGD_STEPS, "batch_size": 64}) for each in sorted(budgets)]
    runs.append(Run("autoattack", eps, options.inputs, SHORTER["autoattack"]))
    runs.append(Run("square", eps, options.inputs, {"queries": options.queries}))
    skipped = ("pgd", "square") if engagement.references["judge"] else ("pgd", "square", "deepinversion")
    others = [name for name, _ in engagement.suitable() if name not in skipped]
    return runs + [Run(name, None, options.inputs, SHORTER.get(name, {})) for name in others]


def attacked(runs: list[Run], before: Engagement, after: Engagement) -> list[Record]:
    rows = []
    for run in runs:
        row: Record = {"name": run.name, "eps": run.eps}
        for side, engagement in zip(SIDES, (before, after), strict=True):
            keys: dict[str, Any] = run.keys | ({} if run.eps is None else {"eps": run.eps})
            row[side] = _figures(engagement.run(run.name, limit=run.limit, jpeg=False, **keys).summary)
        counts = ("{count} of {total}".format(**row[side]["binary"]) for side in SIDES)
        log.info("%s%s: %s before, and %s after", run.name, f" at {eps_text(run.eps)}" if run.eps else "", *counts)
        rows.append(row)
    return rows


def _figures(summary: Record) -> Record:
    rates = summary["rates"]
    facts = {key: summary[key] for key in ("verdict", "headline")} | {"severity": severity.of_attack(summary)}
    return facts | {"binary": rates["binary"], "noise": rates.get("noise")}


def is_masked(rows: list[Record]) -> bool:
    """AutoAttack and the query attack had the same inputs, and AutoAttack should never be the weaker."""
    counts = {row["name"]: row["after"]["binary"]["count"] for row in rows}
    return bool(counts["square"] > counts["autoattack"])


def findings(rows: list[Record], engagement: Engagement, special_cases: bool) -> list[Record]:
    """Each kind of finding that assess makes, with its severity before and after, and whether it is fixed."""
    found = [_unchanged("extraction", severity.EXTRACTION, EXTRACTION)]
    found += [_unchanged("special-case", severity.SPECIAL_CASE, "A patch changes no code.")] * special_cases
    for name, goal in engagement.suitable():
        own = [row for row in rows if row["name"] == name or (name, row["name"]) == ("pgd", "autoattack")]
        finding = {"rule": ATTACKS[name], "title": Series(name, goal, ()).label or RULES[ATTACKS[name]].description}
        if not own:
            note = "Hardening does not hide the classes. With a judge, this attack is run too."
            found.append(finding | {"before": None, "after": None, "status": "not tested", "note": note})
            continue
        old, new = (max((row[side]["severity"] for row in own), key=severity.rank) for side in SIDES)
        doubts = [row["after"]["headline"] for row in own if row["after"]["verdict"] == "inconclusive"]
        doubts += [MASKED] * (name == "pgd" and is_masked(rows))
        status = "inconclusive" if doubts and not new else STATUS[bool(old), bool(new)]
        found.append(finding | {"before": old, "after": new, "status": status, "note": doubts[0] if doubts else ""})
    return found


def _unchanged(rule: str, level: str, note: str) -> Record:
    facts = {"rule": rule, "title": RULES[rule].description, "before": level, "after": level}
    return facts | {"status": "still open", "note": note}
