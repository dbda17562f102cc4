"""Every stage of compilation, in order."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable, Sequence
from functools import partial
from importlib.util import find_spec

from tensorweld.backends.cpu.backend import CpuBackend
from tensorweld.backends.cpu.loop_ir.llvm import host_target
from tensorweld.backends.cpu.products.instructions import quickest, without_units
from tensorweld.backends.cpu.target import Target
from tensorweld.cache.plans import PlanEntry
from tensorweld.errors import InputError, UnsupportedError
from tensorweld.fusion.cost import CPU, GPU
from tensorweld.fusion.custom_ops import inline_fragments
from tensorweld.fusion.partition import Partition, largest_in_memory, partition
from tensorweld.fusion.precision import lower_products
from tensorweld.fusion.winograd import winograd
from tensorweld.ir.dtype import DType
from tensorweld.ir.graph import Graph
from tensorweld.ir.node import Kind, Node, Tensor
from tensorweld.ir.verifier import sizes_defined_in, verify
from tensorweld.limits import check_graph
from tensorweld.options import Options, precision_in_torch, report_wanted
from tensorweld.passes import runner
from tensorweld.passes.algebra import simplify
from tensorweld.passes.byte_products import byte_products
from tensorweld.passes.channel_groups import ungroup_channels
from tensorweld.passes.complex_pairs import without_complex
from tensorweld.passes.conv_scales import fold_conv_scales
from tensorweld.passes.folding import fold_constants
from tensorweld.passes.gram import halve_gram_products
from tensorweld.passes.half_products import narrow_products, widen_late
from tensorweld.passes.integer_products import integer_products
from tensorweld.passes.loops import simplify_loops
from tensorweld.passes.masks.compaction import compact_in_kernels
from tensorweld.passes.masks.selects import select_by_masks
from tensorweld.passes.packed_weights import keep_weights_packed
from tensorweld.passes.runner import Pass, inside_regions
from tensorweld.passes.sharing import share_subexpressions
from tensorweld.passes.sorts import narrow_sorts
from tensorweld.passes.write_backs import shorten_write_backs
from tensorweld.plan.backend import Backend, Progress
from tensorweld.plan.compilation import Compilation, Stored
from tensorweld.plan.executable import Executable
from tensorweld.plan.layout import Pairing
from tensorweld.plan.waiting import showing_time


def precision_of(options: Options) -> str:
    """A GPU's arrays are torch's, so there its setting is the default."""
    return options.precision or (precision_in_torch() if options.device == "cuda" else "float32")


def _target_for(options: Options) -> Target:
    """The bfloat16 units flush denormals."""
    is_exact = options.exact and options.precision != "bfloat16"
    return without_units(host_target(), DType.BFLOAT16) if is_exact else host_target()


def _halves_with_a_unit(options: Options) -> tuple[DType, ...]:
    if options.device == "cuda":
        return DType.FLOAT16, DType.BFLOAT16
    return (DType.BFLOAT16,) if quickest(_target_for(options), DType.BFLOAT16) else ()


def built_in_passes(options: Options) -> list[Pass]:
    clean_up = [fold_constants, simplify, fold_constants, share_subexpressions]
    packing = keep_weights_packed(has_panels=options.device != "cuda")
    rewrites: list[Pass] = [
        integer_products,
        packing,
        ungroup_channels,
        *clean_up,
        fold_conv_scales,
    ]
    halves, on_gpu = _halves_with_a_unit(options), options.device == "cuda"
    rewrites[:0] = [
        narrow_products(halves, options.exact),
        widen_late(() if options.exact else halves, keeps_weights=options.exact or not on_gpu),
    ]
    if on_gpu:
        rewrites += [byte_products(DType.INT8), *clean_up]
    else:
        rewrites.insert(0, compact_in_kernels)
        rewrites += [halve_gram_products, narrow_sorts]
        for dtype in [x for x in (DType.UINT8, DType.INT8) if quickest(host_target(), x)][:1]:
            rewrites += [byte_products(dtype), *clean_up]
        rewrites += [] if options.exact else [winograd(CPU), fold_constants]
    if precision_of(options) == "bfloat16":
        rewrites += [lower_products(DType.BFLOAT16 in halves), *clean_up]
    return [inline_fragments, select_by_masks, shorten_write_backs, *map(inside_regions, rewrites)]


def optimised(source: Graph, options: Options) -> Graph:
    """The graph after the passes. Its complex inputs and outputs have become pairs of reals."""
    check_graph(source)
    verify(source)
    graph = without_complex(runner.run_passes(source, options.passes, options.verbose))
    loops = simplify_loops(partial(_footprint, options) if options.fuse else None)
    graph = runner.run_passes(graph, [loops, *built_in_passes(options)], options.verbose)
    return _with_optimised_bodies(graph, options, ())


def _with_optimised_bodies(graph: Graph, options: Options, outer_sizes: Collection[str]) -> Graph:
    def rule(node: Node) -> tuple[Tensor, ...] | None:
        bodies = {name: x for name, x in node.attrs.items() if isinstance(x, Graph)}
        if not bodies:
            return None
        attrs, types = dict(node.attrs), [x.type for x in node.outputs]
        passes = built_in_passes(options) if node.op.kind is Kind.HOST else []
        for name, body in bodies.items():
            body = runner.run_passes(body, passes, options.verbose, sizes)
            attrs[name] = _with_optimised_bodies(body, options, sizes)
        return Node(node.op, node.inputs, attrs, types, node.checks, node.provenance).outputs

    sizes = {*outer_sizes, *sizes_defined_in(graph)}
    has_bodies = any(node.op.kind in (Kind.HOST, Kind.REGION) for node in graph.nodes)
    return graph.rewrite(rule) if has_bodies else graph


def fused(graph: Graph, options: Options, overwrites: Sequence[int] = ()) -> Partition:
    return partition(graph, GPU if options.device == "cuda" else CPU, options.fuse, overwrites)


def _footprint(options: Options, graph: Graph) -> int:
    for step in built_in_passes(options):
        graph = step.run(graph)
    return largest_in_memory(fused(graph, options))


def _fuser(options: Options) -> Callable[[Graph, Sequence[int]], Partition]:
    return lambda graph, overwrites: fused(graph, options, overwrites)


def backend_for(options: Options) -> Backend:
    if options.device == "cpu":
        return CpuBackend(_target_for(options), options.threads, options.exact)
    if missing := [name for name in ("torch", "triton") if find_spec(name) is None]:
        raise UnsupportedError(
            f"device='cuda' needs {' and '.join(missing)}. Install tensorweld's `cuda` extra."
        )
    from tensorweld.backends.cuda.backend import CudaBackend

    return CudaBackend(options.exact, precision_of(options) != "float32")


def _compile(
    options: Options,
    overwrites: Sequence[int],
    source: Graph,
    progress: Progress | None = None,
    cached: bool = True,
) -> Compilation:
    with showing_time(progress is None):
        return _compilation(options, overwrites, source, progress, cached)


def _compilation(
    options: Options,
    overwrites: Sequence[int],
    source: Graph,
    progress: Progress | None,
    cached: bool,
) -> Compilation:
    graph, backend = optimised(source, options), backend_for(options)
    pairing = Pairing.of(source)
    entry = (
        PlanEntry.of(graph, backend, options.fuse, tuple(overwrites), pairing) if cached else None
    )
    stored = entry.read() if entry else None
    compilation = Compilation(
        lambda: graph, _fuser(options), backend, overwrites, stored, progress, pairing
    )
    if entry and not stored:
        entry.write(compilation.stored.without_constants())
    if report_wanted():
        print(compilation.report(len(source.nodes), {}))
    return compilation


def compile_graph(
    source: Graph,
    options: Options,
    progress: Progress | None = None,
    cached: bool = True,
    overwrites: Sequence[int] = (),
) -> Executable:
    """`progress(done, total)` is called while kernels compile.

    A caller that keeps the whole model on disk has no need for the plan to be `cached` too.

    The last outputs are not returned, but written into the inputs at the positions `overwrites`.
    Those must be writable, and share no memory with any other.
    """
    first = _compile(options, overwrites, source, progress, cached)
    return Executable(lambda: source, first, partial(_compile, options, overwrites))


def restore(source: Callable[[], Graph], options: Options, stored: Stored) -> Executable:
    """The graph is asked for only by what the stored plan cannot do."""
    backend, overwrites = backend_for(options), stored.layout.overwrites
    first = Compilation(
        lambda: optimised(source(), options), _fuser(options), backend, overwrites, stored
    )
    return Executable(source, first, partial(_compile, options, overwrites))


def run_passes(graph: Graph, passes: Iterable[Pass], verbose: bool = False) -> Graph:
    """Run passes in order, verifying the graph after each. `verbose` prints it before each."""
    if not isinstance(graph, Graph):
        raise InputError(f"run_passes takes a tw.Graph, not {type(graph).__name__}.")
    result = runner.run_passes(graph, passes, verbose)
    if report_wanted():
        compile_graph(result, Options())
    return result
