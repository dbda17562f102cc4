"""From a kernel to its launches.

Usually there is one. A stage that cannot be computed where it is read gets a launch of its own,
ahead of the rest, and a stage alone can always be tiled. So every kernel has a schedule.
"""

from collections import Counter
from collections.abc import Mapping, Sequence

from tensorweld.backends.cuda.code import Code
from tensorweld.backends.cuda.launch import Launch, Parameters, function_of
from tensorweld.backends.cuda.matvec import as_sum, has_one_row
from tensorweld.backends.cuda.part import Part, stages_behind
from tensorweld.backends.cuda.programs import PartWriter
from tensorweld.backends.cuda.sorting import sort_launches
from tensorweld.backends.cuda.target import Ceilings, Target
from tensorweld.backends.cuda.tile import Unfit
from tensorweld.backends.cuda.tiling import choose_tiling
from tensorweld.ir.dtype import DType
from tensorweld.ir.element import Contract, Scan, Scatter, Sort, extents
from tensorweld.ir.node import Tensor
from tensorweld.ir.size import Size, product
from tensorweld.kernel.layout import Layouts
from tensorweld.kernel.stage import Kernel, Stage


def schedule(
    kernel: Kernel, layouts: Layouts, target: Target, ceiling: Ceilings, shrinks: int = 0
) -> list[Launch]:
    """Each of `shrinks` makes the tiles of products need less shared memory."""
    is_matvec = has_one_row(kernel, ceiling)
    stages = {x.tensor: as_sum(x) if is_matvec else x for x in kernel.stages}
    launches: list[Launch] = []

    def part(results: Sequence[Stage], alone: bool) -> Part:
        behind = stages_behind(results, stages)
        alone |= len(results) == 1 and all(stage.is_map for stage in behind[1:])
        own = {stage.tensor: stage for stage in behind}
        return Part(results, own, None if alone else kernel, layouts, target, ceiling)

    stored = [x for x in stages.values() if x.tensor in kernel.stored]
    readers = Counter(x for result in stored for x in stages_behind([result], stages))

    def goes_ahead(x: Stage) -> bool:
        is_shared_sum = is_matvec and readers[x] > 1 and x not in kernel.rows
        return is_shared_sum or isinstance(x.body, Scan | Sort | Scatter)

    ahead = list(filter(goes_ahead, stages.values()))[::-1]
    while ahead or any(x.tensor in stages for x in stored):
        results = [x for x in ahead[-1:] or stored if x.tensor in stages]
        wanted = [x for x in results if _has_work(x, ceiling)]
        alone = bool(ahead) or is_matvec
        try:
            if wanted and isinstance(wanted[0].body, Sort):
                launches += sort_launches(part(wanted, alone))
            elif wanted:
                groups = [[x] for x in wanted] if alone else _independent(wanted, stages, kernel)
                launches.append(_launch([part(group, alone) for group in groups], shrinks))
        except Unfit as unfit:
            ahead.append(unfit.stage)
        else:
            del ahead[-1:]
            for stage in results:
                del stages[stage.tensor]
    return launches


def _has_work(stage: Stage, ceiling: Ceilings) -> bool:
    points = stage.depth if isinstance(stage.body, Scatter) else 1
    return bool(ceiling(stage.tensor.size) and ceiling(points))


def _independent(
    results: Sequence[Stage], stages: Mapping[Tensor, Stage], kernel: Kernel
) -> list[list[Stage]]:
    """Results go together if they share a product or a fold, or if they can share their loads."""
    groups: list[tuple[set[object], list[Stage]]] = []
    for result in results:
        folds = [x for x in stages_behind([result], stages) if not x.is_map]
        ties: set[object] = {*folds}
        if not any(isinstance(x.body, Contract) for x in folds):
            ties.add(product(extents(kernel.inner_axes(result))))
        joined = [group for group in groups if group[0] & ties]
        groups = [group for group in groups if not group[0] & ties]
        members = [stage for _, group in joined for stage in group]
        groups.append((ties.union(*(group[0] for group in joined)), [*members, result]))
    return [members for _, members in groups]


def _launch(parts: Sequence[Part], shrinks: int) -> Launch:
    """Each part has a run of the programs."""
    parameters, lines = Parameters(), list[str]()
    count: Size = 0
    tilings = [choose_tiling(part, len(parts), shrinks) for part in parts]
    for number, (part, tiling) in enumerate(zip(parts, tilings, strict=True)):
        code = Code(f"v{number}_" if number else "v")
        start, count = count, count + PartWriter(part, tiling, code, parameters, count).write()
        if len(parts) == 1:
            lines = code.lines
            continue
        low, high = (
            size if isinstance(size, int) else parameters.size(size, DType.INT32).name
            for size in (start, count)
        )
        lines.append(f"if (tl.program_id(0) >= {low}) & (tl.program_id(0) < {high}):")
        lines += [f"    {line}" for line in code.lines]
    warps = max(tiling.warps for tiling in tilings)
    stages = max(tiling.pipeline_stages for tiling in tilings)
    function = function_of(lines, [*parameters.signature.values()], parts[0].target, warps, stages)
    return Launch(function, tuple(parameters.signature), count)
