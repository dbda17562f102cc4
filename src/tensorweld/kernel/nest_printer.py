"""Nests as loops that a person can read. Versions of an array have one name."""

from collections.abc import Iterable, Iterator

from tensorweld.ir.checks import Check
from tensorweld.ir.element import Expr, Literal, Load
from tensorweld.ir.node import Tensor, TensorType
from tensorweld.kernel.nest import Block, Branch, Copy, Define, Loop, Nest
from tensorweld.kernel.printer import StagePrinter
from tensorweld.kernel.stage import Kernel, Stage
from tensorweld.printable import printable


def format_nest(nest: Nest) -> str:
    printer = _NestPrinter(nest)
    header = [f"# {name}: {x.type}" for x, name in printer.names.items()]
    return "\n".join(map(printable, [*header, *printer.block(nest.block)]))


def _indented(lines: Iterable[str]) -> list[str]:
    return [f"  {line}" for line in lines] or ["  pass"]


class _Statement(StagePrinter):
    def __init__(self, stage: Stage, nest: "_NestPrinter") -> None:
        super().__init__(stage, nest.names, {})
        self._nest = nest

    def element(self, load: Load) -> str:
        name = self.names[load.tensor] = self._nest.name(load.tensor)
        return super().element(load) if load.tensor in self._nest.homes else name


class _NestPrinter:
    def __init__(self, nest: Nest) -> None:
        self.homes = nest.homes
        self.names = {x: f"in{n}" for n, x in enumerate(nest.operands.values())}
        self.names |= {x: f"out{n}" for n, x in enumerate(nest.results)}

    def name(self, x: Tensor) -> str:
        fresh = f"{'t' if x in self.homes else 's'}{len(self.names)}"
        return self.names.setdefault(self.homes.get(x, x), fresh)

    def text(self, expr: Expr) -> str:
        printer = _Statement(Stage(Tensor(TensorType(expr.dtype, ())), (), expr, ()), self)
        text = printer.expr(expr)
        return "; ".join([*printer.statements, text])

    def assigned(self, pairs: Iterable[tuple[Tensor, Expr]]) -> list[str]:
        named = [(self.name(x), self.text(value)) for x, value in pairs]
        return [" = ".join(map(", ".join, zip(*named, strict=True)))] if named else []

    def block(self, block: Block) -> Iterator[str]:
        for statement in block:
            match statement:
                case Stage():
                    yield from _Statement(statement, self).lines(Kernel.of(statement, ()))
                case Copy(stage):
                    yield f"{self.name(stage.tensor)} starts as {self.name(stage.reads[0])}"
                case Define(name, value):
                    yield f"{name} = {self.text(value)}"
                case Check():
                    yield f"check {statement}"
                case Loop():
                    yield from self.loop(statement)
                case Branch():
                    for side, head in enumerate([f"if {self.text(statement.condition)}:", "else:"]):
                        lines = list(self.block(statement.arms[side]))
                        lines += self.assigned((x, arms[side]) for x, arms in statement.registers)
                        yield from (head, *_indented(lines))

    def loop(self, loop: Loop) -> Iterator[str]:
        self.names.update({x.last: self.name(x.current) for x in loop.registers})
        yield from self.assigned((x.current, x.first) for x in loop.registers)
        head = f"{'parallel ' * loop.is_shared}for {loop.number} < {self.text(loop.trips)}"
        head += "" if isinstance(loop.going, Literal) else f" if {self.text(loop.going)}"
        yield f"{head}:"
        lines = list(self.block(loop.body))
        lines += self.assigned((x.current, x.following) for x in loop.registers)
        for home, swap in loop.swaps.items():
            lines.append(f"{self.name(home)} takes the memory of {self.name(swap.source)}")
        if not isinstance(loop.goes_on, Literal) or not loop.goes_on.value:
            lines.append(f"go on if {self.text(loop.goes_on)}")
        yield from _indented(lines)
