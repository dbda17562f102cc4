"""Which of a kernel's stages share a sweep, and so a native function."""

from typing import NamedTuple, TypeAlias

from tensorweld.ir.element import Contract, Guard, extents
from tensorweld.ir.node import Tensor
from tensorweld.ir.size import Size, product
from tensorweld.kernel.stage import Dim, Kernel, Stage

_MOST_EXPRESSIONS = 400
"""For one function, since LLVM's time is not linear in a function's length."""
_MOST_PRODUCTS = 3


class ProductStages(NamedTuple):
    """Contractions of one width, and the maps that read them only at their own column."""

    columns: dict[Stage, Dim]

    @property
    def stages(self) -> list[Stage]:
        return list(self.columns)

    @property
    def width(self) -> Size:
        return product(extents(next(iter(self.columns.values()))))


Stages: TypeAlias = ProductStages | list[Stage]


def form_sweeps(kernel: Kernel) -> list[Stages]:
    sweeps: list[Stages] = []
    lengths: list[int] = []
    home: dict[Tensor, int] = {}
    for stage in kernel.stages:
        latest = max((home[x] for x in stage.reads if x in home), default=-1)
        number, length = len(sweeps) - 1, _length(stage)
        source = sweeps[latest] if latest >= 0 else None
        if isinstance(stage.body, Contract):
            if latest == number or not _shares_block(sweeps[-1], stage, kernel):
                sweeps.append(ProductStages({}))
            number, last = len(sweeps) - 1, sweeps[-1]
            assert isinstance(last, ProductStages)
            last.columns[stage] = (stage.axes[stage.body.column],)
        elif (
            isinstance(source, ProductStages)
            and lengths[latest] + length <= _MOST_EXPRESSIONS
            and (columns := _epilogue_columns(source, stage, kernel))
        ):
            source.columns[stage], number = columns, latest
        elif (
            sweeps
            and isinstance(last := sweeps[-1], list)
            and lengths[-1] + length <= _MOST_EXPRESSIONS
        ):
            last.append(stage)
        else:
            sweeps.append([stage])
            number += 1
        lengths += [0] * (len(sweeps) - len(lengths))
        lengths[number] += length
        home[stage.tensor] = number
    return sweeps


def _length(stage: Stage) -> int:
    """What a stage adds to a function. Many branches slow LLVM far more than arithmetic does."""
    branches = sum(isinstance(expr, Guard) for expr in stage.expressions)
    return len(stage.expressions) + branches**2 // 4


def _is_one_block(stage: Stage, kernel: Kernel) -> bool:
    """Does a contraction have nothing within a row but its columns?"""
    assert isinstance(stage.body, Contract)
    return kernel.inner_axes(stage) == (stage.axes[stage.body.column],)


def _shares_block(sweep: Stages, stage: Stage, kernel: Kernel) -> bool:
    if not isinstance(sweep, ProductStages) or not isinstance(stage.body, Contract):
        return False
    products = [x for x in sweep.stages if not x.is_map]
    first = products[0]
    assert isinstance(first.body, Contract)
    return (
        len(products) < _MOST_PRODUCTS
        and sweep.width == stage.axes[stage.body.column].extent
        and (first.tensor.dtype, first.body.left.dtype)
        == (stage.tensor.dtype, stage.body.left.dtype)
        and all(_is_one_block(x, kernel) for x in (first, stage))
    )


def _epilogue_columns(sweep: ProductStages, stage: Stage, kernel: Kernel) -> Dim | None:
    """The stage's axes along the products' columns, if it is a map that reads only its own."""
    if not stage.is_map or not _is_one_block(sweep.stages[0], kernel):
        return None
    mates = {x.tensor: x for x in sweep.stages}
    links = [(mates[load.tensor], load) for load in stage.loads if load.tensor in mates]
    found = {mate.axes_read_along(sweep.columns[mate], load) for mate, load in links}
    columns = found.pop()
    if found or not columns:
        return None
    return columns if set(columns) == set(kernel.inner_axes(stage)) else None
