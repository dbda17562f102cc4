"""The schedules are right at the vector widths and register counts of other processors."""

from dataclasses import dataclass

import pytest

from tensorweld import pipeline
from tensorweld.backends.cpu import llvm
from tensorweld.backends.cpu.generate import generate
from tensorweld.backends.cpu.target import AVX2, AVX512, NEON, Target
from tensorweld.fusion.cost import CPU
from tensorweld.fusion.partition import partition
from tensorweld.runtime.guards import guard_pages
from tensorweld.runtime.layout import functions_of
from tests.graphs import RandomGraph, assert_runs_exactly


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

    def has(self, feature):
        return feature == "fma" and super().has(feature)


@pytest.mark.parametrize("width", [16, 64])
def test_random_graphs_at_another_vector_width(width, monkeypatch):
    host = llvm.host_target()
    target = Pretending(host.triple, host.cpu, host.features, width)
    monkeypatch.setattr(pipeline, "host_target", lambda: target)
    for seed in range(20):
        case = RandomGraph(seed + width, steps=8)
        with guard_pages():
            assert_runs_exactly(case.graph, case.arrays)


@pytest.mark.parametrize("target", [AVX2, AVX512, NEON], ids=["avx2", "avx512", "neon"])
def test_random_graphs_compile_without_helper_routines_that_a_process_lacks(target):
    for seed in range(8):
        program = generate(partition(RandomGraph(seed).graph, CPU), target, None)
        for function in llvm.with_callees(functions_of(program)):
            assert not any(
                name in llvm.assembly(function, target) for name in ("__trunc", "__extend")
            )
