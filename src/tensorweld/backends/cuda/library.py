# mypy: ignore-errors
"""The Triton functions that generated kernels call."""

import triton.language as tl
from triton.language.extra import cuda, libdevice
from triton.runtime import JITFunction

__all__ = [
    "await_previous_kernel",
    "byte_dot",
    "dot",
    "fold_add",
    "fold_maximum",
    "fold_minimum",
    "fold_mul",
    "from_bfloat16",
    "integer_power",
    "largest",
    "libdevice",
    "quick_exp2",
    "quick_reciprocal",
    "scan_add",
    "scan_maximum",
    "scan_mul",
    "scan_recurrence",
    "tl",
    "to_bfloat16",
    "wrapping_add",
]


@JITFunction
def await_previous_kernel():
    cuda.gdc_wait()
    cuda.gdc_launch_dependents()


@JITFunction
def _add(x, y):
    return x + y


@JITFunction
def _mul(x, y):
    return x * y


@JITFunction
def _maximum(x, y):
    return tl.maximum(x, y, tl.PropagateNan.ALL)


@JITFunction
def _minimum(x, y):
    return tl.minimum(x, y, tl.PropagateNan.ALL)


@JITFunction
def fold_add(x):
    return tl.reduce(x, 1, _add, keep_dims=True)


@JITFunction
def fold_mul(x):
    return tl.reduce(x, 1, _mul, keep_dims=True)


@JITFunction
def fold_maximum(x):
    return tl.reduce(x, 1, _maximum, keep_dims=True)


@JITFunction
def fold_minimum(x):
    return tl.reduce(x, 1, _minimum, keep_dims=True)


@JITFunction
def largest(x):
    return tl.reduce(x, None, _maximum)


@JITFunction
def scan_add(x):
    return tl.associative_scan(x, 1, _add)


@JITFunction
def scan_maximum(x):
    return tl.associative_scan(x, 1, _maximum)


@JITFunction
def scan_mul(x):
    return tl.associative_scan(x, 1, _mul)


@JITFunction
def _chain(total, scale, term, factor):
    restarts = factor == 0
    return (
        tl.where(restarts, term, total * factor + term),
        tl.where(restarts | (scale == 0), 0, scale * factor),
    )


@JITFunction
def scan_recurrence(terms, factors):
    return tl.associative_scan((terms, factors), 1, _chain)[0]


@JITFunction
def _thirds(x):
    """Bfloat16s for which `x` is `high + (middle + low / 64) / 64`, two at a time.

    Unscaled, the later parts of a number below 1e-33 would underflow. A larger scale would make
    the largest products overflow. The first part is cut short, since rounding would make the
    largest floats infinite. Triton's casts take three times as long.
    """
    return tl.inline_asm_elementwise(
        """{
        .reg .b32 a, b, rounded;
        cvt.rz.bf16x2.f32 $0, $4, $3;
        shl.b32 rounded, $0, 16;
        sub.f32 a, $3, rounded;
        and.b32 rounded, $0, 0xffff0000;
        sub.f32 b, $4, rounded;
        mul.rn.f32 a, a, 0f42800000;
        mul.rn.f32 b, b, 0f42800000;
        cvt.rn.bf16x2.f32 $1, b, a;
        shl.b32 rounded, $1, 16;
        sub.f32 a, a, rounded;
        and.b32 rounded, $1, 0xffff0000;
        sub.f32 b, b, rounded;
        mul.rn.f32 a, a, 0f42800000;
        mul.rn.f32 b, b, 0f42800000;
        cvt.rn.bf16x2.f32 $2, b, a;
        }""",
        "=r,=r,=r,r,r",
        [x],
        (tl.bfloat16, tl.bfloat16, tl.bfloat16),
        is_pure=True,
        pack=2,
    )


@JITFunction
def dot(left, right, total, precision: tl.constexpr):
    if precision == "split":
        left, left_middle, left_low = _thirds(left)
        right, right_middle, right_low = _thirds(right)
        small = tl.dot(left_middle, right_middle)
        small = tl.dot(left, right_low, tl.dot(left_low, right, small))
        small = tl.dot(left, right_middle, tl.dot(left_middle, right, small * (1 / 64)))
        # An infinity makes these NaN. The maximum drops that, and the last product brings it back.
        total += tl.dot(left, right, tl.maximum(small * (1 / 64), -3e38))
    else:
        total = tl.dot(left, right, total, input_precision=precision)
    return total


@JITFunction
def byte_dot(left, right, total):
    return tl.dot(left, right, total, out_dtype=tl.int32)


@JITFunction
def wrapping_add(x, y):
    """Triton would move a plain sum into the product before it, where it saturates."""
    return tl.inline_asm_elementwise("add.s32 $0, $1, $2;", "=r,r,r", [x, y], tl.int32, True, 1)


@JITFunction
def quick_exp2(x):
    """One instruction, good to 2 ulps. A subnormal result becomes 0."""
    return tl.inline_asm_elementwise("ex2.approx.ftz.f32 $0, $1;", "=r,r", [x], x.dtype, True, 1)


@JITFunction
def quick_reciprocal(x):
    """One instruction, good to 1 ulp where neither `x` nor the result is subnormal."""
    return tl.inline_asm_elementwise("rcp.approx.ftz.f32 $0, $1;", "=r,r", [x], x.dtype, True, 1)


@JITFunction
def to_bfloat16(x):
    return x.to(tl.bfloat16)


@JITFunction
def from_bfloat16(x):
    return x.to(tl.float32)


@JITFunction
def integer_power(base, exponent):
    """A negative power truncates to 0, unless the base is 1 or -1."""
    base, exponent = tl.broadcast(base, exponent)
    vanishes = (exponent < 0) & (base != 1) & (base + 1 != 0)
    exponent = tl.where(exponent < 0, exponent & 1, exponent)
    result = base * 0 + 1
    for _ in range(base.dtype.primitive_bitwidth):
        result = tl.where((exponent & 1) != 0, result * base, result)
        base *= base
        exponent >>= 1
    return tl.where(vanishes, result * 0, result)
