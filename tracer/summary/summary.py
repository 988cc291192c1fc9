"""A kernel's summary answers one question: what is the formula of the element at this address?"""

from __future__ import annotations

import sys
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import cache, cached_property, partial

import numpy as np

from btdsec.tracer.errors import BtdsecError, LimitError, StateError, UnsupportedError
from btdsec.tracer.isa import instruction_set
from btdsec.tracer.memory import Spans
from btdsec.tracer.program import Frame, Image, Unknown
from btdsec.tracer.summary.accesses import origins
from btdsec.tracer.summary.accesses.copy_propagation import CopyPropagation
from btdsec.tracer.summary.accesses.dependences import Dependences
from btdsec.tracer.summary.accesses.operands import Operands, varies
from btdsec.tracer.summary.accesses.reaching_stores import ReachingStores
from btdsec.tracer.summary.accesses.schedule import Schedule
from btdsec.tracer.summary.accesses.sources import Dataflow
from btdsec.tracer.summary.accesses.stages import Stage, Stages
from btdsec.tracer.summary.audit import accounting
from btdsec.tracer.summary.audit.special_cases import Wording, missing_argument, nodes_behind, state_between_calls
from btdsec.tracer.summary.audit.variants import Variants
from btdsec.tracer.summary.formulas.formula import Formula, Formulas
from btdsec.tracer.summary.formulas.sharing import unshared
from btdsec.tracer.summary.formulas.sums import collapse
from btdsec.tracer.summary.formulas.unfolding import Unfolding
from btdsec.tracer.summary.interpreting.interpreter import Interpreter
from btdsec.tracer.summary.interpreting.unrolling import may_keep_books, worth_unrolling
from btdsec.tracer.summary.levels.reading import reader_of
from btdsec.tracer.symbolic import numeric
from btdsec.tracer.symbolic.arithmetic import FLOAT
from btdsec.tracer.symbolic.loops import Resolver
from btdsec.tracer.symbolic.memory import ENTRY_STACK, Memory
from btdsec.tracer.symbolic.substitution import substitute
from btdsec.tracer.symbolic.values import DATA, LOADS, Node, free, integer, parts

MAX_PASSES = 8  # each may open a path that shows more state
STACK_ARGUMENTS = range(ENTRY_STACK, ENTRY_STACK + 0x100)
MAX_TORN = 64  # loops
MAX_DEPTH = 12_000  # frames. A fully unrolled sum is as deep as it is long; much more would overflow the C stack


@contextmanager
def _limited() -> Iterator[None]:
    before = sys.getrecursionlimit()
    sys.setrecursionlimit(MAX_DEPTH)
    token = numeric.deadline.set(time.thread_time() + numeric.MAX_SECONDS)
    try:
        with np.errstate(all="ignore"):
            yield
    except RecursionError:
        raise LimitError(f"one of its expressions is nested deeper than the limit of {MAX_DEPTH:,} frames") from None
    finally:
        sys.setrecursionlimit(before)
        numeric.deadline.reset(token)


class Summary:
    """`tensors` are the parts of the image that vary from run to run. They are the network's inputs.

    The step of a range of addresses, there and below, is the size of the tensor's elements.
    """

    def __init__(self, image: Image, frame: Frame, tensors: tuple[range, ...] = ()) -> None:
        self._image, self._frame, self._inputs = image, frame, tensors
        self._carried, self._state = Spans(image.carried), set[int]()  # integers that a call reads and then changes
        self._variants: dict[tuple[int, int, int | None], Variants] = {}
        stale, scratch = set[tuple[int, int]](), set[int]()
        self._doubted, self._keeps_books = np.zeros(0, np.int64), False
        self._duplicated, self._unrolled = set[int](), set[int]()
        with _limited():
            for _ in range(MAX_PASSES):
                self._interpret((*tensors, *[range(at, at + 4) for at in self._state | scratch]), stale)
                assumed = np.array(sorted(self.memory.assumed), np.int64)
                state, wrong = assumed[self._changes(assumed)], origins.stale_spills(self._machine, self.writers)
                arrays = origins.overwritten(self._machine, self.writers)
                arrays |= self._doubt(assumed)
                if not len(state) and wrong <= stale and not arrays:
                    break
                scratch |= arrays
                self._state.update(state.tolist())
                stale |= wrong
            else:
                raise self._stateful() or LimitError(f"it takes more than the limit of {MAX_PASSES} passes to read")
        if refusal := origins.first_unknown(image.unknown, assumed):
            raise refusal
        self.memory.changes = self._changes
        self.memory.in_array = lambda address: self.writers.in_array(address & self.memory.mask)
        self._propagate()

    def _propagate(self) -> None:
        self._propagation = CopyPropagation(self.writers, self.memory.mask)
        self.operands = Operands(self.writers, self._propagation)

    def _interpret(self, tensors: tuple[range, ...], stale: set[tuple[int, int]]) -> None:
        isa, returned = instruction_set(self._image), False
        self.memory = Memory((*self._image.segments, *self._frame.memory), isa.address_bits, tensors)
        self.memory.arenas = Spans(self._frame.arenas)
        self._interpreter = Interpreter(
            self._image, isa, self.memory, stale, self._duplicated, self._unrolled, keeps_books=self._keeps_books
        )
        self._machine, self.where = self._interpreter.machine, self._interpreter.where
        try:
            self._interpreter.start(self._frame)
            returned = True
            if self._inputs and (tables := worth_unrolling(self._machine)):
                self._unrolled |= tables
                return self._interpret(tensors, stale)
            if self._inputs and not self._keeps_books and may_keep_books(self._machine):
                self._keeps_books = True
                return self._interpret(tensors, stale)
            self.schedule = Schedule(self._interpreter)
            self.writers = ReachingStores(self._machine.stores, self.schedule, self.memory.mask)
        except UnsupportedError as failure:
            wording, assumed = Wording(self.memory, self._input_read), np.array(list(self.memory.assumed), np.int64)
            cause = origins.first_unknown(self._image.unknown, np.union1d(assumed, self._doubted)) or self._stateful()
            refusal = cause or accounting.cause_of(failure, self._interpreter, wording, returned=returned) or failure
            torn = self._interpreter.split_loops() - self._duplicated if returned else set()
            if torn and len(self._duplicated) < MAX_TORN:
                self._duplicated |= torn
                with suppress(UnsupportedError, LimitError):
                    return self._interpret(tensors, stale)
            raise refusal from None

    def _doubt(self, assumed: np.ndarray) -> set[int]:
        """The unknown words among these. A struct is copied with its unused fields, so they are followed as data."""
        spans = Spans(span for each in self._image.unknown for span in each.spans if self._inputs)
        self._doubted = np.union1d(self._doubted, found := assumed[spans.holds(assumed)])
        return set(found.tolist())

    def _changes(self, addresses: np.ndarray) -> np.ndarray:
        return origins.left_changed(self.writers, self.memory, self._carried, addresses)

    def _stateful(self) -> StateError | None:
        return state_between_calls(self._state, self._image.base) if self._state else None

    def _input_name(self, address: int, index: str | None = None) -> str | None:
        """The name of the input's element at an address, such as input[3] or input2[i]."""
        for number, span in enumerate(self._inputs, 1):
            if span.start <= address < span.stop:
                return f"input{number if number > 1 else ''}[{index or (address - span.start) // span.step}]"
        return None

    def _input_read(self, load: Node) -> str | None:
        """The name of the input's element that a load reads directly."""
        address = integer(load.args[0])
        if isinstance(address, int):
            return self._input_name(address & self.memory.mask)
        address = Resolver(self.memory.address_bits).address(address)
        first = parts(substitute(address, {v: 0 for v in free(address) if v is not DATA}))[1] & self.memory.mask
        return self._input_name(first, "i")

    def _source(self, load: Node) -> str | None:
        """The name of the input's element that a load reads, also through a copy that the call has made."""
        address, site, _ = load.args
        if isinstance(address, int) and not self._input_name(address & self.memory.mask):
            addresses, until = np.array([address & self.memory.mask]), max(self.schedule.time(site.tick), 1)
            writer = self.writers.find(addresses, np.array([until]))[0][0]
            if writer >= 0:
                copied = type(value := self.operands.stored(writer)) is Node and value.op in LOADS
                found = copied and self.formulas(addresses, self.memory, Formulas(()), until=until)[0]
                is_read = found and not found.terms and len(found.addresses) == 1
                return (found and is_read and self._input_name(found.anchor)) or "a computed value"
        return self._input_read(load)

    @cached_property
    def wording(self) -> Wording:
        return Wording(self.memory, self._source)

    def variants(
        self, addresses: np.ndarray, size: int, constants: Memory, until: int | None, cuts: np.ndarray | None
    ) -> Variants:
        """The variants of a tensor's elements. The last are kept for other calls, unless weights decided them."""
        key, until = (int(addresses[0]), len(addresses), until), until or self.schedule.end
        known = self._variants.get(key)
        if known is None or not known.segments_read <= set(self.memory.segments):
            with _limited():
                last, times = (known.last, known.times) if known else self.writers.find_all(addresses, until, size)
                find = partial(Variants, known.graph if known else self._behind(last, cuts), constants, last, times)
                self._variants = {key: found if (found := find()).is_sure else find(exact=True)}
        return self._variants[key]

    def _behind(self, stores: np.ndarray, cuts: np.ndarray | None = None) -> Dependences:
        """The graph of all that these stores depend on. A store of -1 stands for none."""
        with _limited():
            return Dependences(self.operands, self.memory.mask, self.writers.among(stores).tolist(), cuts)

    def account_for(self, outputs: Sequence[range]) -> None:
        """Refuse whatever reaches the outputs from neither the file, its set-up nor the call's own input."""

        @cache
        def graph() -> Dependences:
            found = [self.writers.find_all(np.array(span), self.schedule.end, span.step)[0] for span in outputs]
            return self._behind(np.concatenate(found))

        self._check_unknown(graph)
        state = Spans(range(at, at + 4) for at in self._state)
        if self._state and len(read := origins.read_from_outside(graph(), state, before_loop=True)):
            raise state_between_calls(read.tolist(), self._image.base)
        with _limited():
            accounting.check_control(self._interpreter, self.schedule, graph, self.wording)
            accounting.check_strays(self._interpreter, self.writers, outputs, self.wording)

    def _check_unknown(self, graph: Callable[[], Dependences]) -> None:
        unknown = self._image.unknown
        # The bounds of a local array's reads may pass the frame's end where its padding is tested for.
        if self._frame.unspecified is not None and any(each.span.start in STACK_ARGUMENTS for each in graph().accesses):
            unknown += (Unknown((STACK_ARGUMENTS,), missing_argument("an argument on the stack")),)
        if not unknown:
            return
        read = origins.read_from_outside(graph(), Spans(span for each in unknown for span in each.spans))
        # A pixel of three bytes is loaded as a word, so the last one takes in the byte after the input.
        inputs = Spans(range(span.start, span.stop + (span.step == 1 and len(span) % 3 == 0)) for span in self._inputs)
        if refusal := origins.first_unknown(unknown, read[~inputs.holds(read)]):
            raise refusal

    def unexplained(self, addresses: np.ndarray) -> BtdsecError | None:
        """The refusal for a formula that reads these addresses, which hold neither a tensor nor a constant."""
        varying = [at for at in addresses.tolist() if (own := self.memory.segment(at)) and own.writable]
        return state_between_calls(varying, self._image.base) if varying else None

    def instructions(self, loops: set[int] | None = None) -> list[int]:
        """The ascending addresses of all instructions, or of those in the loops that start at some addresses."""
        return sorted({row.address for row in self._interpreter.instructions(loops) if row.next != row.address})

    def nan_tests(self) -> list[str]:
        return accounting.nan_tests(self._interpreter)

    def returns_data(self, *, floating: bool) -> bool:
        """Whether what is left in the register of a call's result depends on the input."""
        isa, machine = self._interpreter.isa, self._machine
        with _limited():
            value = self.operands.simple(isa.float_argument(machine, 0) if floating else machine.state[isa.result])
            loads = (node for node in nodes_behind([value]) if node.op in LOADS)
            is_counter = not floating and DATA not in free(self.schedule.resolve(value))
            return not is_counter and varies(value) and any(self.wording.literal(node) is None for node in loads)

    def formulas(
        self,
        addresses: np.ndarray,
        constants: Memory,
        make: Formulas,
        *,
        until: int | None = None,
        aliases: np.ndarray | None = None,
        shallow: bool = False,
        brief: bool = False,
        expand: bool = False,
        dtype: np.dtype = FLOAT,
    ) -> list[Formula]:
        """What the addresses hold at the time `until`, or at the end, in terms of what memory held at the start.

        A store with an alias is not looked into: a load of what it wrote is a read at that much higher an address.
        `shallow` keeps only the last iteration of each sum's loops: enough to tell where an element's weights lie.
        `brief` keeps one term of a sum of many functions, as a pool over activations is.
        """
        make.is_abridging = shallow
        with _limited():
            unfolding = Unfolding(
                self.writers, self._propagation, constants, aliases=aliases, shallow=shallow, brief=brief
            )
            dag = unfolding.run(addresses, until or self.schedule.end, dtype)
            with reader_of(dag, collapse(dag, expand=expand), make, constants, dtype, brief=brief) as read:
                return [unshared(read(root), make) for root in dag.roots.tolist()]

    def stages(self, inputs: Sequence[range], outputs: list[range]) -> list[Stage]:
        with _limited():
            stages = Stages(Dataflow(self.writers, self._propagation, inputs)).find(outputs)
        self.writers.add_arrays([range(stage.addresses[0], stage.addresses[-1] + stage.size) for stage in stages])
        if self._propagation.is_stale:
            self._propagate()
        return stages
