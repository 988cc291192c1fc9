"""From what was measured to findings, and to a summary in plain words."""

from __future__ import annotations

from collections import Counter
from typing import Any

from btdsec.assessment import severity
from btdsec.assessment.catalogue import ATLAS, GOALS, RULES
from btdsec.attacks.report.plots import eps_text

Record = dict[str, Any]
OPENINGS = {
    "white-box-evasion": "With that copy, an attacker can change an input so as to",
    "patch": "With one visible patch, an attacker can",
    "query-evasion": "With no copy, by trying inputs and reading the scores, an attacker can",
}


def findings_of(report: Record, command: str) -> list[Record]:
    """The most severe first. `command` repeats the decompilation."""
    assessment, found = report["assessment"], []
    if assessment["extraction"]["special_cases"]:
        found.append(_special_cases(assessment["extraction"], command))
    if assessment["extraction"]["recovered"]:
        found.append(_extraction(report, command))
    found += [_attack(attack) for attack in assessment["attacks"] if attack["severity"]]
    found.sort(key=lambda finding: -severity.rank(finding["severity"]))
    return [{"id": f"F{number}", **finding} for number, finding in enumerate(found, 1)]


def tally(findings: list[Record]) -> str:
    counts = Counter(finding["severity"] for finding in findings)
    levels = ", ".join(f"{count} {level}" for level, count in counts.items())
    return f"{len(findings)} finding{'s' * (len(findings) > 1)}: {levels}." if findings else "No findings."


def summary_of(assessment: Record) -> list[str]:
    """A few sentences for somebody who reads nothing else."""
    extraction, attacks, sentences = assessment["extraction"], assessment["attacks"], []
    if extraction["special_cases"]:
        sentences.append("The code treats some inputs or values unlike all others. That may be a hidden trigger.")
    if extraction["recovered"]:
        sentences.append(
            f"Anyone who has this product's files can copy its model. That took {_duration(extraction['seconds'])}."
        )
    else:
        sentences.append("This assessment did not recover the model, which does not show that nobody can.")
    for rule, opening in OPENINGS.items():
        goals = [each["goal"] for each in attacks if each["rule"] == rule and each["verdict"] == "vulnerable"]
        if goals:
            sentences.append(f"{opening} {', or '.join(GOALS[goal].effect for goal in goals)}.")
    if any(each["rule"] == "inversion" and each["verdict"] == "vulnerable" for each in attacks):
        sentences.append("The model gives away what its classes look like.")
    if not (verdicts := evasion_verdicts(assessment)):
        sentences.append("Whether changed inputs can mislead the product was not tested.")
    elif "vulnerable" not in verdicts:
        sentences.append(
            "Some tests with changed inputs were inconclusive, for the reasons given below."
            if "inconclusive" in verdicts
            else "No change to the inputs that was tried did clearly better than noise. Other attacks may."
        )
    return sentences


def evasion_verdicts(assessment: Record) -> set[str]:
    return {each["verdict"] for each in assessment["attacks"] if each["rule"] != "inversion"}


def _title(attack: Record) -> str:
    shown = attack["verdict"] == "vulnerable"
    if attack["rule"] == "inversion":
        return f"The weights {'give' if shown else 'may give'} away what the classes look like"
    return f"{RULES[attack['rule']].means} {'can' if shown else 'may'} {GOALS[attack['goal']].effect}"


def _finding(rule: str, level: str, title: str, evidence: str, command: str, advice: str | None = None) -> Record:
    mitigations = [*RULES[rule].mitigations, *[(advice, None)] * bool(advice)]
    return {
        "rule": rule,
        "severity": level,
        "title": title,
        "evidence": evidence,
        "techniques": [{"id": key, "name": ATLAS[key]} for key in RULES[rule].techniques],
        "mitigations": [{"text": text, "id": key, "name": key and ATLAS[key]} for text, key in mitigations],
        "futile": RULES[rule].futile,
        "command": command,
    }


def _extraction(report: Record, command: str) -> Record:
    model, seconds = report["model"], report["assessment"]["extraction"]["seconds"]
    stored = sum(span["bytes"] for span in model.get("stored", []))
    source = f", from {stored:,} bytes of the shipped files," if stored else ""
    evidence = (
        f"All layers and {model['parameters']:,} weights were recovered{source} in {_duration(seconds)}, "
        "with no source code and no data. The copy gave the binary's own outputs, up to rounding, on every test input."
    )
    return _finding("extraction", severity.EXTRACTION, "The whole model can be extracted", evidence, command)


def _special_cases(extraction: Record, command: str) -> Record:
    count = len(extraction["special_cases"])
    model = (
        "The extracted model does the same there, so it can be studied in model.py."
        if extraction["recovered"]
        else "No model was extracted, as one that left this code out would be wrong."
    )
    evidence = (
        f"In {count} place{'s' * (count > 1)}, the code departs from the network's layers. "
        f"A hidden trigger looks like this, and so can a harmless guard: the code does not show the intent. {model}"
    )
    title = "The code holds a special case, which may be a hidden trigger"
    return _finding("special-case", severity.SPECIAL_CASE, title, evidence, command)


def _attack(attack: Record) -> Record:
    if attack["rule"] == "inversion":
        evidence, advice = f"Images of the classes were drawn from the weights alone. {attack['headline']}", None
    else:
        evidence, advice = _of_evasion(attack), GOALS[attack["goal"]].advice
    finding = _finding(attack["rule"], attack["severity"], _title(attack), evidence, attack["command"], advice)
    return finding | {"attack": attack["folder"]}


def _of_evasion(attack: Record) -> str:
    point = next(point for point in attack["points"] if point["eps"] == attack["eps"])
    best = max((p for p in attack["points"] if p["severity"]), key=lambda each: each["binary"]["share"])
    change = f", changing no value by more than {eps_text(point['eps'])} of its range" if point["eps"] else ""
    text = (
        f"On the binary itself, the attack succeeded on {_count(point)} inputs{change}. "
        f"Random changes of the same size succeeded on {point['noise']['count'] or 'none'}."
    )
    if best["binary"]["share"] > point["binary"]["share"]:
        text += f" At {eps_text(best['eps'])}, the attack succeeded on {_count(best)}."
    return text


def _count(point: Record) -> str:
    return f"{point['binary']['count']} of {point['binary']['total']}"


def _duration(seconds: float) -> str:
    return f"{seconds:.1f} seconds" if seconds < 10 else f"{seconds:,.0f} seconds"
