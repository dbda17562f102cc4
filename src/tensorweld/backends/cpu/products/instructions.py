"""The table of product instructions, each also as plain vectors with the same meaning.

Terms lie side by side in words of 32 bits. An instruction multiplies a row's word by a column's,
term by term, and adds the products to their sum. So all of them read the same panels.
"""

from __future__ import annotations

from dataclasses import replace
from typing import NamedTuple

from tensorweld.backends.cpu.loop_ir.values import Type, Value
from tensorweld.backends.cpu.target import Target
from tensorweld.ir.dtype import DType

_U8, _I8, _I16, _I32 = DType.UINT8, DType.INT8, DType.INT16, DType.INT32
_BF16, _F32 = DType.BFLOAT16, DType.FLOAT32


class Instruction(NamedTuple):
    name: str
    operands: DType | None
    """Bytes multiply by signed bytes, and the others by their own type."""
    sums: DType | None
    forms: tuple[tuple[int, str, str], ...] = ()
    """For each size of vector that it has: the bytes, the feature it needs, and the intrinsic."""
    side: int = 1
    """A matrix instruction takes so many rows, words and columns at once."""
    by_lanes: Instruction | None = None
    """What takes the rows and words that a matrix instruction leaves over."""

    @property
    def group(self) -> int:
        """The terms in a word."""
        return 4 // self.operands.itemsize if self.operands else 1

    @property
    def is_amx(self) -> bool:
        return self.side > 2

    def intrinsic(self, target: Target) -> str | None:
        width = target.vector_bytes
        fitting = (x for size, feature, x in self.forms if size == width and target.has(feature))
        return next(fitting, None) if self.name not in target.imitates else None

    def is_on(self, target: Target) -> bool:
        return self.name in target.imitates or self.intrinsic(target) is not None


def _arm(name: str, operands: DType, sums: DType, feature: str, types: str) -> Instruction:
    return Instruction(name, operands, sums, ((16, feature, f"llvm.aarch64.neon.{name}{types}"),))


def _vnni(name: str, operands: DType) -> Instruction:
    features = {32: "avxvnni", 64: "avx512vnni"}
    forms = tuple((n, x, f"llvm.x86.avx512.{name}.{8 * n}") for n, x in features.items())
    return Instruction(name, operands, _I32, forms)


def _amx(name: str, feature: str, by_lanes: Instruction) -> Instruction:
    forms = ((64, feature, f"llvm.x86.{name}"),)
    return Instruction(name, by_lanes.operands, by_lanes.sums, forms, 16, by_lanes)


FMA = Instruction("fma", None, None)
PMADDWD = Instruction(
    "pmaddwd",
    _I16,
    _I32,
    (
        (16, "sse2", "llvm.x86.sse2.pmadd.wd"),
        (32, "avx2", "llvm.x86.avx2.pmadd.wd"),
        (64, "avx512bw", "llvm.x86.avx512.pmaddw.d.512"),
    ),
)
PMADDUBSW = Instruction(
    "pmaddubsw",
    _U8,
    _I16,
    (
        (16, "ssse3", "llvm.x86.ssse3.pmadd.ub.sw.128"),
        (32, "avx2", "llvm.x86.avx2.pmadd.ub.sw"),
        (64, "avx512bw", "llvm.x86.avx512.pmaddubs.w.512"),
    ),
)
VPDPWSSD, VPDPBUSD = _vnni("vpdpwssd", _I16), _vnni("vpdpbusd", _U8)
VDPBF16PS = Instruction(
    "vdpbf16ps", _BF16, _F32, ((64, "avx512bf16", "llvm.x86.avx512bf16.dpbf16ps.512"),)
)
SDOT = _arm("sdot", _I8, _I32, "dotprod", ".v4i32.v16i8")
USDOT = _arm("usdot", _U8, _I32, "i8mm", ".v4i32.v16i8")
BFDOT = _arm("bfdot", _BF16, _F32, "bf16", ".v4f32.v8bf16")
USMMLA = _arm("usmmla", _U8, _I32, "i8mm", ".v4i32.v16i8")._replace(side=2, by_lanes=USDOT)
SMMLA = _arm("smmla", _I8, _I32, "i8mm", ".v4i32.v16i8")._replace(side=2, by_lanes=SDOT)
BFMMLA = _arm("bfmmla", _BF16, _F32, "bf16", "")._replace(side=2, by_lanes=BFDOT)
TDPBUSD, TDPBF16PS = _amx("tdpbusd", "amx-int8", VPDPBUSD), _amx("tdpbf16ps", "amx-bf16", VDPBF16PS)

TABLE = (
    *(TDPBUSD, TDPBF16PS, USMMLA, SMMLA, BFMMLA),
    *(VPDPBUSD, VPDPWSSD, VDPBF16PS, USDOT, SDOT, BFDOT, PMADDUBSW, PMADDWD),
)
"""The quickest come first."""
ADDING_APART = PMADDUBSW, PMADDWD
"""These give only the sums of neighbouring products, and any processor can do the same."""


def quickest(target: Target, operands: DType) -> Instruction | None:
    """One that sums in 32 bits."""
    for x in TABLE:
        if x.operands is operands and x.sums is not _I16 and x.is_on(target):
            return x
    return PMADDWD if operands is _I16 else None


def without_units(target: Target, operands: DType) -> Target:
    units = [x for x in TABLE if x.operands is operands]
    imitated = tuple(name for name in target.imitates if all(name != x.name for x in units))
    lacking = target.without(*(feature for x in units for _, feature, _ in x.forms))
    return replace(lacking, imitates=imitated)


def for_codes(target: Target, bits: int) -> Instruction:
    """For int8 by codes. Two products of whole bytes could saturate an int16."""
    if signed := quickest(target, _I8):
        return signed
    x = quickest(target, _U8)
    if not x and bits < 8:
        return PMADDUBSW
    x = x or quickest(target, _I16) or PMADDWD
    return x.by_lanes or x


def multiply_add(x: Instruction, left: Value, right: Value, total: Value) -> Value:
    """A 2x2 instruction has two words for each row of `left` and each column of `right`."""
    code = total.code
    if not x.operands:
        return code.multiply_add(left, right, total)
    a, b = left.bits_as(x.operands), right.bits_as(_I8 if x.group == 4 else x.operands)
    if not (name := x.intrinsic(code.target)):
        total = plainly(x, left, right, total)
        if code.target.is_x86:  # An imitation may be wider than any register.
            return total
    elif x in ADDING_APART:
        total += code.intrinsic(name, total.type, a, b)
    else:
        operands = (left, right) if x in (VPDPBUSD, VPDPWSSD) else (a, b)
        total = code.intrinsic(name, total.type, total, *operands)
    # Left alone, LLVM regroups the unrolled steps, and runs out of registers.
    return code.pinned(total)


def plainly(x: Instruction, left: Value, right: Value, total: Value) -> Value:
    code = total.code
    assert x.operands and x.sums
    if x.side == 2:
        for word in (0, 1):
            rows, columns = ([word + 2 * n for n in ns] for ns in ((0, 0, 1, 1), (0, 1, 0, 1)))
            a, b = code.shuffle(left, None, rows), code.shuffle(right, None, columns)
            total = plainly(x._replace(side=1), a, b, total)
        return total
    if x.operands is _BF16:
        for a, b in zip(halves(left)[::-1], halves(right)[::-1], strict=True):
            total = flushed(code.multiply_add(flushed(a), flushed(b), total))
        return total
    a, b = left.bits_as(x.operands), right.bits_as(_I8 if x.group == 4 else x.operands)
    products, members = a.to(x.sums) * b.to(x.sums), a.lanes // total.lanes
    parts = (code.shuffle(products, None, range(n, a.lanes, members)) for n in range(members))
    return sum(parts, total)


def halves(words: Value) -> list[Value]:
    """Each word's first bfloat16 and its second, as float32."""
    bits = words.bits_as(DType.UINT32)
    return [(bits << 16).bits_as(_F32), (bits & 0xFFFF0000).bits_as(_F32)]


def flushed(x: Value) -> Value:
    """To every bfloat16 unit, a denormal is zero."""
    return x.code.select(x.code.math("fabs", x) < 2.0**-126, 0, x)


def as_floats(sums: Value) -> Value:
    """Integer sums, of which there are two to a word if they have 16 bits."""
    if sums.dtype is _I16:
        code, wide = sums.code, Type(_I32, sums.lanes // 2)
        ones = code.constant(1, sums.type)
        if name := PMADDWD.intrinsic(code.target):
            return code.intrinsic(name, wide, sums, ones).to(_F32)
        sums = plainly(PMADDWD, sums, ones, code.constant(0, wide))
    return sums.to(_F32)
