"""Operators on complex tensors. One that is not listed here is left to torch.

A tensor in a graph holds its values, so torch's lazy conjugate is an ordinary one.
"""

from collections.abc import Callable, Sequence
from typing import Any

from tensorweld.frontends.torch.aten import creation, indexing, products, views  # noqa: F401
from tensorweld.frontends.torch.aten.pointwise import pointwise
from tensorweld.frontends.torch.aten.reductions import variance
from tensorweld.frontends.torch.aten.registry import COMPLEX_RULES, RULES, Call, lowers
from tensorweld.ir.node import Tensor
from tensorweld.ops import complex_math, maps
from tensorweld.ops.complex_math import conj
from tensorweld.ops.matmul import matmul

_AS_ON_REALS = """
    add sub rsub mul div.Tensor div.Scalar true_divide neg addcmul addcdiv sqrt exp expm1 log log1p
    sin cos tanh eq ne logical_and logical_or logical_xor logical_not where.self
    masked_fill clone _to_copy lift_fresh_copy prims::convert_element_type copy fill
    sum mean prod cumsum cumprod any all mm.default bmm.default mv dot addmm.default
    baddbmm.default addmv
    view.default _unsafe_view _reshape_alias squeeze unsqueeze alias detach lift_fresh expand
    permute t transpose.int slice.Tensor select.int split.Tensor split_with_sizes unsafe_split
    unsafe_split_with_sizes unbind.int slice_scatter select_scatter slice_backward select_backward
    cat stack flip repeat constant_pad_nd unfold diagonal diagonal_scatter as_strided tril triu
    index_select gather scatter.src scatter.value scatter_add index.Tensor _unsafe_index index_put
    _unsafe_index_put masked_scatter
    scalar_tensor full full_like new_full ones ones_like new_ones zero zeros zeros_like new_zeros
    empty empty_like empty_strided empty_permuted new_empty new_empty_strided
"""
for _name in _AS_ON_REALS.split():
    COMPLEX_RULES[_name] = RULES.get(_name) or RULES[_name.partition(".")[0]]


def _on_complex(names: str, function: Callable[..., Any]) -> None:
    """For operands that need no promotion."""
    lowers(names, COMPLEX_RULES)(lambda call, *args: function(*args))


for _name in ("sinh", "cosh", "tan", "exp2", "log2", "log10", "isnan", "isinf", "angle"):
    _on_complex(_name, getattr(complex_math, _name))
_on_complex("abs", maps.abs)
_on_complex("reciprocal", lambda z: 1 / z)
_on_complex("rsqrt", lambda z: 1 / maps.sqrt(z))
_on_complex("sgn", complex_math.direction)
_on_complex("sigmoid", lambda z: 1 / (1 + maps.exp(-z)))
_on_complex("view_as_real", complex_math.to_pairs)
_on_complex("view_as_complex", complex_math.from_pairs)
_on_complex("vdot", lambda a, b: matmul(conj(a), b))


def _promoting(names: str, function: Callable[..., Tensor], to_parts: bool = False) -> None:
    def dtype_of(call: Call) -> Any:
        return call.dtype.real if to_parts else call.dtype

    pointwise(names, dtype_of, table=COMPLEX_RULES)(function)


def _power(z: Tensor, exponent: Tensor) -> Tensor:
    if complex_math.is_number(exponent, 0):
        return exponent + 1
    return z if complex_math.is_number(exponent, 1) else complex_math.power(z, exponent)


_promoting("_conj _conj_physical conj_physical", conj)
_promoting("pow", _power)
_promoting("tanh_backward", lambda grad, y: grad * conj(1 - y * y))
_promoting("sigmoid_backward", lambda grad, y: grad * conj((1 - y) * y))
_promoting("complex", maps.complex, to_parts=True)
_promoting("polar", lambda r, t: maps.complex(r * maps.cos(t), r * maps.sin(t)), to_parts=True)


@lowers("var.correction", COMPLEX_RULES)
def _variance(call: Call, z: Tensor, dims: Sequence[int] | None = None, **options: Any) -> Tensor:
    real, imaginary = (variance(call, part(z), dims, **options) for part in (maps.real, maps.imag))
    return real + imaginary


lowers("std.correction", COMPLEX_RULES)(lambda *args, **more: maps.sqrt(_variance(*args, **more)))
