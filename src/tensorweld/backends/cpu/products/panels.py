"""Reading a right side's panels, in whatever format they keep their weights."""

from __future__ import annotations

from functools import cache
from typing import NamedTuple

from tensorweld.backends.cpu.elements import arithmetic
from tensorweld.backends.cpu.loop_ir.code import Function
from tensorweld.backends.cpu.loop_ir.values import Number, Type, Value
from tensorweld.backends.cpu.products.blocks import Pointer, receive
from tensorweld.backends.cpu.products.tiles import Format, Tile
from tensorweld.backends.cpu.target import CACHE_LINE, Target
from tensorweld.ir.dtype import DType

_F32, _WORD = DType.FLOAT32, DType.UINT32
_CODES_AHEAD, _SCALES_AHEAD = 4096, 1024
"""In bytes: what memory delivers to one core while it answers a request."""
_STREAMING_ROWS = 4
"""So few are probably all that there are, and then the product waits for memory."""


def load_line(tile: Tile, line: Value, frozen: bool = False) -> list[Value]:
    """The vectors of a line, widened to the tile's dtype."""
    code, element = line.code, tile.format.element or tile.dtype
    kept = _WORD if tile.is_paired else arithmetic.storage(element)
    starts = range(0, tile.line_bytes, tile.lanes * kept.itemsize)
    loaded = [code.load(code.offset(line, n), Type(kept, tile.lanes), None, frozen) for n in starts]
    if tile.is_paired:
        return [half.bits_as(_F32) for x in loaded for half in (x << 16, x & 0xFFFF0000)]
    return [arithmetic.from_storage(x, element).to(tile.dtype) for x in loaded]


def _prefetch(line: Value, size: int, ahead: int) -> None:
    for start in range(ahead, ahead + size, CACHE_LINE):
        line.code.prefetch(line.code.offset(line, start))


class Right(NamedTuple):
    """A panel, which others follow. Its scales and zero points lie in panels of their own."""

    lines: Pointer
    scales: Pointer
    zeros: Pointer
    depth: Value
    """In steps."""
    origin: Value
    """The step that `lines` points at, and that others count from."""

    def at(self, tile: Tile, panels: Number, k: Number = 0) -> Right:
        """So many panels further, and `k` steps deeper, which make whole lines."""
        code, form, steps = self.lines.code, tile.format, tile.line_steps
        if form.pitch:
            elements = panels * tile.columns + k * form.pitch
            return self._replace(lines=code.offset(self.lines, elements, tile.dtype))
        lines = panels * ((self.depth + (steps - 1)) // steps) + k // steps
        moved = self._replace(lines=code.offset(self.lines, lines * tile.line_bytes))
        if not form.scales:
            return moved
        skipped = panels * tile.columns * ((self.depth * tile.group - 1) // form.block + 1)
        zeros = form.zeros if isinstance(form.zeros, DType) else form.scales
        return moved._replace(
            scales=code.offset(self.scales, skipped, form.scales),
            zeros=code.offset(self.zeros, skipped, zeros),
            origin=self.origin + k,
        )

    def weights(self, tile: Tile, k: Value, extra: int | None) -> list[Value]:
        """What step `k + extra` multiplies by. `k` starts a line, unless `extra` is None."""
        code, form, steps = k.code, tile.format, tile.line_steps
        if form.pitch:
            line = code.offset(self.at(tile, 0, k).lines, (extra or 0) * form.pitch, tile.dtype)
            if tile.rows <= _STREAMING_ROWS:
                _prefetch(line, tile.line_bytes, _CODES_AHEAD)
            return load_line(tile, line)
        if not form.bits:
            line = code.offset(self.lines, k * tile.line_bytes)
            plain = tile._replace(dtype=DType.INT32) if tile.is_scaled else tile
            return load_line(plain, _on(line, extra or 0, tile))
        lines, field = divmod(extra or 0, steps)
        line = _on(code.offset(self.lines, _quotient(k, steps) * tile.line_bytes), lines, tile)
        if extra is not None and field == 0:
            _prefetch(line, tile.line_bytes, _CODES_AHEAD)
        # A scaled tile has no registers to keep words in, and loads them again for each field.
        words = load_line(tile.keeping(_WORD)._replace(dtype=_WORD), line, not tile.is_scaled)
        if form.offset:
            words = [x ^ _repeated(abs(form.offset), form.bits) for x in words]
        if extra is None:
            words = [x >> ((k & steps - 1) * form.bits).to(_WORD) for x in words]
        shift, mask = field * form.bits, (1 << form.bits) - 1
        if tile.is_scaled:
            mask = _repeated(mask, 32 // tile.group)
            return [(x >> shift & mask).bits_as(DType.INT32) for x in words]
        scales, zeros = self.parameters(tile, k + lines * steps, prefetches=extra == 0)
        if zeros:
            pairs = zip(words, zeros, strict=True)
            centred = [(x >> shift & mask).bits_as(DType.INT32).to(_F32) - z for x, z in pairs]
        else:
            # Set into the mantissa of a power of two, most codes need no shift and no conversion.
            assert isinstance(form.zeros, int)
            low, zero = shift % 16, form.zeros + form.offset
            fields = (x >> shift - low & mask << low | 150 - low << 23 for x in words)
            centred = [x.bits_as(_F32) - (2 ** (23 - low) + zero) for x in fields]
        return [x * scale for x, scale in zip(centred, scales, strict=True)]

    def parameters(
        self, tile: Tile, k: Value, prefetches: bool
    ) -> tuple[list[Value], list[Value] | None]:
        """The scales for a step, and the zero points unless all blocks have the same."""
        code, form = k.code, tile.format
        block = _quotient(self.origin + k, form.block // tile.group)

        def line(panel: Value, element: DType) -> list[Value]:
            narrow = tile.keeping(element)
            start = code.offset(panel, block * narrow.line_bytes)
            if prefetches:
                _prefetch(start, narrow.line_bytes, _SCALES_AHEAD)
            return load_line(narrow, start, frozen=True)

        assert form.scales
        scales = line(self.scales, form.scales)
        if not isinstance(form.zeros, DType):
            return scales, None
        zeros = line(self.zeros, form.zeros)
        return scales, [x + form.offset for x in zeros] if form.offset else zeros


def _on(line: Value, lines: int, tile: Tile) -> Value:
    return line.code.offset(line, lines * tile.line_bytes)


def _quotient(k: Value, divisor: int) -> Value:
    return k >> divisor.bit_length() - 1 if divisor.bit_count() == 1 else k // divisor


def _repeated(field: int, bits: int) -> int:
    return sum(field << shift for shift in range(0, 32, bits))


def unpacked(tile: Tile) -> Tile:
    """The tile that reads what `unpack_lines` writes."""
    return tile._replace(format=tile.format._replace(bits=0) if tile.is_scaled else Format())


class Unpacking(NamedTuple):
    right: Right
    steps: Value
    scratch: Pointer


@cache
def unpack_lines(target: Target, tile: Tile) -> Function:
    """Writes what each step of an `Unpacking` multiplies by, and fills the last line's steps."""
    code, (right, steps, scratch) = receive(target, Unpacking)
    with code.loop(0, steps, tile.line_steps) as k:
        start = code.offset(scratch, k * tile.columns, tile.dtype)
        for extra in range(tile.line_steps):
            for n, x in enumerate(right.weights(tile, k, extra)):
                code.store(code.offset(start, extra * tile.columns + n * tile.lanes, x.dtype), x)
    return code.finish("unpack_lines")
