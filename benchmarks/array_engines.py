"""Rows that run one NumPy formula in NumPy, Inductor, JAX and tensorweld."""

from collections.abc import Callable, Sequence
from functools import partial
from types import FunctionType, ModuleType
from typing import Any

import numpy as np

from benchmarks.workload import OURS, Call, Row, Work

UNFUSED = f"{OURS}, fuse=False"


def _with_np(formula: FunctionType, library: ModuleType) -> FunctionType:
    """The same code, with another library under the name `np`."""
    return FunctionType(formula.__code__, {**formula.__globals__, "np": library})


def inductor(formula: FunctionType, arguments: Sequence[np.ndarray]) -> Call:
    import torch
    import torch._inductor.config

    like_numpy = ModuleType("like_numpy")
    vars(like_numpy).update(vars(torch), max=torch.amax, min=torch.amin, maximum=torch.clamp_min)
    torch.compiler.reset()
    torch.set_grad_enabled(False)
    torch._inductor.config.freezing = True
    compiled = torch.compile(_with_np(formula, like_numpy), dynamic=False, fullgraph=True)
    return partial(compiled, *map(torch.tensor, arguments))


def jax(formula: FunctionType, arguments: Sequence[np.ndarray]) -> Call:
    import jax

    compiled, on_device = jax.jit(_with_np(formula, jax.numpy)), jax.device_put(arguments)
    return lambda: compiled(*on_device).block_until_ready()


def ours(formula: FunctionType, arguments: Sequence[np.ndarray], **options: Any) -> Call:
    import tensorweld as tw

    return partial(tw.jit(formula, **options), *arguments)


def array_row(
    name: str,
    formula: FunctionType,
    *shapes: tuple[int, ...],
    flops: float = 0,
    spread: float = 1,
    **fields: Any,
) -> Row:
    """`flops` counts the matrix products, if there are any. The rest is bound by memory.

    `spread` is the arguments' standard deviation. A small one keeps a product in the range of a
    trained layer's, where exp meets neither overflow nor denormals.
    """

    def normal_arrays() -> list[np.ndarray]:
        random = np.random.default_rng(0)
        return [random.standard_normal(shape, np.float32) * spread for shape in shapes]

    def work() -> Work:
        arguments = normal_arrays()
        return Work(flops, sum(array.nbytes for array in [*arguments, formula(*arguments)]))

    def on_arrays(engine: Callable[..., Call]) -> Callable[[], Call]:
        return lambda: engine(formula, normal_arrays())

    engines = {
        "NumPy": lambda formula, arguments: partial(formula, *arguments),
        "Inductor": inductor,
        "JAX": jax,
        OURS: ours,
        UNFUSED: partial(ours, fuse=False),
    }
    prepared = {name: on_arrays(engine) for name, engine in engines.items()}
    return Row(name, prepared, context=[UNFUSED], **{"work": work, "target": 1.0, **fields})
