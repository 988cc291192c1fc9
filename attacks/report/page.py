"""An attack's sections of report.html, from report.json and examples.npz alone."""

from __future__ import annotations

import base64
import io
from typing import Any

import jinja2
import numpy as np
import yaml
from markupsafe import Markup

from btdsec.attacks.data.images import as_picture
from btdsec.attacks.examples import Examples
from btdsec.attacks.measurement import JPEG_QUALITY
from btdsec.attacks.report.files import example_columns
from btdsec.attacks.report.plots import METHODS, comparison_plot, eps_text

SHOWN_TRIPLES, SHOWN_IMAGES = 12, 32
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
        "shown": _gallery(examples, attack["class_names"]),
        "plot": comparison_plot(attack["comparison"]["rows"]) if "comparison" in attack else None,
        "methods": METHODS,
        "jpeg_quality": JPEG_QUALITY,
    }
    blocks = {title: "".join(template.blocks[name](template.new_context(context))) for name, title in TITLES.items()}
    return [(title, Markup(html)) for title, html in blocks.items() if html.strip()]


def _gallery(examples: Examples, names: dict[str, str]) -> list[dict[str, Any]]:
    """Evenly spaced rows, not the best ones."""
    count, columns, shown = len(examples.images), example_columns(examples, names), []
    most = SHOWN_IMAGES if examples.clean_images is None else SHOWN_TRIPLES
    for row in np.linspace(0, count - 1, min(count, most)).astype(int):
        item = {heading: values[row] for heading, values in columns.items()} | {"image": _png(examples.images[row])}
        if examples.clean_images is not None:
            change = examples.images[row].astype(int) - examples.clean_images[row]
            gain = max(1, 127 // max(1, int(np.abs(change).max())))
            difference = (128 + gain * change).clip(0, 255).astype(np.uint8)
            item |= {"clean": _png(examples.clean_images[row]), "difference": _png(difference), "gain": gain}
        shown.append(item)
    return shown


def _percent(share: float | None, digits: int = 0) -> str:
    return "" if share is None else f"{share:.{digits}%}"


def _png(image: np.ndarray) -> bytes:
    stream = io.BytesIO()
    as_picture(image).save(stream, "PNG")
    return stream.getvalue()
