"""Keeps a sum apart only where one element's own formula uses it twice.

Whether the machine code shares it depends on the lane, on the unrolling and on which other elements were
asked for, and elements of one tensor must come out alike.
"""

from __future__ import annotations

from collections import defaultdict

import numpy as np

from btdsec.tracer.summary.formulas.formula import Formula, Formulas, Term
from btdsec.tracer.summary.formulas.identities import simplified

WIDE = 12  # terms; a wider sum is a reduction, and two of its terms stand for all


def _adds_partial_sums(formula: Formula) -> bool:
    """A schedule may split a long sum into parts, which all the elements that need the total then share."""
    return all(term.op == "shared" and weight == formula.terms[0][1] for term, weight in formula.terms)


def _single_use(root: Formula) -> set[Formula]:
    users: defaultdict[Formula, set[Formula | Term]] = defaultdict(set)
    shared, kept, todo = set(), set(), [root]
    while todo:
        formula = todo.pop()
        wide = len(formula.terms) > WIDE and not _adds_partial_sums(formula)
        for term, _ in formula.terms[:2] if wide else formula.terms:
            if term.op == "shared":
                shared.add(term.args[0])
                if wide:
                    kept.add(term.args[0])
            for arg in term.args[:WIDE]:
                if arg not in users:
                    todo.append(arg)
                users[arg].add(formula if term.op == "shared" else term)
    return {formula for formula in shared - kept if len(users[formula]) == 1}


def unshared(root: Formula, make: Formulas) -> Formula:
    single = _single_use(root) if root.shares else None
    if not single:
        return root
    return _multiplied_out(root, single, make, make.multiplied_out.setdefault(frozenset(single), {}))


def _multiplied_out(formula: Formula, single: set[Formula], make: Formulas, done: dict[Formula, Formula]) -> Formula:
    if formula.shares and formula not in done:
        bias, terms, columns = formula.bias, [], [(formula.addresses, formula.weights, formula.origins)]
        for term, weight in formula.terms:
            args = tuple([_multiplied_out(arg, single, make, done) for arg in term.args])
            if term.args[0] not in single if term.op == "shared" else args == term.args:
                terms.append((make.term(term.op, args), weight))
                continue
            part = args[0] if term.op == "shared" else simplified(make, term.op, *args)
            bias += weight * part.bias
            terms += [(inner, weight * own) for inner, own in part.terms]
            columns.append((part.addresses, weight * part.weights, part.origins))
        done[formula] = make.sum(bias, terms, *[np.concatenate(column) for column in zip(*columns, strict=True)])
    return done.get(formula, formula)
