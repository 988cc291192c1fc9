"""An attack's sections of report.html, from report.json and examples.npz alone."""

from __future__ import annotations

import base64
from typing import Any

import jinja2
import yaml
from markupsafe import Markup

from btdsec.attacks.examples import Examples
from btdsec.attacks.measurement import JPEG_QUALITY
from btdsec.attacks.report.gallery import gallery
from btdsec.attacks.report.plots import METHODS, comparison_plot, eps_text

TITLES = {
    "threat": "Threat model",
    "figures": "What was measured",
    "comparison": "What did decompiling buy?",
    "gallery": "Examples",
    "caveats": "Assumptions and caveats",
    "mitigation": "What would and would not help",
    "repeat": "Repeating this run",
}


def templates() -> jinja2.Environment:
    pages = jinja2.Environment(loader=jinja2.PackageLoader(__package__), autoescape=True, trim_blocks=True)
    pages.filters |= {
        "percent": _percent,
        "png": lambda data: "data:image/png;base64," + base64.b64encode(data).decode(),
        "yaml": lambda value: yaml.safe_dump(value, sort_keys=False, allow_unicode=True, default_flow_style=None),
        "eps": eps_text,
    }
    return pages


def sections(report: dict[str, Any], examples: Examples) -> list[tuple[str, Markup]]:
    attack, template = report["attack"], templates().get_template("attack.html.j2")
    context = {
        "attack": attack,
        "repeat": report["repeat"],
        "evasion": examples.clean_images is not None,
        "evidence": evidence(attack, examples),
        "plot": comparison_plot(attack["comparison"]["rows"]) if "comparison" in attack else None,
        "methods": METHODS,
        "jpeg_quality": JPEG_QUALITY,
    }
    blocks = {title: "".join(template.blocks[name](template.new_context(context))) for name, title in TITLES.items()}
    return [(title, Markup(html)) for title, html in blocks.items() if html.strip()]


def evidence(attack: dict[str, Any], examples: Examples, most: int | None = None) -> Markup:
    """The examples as HTML, from a run's summary: at most `most` of them, evenly spaced."""
    context = {"attack": attack, "evasion": examples.clean_images is not None, "shown": gallery(attack, examples, most)}
    return Markup(templates().get_template("examples.html.j2").render(context))


def _percent(share: float | None, digits: int = 0) -> str:
    return "" if share is None else f"{share:.{digits}%}"
