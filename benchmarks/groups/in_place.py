"""Functions that write to their arguments. JAX and Numba get them respelled."""

from collections.abc import Callable, Sequence
from functools import partial

import numpy as np

from benchmarks.array_engines import inductor, ours
from benchmarks.workload import OURS, Call, Group, Row, Work

Arrays = Sequence[np.ndarray]


def adam(p, m, v, g):
    m *= 0.9
    m += 0.1 * g
    v *= 0.999
    v += 0.001 * g * g
    p -= 0.001 * m / (np.sqrt(v) + 1e-8)


def adam_for_jax(p, m, v, g):
    m, v = 0.9 * m + 0.1 * g, 0.999 * v + 0.001 * g * g
    return p - 0.001 * m / (v**0.5 + 1e-8), m, v


def adam_for_numba(numba, arrays: Arrays):
    single = np.float32  # A plain Python number would widen the loop to float64.

    def step(p, m, v, g):
        for i in numba.prange(len(p)):
            mean = single(0.9) * m[i] + single(0.1) * g[i]
            square = single(0.999) * v[i] + single(0.001) * g[i] * g[i]
            m[i], v[i] = mean, square
            p[i] -= single(0.001) * mean / (np.sqrt(square) + single(1e-8))

    return step, arrays


def jacobi(u):
    u[1:-1, 1:-1] = 0.25 * (u[:-2, 1:-1] + u[2:, 1:-1] + u[1:-1, :-2] + u[1:-1, 2:])


def jacobi_for_jax(u):
    inner = 0.25 * (u[:-2, 1:-1] + u[2:, 1:-1] + u[1:-1, :-2] + u[1:-1, 2:])
    return [u.at[1:-1, 1:-1].set(inner)]


def jacobi_for_numba(numba, arrays: Arrays):
    def sweep(u, new):
        rows, columns = u.shape
        for i in numba.prange(rows - 2):
            for j in range(columns - 2):
                around = u[i, j + 1] + u[i + 2, j + 1] + u[i + 1, j] + u[i + 1, j + 2]
                new[i, j] = np.float32(0.25) * around
        for i in numba.prange(rows - 2):
            for j in range(columns - 2):
                u[i + 1, j + 1] = new[i, j]

    return sweep, [*arrays, np.empty_like(arrays[0])]


def _giving_written(call: partial, written: int) -> Call:
    """What is compared is the arguments that the call wrote to."""

    def run() -> tuple:
        call()
        return call.args[:written]

    return run


def _jax(step: Callable, written: int, arrays: Arrays) -> Call:
    import jax

    compiled = jax.jit(step, donate_argnums=range(written))
    on_device = [jax.numpy.array(x) for x in arrays]
    state, others = on_device[:written], on_device[written:]

    def run() -> list:
        state[:] = jax.block_until_ready(compiled(*state, *others))
        return state

    return run


def _numba(respelled: Callable, arrays: Arrays, parallel: bool) -> partial:
    import numba

    loops, arguments = respelled(numba, arrays)
    compiled = numba.njit(loops, parallel=parallel, fastmath=True, error_model="numpy")
    return partial(compiled, *arguments)


def _row(
    name: str,
    formula: Callable,
    for_jax: Callable,
    for_numba: Callable,
    *shapes: tuple[int, ...],
    written: int,
) -> Row:
    def arrays() -> Arrays:
        random = np.random.default_rng(0)
        return [random.random(shape, np.float32) for shape in shapes]

    def writing(engine: Callable[[Arrays], partial]) -> Callable[[], Call]:
        return lambda: _giving_written(engine(arrays()), written)

    def work() -> Work:
        sizes = [x.nbytes for x in arrays()]
        return Work(0, sum(sizes) + sum(sizes[:written]))

    engines = {
        "NumPy": writing(lambda arguments: partial(formula, *arguments)),
        "Inductor": writing(partial(inductor, formula)),
        "JAX": lambda: _jax(for_jax, written, arrays()),
        "Numba": writing(partial(_numba, for_numba, parallel=False)),
        "Numba, parallel": writing(partial(_numba, for_numba, parallel=True)),
        OURS: writing(partial(ours, formula)),
    }
    return Row(name, engines, target=1.3, work=work)


GROUP = Group(
    "Writes in place",
    [
        _row("Adam step 4M", adam, adam_for_jax, adam_for_numba, *[(4_000_000,)] * 4, written=3),
        _row(
            "Jacobi sweep 2000x2000",
            jacobi,
            jacobi_for_jax,
            jacobi_for_numba,
            (2000, 2000),
            written=1,
        ),
    ],
)
