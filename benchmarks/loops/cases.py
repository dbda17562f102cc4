"""Each kernel with its arguments, and the engines that run it."""

import inspect
import re
import warnings
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from benchmarks.loops import algebra, grids, masks, sequences
from benchmarks.workload import OURS, Call

_MARKED = re.compile(r"in range(.*):  # prange")


class Case(NamedTuple):
    kernel: Callable[..., Any]
    arguments: Callable[[], tuple]
    written: int = 0
    """The first so many arguments are overwritten, so every call starts by restoring them."""

    def call(self, engine: str) -> Call:
        function, arguments = ENGINES[engine](self.kernel), self.arguments()
        written = [x.copy() for x in arguments[: self.written]]

        def run() -> list:
            for x, original in zip(written, arguments, strict=False):
                np.copyto(x, original)
            result = function(*written, *arguments[self.written :])
            return written if result is None else [*written, result]

        return run


def _numba(kernel: Callable, parallel: bool) -> Callable:
    import numba

    warnings.simplefilter("ignore", numba.NumbaPerformanceWarning)
    names = {"np": np, "prange": numba.prange}
    exec(_MARKED.sub(r"in prange\1:", inspect.getsource(kernel)), names)
    return numba.njit(names[kernel.__name__], parallel=parallel)


def _ours(kernel: Callable) -> Callable:
    import tensorweld as tw

    return tw.jit(kernel)


ENGINES: dict[str, Callable[[Callable], Callable]] = {
    "NumPy": lambda kernel: kernel,
    "Numba": lambda kernel: _numba(kernel, parallel=False),
    "Numba, parallel": lambda kernel: _numba(kernel, parallel=True),
    OURS: _ours,
}


def _uniform(*shape: int, count: int = 1) -> np.ndarray:
    return np.random.default_rng(shape).random((count, *shape))


def _whole(limit: int, length: int) -> np.ndarray:
    return np.random.default_rng(length).integers(0, limit, length)


def _definite(n: int, ridge: float = 1.0) -> np.ndarray:
    [a] = _uniform(n, n) - 0.5
    return a @ a.T / n + ridge * np.eye(n)


def _tridiagonal(n: int) -> tuple:
    lower, diagonal, upper, right = _uniform(n, count=4)
    return lower, diagonal + 3, upper, right


def _sparse(n: int, longest: int) -> tuple:
    starts = np.concatenate([[0], np.cumsum(_whole(longest, n))])
    return starts, _whole(n, starts[-1]).astype(np.int32), *_uniform(starts[-1]), *_uniform(n)


CASES = {
    "diffusion, 3,001 points, 1,000 steps": Case(grids.diffuse, lambda: (*_uniform(3001), 1000), 1),
    "waves, 301x403, 40 steps": Case(grids.wave, lambda: (*_uniform(301, 403, count=2), 40), 2),
    "heat by loops, 41x47x53, 10 steps": Case(grids.heat, lambda: (*_uniform(41, 47, 53), 10), 1),
    "Yee grid, 151x163, 100 steps": Case(
        grids.yee, lambda: (*_uniform(151, 163, count=3), *_uniform(100)), 3
    ),
    "Gauss-Seidel, 201x223, 10 sweeps": Case(
        grids.gauss_seidel, lambda: (*_uniform(201, 223, count=2), 10), 1
    ),
    "Jacobi until it settles, 61x67": Case(grids.relax, lambda: (*_uniform(61, 67), 1e-4), 1),
    "5x7 convolution by loops, 211x307": Case(
        grids.convolve, lambda: (*_uniform(211, 307), *_uniform(5, 7))
    ),
    "smoothing along rows, 601x803": Case(grids.smooth_rows, lambda: (*_uniform(601, 803), 0.9)),
    "escape times, 151x203": Case(
        grids.escape_times, lambda: (np.linspace(-2, 0.6, 203), np.linspace(-1.2, 1.2, 151), 100)
    ),
    "tridiagonal solve, 100,003": Case(algebra.thomas, lambda: _tridiagonal(100_003)),
    "back substitution, 1,001": Case(
        algebra.back_substitute, lambda: (_definite(1001), *_uniform(1001))
    ),
    "LU, 251": Case(algebra.eliminate, lambda: (_definite(251),), 1),
    "Cholesky by loops, 203": Case(algebra.cholesky, lambda: (_definite(203),)),
    "Gram-Schmidt, 151x307": Case(algebra.gram_schmidt, lambda: (*_uniform(151, 307),), 1),
    "rank-151 update by rows, 203": Case(
        algebra.rank_k_update, lambda: (*_uniform(203, 203), *_uniform(203, 151), 1.5), 1
    ),
    "product by loops, 131x151x163": Case(
        algebra.multiply, lambda: (*_uniform(131, 151), *_uniform(151, 163))
    ),
    "CSR product, 30,011 rows": Case(algebra.csr_product, lambda: _sparse(30_011, 40)),
    "conjugate gradients, 301": Case(
        algebra.conjugate_gradients, lambda: (_definite(301, 0.003), *_uniform(301), 1e-8)
    ),
    "shortest paths, 131": Case(sequences.shortest_paths, lambda: (*_uniform(131, 131),), 1),
    "edit distance, 601x703": Case(
        sequences.edit_distance, lambda: (_whole(4, 601), _whole(4, 703))
    ),
    "knapsack, 101x5,003": Case(
        sequences.knapsack, lambda: (_whole(300, 101), *_uniform(101), 5003)
    ),
    "biquad filter, 200,003": Case(
        sequences.biquad, lambda: (*_uniform(200_003), *_uniform(3), np.array([-0.6, 0.2]))
    ),
    "CRC-32, 50,021 bytes": Case(sequences.crc32, lambda: (_whole(256, 50_021).astype(np.uint8),)),
    "pendulum, 50,000 steps": Case(sequences.pendulum, lambda: (1.0, 0.0, 0.001, 50_000)),
    "attractions, 503 bodies": Case(
        sequences.attractions, lambda: (*_uniform(503, 3), *_uniform(503))
    ),
}


def _plane(rows: int, columns: int) -> np.ndarray:
    """As a vector, since Numba takes no other masks."""
    return (np.linspace(-2, 0.6, columns) + 1j * np.linspace(-1.2, 1.2, rows)[:, None]).ravel()


WITH_MASKS = {
    "Mandelbrot, 301x403, 50 steps": Case(masks.mandelbrot, lambda: (_plane(301, 403), 50)),
    "k-means, 20,011x6, 11 centres, 10 rounds": Case(
        masks.k_means, lambda: (*_uniform(11, 6), *_uniform(20_011, 6), 10), 1
    ),
    "binned means, 300,007 in 50 bins": Case(
        masks.binned_means, lambda: (*_uniform(300_007, count=2), np.linspace(0, 1, 51))
    ),
}
