"""Kernels that can pass an image on a band of lines at a time, so that it never leaves the cache.

A stencil reads a few lines around its own, its halo, so it cannot share the rows of the kernel
before it. But that kernel can run those few lines ahead of it.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from typing import NamedTuple

from tensorweld.fusion.cost import CostModel
from tensorweld.ir.element import Axis, Contract, Expr, Load, Reduce
from tensorweld.ir.node import Tensor
from tensorweld.ir.size import Size, product, split_linear, terms_of
from tensorweld.kernel.layout import Layouts
from tensorweld.kernel.stage import FusedStep, Kernel, Stage, Step
from tensorweld.kernel.traverse import loads_in, lookups_in, sizes_in

_MOST_LINKS, _FEWEST_LINES = 6, 16


class Reach(NamedTuple):
    """Line `n` needs the lines from `stride * n + first` to `stride * n + last`."""

    stride: int
    first: int
    last: int

    def then(self, other: Reach) -> Reach:
        """Through the lines that this one needs, to those that they need."""
        first, last = other.stride * self.first + other.first, other.stride * self.last + other.last
        return Reach(self.stride * other.stride, first, last)

    def lines(self, count: int) -> int:
        return self.stride * (count - 1) + self.last - self.first + 1


class Link(NamedTuple):
    kernel: Kernel
    reach: Reach
    """From the last kernel's lines to its own."""
    kept: int
    """Once the last kernel has come to line `n`, its lines before `stride * n + kept` are spent."""


class Chain(NamedTuple):
    """Kernels in a row. Only the last one's results are needed by any others."""

    links: tuple[Link, ...]
    dim: int
    """Which of each kernel's dims counts lines. Any before it counts images."""
    step: int
    """The last kernel's lines that are computed at a time."""
    shortest: int
    """The fewest of them for a task, which has to compute its first halos again."""

    @property
    def passed(self) -> list[Tensor]:
        return [x for link in self.links[:-1] for x in link.kernel.stored]

    @property
    def images(self) -> Size:
        return product(self.links[0].kernel.dims[: self.dim])

    def lines(self, link: Link) -> Size:
        return link.kernel.dims[self.dim]

    def line_bytes(self, link: Link, x: Tensor) -> Size:
        kernel = link.kernel
        [stage] = [stage for stage in kernel.stages if stage.tensor is x]
        outer = _outer(kernel, stage, self.dim)
        return product(a.extent for a in stage.axes if a not in outer) * x.dtype.itemsize


def find_chains(
    steps: Sequence[Step],
    layouts: Layouts,
    model: CostModel,
    wanted: Collection[Tensor],
    heirs: Collection[Tensor],
) -> Iterator[Chain]:
    """The `wanted` tensors are needed whole, and `heirs` lie in another's memory."""
    kernels = [
        kernel for step in steps for kernel in (step.kernels if type(step) is FusedStep else [None])
    ]
    last_read = {x: n for n, kernel in enumerate(kernels) if kernel for x in kernel.inputs}
    start = 0
    while start < len(kernels):
        run, best = list[Kernel](), None
        for position, kernel in enumerate(kernels[start : start + _MOST_LINKS], start):
            if not kernel or any(x in heirs for x in kernel.stored):
                break
            if run and not _may_pass_on(run[-1], model, wanted):
                break
            if all(last_read.get(x, 0) <= position for earlier in run for x in earlier.stored):
                best = (run and _chain([*run, kernel], layouts, model)) or best
            run.append(kernel)
        start += len(best.links) if best else 1
        if best:
            yield best


def _may_pass_on(kernel: Kernel, model: CostModel, wanted: Collection[Tensor]) -> bool:
    nbytes = sum(model.typical(x.nbytes) for x in kernel.stored)
    return model.machine.passes_in_bands(nbytes) and not any(x in wanted for x in kernel.stored)


def _chain(kernels: Sequence[Kernel], layouts: Layouts, model: CostModel) -> Chain | None:
    for dim in (0, 1):
        is_alike = len({kernel.dims[:dim] for kernel in kernels}) == 1
        if is_alike and all(_runs_by_lines(kernel, dim, layouts) for kernel in kernels):
            links = _links(kernels, dim)
            if links and (chain := _sized(Chain(links, dim, 0, 0), model)):
                return chain
    return None


def _runs_by_lines(kernel: Kernel, dim: int, layouts: Layouts) -> bool:
    """Can any run of its lines be computed alone, into a run of each result's memory?"""
    # A back end may move short dims, and the last of several, inside the rows.
    if kernel.batch_rank or len(kernel.dims) <= 2 * dim:
        return False
    if layouts.typical(kernel.dims[dim]) <= _FEWEST_LINES:
        return False
    for stage in kernel.stages:
        body, outer = stage.body, kernel.rows[stage][: dim + 1]
        if not isinstance(body, Expr | Reduce | Contract) or any(len(x) != 1 for x in outer):
            return False
        if lookups_in(size for expr in stage.expressions for size in sizes_in(expr)):
            return False
        # A variable right side would be packed again for every band.
        if isinstance(body, Contract) and any(x.tensor.value is None for x in loads_in(body.right)):
            return False
        order = layouts.in_memory_order(stage, (x for x in stage.axes if x.extent != 1))
        if stage.tensor in kernel.stored and tuple(zip(order[: dim + 1])) != outer:
            return False
    return True


def _links(kernels: Sequence[Kernel], dim: int) -> tuple[Link, ...] | None:
    makers = {x.tensor: (k, x) for k in kernels[:-1] for x in k.stages if x.tensor in k.stored}
    needs: dict[Kernel, list[Link]] = defaultdict(list)
    needs[kernels[-1]].append(Link(kernels[-1], Reach(1, 0, 0), 0))
    links: list[Link] = []
    for kernel in reversed(kernels):
        if len({x.reach.stride for x in needs[kernel]}) != 1:
            return None
        strides, firsts, lasts = zip(*(x.reach for x in needs[kernel]), strict=True)
        own = Reach(strides[0], min(firsts), max(lasts))
        links.append(Link(kernel, own, min(x.kept for x in needs[kernel])))
        for stage in kernel.stages:
            for load in stage.loads:
                if load.tensor in makers and load.tensor not in kernel.stored:
                    maker, source = makers[load.tensor]
                    axes = _outer(maker, source, dim), _outer(kernel, stage, dim)
                    if not (reach := _reach(load, source, *axes)):
                        return None
                    kept = reach.stride * (own.last + 1 - own.stride) + reach.first
                    needs[maker].append(Link(maker, own.then(reach), kept))
    return tuple(reversed(links))


def _outer(kernel: Kernel, stage: Stage, dim: int) -> list[Axis]:
    return [axis for [axis] in kernel.rows[stage][: dim + 1]]


def _reach(load: Load, source: Stage, written: list[Axis], read: list[Axis]) -> Reach | None:
    """`written` and `read` are the axes of images and lines, the source's and the reader's."""
    *images, line = (load.index[source.axes.index(axis)] for axis in written)
    stride, rest = split_linear(line, read[-1])
    if images != [axis.size for axis in read[:-1]] or not isinstance(stride, int) or stride < 1:
        return None
    first = last = 0
    for monomial, factor in terms_of(rest).items():
        match monomial:
            case ():
                first, last = first + factor, last + factor
            case (Axis(extent=int(count)),):
                span = factor * max(count - 1, 0)
                first, last = first + min(span, 0), last + max(span, 0)
            case _:
                return None
    return Reach(stride, first, last)


def _sized(chain: Chain, model: CostModel) -> Chain | None:
    typical, links = model.typical, chain.links
    line_work = [
        sum(typical(x.points) * x.cost for x in link.kernel.stages)
        / max(typical(chain.lines(link)), 1)
        for link in links
    ]
    halos = [max(link.reach.lines(1) - link.reach.stride, 0) for link in links]
    strides = [link.reach.stride for link in links]
    line_bytes = [sum(typical(chain.line_bytes(x, y)) for y in x.kernel.stored) for x in links[:-1]]

    def total(counts: Sequence[int], each: Sequence[float]) -> float:
        return sum(n * x for n, x in zip(counts, each, strict=False))

    repeated = total(halos, line_work) / max(total(strides, line_work), 1)
    held = total(halos, line_bytes), total(strides, line_bytes)
    lines, images = typical(chain.lines(links[-1])), typical(chain.images)
    if not any(halos) or not (cut := model.machine.band_of_chain(images, lines, repeated, *held)):
        return None
    return chain._replace(step=cut[0], shortest=cut[1])
