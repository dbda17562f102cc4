"""Element expressions as instructions, at one point of a loop nest."""

from dataclasses import replace
from functools import reduce

from tensorweld.backends.cpu.elements import access, arithmetic
from tensorweld.backends.cpu.elements.lookups import look_up
from tensorweld.backends.cpu.elements.site import INT32, INT64, Site, innermost_last
from tensorweld.backends.cpu.loop_ir.values import SMALL, Type, Value
from tensorweld.ir.element import Apply, Expr, Guard, Literal, Load, Lookup, Position
from tensorweld.ir.size import Size, provably_at_most
from tensorweld.kernel.traverse import axes_in


class Point(Site):
    def look_up(self, atom: Lookup) -> Value:
        return look_up(self, atom, self.value(atom.source))

    def value(self, expr: Expr) -> Value:
        """A scalar if it is the same in every lane."""
        if (value := self.memo.get(expr)) is not None:
            return value
        match expr:
            case Apply(op, operands, dtype):
                values = [self.value(x) for x in operands]
                value = arithmetic.apply(op.name, values, operands[0].dtype, dtype)
            case Load(tensor) if tensor in self.held:
                value = self.held[tensor]
            case Literal(number, dtype):
                value = self.code.constant(number, Type(dtype.widened))
            case Position(size):
                value = self.index(size)
            case Load() | Guard():
                value = self._fetch(expr)
        self.memo[expr] = value
        return value

    def _fetch(self, expr: Load | Guard) -> Value:
        def fetch() -> Value:
            if isinstance(expr, Guard):
                return self._guarded(expr)
            return access.load(self, expr.tensor, expr.index)

        if self.fetched is None:
            return fetch()
        key = expr, frozenset((axis, self.resolve(axis.size)) for axis in axes_in(expr))
        if key not in self.fetched:
            self.fetched[key] = fetch()
        return self.fetched[key]

    def _guarded(self, expr: Guard) -> Value:
        tests = []
        for margin in () if expr in self.spared else expr.margins:
            resolved = self.resolve(margin)
            if provably_at_most(resolved, -1):
                return self.value(expr.outside)
            if not provably_at_most(0, resolved):
                tests.append(self._holds(margin))
        if not tests:
            return self.value(expr.inside)
        holds = reduce(Value.__and__, sorted(tests, key=innermost_last))
        arms = [(expr.inside, holds), (expr.outside, ~holds)]
        default = next((arm.value for arm, _ in arms if isinstance(arm, Literal)), 0)
        if isinstance(expr.inside, Literal):
            del arms[0]
        elif isinstance(expr.outside, Literal):
            del arms[1]
        result = self.code.variable(default, Type(expr.dtype.widened, self.lanes))
        for arm, chosen in arms:
            inner = replace(self, memo=dict(self.memo), fetched=None, square=None)
            if chosen.lanes > 1:
                mask = chosen if self.mask is None else chosen & self.mask
                with self.code.when(self.code.any(mask)):
                    value = replace(inner, mask=mask).value(arm)
                    result.set(self.code.select(chosen, value, result.get()))
            else:
                with self.code.when(chosen):
                    result.set(inner.value(arm))
        return result.get()

    def _holds(self, margin: Size) -> Value:
        margin = self.resolve(margin)
        strided = self.strided(margin)
        if strided is None or strided.step.constant is None or abs(strided.step.constant) > 1024:
            return self.evaluate(margin, INT64) >= 0
        if strided.step.constant == 0:
            return strided.first >= 0
        first = self.code.maximum(self.code.minimum(strided.first, SMALL), -SMALL).to(INT32)
        return self.lane_numbers(INT32) * -int(strided.step.constant) <= first
