"""Arrays that trade their memory after each trip of a loop, and get it back after the last."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager

from tensorweld.backends.cpu.loop_ir.code import Code
from tensorweld.backends.cpu.loop_ir.values import Type, Value
from tensorweld.backends.cpu.nests.scope import Scope
from tensorweld.ir.dtype import DType
from tensorweld.kernel.nest import Loop


@contextmanager
def swapping(scope: Scope, loop: Loop) -> Iterator[Callable[[], AbstractContextManager[None]]]:
    """Goes around the loop, and gives what goes around each trip."""
    code, function = scope.code, scope.function
    outside = function.moved
    places = {home: code.variable(function.address(home)) for home in loop.swaps}

    @contextmanager
    def trip() -> Iterator[None]:
        now = {home: place.get() for home, place in places.items()}
        function.moved = outside | now
        yield
        function.moved = outside
        for home, swap in loop.swaps.items():
            places[home].set(now[swap.source])

    yield trip
    for home, swap in loop.swaps.items():
        if home in loop.temporaries:
            continue
        found, own = places[home].get(), function.address(home)
        with code.when(found.differs(own)):
            _exchange(code, found, own, scope.size(swap.nbytes))
        for place in places.values():
            place.set(code.select(place.get().equals(own), found, place.get()))
        places[home].set(own)


def _exchange(code: Code, first: Value, second: Value, count: Value) -> None:
    lanes = code.target.vector_bytes
    for start, stop, step in ((0, count & -lanes, lanes), (count & -lanes, count, 1)):
        with code.loop(start, stop, step) as position:
            here, there = code.offset(first, position), code.offset(second, position)
            values = [code.load(x, Type(DType.UINT8, step)) for x in (here, there)]
            code.store(here, values[1])
            code.store(there, values[0])
