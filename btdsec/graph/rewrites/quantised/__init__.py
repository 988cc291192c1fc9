"""From the primitive operators of quantised code to layers with scales and zero points.

A rounding turns a change in the last bit into a whole level, so the identities of real numbers do not hold here. No
two multiplications are merged, no division becomes a multiplication, and no factor goes into a weight.
"""

from __future__ import annotations

from btdsec.graph.ir import Graph, Tensor, in_order
from btdsec.graph.ops import ACTIVATIONS, ELEMENTWISE, QUANTISED, is_constant, variables
from btdsec.graph.rewrites import activations, arithmetic, dense, indexing, movement, normalisation, padding, reductions
from btdsec.graph.rewrites.engine import Usage, rewrite, sweep
from btdsec.graph.rewrites.quantised import products, roundings, scales
from btdsec.graph.rewrites.sharing import share_equal

_STRAIGHT = frozenset({"Add", "Mul", "Div", "Max", "Min", "Relu", "Clip"})


def simplify_quantised(graph: Graph) -> Graph | None:
    """The graph as quantised layers. None if it has no layer on levels."""
    order = in_order(graph.outputs)
    has_bytes = any(x.dtype.kind in "iu" and x.dtype.itemsize == 1 for x in graph.inputs)
    if not (has_bytes or any(t.op in QUANTISED or t.op in ("Round", "Floor") for t in order)):
        return None
    certain = any(t.op in QUANTISED for t in order)
    graph = share_equal(rewrite(share_equal(graph), (*_TIDY, *_LAYERS)))
    graph = rewrite(graph, (*roundings.RULES, *_TIDY, *_LAYERS))
    graph = rewrite(graph, (*products.RULES, *_TIDY))
    if not certain and not _has_levels(graph):
        return None
    graph = share_equal(rewrite(graph, scales.RULES))
    graph = sweep(sweep(graph, normalisation.RULES), (_name_curve,))
    graph = rewrite(graph, (*_TIDY, *scales.RULES))
    return rewrite(graph, (*scales.FINISH, *arithmetic.FINISH, *movement.FINISH, *reductions.FINISH))


def _has_levels(graph: Graph) -> bool:
    """Whether a layer sums levels, or several results are rounded to them. A float network may round its output."""
    order = in_order(graph.outputs)
    saturating = sum(t.op == "Quantize" and {"min", "max"} <= t.attrs.keys() for t in order)
    return saturating > 1 or any("lowest" in t.attrs for t in order)


def _normal_form(t: Tensor, usage: Usage) -> Tensor | None:
    return None if t.op == "Div" else arithmetic.normal_form(t, usage)


def _name_curve(t: Tensor, usage: Usage) -> Tensor | None:
    """An activation's name. Factors and clamps alone get none, as fitting a curve would round their constants."""
    x = t
    while x.op in _STRAIGHT and len(variables(x)) == 1 and not is_constant(x.inputs[0]):
        x = x.inputs[0]
    is_curve = x.op in ELEMENTWISE - ACTIVATIONS - {"Cast"} and (x is t or x.op != "Add")
    return activations.name_activation(t, usage) if is_curve else None


_TIDY = (
    arithmetic.fold_constants,
    _normal_form,
    arithmetic.shrink_operands,
    arithmetic.drop_neutral,
    *movement.RULES,
    *indexing.RULES,
)
_LAYERS = (*padding.RULES, reductions.pool_as_reduction, reductions.reduce_earlier, *dense.RULES)
