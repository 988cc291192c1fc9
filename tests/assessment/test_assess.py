"""The task assess: its findings, their severity, its files and its time budget."""

import html
import json
import re
import shlex
import shutil
from types import SimpleNamespace

import numpy as np
import pytest
import runs
from hypothesis import given, settings
from hypothesis import strategies as st
from runs import Run, run
from torch import nn

import btdsec
from btdsec.assessment import campaign, effort, severity
from btdsec.assessment.series import Series
from btdsec.attacks.rates import Rate
from btdsec.cli import main
from btdsec.tracer.errors import SpecialCaseError, UnsupportedError


@pytest.fixture(scope="module")
def digits(tmp_path_factory):
    return runs.digits(tmp_path_factory)[0]


@pytest.fixture(scope="module")
def assessed(digits, tmp_path_factory):
    folder = tmp_path_factory.mktemp("assessed")
    binary = shutil.copy(digits.binary, folder / "<b>a, {b}.so")
    words = [f"data.path={digits.data}", "data.limit=24", "assess.budgets=[64/255,1/255]", "assess.seconds=1000"]
    with pytest.MonkeyPatch.context() as patch:  # all four attacks, each with little effort
        for name, value in {"QUERIES": 40, "PATCH_STEPS": 30, "INVERSION_STEPS": (80, 10), "IMAGES": 4}.items():
            patch.setattr(effort, name, value)
        return run(folder / "run", "assess", binary, *words)


def sarif_of(result):
    return json.loads((result.folder / "findings.sarif").read_text())["runs"][0]


def test_extraction_is_the_first_finding_and_the_folder_is_a_model(assessed):
    first, weights = assessed.report["assessment"]["findings"][0], assessed.report["model"]["parameters"]
    assert (first["rule"], first["severity"]) == ("extraction", "high") and f"{weights:,} weights" in first["evidence"]
    assert btdsec.load(assessed.folder).input_shape == (1, 1, 16, 16)


def test_every_count_is_borne_out_by_the_binary(assessed):
    attacks = assessed.report["assessment"]["attacks"]
    assert {attack["rule"] for attack in attacks} == {"white-box-evasion", "query-evasion", "patch", "inversion"}
    for attack in attacks:
        (point,) = (point for point in attack["points"] if point["eps"] == attack["eps"])
        assert Run(assessed.folder / attack["folder"]).success_in_tvm() == point["binary"]["share"]
    small, large = attacks[0]["points"]
    assert small["binary"]["count"] < large["binary"]["count"] and attacks[0]["severity"] == "medium"


def test_a_findings_command_repeats_its_figure(assessed, tmp_path):
    finding = next(each for each in assessed.report["assessment"]["findings"] if each["rule"] == "white-box-evasion")
    again = run(tmp_path, *shlex.split(finding["command"])[1:])
    assert again.attack["rates"]["binary"] == Run(assessed.folder / finding["attack"]).attack["rates"]["binary"]
    assert "attack.eps=64/255" in finding["command"] and "++" not in finding["command"]


def test_the_page_holds_each_finding_and_keeps_names_as_text(assessed):
    text = html.unescape(assessed.page)
    for finding in assessed.report["assessment"]["findings"]:
        assert all(part in text for part in (finding["evidence"], finding["command"], finding["techniques"][0]["id"]))
    assert "<b>a" not in assessed.page and assessed.report["target"]["sha256"] in text
    for link in re.findall(r'href="([^"#:]+)"', assessed.page):
        assert (assessed.folder / link).is_file()


def test_sarif_gives_each_finding_a_rule_a_file_and_a_technique(assessed):
    log, findings = sarif_of(assessed), assessed.report["assessment"]["findings"]
    rules, taxa = log["tool"]["driver"]["rules"], {taxon["id"] for taxon in log["taxonomies"][0]["taxa"]}
    assert len({rule["id"] for rule in rules}) == len(findings)
    for result, finding in zip(log["results"], findings, strict=True):
        assert rules[result["ruleIndex"]]["id"] == result["ruleId"]
        assert (result["level"] == "error") == (finding["severity"] in ("high", "critical"))
        assert result["taxa"] and {taxon["id"] for taxon in result["taxa"]} <= taxa
        assert result["locations"][0]["physicalLocation"]["artifactLocation"]["uri"].endswith(
            "/%3Cb%3Ea%2C%20%7Bb%7D.so"
        )


def test_an_export_keeps_the_findings_without_weights_or_paths(assessed, tmp_path):
    shared = run(tmp_path / "shared", "export", assessed.folder)
    assert [r["message"] for r in sarif_of(shared)["results"]] == [r["message"] for r in sarif_of(assessed)["results"]]
    files = [path for path in shared.folder.rglob("*") if path.is_file()]
    assert not any(
        path.name.startswith("model") or str(tmp_path.parent).encode() in path.read_bytes() for path in files
    )


@pytest.mark.parametrize(("fail_on", "status"), [("high", 3), ("critical", 0)])
def test_fail_on_sets_the_exit_status_with_no_data(fail_on, status, build, tmp_path):
    binary = build(nn.Sequential(nn.Linear(5, 4), nn.ReLU(), nn.Linear(4, 1)), (1, 5))
    assert main(["assess", str(binary), f"fail_on={fail_on}", f"output_dir={tmp_path}"]) == status
    assessment = Run(tmp_path).report["assessment"]
    assert [finding["rule"] for finding in assessment["findings"]] == ["extraction"] and assessment["not_tested"]


def refusing(monkeypatch, error):
    def decompile(*_, **__):
        raise error

    monkeypatch.setattr(btdsec, "decompile", decompile)


def test_a_special_case_is_a_red_finding_and_queries_go_on(digits, tmp_path, monkeypatch):
    case = {"address": "0x11a4", "condition": "input[21] < 1", "elements": "output[3]"}
    refusing(monkeypatch, SpecialCaseError("A special case.", [case]))
    monkeypatch.setattr(effort, "QUERIES", 40)
    result = run(tmp_path, "assess", digits.binary, f"data.path={digits.data}", "assess.budgets=[0.3]")
    assessment = result.report["assessment"]
    assert [assessment["findings"][0][key] for key in ("rule", "severity")] == ["special-case", "high"]
    assert [attack["rule"] for attack in assessment["attacks"]] == ["query-evasion"]
    assert "input[21] &lt; 1" in result.page and "0x11a4" in json.dumps(sarif_of(result))
    assert not (tmp_path / "model.onnx").exists()


def test_an_assessment_that_measured_nothing_does_not_pass(digits, tmp_path, monkeypatch, capsys):
    refusing(monkeypatch, UnsupportedError("An unknown instruction."))
    assert main(["assess", str(digits.binary), "fail_on=high", f"output_dir={tmp_path}"]) == 1
    assert "Nothing was assessed" in capsys.readouterr().err and "An unknown instruction." in Run(tmp_path).page
    assert not sarif_of(Run(tmp_path))["invocations"][0]["executionSuccessful"]


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("assess fail_on=severe", "low, medium, high, critical"),
        ("assess assess.seconds=0", "out of range"),
        ("assess assess.second=9", "Did you mean assess.seconds?"),
        ("assess assess.budgets=[8]", "8/255"),
        ("assess assess.budgets=[]", "from 1 to 16"),
        ("assess attack.eps=0.1", "assess.budgets"),
        ("assess data.path=nowhere", "does not exist"),
        ("assess goal=flee", "goal=flee"),
        ("decompile fail_on=high", "btdsec assess"),
    ],
)
def test_mistakes_are_named_before_decompiling(words, message, digits, tmp_path, monkeypatch, capsys):
    refusing(monkeypatch, AssertionError("the long work began"))
    assert main([*words.split(), str(digits.binary), f"output_dir={tmp_path}"]) == 1
    assert message in capsys.readouterr().err and not list(tmp_path.iterdir())


def summary(verdict, count, levels, access="weights", goal="miss"):
    rates = {"binary": vars(Rate.of(np.arange(32) < count))}
    facts = {"kind": "evasion", "verdict": verdict, "access": access, "goal": goal}
    return facts | {"rates": rates, "budget": {"eps": levels / 255}}


@pytest.mark.parametrize(
    ("facts", "level"),
    [
        (("inconclusive", 32, 1), None),
        (("resisted", 0, 8), None),
        (("weak", 32, 1), "low"),
        (("vulnerable", 21, 8), "medium"),
        (("vulnerable", 32, 9), "medium"),
        (("vulnerable", 22, 8), "high"),
        (("vulnerable", 22, 8, "scores"), "critical"),
        (("vulnerable", 22, 8, "weights", "impersonate"), "critical"),
    ],
)
def test_the_severity_rule(facts, level):
    assert severity.of_attack(summary(*facts)) == level


@settings(max_examples=60, derandomize=True, deadline=None)
@given(*(st.lists(st.integers(1, most), min_size=2, max_size=2).map(sorted) for most in (3, 32, 16)))
def test_better_numbers_are_never_less_severe(verdicts, counts, levels):
    names = [("resisted", "weak", "vulnerable")[verdict - 1] for verdict in verdicts]
    milder, worse = summary(names[0], counts[0], levels[1]), summary(names[1], counts[1], levels[0])
    assert severity.rank(severity.of_attack(milder)) <= severity.rank(severity.of_attack(worse))


def test_what_does_not_fit_in_the_time_is_left_out_and_named(monkeypatch):
    """On a clock that only the attacks advance, by 40 s each."""
    clock = SimpleNamespace(left=100, deadline=100, used=0, seconds=100, doing=lambda _: None)
    monkeypatch.setattr(campaign, "time", SimpleNamespace(monotonic=lambda: 100 - clock.left))

    def attack(name, eps, **_):
        clock.left -= 40
        return SimpleNamespace(summary=summary("vulnerable", 30, eps * 255) | {"success_on_binary": 30 / 32})

    plan = [Series.of(name, "miss", (4 / 255, 1 / 255, 8 / 255)) for name in ("pgd", "square")]
    costs = effort.Costs(query=0.1, gradient=0.1, pgd_steps=10)
    campaign.Campaign(lambda _: SimpleNamespace(run=attack), costs, clock).run(plan, 24, True)
    assert clock.left == 20 and plan[0].shown[0].keys == {"eps": 1 / 255} and not plan[1].trials
    assert "at 8/255: too little time" in plan[0].gaps()[0] and "Queries alone" in plan[1].gaps()[0]
