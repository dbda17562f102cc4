"""Everyday snippets, whatever they hold. None may be much slower than the plain function."""

import contextlib
import io
import warnings
from functools import partial

from benchmarks.notebook import SNIPPETS, arguments
from benchmarks.workload import OURS, Call, Group, Row


def _call(name: str, is_jitted: bool) -> Call:
    function, args = SNIPPETS[name], arguments(SNIPPETS[name], 2_000_003)
    if is_jitted:
        import tensorweld as tw

        warnings.simplefilter("ignore", tw.BreakWarning)
        function = tw.jit(function)

    def run() -> object:
        with contextlib.redirect_stdout(io.StringIO()):
            return function(*args)

    return run


def _row(name: str) -> Row:
    engines = {"NumPy": partial(_call, name, False), OURS: partial(_call, name, True)}
    return Row(name.replace("_", " "), engines, target=0.9, tolerance=1e-6)


GROUP = Group("Notebook snippets", list(map(_row, SNIPPETS)), target=1)
