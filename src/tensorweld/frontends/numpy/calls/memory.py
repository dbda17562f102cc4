"""A call's arrays as the trace sees them: each is a window onto one of the graph's inputs.

Arrays that overlap a written one are windows onto the same input, and so see each other's writes.
"""

from collections.abc import Callable, Collection, Sequence
from functools import cache, partial
from operator import itemgetter, methodcaller
from typing import Any, NamedTuple

import numpy as np

from tensorweld.frontends.numpy.calls.call import Call, memory_order
from tensorweld.frontends.numpy.calls.writes import Access, WriteGuard, access_to
from tensorweld.frontends.numpy.tracing import hints
from tensorweld.frontends.numpy.tracing.location import located, unsupported
from tensorweld.frontends.numpy.tracing.trace import Trace
from tensorweld.frontends.numpy.tracing.tracer import Layout, Tracer, Window
from tensorweld.frontends.overlap import Group, Overlap, array_at, region_of, span_of
from tensorweld.ir.dtype import Array, DType
from tensorweld.ir.node import Tensor, constant
from tensorweld.ir.size import Shape, symbol, symbols_of
from tensorweld.ops import indexing, maps, views


class ReadOnly(ValueError):
    """It is raised before any array has changed."""


class _View(NamedTuple):
    memory: Tracer
    read: Callable[[Tensor], Tensor]
    write: Callable[[Tensor, Tensor], Tensor]


class Memory:
    """With `closed`, the arrays are independent and in C's order, and captured ones constants."""

    def __init__(
        self, trace: Trace, call: Call, shapes: Sequence[Shape], guard: WriteGuard, closed: bool
    ) -> None:
        self._trace, self._call, self._shapes = trace, call, shapes
        self._guard, self._closed = guard, closed
        self._groups = {slot: group for group in guard.groups for slot in group.members}
        self._views: dict[int, _View] = {}
        self._contents: dict[Tensor, Tracer] = {}
        """What each input holds at this point of the function."""
        self.stand_ins: dict[int, Tracer] = {}
        self.typical: dict[str, int] = {}

    def stand_in(self, slot: int) -> Tracer:
        if slot in self._groups and slot not in self._views:
            self._views |= self._shared(self._groups[slot])
        memory, read, write = self._views.get(slot) or self._own(slot)
        leaf, stored = self._call.leaves[slot], memory.tensor.dtype
        window = Window(
            memory,
            lambda whole: maps.bitcast(read(whole), DType.of(leaf.dtype)),
            lambda whole, part: write(whole, maps.bitcast(part, stored)),
        )
        layout = Layout.DENSE if leaf.flags.c_contiguous else Layout.UNKNOWN
        allow = partial(self._allow_write, slot)
        x = Tracer(window.read(memory.tensor), layout, before_write=allow, window=window)
        return self.stand_ins.setdefault(slot, x)

    def changes(self) -> dict[Tensor, Tensor]:
        """The new value of each input that has one."""
        return {x: now.tensor for x, now in self._contents.items() if now.tensor is not x}

    def _allow_write(self, slot: int) -> None:
        self._trace.targets.append(slot)
        access, label = access_to(self._call.given[slot]), self._call.labels[slot]
        if access is Access.READ_ONLY:
            raise ReadOnly(located(f"assignment destination is read-only: {label!r}."))
        if access is Access.REPEATING:
            self._trace.refusal = unsupported(hints.repeating(label))
            raise self._trace.refusal

    def _holding(self, x: Tensor, slots: Collection[int]) -> Tracer:
        if min(slots) < self._call.argument_count:
            self._trace.data.add(x)
        return self._contents.setdefault(x, Tracer(x))

    def _own(self, slot: int, sharers: Collection[int] = ()) -> _View:
        trace, leaf, label = self._trace, self._call.leaves[slot], self._call.labels[slot]
        order = (not self._closed and memory_order(leaf)) or tuple(range(leaf.ndim))
        dtype, shape = DType.of(leaf.dtype), [self._shapes[slot][axis] for axis in order]
        if self._closed and slot >= self._call.argument_count:
            x = constant(np.array(leaf, order="C"), dtype, label)
        elif order == tuple(sorted(order)):
            x = trace.feed(slot, dtype, shape, label)
        else:  # Its memory is passed as it lies, and the graph transposes it.
            x = trace.feed(
                trace.record(methodcaller("transpose", order), slot), dtype, shape, label
            )
        return _View(
            self._holding(x, [slot, *sharers]),
            lambda whole: views.transpose(whole, views.inverse_order(order)),
            lambda whole, part: views.transpose(part, order),
        )

    def _shared(self, group: Group) -> dict[int, _View]:
        call, slots = self._call, group.members
        arrays, labels = [call.given[n] for n in slots], [call.labels[n] for n in slots]
        kinds = {(x.dtype.isnative, x.dtype == np.bool_) for x in (call.leaves[n] for n in slots)}
        if group.overlap is Overlap.UNEVEN or len(kinds) > 1:
            raise unsupported(hints.overlap(labels, "not element for element"), call.callee.origin)
        if group.overlap is Overlap.IDENTICAL:
            return dict.fromkeys(slots, self._own(min(self._guard.written & {*slots}), slots))
        if not all(isinstance(x, np.ndarray) for x in arrays):
            raise unsupported(hints.overlap(labels, "in part, on a device"), call.callee.origin)
        return self._spanned(slots, labels)

    def _spanned(self, slots: Sequence[int], labels: Sequence[str]) -> dict[int, _View]:
        """Offsets and strides are data, so that arrays which lie otherwise need no compilation."""
        trace = self._trace
        laid_out = trace.record(_laid_out, *slots)
        span, *placings = (trace.record(itemgetter(n), laid_out) for n in range(len(slots) + 1))
        length, dtype = f"span_of_{slots[0]}_and_more", DType.of(trace.values[span].dtype)
        self.typical[length] = trace.values[span].size
        memory = self._holding(trace.feed(span, dtype, [symbol(length)], "|".join(labels)), slots)

        def view(slot: int, placing: int) -> _View:
            shape, label = self._shapes[slot], self._call.labels[slot]
            if symbols_of(*shape):  # Sizes reach a graph through the shapes of its inputs.
                carrier = trace.record(lambda x: np.empty((*x.shape, 0), np.uint8), slot)
                trace.feed(carrier, DType.UINT8, (*shape, 0), f"{label}.shape")
            steps = trace.feed(placing, DType.INT64, [len(shape) + 1], f"{label}.strides")
            index = views.reshape(views.narrow(steps, 0, len(shape), 1), ())
            for axis, size in enumerate(shape):
                along = views.iota(size, len(shape) - axis - 1)
                index = index + along * views.narrow(steps, 0, axis, 1)
            return _scattered(memory, views.broadcast_to(index, shape))

        return dict(zip(slots, map(view, slots, placings), strict=True))


def _scattered(memory: Tracer, index: Tensor) -> _View:
    """The elements of a vector at `index`."""

    @cache
    def read(whole: Tensor) -> Tensor:
        return indexing.gather(whole, [index], (None,), index.shape, clamp=True)

    def write(whole: Tensor, part: Tensor) -> Tensor:
        at, node = index, part.node
        if node and node.op.name == "place" and node.inputs[0] is read(whole):  # The rest stays.
            part = node.inputs[1]
            at = views.strided_slice(index, node.attrs["starts"], node.attrs["steps"], part.shape)
        return indexing.scatter(whole, part, [at], (None,), clamp=True)

    return _View(memory, read, write)


def _laid_out(*arrays: Any) -> list[Array]:
    """A vector that spans the arrays, then each one's strides and offset in it."""
    regions = list(map(region_of, arrays))
    span, itemsize = span_of(regions), arrays[0].itemsize
    placings = [np.array([*x.strides, at - span.address]) // itemsize for at, x in regions]
    return [array_at(span, arrays).view(arrays[0].dtype), *placings]
