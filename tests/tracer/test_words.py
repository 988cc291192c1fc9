"""A word that was taken apart and put together again is the same value, also where a loop carried its parts."""

from btdsec.tracer.isa.lanes import pack, split
from btdsec.tracer.symbolic.loops import Loop, State
from btdsec.tracer.symbolic.values import Node, integer
from btdsec.tracer.symbolic.words import high, join


def open_loop():
    return Loop(None, State(lambda location: Node("undefined")), True, 0, 0)


def test_a_sum_that_is_shuffled_by_halfwords():
    total = open_loop().carried("v0.0")
    lower, upper = split([total], 16)
    assert pack([lower, upper], 16) == [total]
    assert pack([upper, lower], 16) != [total]


def test_a_pair_that_is_spilled_and_loaded_again():
    pair, other = (open_loop().carried("rax") for _ in range(2))
    assert integer(Node("join", pair, high(pair))) is pair
    assert integer(join(pair, high(other))) is not pair
