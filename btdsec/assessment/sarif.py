"""findings.sarif: the findings in SARIF 2.1.0, for a CI system or a vulnerability tracker."""

from __future__ import annotations

import os
import uuid
from pathlib import Path
from urllib.parse import quote

from btdsec.assessment.catalogue import ATLAS_URL, ATLAS_VERSION, RULES
from btdsec.assessment.findings import Record

FILE = "findings.sarif"
SCHEMA = "https://docs.oasis-open.org/sarif/sarif/v2.1.0/errata01/os/schemas/sarif-schema-2.1.0.json"
# SARIF's own level, and a score in the band that GitHub's code scanning shows under the same name.
LEVELS = {
    "critical": ("error", "9.5"),
    "high": ("error", "8.0"),
    "medium": ("warning", "5.5"),
    "low": ("note", "2.0"),
    "info": ("note", "0.0"),
}
# A reader finds a taxonomy by its guid, and takes a reference without one to mean the tool's own.
TAXONOMY = {"name": "MITRE ATLAS", "guid": str(uuid.uuid5(uuid.NAMESPACE_URL, ATLAS_URL))}
MAX_LOCATIONS = 100


def sarif(report: Record) -> Record:
    assessment, findings = report["assessment"], report["assessment"]["findings"]
    techniques = {each["id"]: each["name"] for finding in findings for each in finding["techniques"]}
    taxa = [{"id": key, "name": name, "helpUri": f"{ATLAS_URL}/techniques/{key}"} for key, name in techniques.items()]
    driver = {"name": "btdsec", "version": report["versions"]["btdsec"], "rules": [_rule(each) for each in findings]}
    gaps = [{"level": "warning", "message": _message(text)} for text in assessment["not_tested"]]
    run = {
        "tool": {"driver": driver | {"supportedTaxonomies": [TAXONOMY]}},
        "taxonomies": [{**TAXONOMY, "version": ATLAS_VERSION, "informationUri": ATLAS_URL, "taxa": taxa}],
        "invocations": [
            {
                "executionSuccessful": assessment["measured"],
                "startTimeUtc": assessment["date"],
                "toolExecutionNotifications": gaps,
            }
        ],
        "artifacts": [
            {"location": _artifact(file["path"]), "length": file["bytes"], "hashes": {"sha-256": file["sha256"]}}
            for file in {each["path"]: each for each in assessment["files"]}.values()
        ],
        "results": [_result(assessment, finding, index, list(techniques)) for index, finding in enumerate(findings)],
    }
    return {"$schema": SCHEMA, "version": "2.1.0", "runs": [run]}


def _rule_id(finding: Record) -> str:
    """The same from one run to the next, and different for each finding of a run."""
    return f"{finding['rule']}/{os.path.basename(finding['attack'])}" if "attack" in finding else finding["rule"]


def _rule(finding: Record) -> Record:
    level, score = LEVELS[finding["severity"]]
    return {
        "id": _rule_id(finding),
        "shortDescription": _message(finding["title"]),
        "fullDescription": _message(RULES[finding["rule"]].description),
        "help": _message(" ".join(each["text"] for each in finding["mitigations"])),
        "defaultConfiguration": {"level": level},
        "properties": {"tags": ["security", *(t["id"] for t in finding["techniques"])], "security-severity": score},
    }


def _result(assessment: Record, finding: Record, index: int, taxa: list[str]) -> Record:
    binary, related = _artifact(assessment["files"][0]["path"]), []
    if finding["rule"] == "extraction":
        related = [
            _location(
                _artifact(span["file"]), "Weights", region={"byteOffset": span["offset"], "byteLength": span["bytes"]}
            )
            for span in assessment["weights"]
        ]
    elif finding["rule"] == "special-case":
        related = [
            _location(binary, f"At {case['address']}, on the condition {case['condition']}, for {case['elements']}")
            for case in assessment["extraction"]["special_cases"]
        ]
    return {
        "ruleId": _rule_id(finding),
        "ruleIndex": index,
        "level": LEVELS[finding["severity"]][0],
        "message": _message(f"{finding['title']}. {finding['evidence']}"),
        "locations": [{"physicalLocation": {"artifactLocation": binary}}],
        "relatedLocations": [{"id": number, **each} for number, each in enumerate(related[:MAX_LOCATIONS])],
        "taxa": [
            {"id": each["id"], "index": taxa.index(each["id"]), "toolComponent": TAXONOMY}
            for each in finding["techniques"]
        ],
        "partialFingerprints": {"finding/v1": _rule_id(finding)},
        "properties": {"severity": finding["severity"], "command": finding["command"]},
    }


def _location(artifact: Record, text: str, **where: Record) -> Record:
    return {"physicalLocation": {"artifactLocation": artifact, **where}, "message": _message(text)}


def _artifact(path: str) -> Record:
    return {"uri": Path(path).as_uri() if os.path.isabs(path) else quote(os.fsencode(path))}


def _message(text: str) -> Record:
    """Even plain text has placeholders and links in SARIF, and a name from a binary must become neither."""
    return {"text": text.replace("{", "{{").replace("}", "}}").replace("](", "] (")}
