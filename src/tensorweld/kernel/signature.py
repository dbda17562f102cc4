"""A kernel's structure as a key, so that equal layers are scheduled once."""

from collections.abc import Hashable
from dataclasses import fields

from tensorweld.ir.element import Axis, Body, Literal, Lookup
from tensorweld.ir.node import Tensor
from tensorweld.ir.size import Atom, Poly, Size, substitute
from tensorweld.kernel.layout import Layouts
from tensorweld.kernel.stage import Kernel
from tensorweld.kernel.traverse import lookups_in


def signature(kernel: Kernel, layouts: Layouts) -> tuple[Hashable, list[Tensor]]:
    """The key, and the kernel's tensors. Kernels with one key differ only in that list."""
    tensors: dict[Tensor, int] = {}
    numbers: dict[Body | Lookup, int] = {}
    stand_ins: dict[Atom, Size] = {}
    entries: list[Hashable] = []

    def number(item: Body | Lookup, entry: Hashable) -> int:
        entries.append(entry)
        return numbers.setdefault(item, len(entries))

    def describe(item: object) -> Hashable:
        match item:
            case Tensor():
                return tensors.setdefault(item, len(tensors))
            case tuple():
                return tuple(map(describe, item))
            case Poly():
                for atom in lookups_in([item]):
                    if atom not in stand_ins:
                        entry = describe((atom.source, atom.extent, atom.clamp))
                        stand_ins[atom] = Axis(f"lookup{number(atom, entry)}", atom.extent).size
                return substitute(item, stand_ins)
            case Literal():
                return repr(item)  # Unlike ==, this tells the two zeros apart.
            case _ if isinstance(item, Body):
                if item not in numbers:
                    parts = tuple(getattr(item, field.name) for field in fields(item))
                    number(item, (type(item).__name__, describe(parts)))
                return numbers[item]
        assert isinstance(item, Hashable)
        return item

    stages = tuple(
        (x.tensor, x.axes, x.body, kernel.rows[x], kernel.stops.get(x), x.nodes[-1].op.kind)
        for x in kernel.stages
    )
    structure = describe((stages, kernel.dims, kernel.batch_rank, kernel.stored))
    types = tuple((x.type, layouts.order(x), x.value is None) for x in tensors)
    return (structure, tuple(entries), types), list(tensors)
