"""Reading all the channels of a vector of pixels with one gather."""

import operator
from functools import reduce

from tensorweld.backends.cpu.elements import arithmetic
from tensorweld.backends.cpu.elements.gathers import Places
from tensorweld.backends.cpu.elements.site import Site
from tensorweld.backends.cpu.loop_ir.values import Type, Value
from tensorweld.ir.dtype import DType
from tensorweld.ir.size import Size, provably_at_most


def gather_pixels(point: Site, places: Places, size: Size, channels: int, frozen: bool) -> Value:
    """Words whose low bytes are each lane's pixel. The pixel's other channels share the load."""
    code, (base, shared, own, dtype) = point.code, places
    if channels * dtype.itemsize == 4:
        return places.gather(DType.INT32, point.mask, frozen)
    # A word reaches past its pixel, so the last ones start early and are shifted down.
    length = point.index(size)
    last = code.minimum(code.maximum(length, 4) - 4 - shared, own.dtype.highest).to(own.dtype)
    start = code.minimum(own, last)
    roomy = None if provably_at_most(4, size) else length >= 4
    source = base if roomy is None else code.select(roomy, base, point.sweep.frame)
    words = Places(source, shared, start, dtype).gather(DType.INT32, point.mask, frozen)
    words = words >> ((own - start).to(DType.INT32) << 3)
    if roomy is None:
        return words
    # A tensor of one pixel holds no whole word, so the gather was sent to readable memory.
    parts = (
        code.load(code.offset(base, n), Type(DType.UINT8), None, frozen).to(DType.INT32) << 8 * n
        for n in range(channels)
    )
    return code.select(roomy, words, reduce(operator.or_, parts))


def channel_of(words: Value, channel: Value, dtype: DType) -> Value:
    part = words >> (channel * dtype.bits).to(DType.INT32)
    return arithmetic.from_storage(part.to(arithmetic.storage(dtype)), dtype)
