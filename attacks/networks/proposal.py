"""Which kind of network is this? The graph and the data may show it, or only suggest it."""

from __future__ import annotations

import math
from dataclasses import dataclass

from btdsec.attacks.networks.anchors import from_graph
from btdsec.attacks.networks.base import Context, Misfit, Network
from btdsec.attacks.networks.classifier import Classifier
from btdsec.attacks.networks.decoders import DECODERS
from btdsec.attacks.networks.detector import Detector
from btdsec.attacks.networks.embedding import Embedding
from btdsec.attacks.networks.regressor import Regressor
from btdsec.attacks.networks.segmenter import Segmenter, class_axis
from btdsec.tracer.errors import InputError

KINDS: dict[str, type[Network]] = {kind.kind: kind for kind in (Classifier, Embedding, Detector, Segmenter, Regressor)}
EMBEDDING_WIDTHS = (64, 128, 192, 256, 384, 512, 768, 1024, 1280, 2048)


@dataclass(frozen=True)
class Proposal:
    kind: str
    reason: str
    sure: bool

    @property
    def doubt(self) -> str:
        return (
            f"nothing shows what the outputs mean ({self.reason}), so set network={self.kind} if that is what this "
            f"is, or one of {', '.join(kind for kind in KINDS if kind != self.kind)}"
        )


def propose(context: Context, output: int | None, classes_shown: str | None) -> Proposal:
    """`output` is `network.output`. `classes_shown` says what outside the graph shows classes, as labels do."""
    ends, count = context.ends, len(context.ends.shapes)
    if output is not None and output >= count:
        raise InputError(f"network.output={output}, but the binary has {count} output(s). They count from 0.")
    considered = list(range(count)) if output is None else [output]
    if all(map(ends.is_vector, considered)):
        softmaxes = [each for each in considered if ends.last_operator(each) in ("Softmax", "LogSoftmax")]
        if len(considered) > 1 and len(softmaxes) != 1 and not classes_shown:
            return Proposal("regressor", "the outputs are several plain vectors", False)
        return _of_vector(context, (softmaxes or considered)[0], classes_shown)
    is_map = len(considered) == 1 and class_axis(ends.shapes[considered[0]], context.size) is not None
    if is_map:
        last = ends.last_operator(considered[0])
        # A coarse map of scores is as likely a detector's grid.
        fine = 16 * math.prod(ends.shapes[considered[0]]) >= math.prod(context.size)
        reason = "the output is a map of the input" + (", under a softmax" if last == "Softmax" else "")
        return Proposal("segmenter", reason, last == "Softmax" and fine)
    for name, decoder in DECODERS.items():
        if found := decoder(ends, context.size):
            sure = found.boxes is not None or found.background is not None
            return Proposal("detector", f"the outputs pair scores with boxes, as in the {name} family", sure)
    if any(from_graph(ends, ends.positions[each].ravel()) for each in considered):
        return Proposal("detector", "a last softmax or sigmoid gives many separate scores", False)
    raise Misfit(
        f"This is not a classifier, and no other kind is evident: {ends.describe()}. "
        f"Set network= to one of {', '.join(KINDS)}.",
        graph_may_help=bool(ends.probability.any()),
    )


def _of_vector(context: Context, output: int, classes_shown: str | None) -> Proposal:
    ends = context.ends
    width, last = math.prod(ends.shapes[output]), ends.last_operator(output)
    if width > 1 and (last in ("Softmax", "LogSoftmax") or ends.sums_to_one(output)):
        return Proposal("classifier", "the output comes from a softmax", True)
    if width > 2 and ends.has_unit_length(output):
        return Proposal("embedding", "the last layer scales the output to unit length", True)
    if classes_shown:
        return Proposal("classifier", classes_shown, True)
    if last == "Sigmoid":
        return Proposal("classifier", "a last sigmoid suits classes, but also a bounded quantity", False)
    if width in EMBEDDING_WIDTHS:
        return Proposal("embedding", f"{width} plain numbers are a usual size for an embedding", False)
    if width == 1:
        return Proposal("regressor", "the output is one plain number", False)
    return Proposal("classifier", f"{width} plain numbers may be logits, but also quantities", False)
