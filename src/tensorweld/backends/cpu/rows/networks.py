"""A bitonic sorting network in vectors.

Every comparison puts the smaller value first, so any that reach past the end can go.
"""

from collections.abc import Sequence
from functools import cache

from tensorweld.backends.cpu.loop_ir.code import Code, Function
from tensorweld.backends.cpu.loop_ir.values import INT64, POINTER, Type, Value
from tensorweld.backends.cpu.target import Target
from tensorweld.ir.dtype import DType

_REGISTERS = 8
PADDING_BYTES = _REGISTERS * 64
"""How far beyond the count a result may be written, with the widest registers."""


def first_lanes(count: Value, lanes: int) -> Value:
    code = count.code
    return code.vector(range(lanes), DType.INT32) < code.minimum(count, lanes).to(DType.INT32)


@cache
def run_network(target: Target, dtype: DType) -> Function:
    """`(values, count, result)` sorts blocks in registers, and merges them through memory."""
    code = Code(target, [POINTER, INT64, POINTER])
    values, count, result = code.parameters
    vector = Type(dtype, lanes := target.lanes(dtype))

    def at(place: Value) -> Value:
        return code.offset(result, place, dtype)

    def put(start: Value, registers: list[Value]) -> None:
        for number, x in enumerate(registers):
            code.store(at(start + number * lanes), x)

    def sort_block(start: Value, size: int) -> None:
        registers = []
        for place in (start + first for first in range(0, size, lanes)):
            mask = first_lanes(count - place, lanes)
            given = code.load(code.offset(values, place, dtype), vector, mask)
            registers.append(code.select(mask, given, dtype.highest))
        levels = range(size.bit_length() - 1)
        steps = [step for level in levels for step in ((2 << level) - 1, *_halvings(1 << level))]
        put(start, _Block(registers, steps, is_in_order=False).exchanged())

    block = _REGISTERS * lanes
    for size in (block // 4, block // 2):
        with code.when(count <= size):
            sort_block(code.constant(0), size)
            code.leave()
    with code.loop(0, count, block) as start:
        sort_block(start, block)

    def exchange(distance: Value, mirrored: bool) -> None:
        order = range(lanes)[:: -1 if mirrored else 1]
        with code.loop(distance, count, 2 * distance) as middle:
            end = code.minimum(middle + distance, count)
            with code.loop(middle, end, block) as first:
                for upper in (first + offset for offset in range(0, block, lanes)):
                    lower = upper ^ (2 * distance - lanes if mirrored else distance)
                    a, b = (code.load(at(place), vector) for place in (lower, upper))
                    b = code.shuffle(b, None, order)
                    code.store(at(lower), code.minimum(a, b))
                    code.store(at(upper), code.shuffle(code.maximum(a, b), None, order))

    sorted_length = code.variable(block)
    with code.forever() as leave_if:
        leave_if((length := sorted_length.get()) >= count)
        exchange(length, mirrored=True)
        distance = code.variable(length >> 1)
        with code.forever() as stop_if:
            stop_if((apart := distance.get()) < block)
            exchange(apart, mirrored=False)
            distance.set(apart >> 1)
        with code.loop(0, count, block) as start:
            registers = [code.load(at(start + first), vector) for first in range(0, block, lanes)]
            put(start, _Block(registers, _halvings(block), is_in_order=True).exchanged())
        sorted_length.set(2 * length)
    return code.finish("run_network")


def _halvings(size: int) -> list[int]:
    return [1 << bit for bit in reversed(range(size.bit_length() - 1))]


class _Block:
    """Values in registers. A step orders the pairs whose places differ in just the step's bits.

    Some bits of a place say which register holds it. While a step's highest bit is among those,
    the step is one instruction for each register, so they are the bits that are needed soonest.
    """

    def __init__(self, registers: list[Value], steps: Sequence[int], is_in_order: bool) -> None:
        self.code, self.steps = registers[0].code, steps
        count, lanes = len(registers), registers[0].lanes
        self.highest = [bit * lanes for bit in _halvings(count)]
        self.bits = set(self.highest if is_in_order else _halvings(count))
        places = range(count * lanes)
        self.held = {
            tuple(places[n * lanes : (n + 1) * lanes] if is_in_order else places[n::count]): x
            for n, x in enumerate(registers)
        }

    def exchanged(self) -> list[Value]:
        """After all the steps, in the order of their places."""
        needs = [1 << step.bit_length() - 1 for step in self.steps] + self.highest
        for number, bit in enumerate(needs):
            if bit not in self.bits:
                later = [*needs[number:], *self.bits]
                unwanted = self.bits - set(self.highest) if number >= len(self.steps) else self.bits
                self._regroup(max(sorted(unwanted), key=later.index), bit)
            if number < len(self.steps):
                self._exchange(bit, self.steps[number])
        return [self._take(sorted(places)) for places in sorted(self.held, key=min)]

    def _take(self, places: Sequence[int]) -> Value:
        sources = [held for held in self.held if not set(held).isdisjoint(places)]
        picks = list(map((*sources[0], *sources[-1]).index, places))
        return self.code.shuffle(self.held[sources[0]], self.held[sources[-1]], picks)

    def _regroup(self, old: int, new: int) -> None:
        groups = [
            tuple(
                place ^ old ^ new if bool(place & old) != bool(place & new) else place
                for place in held
            )
            for held in self.held
        ]
        self.held = {places: self._take(places) for places in groups}
        self.bits ^= {old, new}

    def _exchange(self, bit: int, step: int) -> None:
        after = {}
        for lower, a in self.held.items():
            if not lower[0] & bit:
                b = self._take(upper := tuple(place ^ step for place in lower))
                after[lower], after[upper] = self.code.minimum(a, b), self.code.maximum(a, b)
        self.held = after
