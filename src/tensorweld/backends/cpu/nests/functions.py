"""A nest's native function, and those that it hands to the threads: their memory and exits."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from itertools import chain

from tensorweld.backends.cpu.convention import FAULT, FAULT_EXTENT, FAULT_INDEX, FAULT_SITE
from tensorweld.backends.cpu.elements.storage import Operand, Storage, SweepCode, round_up
from tensorweld.backends.cpu.loop_ir.values import INT64, POINTER, Number, Type, Value
from tensorweld.backends.cpu.rows.sorting import scratch_bytes
from tensorweld.backends.cpu.runtime import services
from tensorweld.backends.cpu.runtime.words import Words
from tensorweld.backends.cpu.target import CACHE_LINE, Target
from tensorweld.fusion.cost import WORK_PER_THREAD
from tensorweld.ir.dtype import DType
from tensorweld.ir.element import Lookup
from tensorweld.ir.node import Node, Tensor
from tensorweld.ir.size import Size
from tensorweld.kernel.faults import describe_lookups
from tensorweld.kernel.layout import Layouts
from tensorweld.kernel.nest import Block, Loop, Nest, homes_written, reads_of, statements_in
from tensorweld.kernel.stage import Kernel

_FUEL = 1 << 20
"""The trips and elements between two looks for Ctrl-C."""


@dataclass
class Shared:
    """What the functions of one nest have in common."""

    nest: Nest
    target: Target
    faults: dict[tuple[int, str], int] = field(default_factory=dict)
    """The kind and the words of each place that can fail, and its number."""
    uses_threads: bool = False

    def __post_init__(self) -> None:
        self.layouts = Layouts(self.nest.typical, {})
        self.private_bytes: Size = CACHE_LINE + sum(
            round_up(scratch_bytes(x.size), CACHE_LINE) for x in self.nest.sorted_lengths
        )
        """Sorts work at the start of a thread's scratch, and its own temporaries follow."""
        statements = list(statements_in(self.nest.block))
        self._reads = Counter(x.tensor for each in statements for x in reads_of(each))
        swaps = (x.swaps.items() for x in statements if isinstance(x, Loop))
        swapped = (x for pairs in swaps for home, swap in pairs for x in (home, swap.source))
        tenants = (home for x, home in self.nest.homes.items() if x is not home)
        self._uses = Counter(chain(tenants, self.nest.results, swapped))

    def needs_memory(self, x: Tensor, reads_in_its_loop: int) -> bool:
        if (home := self.nest.homes.get(x)) is None:
            return False
        is_private = self._uses[home] == (home is not x) and reads_in_its_loop == self._reads[x]
        return not (is_private and reads_in_its_loop)


class NestCode(SweepCode):
    """Unlike a sweep, it returns at its first fault, so that no made-up value is ever stored."""

    def __init__(self, shared: Shared, block: Block) -> None:
        super().__init__(shared.target, Storage(Kernel((), (), 0, {}, ()), shared.layouts))
        self.shared, self.homes = shared, shared.nest.homes
        self.nodes: Sequence[Node] = ()
        """Those of the statement at hand."""
        self.moved: dict[Tensor, Value] = {}
        """The homes that are not where they started."""
        self._written = homes_written(block, self.homes)
        # Its rows are often short, and read again at once, which a masked store holds up.
        self.prefers_scalar_tails = not shared.target.has("avx512bw")
        self._fuel = self.code.variable(_FUEL)

    def address(self, home: Tensor) -> Value:
        return self.moved[home] if home in self.moved else self.operand(home)

    def base(self, x: Tensor) -> Value:
        return self.address(self.homes[x])

    def is_frozen(self, x: Tensor) -> bool:
        return self.homes[x] not in self._written

    def fail(self, lookup: Lookup, index: Value, extent: Value) -> None:
        described = describe_lookups(self.nodes)
        places = [words for size, words in described if size == lookup.extent]
        self.stop(" or ".join(dict.fromkeys(places or (x for _, x in described))), index, extent)

    def stop(self, words: str, index: Number, extent: Number, kind: int = 0) -> None:
        code, frame, faults = self.code, Words(self.frame), self.shared.faults
        with code.when(code.atomic_replace(frame.address(FAULT), 0, 1)):
            frame.set(FAULT_INDEX, index)
            frame.set(FAULT_EXTENT, extent)
            frame.set(FAULT_SITE, faults.setdefault((kind, words), len(faults) + 1))
        code.leave()

    def spend(self, fuel: Number) -> None:
        self._fuel.set(self._fuel.get() - fuel)

    def look_around(self) -> None:
        """Now and then, leave if Ctrl-C was pressed, or another thread has failed."""
        code = self.code
        with code.when(self._fuel.get() < 0, rarely=True):
            self._fuel.set(_FUEL)
            look = services.look_around(code.target)
            with code.when(code.call_for(INT64, look, self.frame, self.private).differs(0)):
                code.leave()


class Piece(NestCode):
    """A function for a range of a loop's trips, or of a stage's rows, that any thread can run.

    Its slots are the values themselves, which its caller writes down for it.
    """

    def __init__(self, caller: NestCode, block: Block, temporaries: Sequence[Tensor]) -> None:
        super().__init__(caller.shared, block)
        self._caller, self._passed = caller, list[Callable[[], Value]]()
        for home in temporaries:
            self.moved[home] = self.code.offset(self.private, self.size(self.shared.private_bytes))
            self.shared.private_bytes += round_up(home.nbytes, CACHE_LINE)

    def operand(self, operand: Operand) -> Value:
        if operand not in self.operands:
            caller = self._caller
            self.operands[operand] = (
                self._receive(POINTER, lambda: caller.address(operand))
                if isinstance(operand, Tensor)
                else self._receive(INT64, lambda: caller.operand(operand))
            )
        return self.operands[operand]

    def given(self, value: Value) -> Value:
        """One of the caller's values."""
        if value.constant is not None:
            return self.code.constant(value.constant, value.type)
        return self._receive(value.type, lambda: value)

    def _receive(self, type: Type, value: Callable[[], Value]) -> Value:
        self._passed.append(value)
        address = Words(self._slots).address(len(self._passed) - 1)
        if type.dtype is DType.BOOL:
            return self.code.load_once(address, Type(DType.UINT8)).differs(0)
        return self.code.load_once(address, type)

    def run(self, rows: Value, work: Value, may_be_endless: bool = False) -> None:
        """Finish it, and have the caller run it for `rows`, of which there must be one."""
        function, caller, code = self.code.finish("piece"), self._caller, self._caller.code
        self.shared.uses_threads = True
        context = Words(code.allocate(INT64, max(len(self._passed), 1)))
        for position, value in enumerate(self._passed):
            context.set(position, value())
        is_large = work >= 2 * WORK_PER_THREAD
        with code.when(is_large):
            job = (
                caller.frame,
                code.address_of(function),
                context.start,
                rows,
                work,
                int(may_be_endless),
            )
            code.call(services.share_rows(code.target), *job)
        with code.when(~is_large):
            buffers = caller.private, code.constant(0, POINTER), 0, 0
            code.call(function, caller.frame, context.start, *buffers, 0, rows, 0, 0)
        with code.when(Words(caller.frame).observe(FAULT).differs(0), rarely=True):
            code.leave()
        caller.spend(code.maximum(work, 0))
