"""Kernels as loops that a person can read."""

from collections import Counter
from collections.abc import Iterable

from tensorweld.ir.element import (
    Accumulate,
    Apply,
    Axis,
    Contract,
    Expr,
    Guard,
    Literal,
    Load,
    Position,
    Reduce,
    Scan,
    Scatter,
    Sort,
)
from tensorweld.ir.node import Tensor
from tensorweld.ir.size import Atom, Size, substitute
from tensorweld.kernel.stage import FusedStep, Kernel, Stage
from tensorweld.kernel.traverse import lookups_in
from tensorweld.printable import printable

_INFIX = {"add": "+", "sub": "-", "mul": "*", "div": "/", "less": "<", "less_equal": "<="}


def format_step(step: FusedStep) -> str:
    names = {x: f"in{n}" for n, x in enumerate(step.inputs)}
    names |= {stage.tensor: f"t{n}" for n, stage in enumerate(step.stages)}
    names |= {x: f"out{n}" for n, x in enumerate(step.outputs)}
    lines = [f"# {names[x]}: {x.type} {x.name}".rstrip() for x in (*step.inputs, *step.outputs)]
    for kernel in step.kernels:
        row = [Axis(f"p{n}", extent) for n, extent in enumerate(kernel.dims)]
        lines.append(f"parallel for {_ranges(row) or 'one row'}:")
        for stage in kernel.stages:
            binding = kernel.bind_rows(stage, [axis.size for axis in row])
            lines += [f"  {line}" for line in StagePrinter(stage, names, binding).lines(kernel)]
    return "\n".join(map(printable, lines))


def _ranges(axes: Iterable[Axis]) -> str:
    return ", ".join(f"{axis} < {axis.extent}" for axis in axes if axis.extent != 1)


class StagePrinter:
    def __init__(self, stage: Stage, names: dict[Tensor, str], binding: dict[Atom, Size]) -> None:
        self.stage, self.names, self.binding = stage, names, binding
        self.uses = Counter(
            x for e in stage.expressions if isinstance(e, Apply) for x in e.operands
        )
        self.named: dict[Expr, str] = {}
        self.statements: list[str] = []

    def lines(self, kernel: Kernel) -> list[str]:
        stage, body = self.stage, self.stage.body
        index = tuple(axis.position for axis in stage.axes)
        left = self.expr(Load(stage.tensor, index))
        over = _ranges(Axis(x.name, substitute(x.extent, self.binding)) for x in stage.over)
        match body:
            case Reduce():
                right = f"fold({body.combine.name}, {self.expr(body.value)} for {over})"
            case Accumulate():
                right = f"accumulate({body.combine.name}, {self.expr(body.value)})"
            case Contract():
                right = f"sum({self.expr(body.left)} * {self.expr(body.right)} for {over})"
                right += f" if {self.expr(body.needed)}" if body.needed else ""
            case Scan():
                along = stage.axes[body.axis]
                scaling = "" if body.factor is None else f", total * {self.expr(body.factor)}"
                right = f"scan({body.combine.name}{scaling}, {self.expr(body.value)} along {along})"
            case Sort():
                name = (
                    f"sort_from_{body.skipped}"
                    if body.skipped
                    else "sort"
                    if body.gives_values
                    else "argsort" + "_falling" * body.falling
                )
                run = f"for {over}" if over else f"along {stage.axes[body.axis]}"
                right = f"{name}({self.expr(body.value)} {run})"
            case Scatter():
                left = self.expr(Load(stage.tensor, body.target.index))
                how = body.combine.name if body.combine else "replace"
                how, test = ("pack", f" if {self.expr(body.kept)}") if body.kept else (how, "")
                right = self.expr(body.value)
                if over or how != "replace":
                    right = f"{how}({right} for {over or 'one element'}{test})"
            case _:
                right = self.expr(body)
        statements = [*self.statements, f"{left} = {right}"]
        inner = "" if isinstance(body, Scatter) else _ranges(kernel.inner_axes(stage))
        return [f"for {inner}:", *(f"  {line}" for line in statements)] if inner else statements

    def size(self, size: Size) -> str:
        for atom in lookups_in([size]):
            if atom not in self.binding:
                source, name = self.expr(atom.source), f"j{len(self.statements)}"
                self.statements.append(f"{name} = {'clamp' if atom.clamp else 'check'}({source})")
                self.binding[atom] = Axis(name, atom.extent).size
        return str(substitute(size, self.binding))

    def element(self, load: Load) -> str:
        return f"{self.names[load.tensor]}[{', '.join(map(self.size, load.index))}]"

    def expr(self, expr: Expr) -> str:
        if expr in self.named:
            return self.named[expr]
        match expr:
            case Literal():
                return f"{expr.value:.8g}" if expr.dtype.is_float else str(expr.value)
            case Position():
                return f"({self.size(expr.value)})"
            case Load():
                text = self.element(expr)
            case Guard():
                test = " and ".join(f"{self.size(margin)} >= 0" for margin in expr.margins)
                text = f"({self.expr(expr.inside)} if {test} else {self.expr(expr.outside)})"
            case Apply():
                operands, name = [self.expr(x) for x in expr.operands], expr.op.name
                text = f"{expr.dtype if name == 'cast' else name}({', '.join(operands)})"
                if name in _INFIX:
                    text = f"({f' {_INFIX[name]} '.join(operands)})"
        if self.uses[expr] < 2 and len(text) < 80:
            return text
        self.named[expr] = name = f"v{len(self.statements)}"
        self.statements.append(f"{name} = {text}")
        return name
