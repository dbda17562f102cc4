"""Writing a row's chosen values one after another.

They are packed in scratch memory first, where a store may run past the last of them. So there is
no branch to mispredict, and no masked store, which is slow on some processors.
"""

from collections.abc import Mapping

from tensorweld.backends.cpu.elements import arithmetic
from tensorweld.backends.cpu.elements.loops import Loops, Vectors
from tensorweld.backends.cpu.elements.point import Point
from tensorweld.backends.cpu.loop_ir.values import INT64, Type, Value
from tensorweld.backends.cpu.target import CACHE_LINE
from tensorweld.ir.dtype import DType
from tensorweld.ir.element import Scatter
from tensorweld.ir.size import Atom, Size
from tensorweld.kernel.stage import Stage


def scratch_bytes(stage: Stage) -> Size:
    if not isinstance(stage.body, Scatter) or not stage.body.kept:
        return 0
    return stage.first_count(stage.over[-1:]) * stage.tensor.dtype.itemsize + CACHE_LINE


def compact(
    point: Point, stage: Stage, binding: Mapping[Atom, Size], along: Vectors, work: Value
) -> None:
    code, x, scatter = point.code, stage.tensor, stage.body
    assert isinstance(scatter, Scatter)
    dtype, filled = arithmetic.storage(x.dtype), code.variable(0)

    def pack(at: Point) -> list[Value]:
        assert scatter.kept
        here = at.bind(binding)
        flags = code.splat(here.value(scatter.kept), at.lanes)
        values = code.splat(arithmetic.to_storage(here.value(scatter.value), x.dtype), at.lanes)
        flags = flags if at.mask is None else flags & at.mask
        address = code.offset(work, filled.get(), dtype)
        filled.set(filled.get() + store_chosen(address, values, flags, dtype))
        return []

    Loops(along).run(point, [along.axis], pack)
    start = point.bind(binding).index(scatter.target.index[0])
    # Another thread may have changed the caller's mask since it was counted.
    count = code.maximum(code.minimum(filled.get(), point.index(x.size) - start), 0)
    target, wide = code.offset(point.sweep.base(x), start, dtype), CACHE_LINE // dtype.itemsize
    for first, end, lanes in (0, count & -wide, wide), (count & -wide, count, 1):
        with code.loop(first, end, lanes) as at:
            values = code.load(code.offset(work, at, dtype), Type(dtype, lanes))
            code.store(code.offset(target, at, dtype), values)


def store_chosen(address: Value, values: Value, flags: Value, dtype: DType) -> Value:
    """Gives their count. What follows them, up to a whole vector, is overwritten."""
    code, target = values.code, values.code.target
    is_one_register = values.lanes * dtype.itemsize == target.vector_bytes and dtype.itemsize >= 4
    bits = code.lane_bits(flags)
    if is_one_register and target.has("avx512bw"):
        code.store(address, code.compress(values, flags))
    elif is_one_register and target.has("avx2") and target.has("bmi2"):
        code.store(address, _permuted(values, bits))
    else:
        steps = flags.to(DType.INT32)
        for lane in range(values.lanes):
            code.store(address, code.shuffle(values, None, [lane]))
            address = code.offset(address, code.shuffle(steps, None, [lane]).to(DType.INT64), dtype)
    return code.math("ctpop", bits)


def _permuted(values: Value, bits: Value) -> Value:
    """AVX2's eight words, the chosen ones first. Their numbers are picked out of a row of bytes."""
    code, words = values.code, values.code.bitcast(values, DType.INT32)
    field = (1 << 64 // values.lanes) - 1
    ones = code.intrinsic("llvm.x86.bmi.pdep.64", INT64, bits, code.constant((2**64 - 1) // field))
    numbers = code.constant(0x0706050403020100)
    picks = code.intrinsic("llvm.x86.bmi.pext.64", INT64, numbers, ones * field)
    order = code.bitcast(picks, DType.UINT8).to(DType.INT32)
    return code.intrinsic("llvm.x86.avx2.permd", words.type, words, order)
