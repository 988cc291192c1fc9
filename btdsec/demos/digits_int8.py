"""The digit classifier, quantised to 8 bits by onnxruntime before it is compiled."""

from __future__ import annotations

import logging
import tempfile
from collections.abc import Iterable
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import onnx
from onnxruntime.quantization import QuantFormat, quantize_static

from btdsec.demos import Demo, digits


def build(demo: Demo) -> None:
    digits.build(demo, quantised)


def quantised(model: onnx.ModelProto, inputs: Iterable[np.ndarray]) -> onnx.ModelProto:
    """The model in the QDQ form, with a scale for each channel, calibrated on inputs that have no batch axis."""
    feeds = ({model.graph.input[0].name: x[None]} for x in inputs)
    logging.disable(logging.WARNING)  # onnxruntime gives advice through the root logger
    try:
        with tempfile.TemporaryDirectory() as scratch:
            path, reader = Path(scratch) / "model.onnx", SimpleNamespace(get_next=lambda: next(feeds, None))
            onnx.save(model, path)
            quantize_static(path, path, reader, QuantFormat.QDQ, per_channel=True)
            return onnx.load(path)
    finally:
        logging.disable(logging.NOTSET)
