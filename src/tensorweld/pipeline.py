"""Every stage of compilation, in order."""

from __future__ import annotations

import os
from collections.abc import Collection, Iterable
from importlib.util import find_spec
from typing import TYPE_CHECKING

from tensorweld.backends.cpu.generate import generate
from tensorweld.backends.cpu.loop_ir.llvm import host_target
from tensorweld.backends.cpu.program import Program
from tensorweld.backends.cpu.runtime.executable import CpuExecutable
from tensorweld.backends.cpu.runtime.objects import Progress
from tensorweld.errors import InputError, UnsupportedError
from tensorweld.fusion.cost import CPU, GPU
from tensorweld.fusion.custom_ops import inline_fragments
from tensorweld.fusion.partition import Partition, partition
from tensorweld.fusion.winograd import winograd
from tensorweld.ir.graph import Graph
from tensorweld.ir.verifier import sizes_defined_in, verify
from tensorweld.limits import check_graph
from tensorweld.options import Options
from tensorweld.passes import runner
from tensorweld.passes.algebra import simplify
from tensorweld.passes.byte_products import byte_products
from tensorweld.passes.channel_groups import ungroup_channels
from tensorweld.passes.conv_scales import fold_conv_scales
from tensorweld.passes.folding import fold_constants
from tensorweld.passes.gram import halve_gram_products
from tensorweld.passes.half_products import narrow_products, widen_late
from tensorweld.passes.integer_products import integer_products
from tensorweld.passes.runner import Pass, inside_regions
from tensorweld.passes.sharing import share_subexpressions
from tensorweld.plan.executable import Executable
from tensorweld.plan.plan import Plan

if TYPE_CHECKING:
    from tensorweld.backends.cuda.runtime.executable import CudaExecutable

__all__ = ["Executable", "compile_graph", "run_passes"]


def built_in_passes(options: Options) -> list[Pass]:
    clean_up = [fold_constants, simplify, fold_constants, share_subexpressions]
    rewrites: list[Pass] = [integer_products, ungroup_channels, *clean_up, fold_conv_scales]
    if options.device == "cuda":
        rewrites[:0] = [narrow_products(options.exact), widen_late(rounds=not options.exact)]
    else:
        rewrites.insert(0, widen_late(rounds=False))
        rewrites.append(halve_gram_products)
        rewrites += [byte_products, *clean_up] if host_target().has_byte_products else []
        rewrites += [] if options.exact else [winograd(CPU), fold_constants]
    return [inline_fragments, *map(inside_regions, rewrites)]


def compile_graph(source: Graph, options: Options, progress: Progress | None = None) -> Executable:
    """`progress(done, total)` is called while kernels compile."""
    check_graph(source)
    verify(source)
    graph = runner.run_passes(source, [*options.passes, *built_in_passes(options)], options.verbose)
    executable: Executable
    if options.device == "cuda":
        executable = _cuda_executable(source, graph, options, ())
        executable.warm_up(progress)
    else:
        fused = partition(graph, CPU, options.fuse)
        program = _cpu_program(fused, options, ())
        plan = Plan(program, options.threads, progress)
        executable = CpuExecutable(source, graph, fused, program, plan)
    if report_wanted():
        print(executable.report())
    return executable


def _cpu_program(fused: Partition, options: Options, outer_sizes: Collection[str]) -> Program:
    sizes = {*outer_sizes, *sizes_defined_in(fused.graph)}

    def compile_body(body: Graph) -> Program:
        body = runner.run_passes(body, built_in_passes(options), options.verbose, sizes)
        return _cpu_program(partition(body, CPU, options.fuse), options, sizes)

    return generate(fused, host_target(), compile_body)


def _cuda_executable(
    source: Graph, graph: Graph, options: Options, outer_sizes: Collection[str]
) -> CudaExecutable:
    if missing := [name for name in ("torch", "triton") if find_spec(name) is None]:
        raise UnsupportedError(
            f"device='cuda' needs {' and '.join(missing)}. Install tensorweld's `cuda` extra."
        )
    from tensorweld.backends.cuda.runtime.executable import CudaExecutable

    fused = partition(graph, GPU, options.fuse)
    sizes = {*outer_sizes, *sizes_defined_in(fused.graph)}

    def compile_body(body: Graph) -> CudaExecutable:
        passed = runner.run_passes(body, built_in_passes(options), options.verbose, sizes)
        return _cuda_executable(body, passed, options, sizes)

    return CudaExecutable(source, graph, fused, options.exact, compile_body)


def run_passes(graph: Graph, passes: Iterable[Pass], verbose: bool = False) -> Graph:
    """Run passes in order, verifying the graph after each. `verbose` prints it before each."""
    if not isinstance(graph, Graph):
        raise InputError(f"run_passes takes a tw.Graph, not {type(graph).__name__}.")
    result = runner.run_passes(graph, passes, verbose)
    if report_wanted():
        compile_graph(result, Options())
    return result


def report_wanted() -> bool:
    return os.environ.get("TENSORWELD_FUSION_REPORT") == "1"
