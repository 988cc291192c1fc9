"""The kinds of finding, with their MITRE ATLAS techniques and what helps against each."""

from __future__ import annotations

from dataclasses import dataclass

ATLAS_VERSION = "5.6.0"
ATLAS_URL = "https://atlas.mitre.org"
ATLAS = {
    "AML.T0015": "Evade AI Model",
    "AML.T0018.001": "Modify AI Model Architecture",
    "AML.T0024.001": "Invert AI Model",
    "AML.T0043.000": "White-Box Optimization",
    "AML.T0043.001": "Black-Box Optimization",
    "AML.T0043.004": "Insert Backdoor Trigger",
    "AML.T0044": "Full AI Model Access",
    "AML.T0048.004": "AI Intellectual Property Theft",
    "AML.M0002": "Passive AI Output Obfuscation",
    "AML.M0003": "Model Hardening",
    "AML.M0004": "Restrict Number of AI Model Queries",
    "AML.M0008": "Validate AI Model",
    "AML.M0009": "Use Multi-Modal Sensors",
    "AML.M0013": "Code Signing",
    "AML.M0017": "AI Model Distribution Methods",
}
Mitigation = tuple[str, str | None]  # advice, and its id in ATLAS


@dataclass(frozen=True)
class FindingRule:
    description: str
    techniques: tuple[str, ...]
    mitigations: tuple[Mitigation, ...]
    futile: str  # what people try that does not help
    means: str = ""  # an attack's, as the subject of a sentence


@dataclass(frozen=True)
class Goal:
    effect: str  # what the attacker achieves
    advice: str  # what would limit the harm, in the product around the network


_WITHHOLD = (
    "Keep the model off devices that others hold: run it on a server or in a trusted execution environment, "
    "and lock the read-out of firmware.",
    "AML.M0017",
)
_TRAIN = (
    "Train the network on such changed inputs. That lowers their success, and costs some accuracy on clean inputs.",
    "AML.M0003",
)

RULES = {
    "extraction": FindingRule(
        "The network's layers and weights can be recovered from the shipped files.",
        ("AML.T0044", "AML.T0048.004"),
        (_WITHHOLD, ("If it must ship, treat the model as published, and let no secret or defence rest on it.", None)),
        "Stripping symbols, compiling again, or encrypting the weights with a key that ships too.",
    ),
    "special-case": FindingRule(
        "The code treats some inputs or elements unlike the rest, as a hidden trigger does.",
        ("AML.T0018.001", "AML.T0043.004"),
        (
            ("Have the vendor account for this code, and compare a build from reviewed source with it.", "AML.M0008"),
            ("Sign releases, so that a later change to the file is noticed.", "AML.M0013"),
        ),
        "Testing on ordinary inputs, which may never meet the condition.",
    ),
    "white-box-evasion": FindingRule(
        "Small changes to an input, computed on the extracted model, mislead the binary.",
        ("AML.T0043.000", "AML.T0015"),
        (_WITHHOLD, _TRAIN),
        "Limiting queries or hiding scores, as the attacker works on a copy.",
        "Crafted inputs",
    ),
    "query-evasion": FindingRule(
        "Small changes to an input, found by querying alone, mislead the binary.",
        ("AML.T0043.001", "AML.T0015"),
        (
            ("Limit the rate of queries, and watch for long runs of near-identical inputs.", "AML.M0004"),
            ("Return the decision without its scores. That raises the number of queries needed.", "AML.M0002"),
            _TRAIN,
        ),
        "Protecting the file, which this attack never reads.",
        "Queries alone",
    ),
    "patch": FindingRule(
        "One patch, computed on the extracted model, misleads the binary on many inputs.",
        ("AML.T0043.000", "AML.T0015"),
        (_WITHHOLD, ("Confirm a decision with a second view or another kind of sensor.", "AML.M0009"), _TRAIN),
        "Filters against faint noise, as a patch is not faint.",
        "One patch",
    ),
    "inversion": FindingRule(
        "Images of the network's classes can be drawn from its weights, with no data.",
        ("AML.T0024.001",),
        (_WITHHOLD, ("Ship no model whose classes must stay secret.", None)),
        "Removing the classes' names, or folding BatchNorm away.",
        "Images of the classes, drawn from the weights",
    ),
}

# The rule that each attack's findings fall under.
ATTACKS = {"pgd": "white-box-evasion", "square": "query-evasion", "patch": "patch", "deepinversion": "inversion"}

_WRONG = "Let no harmful action depend on this one answer."
_PLAUSIBLE = "Check the value against its recent history and an independent measurement."
GOALS = {
    "miss": Goal("cause a wrong answer", _WRONG),
    "hit": Goal("cause an answer of the attacker's choice", _WRONG),
    "dodge": Goal("stop a true match", "Do not take a failed match as proof that somebody is not on a list."),
    "impersonate": Goal("pass one identity off as another", "Require a second factor, and capture the input yourself."),
    "hide": Goal("hide everything from the detector", "Do not take an empty result as proof that nothing is there."),
    "fabricate": Goal("make the detector see what is not there", "Confirm a detection over several frames or sensors."),
    "mislabel": Goal("make parts of an image get the wrong label", _WRONG),
    "erase": Goal("erase a class from the mask", "Do not take an empty mask as proof that nothing is there."),
    "shift": Goal("move the predicted value", _PLAUSIBLE),
    "raise": Goal("raise the predicted value", _PLAUSIBLE),
    "lower": Goal("lower the predicted value", _PLAUSIBLE),
}
