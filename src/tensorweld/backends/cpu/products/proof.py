"""AMX must get a small product right before a process first schedules one for it."""

import ctypes
import warnings
from functools import cache

import numpy as np

from tensorweld.backends.cpu.loop_ir import llvm
from tensorweld.backends.cpu.loop_ir.code import Function
from tensorweld.backends.cpu.products import amx, pieces
from tensorweld.backends.cpu.products.instructions import TDPBF16PS, Instruction
from tensorweld.backends.cpu.products.tiles import RUN, choose_tile
from tensorweld.backends.cpu.target import Target
from tensorweld.ir.dtype import Array, DType
from tensorweld.pages import address_of

_ROWS, _TERMS, _COLUMNS = 37, RUN + 44, 64
"""Strips overlap, and the depth ends within a register of a second run."""


@cache
def is_sound(target: Target, instruction: Instruction) -> bool:
    rng = np.random.default_rng(0)
    is_float = instruction is TDPBF16PS
    left = rng.integers(0, 256, (_ROWS, _TERMS))
    right = rng.integers(-128, 128, (_TERMS, _COLUMNS))
    passed = _is_exact(target, instruction, left, right)
    if passed and is_float:
        passed = _rivals_fma(target, *(rng.standard_normal(x.shape, "f") for x in (left, right)))
    if not passed:
        warnings.warn(
            f"This processor's {instruction.name} got a test product wrong, and is not used.",
            RuntimeWarning,
            stacklevel=1,
        )
    return passed


def _call(function: Function, *arguments: Array | int) -> None:
    host = llvm.host_target()
    objects = {x.name: llvm.object_code(x, host) for x in llvm.with_callees([function])}
    library, signature = llvm.Library(objects), [ctypes.c_int64] * len(arguments)
    native = ctypes.CFUNCTYPE(None, *signature)(library.address(function.name))
    native(*(x if isinstance(x, int) else address_of(x) for x in arguments))


def _is_exact(target: Target, instruction: Instruction, left: Array, right: Array) -> bool:
    assert instruction.operands and instruction.sums
    depth = _TERMS // instruction.group
    words = right.reshape(depth, instruction.group, _COLUMNS).swapaxes(1, 2)
    a, b = (x.astype(instruction.operands.numpy, "C") for x in (left, words))
    found = np.zeros((_ROWS, _COLUMNS), instruction.sums.numpy)
    blocks = a, depth, b, _COLUMNS, found, _COLUMNS
    _call(amx.matrix_product(target, instruction, 4), *blocks, _ROWS, _COLUMNS, depth, 0)
    return np.array_equal(found, left @ right)


def _rivals_fma(target: Target, left: Array, right: Array) -> bool:
    tile, pitch = choose_tile(target, DType.FLOAT32, _COLUMNS), pieces.row_words(_TERMS)
    assert isinstance(pitch, int)
    split, scratch = np.empty((_ROWS, pitch), "f"), np.empty(pieces.panel_bytes(tile), np.uint8)
    found, by_fma = np.zeros((2, _ROWS, _COLUMNS), np.float32)
    _call(pieces.split_rows(target), left, _TERMS, split, pitch, _ROWS, _TERMS)
    sides = split, pitch, right, found, _COLUMNS
    _call(pieces.pieces_product(target, tile), *sides, _ROWS, _COLUMNS, _TERMS, scratch)
    exact = np.zeros(found.shape)
    for column, line in zip(left.T.astype(np.float64), right, strict=True):
        exact += (terms := np.outer(column, line))
        by_fma[:] = by_fma + terms
    return bool(np.square(found - exact).sum() <= np.square(by_fma - exact).sum())
