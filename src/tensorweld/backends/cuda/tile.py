"""Element expressions on a tile of lanes, computed on demand.

A load of another stage of the kernel becomes that stage's body, at the index that is asked for.
Equal requests share one value, so a row that fits in a tile is read once and stays in registers.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field, replace

from tensorweld.backends.cuda.arithmetic import (
    BOOL,
    INT64,
    apply,
    cast,
    literal,
    one_plus_erf,
    select,
)
from tensorweld.backends.cuda.code import Code, Value, shape_of
from tensorweld.backends.cuda.indices import Indices, index_type
from tensorweld.backends.cuda.launch import Parameters
from tensorweld.backends.cuda.target import Ceilings
from tensorweld.ir.dtype import DType
from tensorweld.ir.element import Apply, Expr, Guard, Index, Literal, Load, Lookup, Position
from tensorweld.ir.node import Tensor
from tensorweld.ir.size import Atom, Size, provably_at_most, provably_nonnegative, substitute
from tensorweld.kernel.layout import Layouts
from tensorweld.kernel.stage import Stage
from tensorweld.kernel.traverse import lookups_in
from tensorweld.ops import maps

# Python's stack limits how deep a chain of stages can be followed.
_DEEPEST = 150


class Unfit(Exception):
    """A stage cannot be computed where it is read, or not cheaply, and must go through memory."""

    def __init__(self, stage: Stage) -> None:
        self.stage = stage


@dataclass(frozen=True)
class Place:
    """Where a stage's axes are, and the conditions without which it must read no memory."""

    binding: dict[Atom, Size]
    guards: frozenset[Value] = frozenset()
    values: dict[Expr, Value] = field(default_factory=dict)

    def at(self, more: Mapping[Atom, Size]) -> Place:
        return Place({**self.binding, **more}, self.guards)

    def under(self, conditions: Iterable[Value]) -> Place:
        return Place(dict(self.binding), self.guards.union(conditions))


class Tile:
    def __init__(
        self,
        code: Code,
        parameters: Parameters,
        ceiling: Ceilings,
        layouts: Layouts,
        stages: Mapping[Tensor, Stage],
        fold: Callable[[Stage, Place], Value],
    ) -> None:
        """`stages` are those that are not in memory. `fold` computes one that is not a map."""
        self.code, self.parameters, self.ceiling = code, parameters, ceiling
        self.layouts, self.stages, self._fold = layouts, stages, fold
        self.indices = Indices(code, ceiling, parameters)
        self.known: dict[tuple[Tensor, Index, frozenset[Value]], Value] = {}
        self._depth = 0

    def resolve(self, size: Size, place: Place) -> Size:
        for atom in lookups_in([size]):
            if atom not in place.binding:
                place.binding[atom] = self._look_up(atom, place)
        return substitute(size, place.binding)

    def index(self, index: Index, place: Place) -> Index:
        return tuple([self.resolve(i, place) for i in index])

    def value(self, expr: Expr, place: Place) -> Value:
        if (value := place.values.get(expr)) is not None:
            return value
        self._depth += 1
        match expr:
            case Apply(maps.add, (Apply(maps.erf, (x,)), Literal(1)), DType.FLOAT32) | Apply(
                maps.add, (Literal(1), Apply(maps.erf, (x,))), DType.FLOAT32
            ):
                value = one_plus_erf(self.code, self.value(x, place))
            case Apply(op, operands, dtype):
                values = [self.value(x, place) for x in operands]
                value = apply(self.code, op.name, *values, dtype=dtype)
            case Load(tensor, index):
                value = self.element(tensor, self.index(index, place), place.guards)
            case Literal(number, dtype):
                value = literal(self.code, number, dtype)
            case Position(size):
                value = cast(self.code, self.indices.value(self.resolve(size, place)), INT64)
            case Guard():
                value = self._guarded(expr, place)
        self._depth -= 1
        place.values[expr] = value
        return value

    def element(self, x: Tensor, index: Index, guards: frozenset[Value] = frozenset()) -> Value:
        if not self.ceiling(x.size):
            return literal(self.code, 0, x.dtype)
        if guards and all(
            provably_nonnegative(i) and provably_at_most(i + 1, size)
            for i, size in zip(index, x.shape, strict=True)
        ):
            guards = frozenset()
        stage = self.stages.get(x)
        if (key := (x, index, guards)) not in self.known:
            if stage is None:
                self.known[key] = self.load(x, index, guards)
            elif self._depth > _DEEPEST:
                raise Unfit(stage)
            else:
                place, body = Place(dict(zip(stage.axes, index, strict=True)), guards), stage.body
                found = self.value(body, place) if isinstance(body, Expr) else None
                self.known[key] = cast(self.code, found or self._fold(stage, place), x.dtype)
        value = self.known[key]
        if stage is None or stage.is_map:
            return value
        # The lanes that a fold's terms lay in are not lanes of its result.
        lanes = _with_needs([*self.indices.values_in(index), *guards])
        return replace(value, needs=value.needs & lanes)

    def conditions(self, margins: Iterable[Size], place: Place) -> list[Value]:
        """Tests of the margins that are in doubt."""
        resolved = (self.resolve(margin, place) for margin in margins)
        doubtful = (margin for margin in resolved if not provably_nonnegative(margin))
        return [self.code.let("{} >= 0", BOOL, self.indices.value(margin)) for margin in doubtful]

    def only_where(self, conditions: Iterable[Value], x: Value, otherwise: int | float) -> Value:
        wanted = frozenset(conditions)
        holds = self.code.all_of(wanted - x.zero_unless if otherwise == 0 else wanted)
        if holds is None:
            return x
        return select(self.code, holds, x, literal(self.code, otherwise, x.dtype))

    def _guarded(self, expr: Guard, place: Place) -> Value:
        tests = self.conditions(expr.margins, place)
        inside = self.value(expr.inside, place.under(tests))
        is_zero = isinstance(expr.outside, Literal) and repr(expr.outside.value) in ("0", "0.0")
        if (is_zero and inside.zero_unless.issuperset(tests)) or not tests:
            return inside
        holds = self.code.all_of(tests)
        assert holds
        outside = self.value(expr.outside, place.under([apply(self.code, "not", holds)]))
        return select(self.code, holds, inside, outside)

    def _look_up(self, atom: Lookup, place: Place) -> Size:
        code, given = self.code, self.value(atom.source, place)
        narrow = index_type(self.ceiling(atom.extent))
        dtype = narrow if given.dtype.bits < 32 or given.dtype is DType.INT32 else INT64
        given, extent = cast(code, given, dtype), cast(code, self.indices.value(atom.extent), dtype)
        if atom.clamp:
            index = code.let("tl.maximum(tl.minimum({}, {} - 1), 0)", dtype, given, extent)
        else:
            wrapped = code.let("tl.where({0} < 0, {0} + {1}, {0})", dtype, given, extent)
            bad = code.let("({0} < 0) | ({0} >= {1})", BOOL, wrapped, extent)
            word = self.parameters.fault(atom.extent)
            counted = _with_needs([bad, *place.guards])
            self.write(word, cast(code, given, INT64), counted)
            index = select(code, bad, literal(code, 0, dtype), wrapped)
        return self.indices.name(cast(code, index, narrow), atom.extent)

    # Memory

    def address(self, x: Tensor, index: Index) -> Value:
        offset = self.indices.value(self.layouts.offset(x, index), self.ceiling(x.size))
        return self.code.let("{} + {}", x.dtype, self.parameters.buffer(x), offset)

    def load(self, x: Tensor, index: Index, guards: frozenset[Value]) -> Value:
        address = self.address(x, index)
        return self.read(address, _with_needs(guards) | address.needs)

    def read(self, address: Value, conditions: frozenset[Value]) -> Value:
        code, kept = self.code, _stored_as(address.dtype)
        if mask := code.all_of(conditions):
            address = code.broadcast(address, shape_of([address, mask]))
            value = code.let("tl.load({}, {}, other=0)", kept, address, mask)
        else:
            value = code.let("tl.load({})", kept, address)
        return replace(cast(code, value, address.dtype), zero_unless=conditions)

    def write(
        self, address: Value, value: Value, conditions: Iterable[Value], call: str = "tl.store({})"
    ) -> None:
        value = cast(self.code, cast(self.code, value, address.dtype), _stored_as(address.dtype))
        mask = self.code.all_of(conditions)
        operands = [address, value, *([mask] if mask else [])]
        operands = [self.code.broadcast(x, shape_of(operands)) for x in operands]
        self.code.do(call.format(", ".join(x.name for x in operands)))


def _stored_as(dtype: DType) -> DType:
    return DType.UINT8 if dtype is BOOL else dtype


def _with_needs(conditions: Iterable[Value]) -> frozenset[Value]:
    """A condition means nothing in a lane that is not real."""
    return frozenset(x for condition in conditions for x in (condition, *condition.needs))
