"""A step of the microkernel: the instructions that add the products of two words to a sum."""

from tensorweld.backends.cpu.loop_ir.values import Type, Value
from tensorweld.backends.cpu.products.tiles import Tile
from tensorweld.ir.dtype import DType

_PAIRWISE = {
    (2, 16): ("sse2", "llvm.x86.sse2.pmadd.wd"),
    (2, 32): ("avx2", "llvm.x86.avx2.pmadd.wd"),
    (2, 64): ("avx512bw", "llvm.x86.avx512.pmaddw.d.512"),
    (4, 16): ("ssse3", "llvm.x86.ssse3.pmadd.ub.sw.128"),
    (4, 32): ("avx2", "llvm.x86.avx2.pmadd.ub.sw"),
    (4, 64): ("avx512bw", "llvm.x86.avx512.pmaddubs.w.512"),
}
"""By the terms in a word and the bytes in a vector: adds up neighbouring products."""


def multiply_add(tile: Tile, left: Value, right: Value, total: Value) -> Value:
    code = total.code
    if tile.group == 1:
        return code.multiply_add(left, right, total)
    unsigned, signed = (right, left) if tile.is_scaled else (left, right)
    a = unsigned.bits_as(tile.operands)
    b = signed.bits_as(DType.INT16 if tile.group == 2 else DType.INT8)
    if code.target.has_byte_products:
        name = f"llvm.x86.avx512.vpdp{'wssd' if tile.group == 2 else 'busd'}.{32 * tile.lanes}"
        total = code.intrinsic(name, total.type, total, unsigned, signed)
    elif tile.is_scaled and tile.group == 4 and code.target.has("dotprod"):  # The codes fit int8.
        total = code.intrinsic("llvm.aarch64.neon.sdot.v4i32.v16i8", total.type, total, a, b)
    else:
        total = total + _sums_of_products(a, b, total.type)
    # Left alone, LLVM regroups the unrolled steps, and runs out of registers.
    return code.pinned(total)


def _sums_of_products(a: Value, b: Value, sums: Type) -> Value:
    code, members = a.code, a.lanes // sums.lanes
    assert sums.dtype
    feature, name = _PAIRWISE[4 // a.dtype.itemsize, code.target.vector_bytes]
    if members == 2 and code.target.has(feature):
        return code.intrinsic(name, sums, a, b)
    products = a.to(sums.dtype) * b.to(sums.dtype)
    first, *rest = (
        code.shuffle(products, None, range(n, a.lanes, members)) for n in range(members)
    )
    return sum(rest, first)


def as_floats(sums: Value) -> Value:
    """Integer sums, of which there are two to a word if they have 16 bits."""
    if sums.dtype is DType.INT16:
        ones = sums.code.constant(1, sums.type)
        sums = _sums_of_products(sums, ones, Type(DType.INT32, sums.lanes // 2))
    return sums.to(DType.FLOAT32)
