"""The sizes that a plan was made for, and when a call is too far from them.

The answer depends on the call alone, so the calls before it cannot change its bits.
"""

from __future__ import annotations

import math
from typing import NamedTuple

from tensorweld.ir.graph import Graph
from tensorweld.ir.size import Size, evaluate, symbols_of
from tensorweld.ir.verifier import defined_symbols
from tensorweld.kernel.typical import Typical
from tensorweld.plan.backend import Sizes

_FAR = 32
"""Times more, or fewer, than a size's typical value."""
_TINY, _LARGE, _HUGE = 1 << 16, 1 << 18, 1 << 20
"""Elements in the largest value. A tiny plan is serial, and only a large call repays compiling."""
_SPACING = 8
"""Between the sizes for which further plans are made."""


class Tuning(NamedTuple):
    typical: dict[str, int]
    seen: tuple[str, ...]
    """The sizes whose typical value is more than a guess."""
    elements: tuple[Size, ...]
    """Of the values whose size follows from the inputs."""
    is_tiny: bool = False

    @staticmethod
    def of(graph: Graph) -> Tuning:
        names, likely = defined_symbols(graph.inputs), Typical(graph)
        shapes = dict.fromkeys(
            x.shape for node in graph.nodes for x in (*node.inputs, *node.outputs)
        )
        varying = (s for s in shapes if (own := symbols_of(*s)) and set(own).issubset(names))
        tuning = Tuning(
            {name: likely.of_symbol(name) for name in names},
            tuple(name for name in graph.typical if name in names),
            tuple(dict.fromkeys(map(math.prod, varying))),
        )
        return tuning._replace(is_tiny=tuning._largest(tuning.typical) <= _TINY)

    def better_for(self, sizes: Sizes) -> dict[str, int] | None:
        """Other typical sizes, if these would not suit the call."""
        far = [name for name, size in self.typical.items() if sizes[name] > _FAR * size]
        small = [name for name in self.seen if sizes[name] * _FAR < self.typical[name]]
        if not (far or small or self.is_tiny) or (largest := self._largest(sizes)) < _LARGE:
            return None
        changed = list(self.typical) if self.is_tiny else far + small * (largest >= _HUGE)
        return self.typical | {name: _rounded(sizes[name]) for name in changed} if changed else None

    def _largest(self, sizes: Sizes) -> int:
        return max([evaluate(count, sizes) for count in self.elements], default=0)


def _rounded(size: int) -> int:
    """To 1, 2, 16, 128, 1024 and so on."""
    return 1 if size < 2 else int(2 * _SPACING ** round(math.log(size / 2, _SPACING)))
