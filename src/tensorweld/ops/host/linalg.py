"""The factorisations and solvers of NumPy and SciPy: their shapes, and some derivatives.

A complex gradient is d/dx - i d/dy, so the rules transpose and do not conjugate.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from tensorweld.ir.dtype import DType
from tensorweld.ir.node import Tensor
from tensorweld.ir.size import Shape, Size, minimum
from tensorweld.ops import maps, reductions, views
from tensorweld.ops.complex_math import conj
from tensorweld.ops.host.library import Function, Shapes, call, define, no_derivative
from tensorweld.ops.maps import cast, where
from tensorweld.ops.shapes import broadcast_shapes
from tensorweld.ops.views import matrix_transpose

Tensors = Sequence[Tensor]
Gradients = Sequence[Tensor | None]

_NUDGE = 2.0**-36


def _sides(a: Tensor) -> tuple[Shape, Size, Size, Size]:
    """The batch, the rows, the columns and the lesser of those."""
    return a.shape[:-2], a.shape[-2], a.shape[-1], minimum(*a.shape[-2:])


def _like_matrix(a: Tensor, **_: Any) -> Shapes:
    return [a.shape]


def _one_for_each(a: Tensor, **_: Any) -> Shapes:
    return [a.shape[:-2]]


def _transposed(a: Tensor, return_rank: bool = False, **_: Any) -> Shapes:
    batch, m, n, _k = _sides(a)
    return [(*batch, n, m), batch][: 1 + return_rank]


def _solution(a: Tensor | tuple[Any, ...], b: Tensor, **_: Any) -> Shapes:
    matrix = a if isinstance(a, Tensor) else a[0]
    batch = broadcast_shapes(matrix.shape[:-2], b.shape[:-2])
    return [(*batch, *b.shape[-2:])]


def _eigenvalues(a: Tensor, **_: Any) -> Shapes:
    return [a.shape[:-1]]


def _eigenpairs(a: Tensor, eigvals_only: bool = False, **_: Any) -> Shapes:
    return [a.shape[:-1], a.shape][: 2 - eigvals_only]


def _singular(a: Tensor, full_matrices: bool = True, compute_uv: bool = True, **_: Any) -> Shapes:
    batch, m, n, k = _sides(a)
    left, right = ((m, m), (n, n)) if full_matrices else ((m, k), (k, n))
    return [batch + left, (*batch, k), batch + right] if compute_uv else [(*batch, k)]


def _numpy_qr(a: Tensor, mode: str = "reduced") -> Shapes:
    batch, m, n, k = _sides(a)
    shapes: dict[str, list[Shape]] = {
        "complete": [(m, m), (m, n)],
        "r": [(k, n)],
        "raw": [(n, m), (k,)],
    }
    return [batch + shape for shape in shapes.get(mode, [(m, k), (k, n)])]


def _scipy_qr(a: Tensor, mode: str = "full", pivoting: bool = False, **_: Any) -> Shapes:
    batch, m, n, k = _sides(a)
    shapes: dict[str, list[Shape]] = {
        "economic": [(m, k), (k, n)],
        "r": [(m, n)],
        "raw": [(m, n), (k,), (k, n)],
    }
    return [batch + shape for shape in [*shapes.get(mode, [(m, m), (m, n)]), *[(n,)] * pivoting]]


def _lu(a: Tensor, permute_l: bool = False, p_indices: bool = False, **_: Any) -> Shapes:
    batch, m, n, k = _sides(a)
    return [batch + shape for shape in [(m,) if p_indices else (m, m), (m, k), (k, n)][permute_l:]]


def _least_squares(a: Tensor, b: Tensor, **_: Any) -> Shapes:
    """There are residuals only at full rank."""
    return [(a.shape[1], *b.shape[1:]), (None,), (), (minimum(*a.shape),)]


def _each(x: Tensor) -> Tensor:
    """A number for each matrix, ready to broadcast against it."""
    return views.reshape(x, (*x.shape, 1, 1))


def _inverse(a: Tensor) -> Tensor:
    return call("numpy.linalg.inv", a)[0]


def _solved(a: Tensor, b: Tensor) -> Tensor:
    return call("numpy.linalg.solve", a, b=b)[0]


def _above_diagonal(a: Tensor) -> Tensor:
    return views.above_diagonal(*a.shape[-2:])


def _triangle(a: Tensor, lower: bool, strict: bool = False) -> Tensor:
    inside = _above_diagonal(a) * (-1 if lower else 1)
    return where(inside > 0 if strict else inside >= 0, a, 0)


def _onto_triangle(grad: Tensor, lower: bool, is_hermitian: bool = True) -> Tensor:
    """From the gradient by a whole symmetric matrix, that by the triangle which is read."""
    mirrored = conj(matrix_transpose(grad)) if is_hermitian else matrix_transpose(grad)
    diagonal = cast(cast(grad, grad.dtype.real), grad.dtype) if is_hermitian else grad
    on_diagonal = maps.equal(_above_diagonal(grad), 0)
    return where(on_diagonal, diagonal, _triangle(grad + mirrored, lower))


def _pulled_through(
    grad: Tensor, x: Tensor, b: Tensor, solve_transposed: Callable[[Tensor], Tensor]
) -> tuple[Tensor, Tensor]:
    """The gradients by `a` and `b`, where `a @ x` is `b`."""
    if b.rank == 1:
        grad, x = views.expand_dims(grad, -1), views.expand_dims(x, -1)
    by_b = solve_transposed(grad)
    return -(by_b @ matrix_transpose(x)), views.squeeze(by_b, -1) if b.rank == 1 else by_b


def _solve_vjp(grads: Tensors, results: Tensors, a: Tensor, b: Tensor) -> Gradients:
    turned = matrix_transpose(cast(a, results[0].dtype))
    return _pulled_through(grads[0], results[0], b, lambda grad: _solved(turned, grad))


def _scipy_solve_vjp(
    grads: Tensors,
    results: Tensors,
    a: Tensor,
    b: Tensor,
    lower: bool = False,
    assume_a: str | None = None,
    transposed: bool = False,
    **_: Any,
) -> Gradients:
    structure = (assume_a or "gen")[:3]
    if structure not in ("gen", "sym", "her", "pos"):
        raise no_derivative(f"scipy.linalg.solve with assume_a={assume_a!r}")
    if structure != "gen":
        mirrored = matrix_transpose(_triangle(a, lower, strict=True))
        a = _triangle(a, lower) + (mirrored if structure == "sym" else conj(mirrored))
    by_a, by_b = _solve_vjp(grads, results, matrix_transpose(a) if transposed else a, b)
    assert by_a is not None
    by_a = matrix_transpose(by_a) if transposed else by_a
    return by_a if structure == "gen" else _onto_triangle(by_a, lower, structure != "sym"), by_b


def _triangular_vjp(
    grads: Tensors,
    results: Tensors,
    a: Tensor,
    b: Tensor,
    trans: int | str = 0,
    lower: bool = False,
    unit_diagonal: bool = False,
    **_: Any,
) -> Gradients:
    is_turned = trans not in (0, "N")
    applied = conj if trans in (2, "C") else lambda x: x
    matrix = applied(cast(a, results[0].dtype))
    options: dict[str, Any] = {
        "trans": int(not is_turned),
        "lower": lower,
        "unit_diagonal": unit_diagonal,
    }

    def solve(grad: Tensor) -> Tensor:
        name = "scipy.linalg.solve_triangular"
        return call(name, matrix, b=grad, check_finite=False, **options)[0]

    by_a, by_b = _pulled_through(grads[0], results[0], b, solve)
    by_a = applied(matrix_transpose(by_a) if is_turned else by_a)
    return _triangle(by_a, lower, strict=unit_diagonal), by_b


def _cho_solve_vjp(
    grads: Tensors, results: Tensors, factor: tuple[Tensor, bool], b: Tensor, **_: Any
) -> Gradients:
    c, lower = _triangle(cast(factor[0], results[0].dtype), factor[1]), factor[1]

    def solve(grad: Tensor) -> Tensor:
        arguments: Any = (conj(c), lower)
        name = "scipy.linalg.cho_solve"
        return call(name, arguments, b=grad, dtypes=[c.dtype], check_finite=False)[0]

    by_a, by_b = _pulled_through(grads[0], results[0], b, solve)
    both = by_a + conj(matrix_transpose(by_a))
    return _triangle(both @ conj(c) if lower else conj(c) @ both, lower), by_b


def _inverse_vjp(grads: Tensors, results: Tensors, a: Tensor, **options: Any) -> Gradients:
    if options.get("assume_a") not in (None, "gen", "general"):
        raise no_derivative("scipy.linalg.inv with assume_a")
    turned = matrix_transpose(results[0])
    return [-(turned @ grads[0] @ turned)]


def _cholesky_vjp(grads: Tensors, results: Tensors, lower: bool) -> Gradients:
    """Murray, "Differentiation of the Cholesky decomposition", 2016."""
    [grad], [factor] = grads, results
    if not lower:
        grad, factor = matrix_transpose(grad), matrix_transpose(factor)
    factor = _triangle(factor, lower=True)
    inner = _triangle(matrix_transpose(factor) @ _triangle(grad, lower=True), lower=True)
    inner = where(maps.equal(_above_diagonal(inner), 0), inner * 0.5, inner)
    inverse = _inverse(factor)
    by_a = _onto_triangle(matrix_transpose(inverse) @ inner @ conj(inverse), lower=True)
    return [by_a if lower else matrix_transpose(by_a)]


def _slogdet_vjp(grads: Tensors, results: Tensors, a: Tensor) -> Gradients:
    by_sign, by_logarithm = grads
    if a.dtype.is_complex:  # The sign is exp(i Im(log det)).
        by_logarithm = maps.complex(by_logarithm, maps.imag(by_sign * results[0]))
    return [_each(by_logarithm) * matrix_transpose(_inverse(a))]


def _determinant_vjp(grads: Tensors, results: Tensors, a: Tensor, **_: Any) -> Gradients:
    """The determinant times the inverse gives the cofactors accurately, however close to singular
    the matrix is (Stewart, "On the adjugate matrix", 1998). So a singular one is nudged."""
    dtype = DType.COMPLEX128 if a.dtype.is_complex else DType.FLOAT64
    a, places = cast(a, dtype), cast(views.numbered(a.shape[-2:]), DType.FLOAT64)
    largest = maps.stop_gradient(reductions.max(maps.abs(a), (-2, -1), keepdims=True))
    nudge = maps.sin(places * places + 1) * where(largest > 0, largest, 1) * _NUDGE
    a = a + cast(where(_each(maps.equal(results[0], 0)), nudge, 0), dtype)
    determinant = _each(call("numpy.linalg.det", a)[0])
    identity = cast(maps.equal(_above_diagonal(a), 0), dtype)
    inverse = _inverse(where(maps.equal(determinant, 0), identity, a))  # It may underflow.
    return [_each(cast(grads[0], dtype)) * determinant * matrix_transpose(inverse)]


def _eigh_vjp(grads: Tensors, results: Tensors, a: Tensor, UPLO: str = "L") -> Gradients:
    if len(results) == 1:
        results = call("numpy.linalg.eigh", a, dtypes=[results[0].dtype, a.dtype], UPLO=UPLO)
    (values, vectors), on_diagonal = results, maps.equal(_above_diagonal(a), 0)
    inner = where(on_diagonal, cast(views.expand_dims(grads[0], -1), a.dtype), 0)
    if len(grads) > 1:
        gaps = cast(views.expand_dims(values, -2) - views.expand_dims(values, -1), a.dtype)
        mixing = matrix_transpose(vectors) @ grads[1]
        # Equal values do no harm unless their vectors are used.
        inner = inner + where(
            on_diagonal | (maps.equal(gaps, 0) & maps.equal(mixing, 0)), 0, mixing / gaps
        )
    by_a = conj(vectors) @ inner @ matrix_transpose(vectors)
    return [_onto_triangle(by_a, UPLO.upper() == "L")]


def _stacks(a: Tensor, **options: Any) -> Mapping[str, Any] | None:
    """NumPy's functions take stacks of matrices as they are."""
    has_more = any(isinstance(x, Tensor) for x in options.values())
    return None if has_more or a.rank < 3 else {"": a, **options}


def _numpy(names: str, shapes: Any, derivative: Any = None, batched: Any = _stacks) -> None:
    define("numpy.linalg", names, Function(shapes, derivative, batched, takes_matrices=True))


def _scipy(names: str, shapes: Any, derivative: Any = None) -> None:
    define("scipy.linalg", names, Function(shapes, derivative, takes_matrices=True))


_numpy("solve", _solution, _solve_vjp)
_numpy("inv", _like_matrix, _inverse_vjp)
_numpy("det", _one_for_each, _determinant_vjp)
_numpy("slogdet", lambda a: [a.shape[:-2]] * 2, _slogdet_vjp)
_numpy("cholesky", _like_matrix, lambda g, out, a, upper=False: _cholesky_vjp(g, out, not upper))
_numpy("eigh", _eigenpairs, _eigh_vjp)
_numpy("eigvalsh", _eigenvalues, _eigh_vjp)
_numpy("svd", _singular)
_numpy("svdvals", lambda a: _singular(a, compute_uv=False))
_numpy("qr", _numpy_qr)
_numpy("pinv", _transposed)
_numpy("cond matrix_rank", _one_for_each)
_numpy("lstsq", _least_squares, batched=None)

_scipy("solve", _solution, _scipy_solve_vjp)
_scipy("solve_triangular", _solution, _triangular_vjp)
_scipy("cho_solve", _solution, _cho_solve_vjp)
_scipy("lu_solve", _solution)
_scipy("inv", _like_matrix, _inverse_vjp)
_scipy("det", _one_for_each, _determinant_vjp)
_scipy(
    "cholesky cho_factor",
    _like_matrix,
    lambda g, out, a, lower=False, **_: _cholesky_vjp(g, out, lower),
)
_scipy("lu", _lu)
_scipy("lu_factor", lambda a, **_: [a.shape, (*a.shape[:-2], minimum(*a.shape[-2:]))])
_scipy("eigh", _eigenpairs)
_scipy("eigvalsh eigvals", _eigenvalues)
_scipy("svd", _singular)
_scipy("svdvals", lambda a, **_: _singular(a, compute_uv=False))
_scipy("qr", _scipy_qr)
_scipy("pinv pinvh", _transposed)
_scipy("expm", _like_matrix)
_scipy(
    "solve_sylvester solve_continuous_lyapunov solve_discrete_lyapunov", lambda a, q, **_: [q.shape]
)
_scipy("solve_banded", lambda first, b, **_: [b.shape])
