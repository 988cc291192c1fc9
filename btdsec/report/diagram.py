"""Lays out a network as a column of boxes. An edge that skips a row runs down a lane beside them."""

from __future__ import annotations

from collections import Counter
from dataclasses import dataclass, field
from typing import Any

from btdsec.graph.ops import ACTIVATIONS, PRODUCTS

WIDTH, HEIGHT, _PITCH, _LANE = 560, 24, 36, 12
_TRAILING = ACTIVATIONS | {"PRelu", "BatchNormalization", "Dequantize", "Lookup"}
_SHORT = {"BatchNormalization": "BatchNorm", "InstanceNormalization": "InstanceNorm", "LayerNormalization": "LayerNorm"}


@dataclass
class Box:
    name: str
    label: str
    kind: str  # a CSS class
    shape: list[int]
    y: int
    sources: list[int] = field(default_factory=list)  # rows


@dataclass(frozen=True)
class Diagram:
    boxes: list[Box]
    edges: list[str]  # SVG paths
    margin: int  # left of the boxes, which start at x = 0
    height: int
    box_width: int = WIDTH
    box_height: int = HEIGHT


def lay_out(model: dict[str, Any]) -> Diagram:
    boxes = _boxes(model)
    edges = [
        f"M{WIDTH // 2} {box.y - _PITCH + HEIGHT}V{box.y}" for row, box in enumerate(boxes) if row - 1 in box.sources
    ]
    skips: dict[int, list[int]] = {}
    for row, box in enumerate(boxes):
        for source in set(box.sources) - {row - 1}:
            skips.setdefault(source, []).append(row)
    busy_until: list[int] = []
    for source, rows in sorted(skips.items()):
        lane = next((lane for lane, last in enumerate(busy_until) if last <= source), len(busy_until))
        busy_until[lane : lane + 1] = [rows[-1]]
        x, start = -_LANE * (lane + 2), boxes[source].y + HEIGHT - 6
        edges += [f"M0 {start}H{x + 5}q-5 0 -5 5V{boxes[row].y + 2}q0 5 5 5H0" for row in rows]
    return Diagram(boxes, edges, _LANE * (len(busy_until) + 2), len(boxes) * _PITCH)


def _boxes(model: dict[str, Any]) -> list[Box]:
    """A BatchNorm or an activation shares the box of the layer before it."""
    outputs = [port["name"] for port in model["outputs"]]
    users = Counter([source for layer in model["layers"] for source in layer["inputs"]] + outputs)
    boxes: list[Box] = []
    rows: dict[str, int] = {}
    for layer in [port | {"op": "Input", "detail": port["dtype"], "inputs": []} for port in model["inputs"]] + model[
        "layers"
    ]:
        op, sources = layer["op"], layer["inputs"]
        label = f"{_SHORT.get(op, op)} {layer['detail']}".strip() + " (output)" * (layer["name"] in outputs)
        host = boxes[rows[sources[0]]] if len(sources) == 1 and users[sources[0]] == 1 else None
        if op in _TRAILING and host and host.sources and len(host.label) < 44:
            host.label += f" \N{RIGHTWARDS ARROW} {label}"
            rows[layer["name"]] = rows[sources[0]]
        else:
            rows[layer["name"]] = len(boxes)
            boxes.append(Box(layer["name"], label, _kind(op), layer["shape"][1:], len(boxes) * _PITCH))
            boxes[-1].sources = [rows[source] for source in sources]
    return boxes


def _kind(op: str) -> str:
    return "unknown" if op == "Unknown" else "product" if op in PRODUCTS else "pool" if "Pool" in op else "other"
