"""Random numbers as a pure function of a seed and a position, so that they fuse like any map.

The generator is Threefry-2x32 (Salmon, Moraes, Dror and Shaw, SC11). It needs only 32-bit adds,
shifts and xors, which every vector unit has, and gives the same numbers at any thread count.
"""

import math
from collections.abc import Iterable

import numpy as np

from tensorweld.ir.dtype import DType
from tensorweld.ir.node import Kind, Op, Operand, Tensor, TensorType, primitive
from tensorweld.ir.size import Size
from tensorweld.ops import maps, views
from tensorweld.ops.maps import cast

# The fewest rounds at which the paper's statistical tests all pass.
_ROUNDS = 13
_ROTATIONS = (13, 15, 26, 6, 17, 29, 16, 24)
_KEY_PARITY = 0x1BD11BDA
# Odd, so that different streams of one seed never share a key.
_STREAM_STEP = 0x9E3779B97F4A7C15

Words = tuple[Tensor, Tensor]

_seeds: "np.random.Generator | None" = None

fresh_seed = primitive(
    Op(
        "fresh_seed",
        Kind.HOST,
        lambda: TensorType(DType.INT64, ()),
        lambda: np.random.default_rng(_seeds).integers(1 << 63),
    )
)
"""A seed that is drawn at each call, from the system's entropy until `seed_the_seeds`."""


def seed_the_seeds(seed: int | None) -> None:
    global _seeds
    _seeds = None if seed is None else np.random.default_rng(seed % (1 << 64))


def threefry(key: Words, counter: Words, rounds: int = _ROUNDS) -> Words:
    """Encrypt a counter. Every word is uint32."""
    keys = (*key, key[0] ^ key[1] ^ _KEY_PARITY)
    left, right = counter[0] + keys[0], counter[1] + keys[1]
    for step in range(1, rounds + 1):
        turn = _ROTATIONS[(step - 1) % 8]
        left = left + right
        right = ((right << turn) | (right >> 32 - turn)) ^ left
        if step % 4 == 0:
            injection = step // 4
            left = left + keys[injection % 3]
            right = right + (keys[(injection + 1) % 3] + injection)
    return left, right


def _words(x: Tensor) -> Words:
    return cast(x, DType.UINT32), cast(x >> 32, DType.UINT32)


def _bits(shape: Iterable[Size], seed: Tensor, stream: int) -> Words:
    key = cast(views.reshape(seed, ()), DType.UINT64) + stream * _STREAM_STEP % (1 << 64)
    return threefry(_words(key), _words(views.numbered(tuple(shape))))


def _fraction(word: Tensor, digits: int, dtype: DType) -> Tensor:
    """The top `digits` bits as a float in [0, 1). Signed integers convert in one instruction."""
    return cast(cast(word >> 32 - digits, DType.INT32), dtype) * 2.0**-digits


def uniform(shape: Iterable[Size], dtype: DType, seed: Tensor, stream: int = 0) -> Tensor:
    """Floats in [0, 1). `seed` holds one integer; each `stream` of it is independent."""
    high, low = _bits(shape, seed, stream)
    if dtype is DType.FLOAT64:
        return _fraction(high, 27, dtype) + _fraction(low, 26, dtype) * 2.0**-27
    # No more digits than the type holds, or rounding could reach 1.
    digits = {DType.FLOAT32: 24, DType.FLOAT16: 11, DType.BFLOAT16: 8}[dtype]
    return cast(_fraction(high, digits, DType.FLOAT32), dtype)


def normal(shape: Iterable[Size], dtype: DType, seed: Tensor, stream: int = 0) -> Tensor:
    """Standard normal floats, by the Box-Muller transform."""
    digits = 31 if dtype is DType.FLOAT64 else 24
    u, v = (_fraction(word, digits, dtype.widened) for word in _bits(shape, seed, stream))
    return cast(maps.sqrt(maps.log(1 - u) * -2) * maps.cos(v * (2 * math.pi)), dtype)


def bernoulli(shape: Iterable[Size], chance: Operand, seed: Tensor, stream: int = 0) -> Tensor:
    """Bools, each true with the given chance, which may be a tensor of any float dtype."""
    if not isinstance(chance, Tensor):
        return uniform(shape, DType.FLOAT32, seed, stream) < chance
    wide = chance.dtype.widened
    return uniform(shape, wide, seed, stream) < cast(chance, wide)
