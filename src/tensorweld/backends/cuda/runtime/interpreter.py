"""Runs kernels in Triton's interpreter, for a machine without a GPU.

The interpreter has no libdevice, does not round to bfloat16 or multiply it, and folds an element at
a time. So NumPy stands in for those functions of the library. The kernels' own text is the same.
"""

from __future__ import annotations

import threading
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cache, partial
from types import FunctionType, SimpleNamespace
from typing import Any

import numpy as np
import triton.language as tl
from triton.runtime.interpreter import InterpretedFunction, TensorHandle, interpreter_builder

from tensorweld.backends.cuda import library
from tensorweld.backends.cuda.arithmetic import INT32, LIBDEVICE
from tensorweld.backends.cuda.compiler import define
from tensorweld.backends.cuda.launch import Function
from tensorweld.ir.dtype import Array, DType
from tensorweld.ir.node import PRIMITIVES

_UFUNCS = {"add": np.add, "mul": np.multiply, "maximum": np.maximum, "minimum": np.minimum}

# The interpreter patches Triton's modules while it runs.
_lock = threading.Lock()


def _splat(type: Any, scalar: Any) -> Any:
    """The interpreter's own gives the result of a comparison its operands' dtype."""
    shape = [int(size) for size in type.shape]
    return TensorHandle(np.full(shape, scalar.data.flat[0], scalar.data.dtype), type.scalar)


interpreter_builder.create_splat = _splat
# Its checks for overflow take most of its time, and never report anything.
interpreter_builder.options = replace(interpreter_builder.options, sanitize_overflow=False)


def _array(x: Any) -> Array:
    data: Array = x.handle.data
    return data.view(DType.BFLOAT16.numpy).astype(np.float32) if x.dtype.is_bf16() else data


def _tensor(array: Array, dtype: Any) -> Any:
    type = tl.block_type(dtype, list(array.shape)) if array.ndim == 2 else dtype
    return tl.tensor(TensorHandle(array, dtype), type)


def _lifted(function: Callable[..., Array]) -> Callable[..., Any]:
    def on_tensors(first: Any, *rest: Any) -> Any:
        result = function(*map(_array, (first, *rest)))
        return _tensor(result.astype(first.handle.data.dtype), first.dtype)

    return on_tensors


def _thirds(x: Array) -> list[Array]:
    """What the library's PTX computes."""
    parts = [np.where(np.isnan(x), x, (x.view(np.uint32) & 0xFFFF0000).view(np.float32))]
    for _ in range(2):
        x = (x - parts[-1]) * 64
        parts.append(x.astype(DType.BFLOAT16.numpy).astype(np.float32))
    return parts


_ON_ARRAYS = SimpleNamespace(dot=lambda x, y, total=0: x @ y + total, maximum=np.fmax)
_split_dot = FunctionType(library.dot.fn.__code__, {"tl": _ON_ARRAYS, "_thirds": _thirds})


def _dot(left: Any, right: Any, total: Any, precision: str) -> Any:
    if precision == "split":
        product = _split_dot(_array(left), _array(right), _array(total).copy(), precision)
        return _tensor(product, tl.float32)
    left, right = (_tensor(_array(x).astype(np.float32), tl.float32) for x in (left, right))
    return tl.dot(left, right, total, input_precision="tf32" if precision == "tf32" else "ieee")


def _byte_dot(left: Any, right: Any, total: Any) -> Any:
    """It saturates, as the tensor cores do."""
    sums = np.matmul(_array(left), _array(right), dtype=np.float64) + _array(total)
    return _tensor(sums.clip(INT32.lowest, INT32.highest).astype(np.int32), tl.int32)


@cache
def _library() -> dict[str, Any]:
    meanings = {name: PRIMITIVES["round" if name == "rint" else name] for name in LIBDEVICE}
    names = {
        "tl": tl,
        "libdevice": SimpleNamespace(**{k: _lifted(op.reference) for k, op in meanings.items()}),
        "integer_power": _lifted(PRIMITIVES["pow"].reference),
        "await_previous_kernel": lambda: None,
        "dot": _dot,
        "byte_dot": _byte_dot,
        "wrapping_add": _lifted(np.add),
        "largest": _lifted(lambda x: x.max().reshape(1)),
        "quick_exp2": _lifted(np.exp2),
        "quick_reciprocal": _lifted(np.reciprocal),
        "from_bfloat16": lambda x: _tensor(_array(x), tl.float32),
        "to_bfloat16": lambda x: _tensor(
            _array(x).astype(DType.BFLOAT16.numpy).view(np.uint16), tl.bfloat16
        ),
        # Triton's own conversion of a bound fails from NumPy 2.4 on.
        "range": lambda count: (
            _tensor(np.array([n], count.handle.data.dtype), count.dtype)
            for n in range(_array(count).item())
        ),
    }
    for name, ufunc in _UFUNCS.items():
        names[f"fold_{name}"] = _lifted(partial(ufunc.reduce, axis=1, keepdims=True))
        names[f"scan_{name}"] = _lifted(partial(ufunc.accumulate, axis=1))
    names["scan_recurrence"] = _lifted(partial(PRIMITIVES["recurrence"].reference, axis=1))
    return names


@cache
def _interpreted(source: str) -> Any:
    return InterpretedFunction(define(source, _library()))


def interpret(function: Function, words: Sequence[int], programs: int) -> None:
    """`words` are the operands: addresses in this process, and sizes."""
    operands = []
    for (_, spelled), word in zip(function.signature, words, strict=True):
        kept = np.int32 if spelled == "i32" else np.int64 if spelled == "i64" else np.uint64
        operands.append(_tensor(np.array([word], kept), tl.str_to_ty(spelled, None)))
    with _lock, np.errstate(all="ignore"):
        _interpreted(function.source)[(programs,)](*operands)
