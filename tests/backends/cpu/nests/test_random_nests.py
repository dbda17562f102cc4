import numpy as np
import pytest

from tensorweld.ir.interpreter import interpret
from tensorweld.kernel.nest import NestStep
from tensorweld.ops.bodies import is_control
from tensorweld.options import Options
from tensorweld.pipeline import compile_graph
from tests.backends.cpu.nests.programs import Program
from tests.graphs import assert_same
from tests.guards import guard_pages

SEEDS = [*range(4), *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(4, 40))]


@pytest.mark.parametrize("seed", SEEDS)
def test_random_loops_branches_and_writes_agree_with_the_reference(seed):
    program = Program(seed)
    with guard_pages():
        executable = compile_graph(program.graph, Options(), overwrites=program.overwrites)
    fused = executable.first.fused
    controls = [step for step in fused.steps if any(map(is_control, step.nodes))]
    assert all(isinstance(step, NestStep) for step in controls)
    for n in (1, 2, 7):
        arrays, before = program.arrays(n), program.arrays(n)
        found = executable.run(arrays) + [arrays[position] for position in program.overwrites]
        assert_same(found, interpret(program.graph, before))
        kept = set(range(len(arrays))) - set(program.overwrites)
        assert all(np.array_equal(arrays[position], before[position]) for position in kept)
