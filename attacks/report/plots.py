"""Success on the binary, with its confidence interval, as PNG."""

from __future__ import annotations

import io
import warnings
from collections.abc import Sequence
from typing import Any

from btdsec.attacks.encoding import LEVELS

METHODS = {
    "recovered": "the recovered network",
    "queries": "queries alone",
    "surrogate": "a surrogate network",
    "noise": "random noise",
}
MARKERS = "osD^vP*X"
Point = tuple[str, dict[str, Any]]  # a place on the horizontal axis, and a Rate's fields


def comparison_plot(rows: list[dict[str, Any]]) -> bytes:
    series = {
        title: [(eps_text(row["eps"]), row) for row in rows if row["method"] == method]
        for method, title in METHODS.items()
    }
    return success_plot({title: points for title, points in series.items() if points}, "eps")


def eps_text(eps: float) -> str:
    levels = eps * LEVELS
    return f"{round(levels)}/255" if abs(levels - round(levels)) < 1e-6 and eps < 1 else f"{eps:.3g}"


def success_plot(series: dict[str, list[Point]], across: str, places: Sequence[str] = ()) -> bytes:
    from matplotlib.figure import Figure  # slow to import, and most runs plot nothing
    from matplotlib.ticker import PercentFormatter

    places = list(dict.fromkeys([*places, *(place for points in series.values() for place, _ in points)]))
    figure = Figure(figsize=(8, 3.8), layout="constrained")
    axes = figure.subplots()
    for index, (title, points) in enumerate(series.items()):
        rates = [rate for _, rate in points if rate["total"]]
        shift = 0.1 * (index / len(series) - 0.5)  # so that error bars do not hide each other
        axes.errorbar(
            [places.index(place) + shift for place, rate in points if rate["total"]],
            [rate["share"] for rate in rates],
            [[abs(rate["share"] - rate[bound]) for rate in rates] for bound in ("low", "high")],
            marker=MARKERS[index % len(MARKERS)],
            capsize=3,
            elinewidth=0.8,
            label=_literal(title),
        )
    axes.set_xticks(range(len(places)), [_literal(place) for place in places])
    axes.set(xlabel=_literal(across), ylabel="success on the binary", ylim=(-0.03, 1.03))
    axes.yaxis.set_major_formatter(PercentFormatter(1))
    axes.spines[["top", "right"]].set_visible(False)
    if series:
        figure.legend(loc="outside right upper", frameon=False)
    stream = io.BytesIO()
    with warnings.catch_warnings(action="ignore"):  # the font lacks some scripts
        figure.savefig(stream, format="png", dpi=110)
    return stream.getvalue()


def _literal(text: str) -> str:
    """Matplotlib reads text between dollar signs as mathematics."""
    return (text if len(text) <= 40 else f"...{text[-37:]}").replace("$", r"\$")
