"""Indices that come from data: brought into range, or reported at the head of the frame."""

from tensorweld.backends.cpu.elements.site import Site
from tensorweld.backends.cpu.loop_ir.values import SMALL, Type, Value
from tensorweld.ir.dtype import DType
from tensorweld.ir.element import Lookup
from tensorweld.ir.size import provably_at_most

INT32, INT64 = DType.INT32, DType.INT64


def look_up(point: Site, atom: Lookup, given: Value) -> Value:
    code = point.code
    narrow = given.dtype.bits < 32 or given.dtype is INT32
    dtype = INT32 if narrow and provably_at_most(atom.extent, SMALL) else INT64
    source, given, extent = given.dtype, given.to(dtype), point.evaluate(atom.extent, dtype)
    if not source.is_signed and provably_at_most(1 << source.bits, atom.extent):
        return given
    if atom.clamp:
        return code.maximum(code.minimum(given, extent - 1), 0)
    if given.lanes > 1:
        return _wrapped(point, atom, given, extent)
    # A lone index may be on a loop's critical path, and a predicted branch is not.
    index, unsigned = code.variable(given), DType(f"u{dtype.value}")
    with code.when(given.to(unsigned) >= extent.to(unsigned), rarely=True):
        index.set(_wrapped(point, atom, index.get(), extent))  # Read here, so that it stays here.
    return index.get()


def _wrapped(point: Site, atom: Lookup, given: Value, extent: Value) -> Value:
    code = point.code
    index, unsigned = code.select(given < 0, given + extent, given), DType(f"u{given.dtype.value}")
    bad = index.to(unsigned) >= extent.to(unsigned)
    counted = bad if point.mask is None or bad.lanes == 1 else bad & point.mask
    with code.when(code.any(counted), rarely=True):
        point.sweep.fail(atom, _any_but_zero(code.select(counted, given, 0)), extent.to(INT64))
    return code.select(bad, 0, index)


def _any_but_zero(index: Value) -> Value:
    code = index.code
    worst = code.variable(0)
    if index.lanes == 1:
        worst.set(index.to(INT64))
    else:  # A loop, rather than a lane at a time, because this code should stay small.
        lanes = code.allocate(index.type)
        code.store(lanes, index)
        with code.loop(0, index.lanes) as lane:
            one = code.load(code.offset(lanes, lane, index.dtype), Type(index.dtype))
            worst.set(code.select(one.equals(0), worst.get(), one.to(INT64)))
    return worst.get()
