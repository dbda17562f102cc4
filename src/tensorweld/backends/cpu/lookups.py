"""Indices that come from data: brought into range, or reported at the head of the frame."""

from __future__ import annotations

from typing import TYPE_CHECKING

from tensorweld.backends.cpu.program import FAULT, FAULT_EXTENT, FAULT_INDEX
from tensorweld.backends.cpu.values import SMALL, Type, Value
from tensorweld.ir.dtype import DType
from tensorweld.ir.element import Lookup
from tensorweld.ir.size import provably_at_most

if TYPE_CHECKING:
    from tensorweld.backends.cpu.point import Point

INT32, INT64 = DType.INT32, DType.INT64


def look_up(point: Point, atom: Lookup) -> Value:
    code, given = point.code, point.value(atom.source)
    narrow = given.dtype.bits < 32 or given.dtype is INT32
    dtype = INT32 if narrow and provably_at_most(atom.extent, SMALL) else INT64
    given, extent = given.to(dtype), point.evaluate(atom.extent, dtype)
    if atom.clamp:
        return code.maximum(code.minimum(given, extent - 1), 0)
    index = code.select(given < 0, given + extent, given)
    bad = (index < 0) | (index >= extent)
    counted = bad if point.mask is None or bad.lanes == 1 else bad & point.mask
    with code.when(code.any(counted)):
        _report(point, code.select(counted, given, 0).to(INT64), extent.to(INT64))
    return code.select(bad, 0, index)


def _report(point: Point, index: Value, extent: Value) -> None:
    def word(position: int) -> Value:
        return point.code.offset(point.sweep.frame, position, INT64)

    worst = point.code.variable(0)
    if index.lanes == 1:
        worst.set(index)
    else:  # A loop, rather than a lane at a time, because this code should stay small.
        lanes = point.code.allocate(index.type)
        point.code.store(lanes, index)
        with point.code.loop(0, index.lanes) as lane:
            one = point.code.load(point.code.offset(lanes, lane, INT64), Type(INT64))
            worst.set(point.code.select(one.equals(0), worst.get(), one))
    point.code.store(word(FAULT_INDEX), worst.get())
    point.code.store(word(FAULT_EXTENT), extent)
    point.code.store(word(FAULT), point.code.constant(1))
