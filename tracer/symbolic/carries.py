"""A 32-bit processor keeps a 64-bit counter in two words, and steps the upper one by the lower one's carry."""

from __future__ import annotations

from btdsec.tracer.symbolic.values import Node, Value, add, apply, free, linear, parts, sub, zext


def summed(step: Value, counter: Node) -> Value | None:
    """The sum of `step` over all iterations before the counter's, where only carries make it vary."""
    terms, const = parts(step)
    varying = {node: terms.pop(node) for node in list(terms) if counter in node.free}
    total = apply("mul", linear(terms, const), counter)
    for node, factor in varying.items():
        if (count := _carries(node, counter)) is None:
            return None
        total = add(total, count, factor)
    return total


def _carries(node: Node, counter: Node) -> Value | None:
    if node.op != "ltu" or not isinstance(word := node.args[0], Node) or (word.op, *word.args[1:]) != ("zext", 32):
        return None
    terms, const = parts(word.args[0])
    slope, first, other = terms.pop(counter, 0), linear(terms, const), node.args[1]
    if counter in free(first):
        return None
    if other in (zext(slope, 32), zext(sub(word, slope), 32)):  # a sum is below either addend where it carried
        return apply("sar", add(zext(sub(first, slope), 32), counter, slope % (1 << 32)), 32)
    if other == zext(-slope, 32):  # a subtraction borrows where the word is below what is taken from it
        return sub(0, apply("sar", add(zext(first, 32), counter, -other), 32))
    return None
