"""The gamma function's logarithm and the error function's inverse, with their relatives.

All work in float64, whatever they are given.
"""

import math
from collections.abc import Callable
from functools import wraps

from tensorweld.ir.dtype import DType
from tensorweld.ir.node import Tensor
from tensorweld.ops import maps
from tensorweld.ops.maps import cast, where
from tensorweld.ops.math import ERFC_TAILS, erfc, isinf, isnan, polynomial, scaled_erfc_tail

_EULER = 0.5772156649015329
_BERNOULLI = (1 / 6, -1 / 30, 1 / 42, -1 / 30, 5 / 66, -691 / 2730, 7 / 6, -3617 / 510)
_ASYMPTOTIC = 10
"""From here on, the series in Bernoulli's numbers are as accurate as float64."""
_HALF_ROOT_PI, _ROOT_HALF = math.sqrt(math.pi) / 2, math.sqrt(0.5)


def _in_float64(function: Callable[..., Tensor]) -> Callable[..., Tensor]:
    @wraps(function)
    def wide(*operands: Tensor) -> Tensor:
        return cast(function(*(cast(x, DType.FLOAT64) for x in operands)), operands[0].dtype)

    return wide


def _zeta_less_one(k: int, n: int = 20) -> float:
    """By Euler and Maclaurin's formula, from the nth term on."""
    corrections = (
        b / math.factorial(2 * j) * math.perm(k + 2 * j - 2, 2 * j - 1) / n ** (k + 2 * j - 1)
        for j, b in enumerate(_BERNOULLI, 1)
    )
    head = (m**-k for m in range(2, n))
    return math.fsum([*head, n ** (1 - k) / (k - 1), n**-k / 2, *corrections])


def _log_gamma_of_positive(x: Tensor) -> Tensor:
    """A series about 2 and the recurrence keep the zeros at 1 and 2 sharp."""
    about_two = [(-1) ** k * _zeta_less_one(k) / k for k in range(27, 1, -1)]
    whole = maps.round(x)
    part = x - whole
    excess = where(whole < 2, part, 0)  # The recurrence's product, less 1.
    for k in range(2, _ASYMPTOTIC):
        excess = where(whole > k, (excess + 1) * (part + k) - 1, excess)
    logarithm, steps = maps.log(x), maps.log1p(excess)
    near = polynomial(part, [*about_two, 1 - _EULER]) * part + where(whole < 2, -steps, steps)
    series = [b / (2 * j * (2 * j - 1)) for j, b in enumerate(_BERNOULLI, 1)][::-1]
    far = (x - 0.5) * (logarithm - 1) + (math.log(math.tau) - 1) / 2
    far = far + polynomial(1 / (x * x), series) / x
    return where(x < _ASYMPTOTIC, where(whole < 1, near - logarithm, near), far)


def _half_turns(x: Tensor) -> Tensor:
    return (x - maps.round(x)) * math.pi


@_in_float64
def log_gamma(x: Tensor) -> Tensor:
    size = maps.abs(x)
    own = _log_gamma_of_positive(size)
    reflected = maps.log(math.pi / maps.abs(maps.sin(_half_turns(x)))) - maps.log(size) - own
    return where(isinf(x), math.inf, where(x < -1e-30, reflected, own))


@_in_float64
def digamma(x: Tensor) -> Tensor:
    size = where(x < 0, 1 - x, x)
    moved = size + _ASYMPTOTIC
    series = [b / (2 * j) for j, b in enumerate(_BERNOULLI, 1)][::-1]
    inverse_square = 1 / (moved * moved)
    total = maps.log(moved) - 0.5 / moved - polynomial(inverse_square, series) * inverse_square
    for k in reversed(range(_ASYMPTOTIC)):
        total = total - 1 / (size + k if k else size)
    angle = _half_turns(x)
    reflected = total - math.pi * maps.cos(angle) / maps.sin(angle)
    return where(x < 0, where(maps.equal(angle, 0), math.nan, reflected), total)


def _scaled_erfc_of_positive(x: Tensor) -> Tensor:
    series = [(-1) ** n * math.prod(range(1, 2 * n, 2)) for n in reversed(range(8))]
    far = polynomial(0.5 / (x * x), series) / x / math.sqrt(math.pi)
    near = maps.exp(x * x) * (1 - maps.erf(x))
    return where(x < 0.5, near, where(x > ERFC_TAILS[x.dtype][0], far, scaled_erfc_tail(x)))


@_in_float64
def erfcx(x: Tensor) -> Tensor:
    """exp(x²) erfc(x)."""
    own = _scaled_erfc_of_positive(where(x < 0, -x, x))
    return where(x < 0, 2 * maps.exp(x * x) - own, own)


@_in_float64
def log_ndtr(x: Tensor) -> Tensor:
    """The logarithm of the normal distribution function."""
    below = maps.log(_scaled_erfc_of_positive(x * -_ROOT_HALF) / 2) - x * x / 2
    return where(x < -1, below, maps.log1p(erfc(x * _ROOT_HALF) / -2))


def _root_of_erf(y: Tensor, rest: Tensor) -> Tensor:
    """Where erf is `y`, which is not negative. `rest` is 1 - y, without that rounding.

    Two of Halley's steps follow the guess of Abramowitz and Stegun's 26.2.23.
    """
    log_rest = maps.log(rest)
    t = maps.sqrt(2 * (math.log(2) - log_rest))
    ratio = polynomial(t, (0.010328, 0.802853, 2.515517))
    ratio = ratio / polynomial(t, (0.001308, 0.189269, 1.432788, 1))
    x = where(y < 0.05, y * _HALF_ROOT_PI, (t - ratio) * _ROOT_HALF)
    for _ in range(2):
        growth = maps.exp(x * x + where(y < 0.55, 0, log_rest))
        gap = where(y < 0.55, (maps.erf(x) - y) * growth, growth - scaled_erfc_tail(x))
        step = gap * _HALF_ROOT_PI
        x = x - step / (1 + x * step)
    return where(maps.equal(rest, 0), math.inf, where(rest < 0, math.nan, x))


@_in_float64
def erfinv(y: Tensor) -> Tensor:
    size = where(y < 0, -y, y)
    root = _root_of_erf(size, 1 - size)
    return where(y < 0, -root, root)


@_in_float64
def erfcinv(q: Tensor) -> Tensor:
    root = _root_of_erf(where(q > 1, q - 1, 1 - q), where(q > 1, 2 - q, q))
    return where(q > 1, -root, root)


@_in_float64
def ndtri(p: Tensor) -> Tensor:
    """The normal distribution's quantile."""
    return 0 - erfcinv(2 * p) * math.sqrt(2)


@_in_float64
def entr(x: Tensor) -> Tensor:
    return where((x > 0) | isnan(x), -x * maps.log(x), where(x < 0, -math.inf, x * 0))
