"""The schedules are right at the vector widths and register counts of other processors."""

import re
from dataclasses import dataclass

import numpy as np
import pytest

from tensorweld import pipeline
from tensorweld.backends.cpu.generate import Generator
from tensorweld.backends.cpu.loop_ir import llvm
from tensorweld.backends.cpu.target import AVX2, AVX512, NEON, Target
from tensorweld.fusion.cost import CPU
from tensorweld.fusion.partition import partition
from tensorweld.ir.graph import Graph
from tensorweld.ir.node import constant, placeholder
from tensorweld.kernel.stage import FusedStep
from tensorweld.ops import host, indexing, maps, reductions, views
from tensorweld.passes.masks.compaction import compact_in_kernels
from tests.graphs import RandomGraph, assert_runs_exactly
from tests.guards import guard_pages


@dataclass(frozen=True)
class Pretending(Target):
    """This processor, scheduled as another. LLVM splits or widens the vectors to fit."""

    width: int

    @property
    def vector_bytes(self):
        return self.width

    @property
    def vector_registers(self):
        return 32

    @property
    def multiplies_by_lane(self):
        return self.width == 16

    def has_quick_gathers(self, dtype):
        return self.width == 64 and AVX512.has_quick_gathers(dtype)

    def has(self, feature):
        return feature == "fma" and super().has(feature)


def pretend(monkeypatch, width, *imitated):
    real = llvm.host_target()
    names = real.triple, real.cpu, real.features
    target = Pretending(*names, width, is_far=real.is_far, imitates=imitated)
    monkeypatch.setattr(pipeline, "host_target", lambda: target)
    return target


@pytest.fixture(params=[16, 64])
def width(request, monkeypatch):
    pretend(monkeypatch, request.param)
    return request.param


def functions_of(graph, target):
    functions = []
    fused, generator = partition(graph, CPU), Generator(target, False, functions.extend)
    generator.stretch([x for x in fused.steps if isinstance(x, FusedStep)], graph.inputs, fused)
    return list(dict.fromkeys(functions))


def two_layers():
    """Its second product can skip zeros. Sums of these small whole numbers are exact."""
    rng, x = np.random.default_rng(0), placeholder("x", "float32", ("n", 29))
    first, second = (rng.integers(-2, 3, s).astype("float32") for s in ((29, 451), (451, 139)))
    return Graph([x], [maps.maximum(x @ constant(first) - 9, 0) @ constant(second)])


@pytest.mark.parametrize("rows", [1, 131])
def test_products_at_another_vector_width(width, rows):
    x = np.random.default_rng(rows).integers(-2, 3, (rows, 29)).astype("float32")
    with guard_pages():
        assert_runs_exactly(two_layers(), [x])


@pytest.mark.parametrize("length", [11, 203, 9001])
def test_sorts_at_another_vector_width(width, length):
    x = placeholder("x", "float64", (2, "n"))
    values = np.random.default_rng(length).standard_normal((2, length)).round(1)
    with guard_pages():
        assert_runs_exactly(Graph([x], [reductions.argsort(x, 1)]), [values])


def test_random_graphs_at_another_vector_width(width):
    for seed in range(20):
        case = RandomGraph(seed + width, steps=8)
        with guard_pages():
            assert_runs_exactly(case.graph, case.arrays)


@pytest.mark.parametrize("target", [AVX2, AVX512, NEON], ids=["avx2", "avx512", "neon"])
def test_random_graphs_compile_without_helper_routines_that_a_process_lacks(target):
    for graph in [two_layers(), *(RandomGraph(seed).graph for seed in range(8))]:
        for function in llvm.with_callees(functions_of(graph, target)):
            assert not any(
                name in llvm.assembly(function, target) for name in ("__trunc", "__extend")
            )


@pytest.mark.parametrize("dtype", ["uint8", "int16", "float32"])
def test_a_product_of_many_transposed_parts_has_code_that_llvm_is_quick_with(dtype):
    parts = [placeholder(f"part_{n}", dtype, (75, 21)) for n in range(12)]
    x = placeholder("x", dtype, (9, 12 * 21))
    right = views.concat([views.matrix_transpose(part) for part in parts], 0)
    graph = Graph([x, *parts], [x @ right])
    texts = [f.text for f in functions_of(graph, AVX512)]
    assert not any(re.search(r"masked\.gather\.v\d+i(8|16)", text) for text in texts)
    assert max(text.count("\n") for text in texts) < 10_000
    rng = np.random.default_rng(0)
    assert_runs_exactly(graph, [rng.integers(0, 3, x.shape).astype(dtype) for x in graph.inputs])


def positive_elements(dtype):
    x = placeholder("x", dtype, ("n",))
    places = host.nonzero(x > 0, count="kept")
    return Graph([x], [indexing.take(x, views.reshape(places, places.shape[1:]), 0)])


@pytest.mark.parametrize("dtype", ["int8", "float64"])
def test_compaction_at_another_vector_width(width, dtype):
    x = np.random.default_rng(0).integers(-2, 3, 9001).astype(dtype)
    with guard_pages():
        assert_runs_exactly(positive_elements(dtype), [x])


@pytest.mark.parametrize("target", [AVX2, AVX512, NEON], ids=["avx2", "avx512", "neon"])
@pytest.mark.parametrize("dtype", ["int16", "float32"])
def test_compaction_takes_one_instruction_only_where_there_is_one(target, dtype):
    graph = compact_in_kernels.run(positive_elements(dtype))
    text = "".join(llvm.assembly(function, target) for function in functions_of(graph, target))
    assert ("compress" in text) == (target is AVX512 and dtype == "float32")
