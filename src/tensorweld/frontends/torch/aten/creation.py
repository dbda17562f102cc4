"""Operators that make tensors from numbers, random ones included."""

from typing import Any

from tensorweld.frontends.torch.aten.registry import Call, lowers, refuse_unless, to_dtype
from tensorweld.ir.dtype import DType
from tensorweld.ir.node import Operand, Tensor
from tensorweld.ir.size import Shape
from tensorweld.ops import maps, random, views
from tensorweld.ops.maps import widen


@lowers("scalar_tensor")
def _filled(call: Call, value: Operand, **_: Any) -> Tensor:
    return views.broadcast_to(to_dtype(value, call.dtype), call.shape)


lowers("full full_like")(lambda call, _, value, **__: _filled(call, value))
lowers("new_full")(lambda call, _, shape, value, **__: _filled(call, value))
lowers("ones ones_like new_ones")(lambda call, *_, **__: _filled(call, 1))
lowers("zero zeros zeros_like new_zeros")(lambda call, *_, **__: _filled(call, 0))
lowers("empty empty_like empty_strided empty_permuted new_empty new_empty_strided")(
    lambda call, *_, **__: _filled(call, 0)
)


@lowers("arange.start arange.start_step")
def _arange(call: Call, start: Operand, stop: Operand, step: Operand = 1, **_: Any) -> Tensor:
    dtype = DType.FLOAT64 if call.dtype.is_float else DType.INT64
    counts = maps.cast(views.iota(call.shape[0]), dtype)
    steps = counts if step == 1 else counts * to_dtype(step, dtype)
    return steps if start == 0 else steps + to_dtype(start, dtype)


lowers("arange.default")(lambda call, stop, **_: _arange(call, 0, stop))
lowers("prims::iota")(lambda call, count, *, start, step, **_: _arange(call, start, count, step))


def _randomness(call: Call) -> tuple[Tensor, int]:
    refuse_unless(call.node.kwargs.get("generator") is None, "a generator of its own")
    return call.randomness()


@lowers("rand rand_like")
def _rand(call: Call, *_: Any, **__: Any) -> Tensor:
    return random.uniform(call.shape, call.dtype, *_randomness(call))


@lowers("randn randn_like")
def _randn(call: Call, *_: Any, **__: Any) -> Tensor:
    return random.normal(call.shape, call.dtype, *_randomness(call))


@lowers("uniform")
def _uniform(call: Call, x: Tensor, low: float = 0, high: float = 1, **_: Any) -> Tensor:
    return widen(_rand(call)) * (high - low) + low


@lowers("normal_functional")
def _normal(call: Call, x: Tensor, mean: float = 0, deviation: float = 1, **_: Any) -> Tensor:
    return widen(_randn(call)) * deviation + mean


@lowers("bernoulli.p bernoulli.Tensor")
def _bernoulli(call: Call, x: Tensor, chance: Operand = 0.5, **_: Any) -> Tensor:
    if isinstance(chance, Tensor):
        chance = call.require(chance, (chance >= 0) & (chance <= 1), "Expected 0 <= p <= 1")
    return random.bernoulli(call.shape, chance, *_randomness(call))


lowers("bernoulli.default")(lambda call, x, **_: _bernoulli(call, x, x))


@lowers("randint.low")
def _randint(call: Call, low: int, high: int, shape: Shape, **_: Any) -> Tensor:
    # A float64 has too few digits to choose fairly among more.
    refuse_unless(call.sizes.hint(high - low) <= 2**32, "so wide a range")
    fractions = random.uniform(call.shape, DType.FLOAT64, *_randomness(call))
    return maps.cast(fractions * (high - low), DType.INT64) + low


lowers("randint.default")(lambda call, high, shape, **_: _randint(call, 0, high, shape))


@lowers("native_dropout")
def _dropout(call: Call, x: Tensor, chance: float, training: bool | None) -> tuple[Tensor, Tensor]:
    if training is False:
        return x, views.full(x.shape, True, DType.BOOL)
    kept = random.bernoulli(x.shape, 1 - chance, *_randomness(call))
    scale = 0 if chance == 1 else 1 / (1 - chance)
    return widen(x) * maps.cast(kept, x.dtype.widened) * scale, kept
