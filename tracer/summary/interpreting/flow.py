"""A function's control flow, as basic blocks inside a nest of cycles."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Container, Iterator
from dataclasses import dataclass, replace

from btdsec.tracer.errors import LimitError
from btdsec.tracer.isa.base import Flow, Instruction, InstructionSet

MAX_INSTRUCTIONS = 2_000_000  # in one function
MAX_NESTING = 64
MAX_HEADS = 8  # tried for one cycle


@dataclass(frozen=True)
class Block:
    start: int
    instructions: list[Instruction]
    successors: tuple[int, ...]


@dataclass(frozen=True)
class Cycle:
    start: int
    members: frozenset[int]
    body: list[Block | Cycle]  # in topological order, once the edges into `start` are cut
    stepped: frozenset[str]  # registers that an instruction in it increments
    is_irreducible: bool = False  # it, or a cycle in it, is entered at several blocks
    other_starts: tuple[int, ...] = ()  # at which an iteration may begin too. The edges back to them are cut as well

    @property
    def starts(self) -> tuple[int, ...]:
        return self.start, *self.other_starts


def _successors(instruction: Instruction) -> tuple[int, ...]:
    if instruction.flow is Flow.NEXT:
        return (instruction.next,)
    if instruction.flow is Flow.BRANCH:
        return (instruction.target, instruction.next)
    return (instruction.target,) if instruction.flow is Flow.JUMP else ()


def _blocks(isa: InstructionSet, entry: int, imports: dict[int, str]) -> dict[int, Block]:
    found: dict[int, Instruction] = {}
    arrivals, todo = defaultdict(int, {entry: 2}), [entry]
    while todo:
        address = todo.pop()
        if address in found:
            continue
        if len(found) > MAX_INSTRUCTIONS:
            raise LimitError(f"one function has more than the limit of {MAX_INSTRUCTIONS:,} instructions")
        found[address] = instruction = Instruction.leaving(address) if address in imports else isa.decode(address)
        following = _successors(instruction)
        for target in following:
            arrivals[target] += 1 if instruction.flow is Flow.NEXT else 2
        todo.extend(following)
    blocks = {}
    for start in [address for address, count in arrivals.items() if count > 1]:
        run = [found[start]]
        while run[-1].flow is Flow.NEXT and arrivals[run[-1].next] == 1:
            run.append(found[run[-1].next])
        blocks[start] = Block(start, run, _successors(run[-1]))
    return blocks


def _components(blocks: dict[int, Block], members: frozenset[int], starts: tuple[int, ...]) -> list[list[int]]:
    """Tarjan's strongly connected components in topological order, with the edges into `starts` cut."""
    order: dict[int, int] = {}
    stack: list[int] = []
    components = []

    def visit(node: int) -> int:
        lowest = order[node] = len(order)
        depth = len(stack)
        stack.append(node)
        for successor in blocks[node].successors:
            if successor in members and successor not in starts:
                lowest = min(lowest, order[successor] if successor in order else visit(successor))
        if lowest == order[node]:
            components.append(stack[depth:])
            order.update(dict.fromkeys(stack[depth:], len(blocks)))
            del stack[depth:]
        return lowest

    for start in starts[::-1]:
        visit(start)
    return sorted(components[::-1], key=lambda component: component[0] not in starts)


def _entries(blocks: dict[int, Block], outer: frozenset[int], component: list[int]) -> list[int]:
    """A cycle's entries. The first leaves the inner cycles whole, so that each keeps a counter of its own."""
    members = frozenset(component)
    entries = sorted({s for node in outer - members for s in blocks[node].successors if s in members}) or component[:1]
    return sorted(entries, key=lambda entry: sum(entry in blocks[node].successors for node in members))


def _outer_head(blocks: dict[int, Block], members: frozenset[int], entries: list[int]) -> int | None:
    """The block that restarts an inner loop's counter, if the cycle's several entries all lie in that inner loop.

    Rotating a nest copies that block to before it. With an entry for its head, the nest would be one irregular loop.
    """
    stepped = {i.steps for node in members for i in blocks[node].instructions if i.steps}
    others = sorted(members.difference(entries))
    restarts = [node for node in others if any(i.sets in stepped for i in blocks[node].instructions)]
    for head in restarts[:MAX_HEADS]:
        inner = next((part for part in _components(blocks, members, (head,)) if entries[0] in part), [])
        # A loop that can leave the cycle is the cycle itself, and the block is only in one of its branches.
        if {*entries} <= {*inner} and all(members.issuperset(blocks[node].successors) for node in inner):
            return head
    return None


def _junction(blocks: dict[int, Block], members: frozenset[int], entries: list[int]) -> int | None:
    """The block that every way round a cycle passes, if the cycle is entered in the arms of a branch in it."""
    for head in [entries[0], *(node for node in sorted(members) if set(blocks[node].successors) == set(entries))]:
        parts = _components(blocks, members, (head,))
        if all(len(part) == 1 and (part[0] == head or part[0] not in blocks[part[0]].successors) for part in parts):
            return head
    return None


def _unthreaded(cycle: Cycle) -> Cycle:
    """The cycle without the inner ones that are only its own body again.

    Jump threading lets an iteration skip the tests that the last one settled, so it begins in mid-body. That looks like
    a nest of cycles which all step the same registers, and whose trip counts have no closed form.
    """
    body: list[Block | Cycle] = []
    starts: list[int] = []
    for item in cycle.body:
        if isinstance(item, Cycle) and item.is_irreducible and item.stepped and item.stepped == cycle.stepped:
            body += item.body
            starts += item.starts
        else:
            body.append(item)
    return replace(cycle, body=body, other_starts=tuple(starts))


def _continuations(blocks: dict[int, Block], members: frozenset[int]) -> list[int]:
    """Where control goes on from each test that may leave a cycle."""
    leaving = (blocks[node].successors for node in members if not members.issuperset(blocks[node].successors))
    return sorted({successor for successors in leaving for successor in successors if successor in members})


def _nest(
    blocks: dict[int, Block], members: frozenset[int], starts: tuple[int, ...], depth: int, duplicated: Container[int]
) -> Iterator[Block | Cycle]:
    if depth > MAX_NESTING:
        raise LimitError(f"its loops are nested deeper than the limit of {MAX_NESTING}")
    for component in _components(blocks, members, starts):
        first = component[0]
        if len(component) == 1 and (first in starts or first not in blocks[first].successors):
            yield blocks[first]
            continue
        (head, *others), inner = _entries(blocks, members, component), frozenset(component)
        if others:
            head = _outer_head(blocks, inner, [head, *others]) or _junction(blocks, inner, [head, *others]) or head
        code = [i for node in component for i in blocks[node].instructions]
        stepped = frozenset(i.steps for i in code if i.steps) - {i.sets for i in code}
        if head in duplicated and (copies := tuple(_continuations(blocks, inner))):
            yield Cycle(
                copies[0], inner, list(_nest(blocks, inner, copies, depth + 1, duplicated)), stepped, False, copies[1:]
            )
            continue
        body = list(_nest(blocks, inner, (head,), depth + 1, duplicated))
        is_irreducible = bool(others) or any(isinstance(item, Cycle) and item.is_irreducible for item in body)
        yield _unthreaded(Cycle(head, inner, body, stepped, is_irreducible))


BEFORE_ENTRY = -2


def structure(
    isa: InstructionSet, entry: int, imports: dict[int, str], duplicated: Container[int] = ()
) -> list[Block | Cycle]:
    """The function's blocks and cycles, in topological order.

    `duplicated` has the starts of the cycles in which each arm of a branch has its own copy of the loop's test, and of
    the code after it. An iteration of those begins at any of the copies.
    """
    blocks = {**_blocks(isa, entry, imports), BEFORE_ENTRY: Block(BEFORE_ENTRY, [], (entry,))}
    return list(_nest(blocks, frozenset(blocks), (BEFORE_ENTRY,), 0, duplicated))[1:]
