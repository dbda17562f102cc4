"""What a variable may hold when its value depends on the way that a branch or a loop went."""

from typing import Any, NamedTuple

import numpy as np

from tensorweld.frontends.numpy.tracing.operands import (
    PLAIN_ARRAYS,
    TRACEABLE,
    dtype_of,
    layout_of,
    tensor_of,
)
from tensorweld.frontends.numpy.tracing.scalars import Number
from tensorweld.frontends.numpy.tracing.tracer import Layout, Tracer, is_python_number
from tensorweld.ir.dtype import DType
from tensorweld.ir.node import Tensor, TensorType
from tensorweld.ir.size import Shape
from tensorweld.ops import maps, views


class Kind(NamedTuple):
    dtype: DType
    shape: Shape = ()
    is_scalar: bool = True
    weak: bool = False
    layout: Layout = Layout.DENSE

    def holding(self, tensor: Tensor) -> Any:
        x = Tracer(tensor, self.layout, is_scalar=self.is_scalar)
        x.weak = self.weak
        return x

    def tensor(self, value: Any) -> Tensor:
        return maps.cast(value if isinstance(value, Tensor) else tensor_of(value), self.dtype)

    def parameter(self) -> Tensor:
        return Tensor(TensorType(self.dtype, self.shape))

    def zeros(self) -> Tensor:
        return views.full(self.shape, 0, self.dtype)


def kind_of(value: Any) -> Kind | None:
    """None for what a graph cannot hold."""
    form = type(value)
    if form is int and abs(value) >= 2**63:
        return None
    is_known = form in (Tracer, Number, bool, int, float, complex, *PLAIN_ARRAYS)
    if not (is_known or issubclass(form, np.generic)) or dtype_of(value).name not in TRACEABLE:
        return None
    shape = value.tensor.shape if form is Tracer else () if form is Number else np.shape(value)
    is_scalar = not isinstance(value, np.ndarray)
    layout = Layout.DENSE if len(shape) < 2 else layout_of(value)
    return Kind(DType.of(dtype_of(value)), shape, is_scalar, is_python_number(value), layout)


def common_kind(a: Kind | None, b: Kind | None) -> Kind | None:
    """One that stands for both, unless later arithmetic could tell by more than its rounding."""
    if a is None or b is None or a.shape != b.shape or a.is_scalar != b.is_scalar:
        return None
    if not a.is_scalar or a == b:
        return a._replace(layout=max(a.layout, b.layout)) if a.dtype is b.dtype else None
    samples = [x.dtype.numpy.type().item() if x.weak else x.dtype.numpy for x in (a, b)]
    dtype = DType.of(np.result_type(*samples))
    if dtype.is_integer and a.dtype is not b.dtype:
        wraps_early = dtype.bits < 32 or not dtype.is_signed
        if wraps_early or not (a.weak or b.weak or {a.dtype, b.dtype} <= _INDICES):
            return None
    return Kind(dtype, weak=a.weak and b.weak)


_INDICES = {DType.INT32, DType.INT64}
