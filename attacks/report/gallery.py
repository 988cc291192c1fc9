"""Examples as people should see them: beside their clean inputs, with the references, boxes or masks that matter."""

from __future__ import annotations

import colorsys
import io
from typing import Any

import numpy as np
from PIL import Image, ImageDraw

from btdsec.attacks.data.images import as_picture
from btdsec.attacks.encoding import Encoding
from btdsec.attacks.examples import Examples
from btdsec.attacks.report.files import example_columns

SHOWN_PAIRS, SHOWN_IMAGES, SHOWN_FEATURES = 12, 32, 5
DRAWN_SIDE = 320  # the longer one, of a picture with boxes or a mask
BOX = (0, 230, 80)


def gallery(attack: dict[str, Any], examples: Examples, most: int | None) -> list[dict[str, Any]]:
    """Evenly spaced rows, not the best ones. Each has its columns of examples.csv, and `pictures` or `changes`."""
    count, columns, shown = len(examples.images), example_columns(examples, attack["class_names"]), []
    most = most or (SHOWN_IMAGES if examples.clean_images is None else SHOWN_PAIRS)
    names = [key.removesuffix("_before") for key in examples.figures if key.endswith("_before")]
    for row in np.linspace(0, count - 1, min(count, most)).astype(int):
        item = {heading: values[row] for heading, values in columns.items()}
        item["figures"] = [(name, item[f"{name}_before"], item[f"{name}_after"]) for name in names]
        if examples.images.dtype != np.uint8:
            item["changes"] = _changes(Encoding.from_report(attack["encoding"]), examples, row)
        else:
            pictures = _pictures(attack.get("network", {}), examples, row)
            item["pictures"] = {title: _png(picture) for title, picture in pictures.items()}
        shown.append(item)
    return shown


def _pictures(network: dict[str, Any], examples: Examples, row: int) -> dict[str, Image.Image]:
    image = examples.images[row]
    if examples.clean_images is None:
        return {"example": as_picture(image)}
    pictures = {"clean": as_picture(examples.clean_images[row]), "perturbed": as_picture(image)}
    if network.get("kind") in ("detector", "segmenter"):
        for title, readings in zip(pictures, (examples.readings_before, examples.readings_after), strict=True):
            reading, picture = np.asarray(readings)[row], pictures[title]
            boxed = network["kind"] == "detector"
            pictures[title] = (
                _with_boxes(picture, reading, network["threshold"]) if boxed else _masked(picture, reading)
            )
        return pictures
    if examples.reference_images is not None:
        return {"reference": as_picture(examples.reference_images[row])} | pictures
    change = image.astype(int) - examples.clean_images[row]
    gain = max(1, 127 // max(1, int(np.abs(change).max())))
    return pictures | {f"difference, times {gain}": as_picture((128 + gain * change).clip(0, 255).astype(np.uint8))}


def _enlarged(picture: Image.Image) -> Image.Image:
    size = [max(1, round(side * DRAWN_SIDE / max(picture.size))) for side in picture.size]
    return picture.convert("RGB").resize((size[0], size[1]))


def _with_boxes(picture: Image.Image, detections: np.ndarray, threshold: float) -> Image.Image:
    drawn = _enlarged(picture)
    pen, scale = ImageDraw.Draw(drawn), drawn.width / picture.width
    for *corners, score, _ in detections[(detections[:, 4] >= threshold) & np.isfinite(detections).all(1)]:
        (left, top), (right, bottom) = np.sort(np.reshape(corners, (2, 2)) * scale, 0).clip(0, DRAWN_SIDE)
        pen.rectangle((left, top, right, bottom), outline=BOX, width=3)
        pen.text((left + 5, top + 3), f"{score:.2f}", BOX, stroke_width=2, stroke_fill="black", font_size=16)
    return drawn


def _masked(picture: Image.Image, mask: np.ndarray) -> Image.Image:
    """Class 0 darkens the picture, and every other has a hue of its own."""
    hues = [colorsys.hsv_to_rgb(index * 0.618 % 1, 1, 255 * (index > 0)) for index in range(256)]
    drawn, colours = _enlarged(picture), Image.fromarray(np.array(hues, np.uint8)[mask % 256])
    return Image.blend(drawn, colours.resize(drawn.size, Image.Resampling.NEAREST), 0.5)


def _changes(encoding: Encoding, examples: Examples, row: int) -> list[tuple[str, float, float]]:
    """Each feature's largest change, for those that moved furthest in their range."""
    features = encoding.features
    if features is None or examples.clean_images is None:
        return []
    pair = examples.clean_images[row], examples.images[row]
    moved, owners = np.abs(pair[1] - pair[0]).ravel(), features.spread(np.arange(len(features.names))).ravel()
    before, after = (features.values(each).ravel() for each in pair)
    order = np.argsort(-moved, kind="stable")[: np.count_nonzero(moved)]
    places = order[np.sort(np.unique(owners[order], return_index=True)[1])][:SHOWN_FEATURES]
    return [(features.names[owners[place]], float(before[place]), float(after[place])) for place in places]


def _png(picture: Image.Image) -> bytes:
    stream = io.BytesIO()
    picture.save(stream, "PNG")
    return stream.getvalue()
