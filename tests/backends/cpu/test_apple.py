"""Code for Apple's processors, which nothing here can run, must at least link."""

import re
import struct

import pytest

from tensorweld.backends.cpu.loop_ir import llvm
from tensorweld.backends.cpu.runtime import executor, pool, services, tasks
from tensorweld.backends.cpu.target import Target
from tests.backends.cpu.test_other_targets import functions_of, two_layers
from tests.graphs import RandomGraph

M1 = Target("arm64-apple-darwin23.0.0", "apple-m1", "+neon,+dotprod,+fullfp16")
INTEL = Target("x86_64-apple-darwin23.0.0", "skylake", "+avx,+avx2,+fma,+f16c")
IN_LIBSYSTEM = re.compile(
    r"pthread_(create|attr_(init|destroy|setstacksize))|sched_yield|clock_gettime"
    r"|mem(cpy|move|set)|_*bzero|(sin|cos|fmod)f?|_?_chkstk_darwin"
)


def undefined_in(image):
    """From the symbol table of a 64-bit Mach-O object."""
    magic, commands = struct.unpack_from("<I12xI", image)
    assert magic == 0xFEEDFACF
    at = 32
    for _ in range(commands):
        kind, size, table, count, names = struct.unpack_from("<5I", image, at)
        if kind == 2:
            for name, flags in struct.iter_unpack("<IB11x", image[table : table + 16 * count]):
                if flags == 1:
                    yield image[names + name :].partition(b"\0")[0].decode().removeprefix("_")
        at += size


@pytest.mark.parametrize("target", [M1, INTEL], ids=["m1", "intel"])
def test_objects_need_only_each_other_python_and_the_system_library(target):
    pytest.importorskip("fcntl", reason="The module for macOS needs POSIX.")
    run_tasks = tasks.run_tasks(target)
    parts = pool.take_parts(target, run_tasks)
    functions = [pool.worker(target, parts), pool.share_out(target, parts)]
    functions += [
        executor._enter(target, executor._walk(target, run_tasks)),
        services.share_rows(target),
    ]
    for graph in [two_layers(), *(RandomGraph(seed).graph for seed in range(6))]:
        functions += functions_of(graph, target)
    own = {x.name: x for x in llvm.with_callees(functions)}
    needed = {name for x in own.values() for name in undefined_in(llvm.object_code(x, target))}
    outside = {name for name in needed - own.keys() if not re.match("_?Py", name)}
    assert "pthread_create" in outside
    assert not [name for name in outside if not IN_LIBSYSTEM.fullmatch(name)]
