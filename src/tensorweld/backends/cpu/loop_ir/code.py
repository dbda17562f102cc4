"""The loop IR's builder: typed, structured code in, LLVM text out. Nothing else writes LLVM.

A pure instruction is placed in the outermost scope that has its operands, and only once. That is
all the loop-invariant motion and value numbering that kernels get, so LLVM needs few passes.
"""

from __future__ import annotations

import hashlib
import itertools
import operator
import struct
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cache, lru_cache

import numpy as np

from tensorweld.backends.cpu.loop_ir.values import (
    BOOL,
    INT32,
    INT64,
    POINTER,
    Argument,
    Number,
    Type,
    Value,
)
from tensorweld.backends.cpu.target import Target
from tensorweld.ir.dtype import DType

_FLOAT_NAMES = {
    DType.FLOAT16: "half",
    DType.BFLOAT16: "bfloat",
    DType.FLOAT32: "float",
    DType.FLOAT64: "double",
}
_UNLIKELY = ', !prof !{!"branch_weights", i32 1, i32 4000}'
_FOLDS: dict[str, Callable[[float, float], float]] = {
    "add": operator.add,
    "sub": operator.sub,
    "mul": operator.mul,
}


@dataclass(frozen=True)
class Function:
    """A module that defines one function, whose name ends in a hash of its text."""

    name: str
    text: str = field(repr=False, compare=False)
    returns: Type | None = field(compare=False)
    callees: tuple[Function, ...] = field(repr=False, compare=False)
    is_hot: bool = field(compare=False)
    """If not, it runs only briefly, and is compiled four times as fast for being left rough."""


@cache
def _spell(type: Type | None) -> str:
    if type is None:
        return "void"
    dtype = type.dtype
    scalar = _FLOAT_NAMES.get(dtype) or f"i{_width(dtype)}" if dtype else "ptr"
    return scalar if type.lanes == 1 else f"<{type.lanes} x {scalar}>"


def _width(dtype: DType) -> int:
    return 1 if dtype is DType.BOOL else dtype.bits


def _suffix(type: Type) -> str:
    """How an intrinsic's name spells a type."""
    dtype = type.dtype
    scalar = f"{'f' if dtype.is_float else 'i'}{_width(dtype)}" if dtype else "p0"
    return scalar if type.lanes == 1 else f"v{type.lanes}{scalar}"


def _literal(number: float, type: Type) -> tuple[str, float]:
    """Its text, and its value once it is rounded."""
    return _signed_literal(number, type, number == 0 and str(number)[0] == "-")


@lru_cache(4096, typed=True)
def _signed_literal(number: float, type: Type, is_negative_zero: bool) -> tuple[str, float]:
    dtype = type.dtype
    assert dtype
    if dtype.is_float:
        with np.errstate(over="ignore"):
            number = float(dtype.numpy.type(number))
        text = "0x" + struct.pack(">d", number).hex()
    else:
        half = 1 << _width(dtype) - 1
        text = str((int(number) + half) % (2 * half) - half)
    return f"splat ({_spell(Type(dtype))} {text})" if type.lanes > 1 else text, number


def _typed(*values: Value) -> str:
    return ", ".join([f"{_spell(value.type)} {value.text}" for value in values])


@dataclass
class _Scope:
    always_runs: bool
    """If the scope around it runs, so does this one, so a load may move out of it."""
    lines: list[str] = field(default_factory=list)
    known: dict[str, Value] = field(default_factory=dict)


class Variable:
    """A mutable value, which LLVM keeps in registers."""

    def __init__(self, code: Code, type: Type) -> None:
        self._code, self.type = code, type
        self._cell = code.allocate(type)

    def get(self) -> Value:
        return self._code._effect(self.type, f"load {_spell(self.type)}, {_typed(self._cell)}")

    def set(self, value: Number) -> None:
        self._code._do(f"store {_typed(self._code.coerce(value, self.type), self._cell)}")


class Code:
    """Builds one function."""

    def __init__(
        self, target: Target, parameters: Sequence[Type], returns: Type | None = None
    ) -> None:
        self.target = target
        self.parameters = [Value(self, type, f"%p{n}", 0) for n, type in enumerate(parameters)]
        self._returns = returns
        self._scopes = [_Scope(always_runs=True)]
        self._cells: list[str] = []
        self._declarations: dict[str, str] = {}
        self._callees: dict[Function, None] = {}
        self._numbers = itertools.count()

    def finish(self, label: str, result: Number | None = None, is_hot: bool = True) -> Function:
        self.leave(result)
        head = f"define {_spell(self._returns)} @SELF({_typed(*self.parameters)}) #0 {{"
        width = self.target.vector_bytes * 8
        attributes = f'nounwind "prefer-vector-width"="{width}" "min-legal-vector-width"="{width}"'
        lines = [*self._declarations.values(), head, *self._cells, *self._scopes[0].lines]
        text = "\n".join([*lines, "unreachable", "}", f"attributes #0 = {{ {attributes} }}"])
        name = f"{label}_{hashlib.sha256(text.encode()).hexdigest()[:24]}"
        return Function(
            name, text.replace("@SELF", f"@{name}"), self._returns, (*self._callees,), is_hot
        )

    # Placing instructions

    def _fresh(self, type: Type, text: str, depth: int) -> Value:
        value = Value(self, type, f"%v{next(self._numbers)}", depth)
        self._scopes[depth].lines.append(f"  {value.text} = {text}")
        return value

    def _pure(self, type: Type, text: str, *operands: Value, floor: int = 0) -> Value:
        depth = floor
        for operand in operands:
            if operand.depth > depth:
                depth = operand.depth
        for scope in self._scopes[: depth + 1] if floor else (self._scopes[depth],):
            if (known := scope.known.get(text)) is not None:
                # LLVM spells signed and unsigned types alike.
                return known if known.type == type else Value(self, type, known.text, known.depth)
        value = self._scopes[depth].known[text] = self._fresh(type, text, depth)
        return value

    def _effect(self, type: Type, text: str) -> Value:
        return self._fresh(type, text, len(self._scopes) - 1)

    def _do(self, text: str) -> None:
        self._scopes[-1].lines.append(f"  {text}")

    def _read(self, type: Type, text: str, frozen: bool, *operands: Value) -> Value:
        if not frozen:
            return self._effect(type, text)
        floor = max((n for n, scope in enumerate(self._scopes) if not scope.always_runs), default=0)
        return self._pure(type, text, *operands, floor=floor)

    def _call_text(self, name: str, returns: Type | None, operands: Sequence[Value]) -> str:
        types = ", ".join(_spell(operand.type) for operand in operands)
        self._declarations[name] = f"declare {_spell(returns)} @{name}({types})"
        return f"call {_spell(returns)} @{name}({_typed(*operands)})"

    # Values

    def constant(self, number: float, type: Type = INT64) -> Value:
        if type.dtype is None:
            return Value(self, type, "null", 0)
        text, number = _literal(number, type)
        return Value(self, type, text, 0, number)

    def vector(self, numbers: Sequence[float], dtype: DType) -> Value:
        scalar = Type(dtype)
        elements = ", ".join([f"{_spell(scalar)} {_literal(x, scalar)[0]}" for x in numbers])
        return Value(self, Type(dtype, len(numbers)), f"<{elements}>", 0)

    def splat(self, value: Value, lanes: int) -> Value:
        if value.lanes == lanes:
            return value
        assert value.lanes == 1, "vectors of different lengths"
        type = Type(value.type.dtype, lanes)
        if value.constant is not None:
            return self.constant(value.constant, type)
        text = f"insertelement {_spell(type)} poison, {_typed(value)}, i32 0"
        return self.shuffle(self._pure(type, text, value), None, [0] * lanes)

    def coerce(self, value: Number, type: Type) -> Value:
        if not isinstance(value, Value):
            return self.constant(value, type)
        assert value.type.dtype is type.dtype, f"{value.type} where {type} is wanted"
        return self.splat(value, type.lanes)

    def _unify(self, *numbers: Number, lanes: int = 1) -> Sequence[Value]:
        type = None
        for number in numbers:
            if isinstance(number, Value) and (type is None or number.type.lanes > type.lanes):
                type = number.type
        if type is None or type.lanes < lanes:
            type = Type((type or INT64).dtype, lanes)
        return [
            x if isinstance(x, Value) and x.type == type else self.coerce(x, type) for x in numbers
        ]

    def binary(self, name: str, left: Number, right: Number) -> Value:
        a, b = self._unify(left, right)
        if a.dtype.is_float:
            name = "f" + name
        elif name in ("div", "rem"):
            name = ("s" if a.dtype.is_signed else "u") + name
        elif name == "shr":
            name = "ashr" if a.dtype.is_signed else "lshr"
        elif name in _FOLDS and a.dtype is DType.INT64:
            neutral = int(name == "mul")
            if b.constant == neutral or (a.constant == neutral and name != "sub"):
                return a if b.constant == neutral else b
            if a.constant is not None and b.constant is not None:
                folded = int(_FOLDS[name](a.constant, b.constant))
                return self.constant((folded + 2**63) % 2**64 - 2**63, a.type)
        return self._pure(a.type, f"{name} {_typed(a)}, {b.text}", a, b)

    def negate(self, x: Value) -> Value:
        return self._pure(x.type, f"fneg {_typed(x)}", x) if x.dtype.is_float else 0 - x

    def compare(self, name: str, left: Number, right: Number) -> Value:
        """A comparison with NaN is false, except "ne"."""
        a, b = self._unify(left, right)
        if a.type.dtype and a.dtype.is_float:
            test = f"fcmp {'u' if name == 'ne' else 'o'}{name}"
        else:
            test = f"icmp {'' if name in ('eq', 'ne') else 's' if a.dtype.is_signed else 'u'}{name}"
        return self._pure(Type(DType.BOOL, a.lanes), f"{test} {_typed(a)}, {b.text}", a, b)

    def select(self, condition: Value, yes: Number, no: Number) -> Value:
        a, b = self._unify(yes, no, lanes=condition.lanes)
        return self._pure(a.type, f"select {_typed(condition, a, b)}", condition, a, b)

    def minimum(self, left: Number, right: Number) -> Value:
        """`right` if either is NaN, which is one instruction on x86."""
        return self.select(self.compare("lt", left, right), left, right)

    def maximum(self, left: Number, right: Number) -> Value:
        """`right` if either is NaN."""
        return self.select(self.compare("gt", left, right), left, right)

    def math(self, name: str, *operands: Number) -> Value:
        """An LLVM intrinsic of one type: sqrt, fabs, floor, roundeven, copysign, fma and so on."""
        values = self._unify(*operands)
        type = values[0].type
        return self.intrinsic(f"llvm.{name}.{_suffix(type)}", type, *values)

    def multiply_add(self, a: Number, b: Number, c: Number) -> Value:
        """`a * b + c`, rounded once where the processor can."""
        x, y, z = self._unify(a, b, c)
        return self.math("fma", x, y, z) if x.dtype.is_float and self.target.has_fma else x * y + z

    def intrinsic(self, name: str, returns: Type, *operands: Value) -> Value:
        """Any function that has no effects, by its full name."""
        return self._pure(returns, self._call_text(name, returns, operands), *operands)

    def pinned(self, x: Value) -> Value:
        """The same value, out of the optimiser's sight, so that it is computed as written."""
        kind = "r" if x.lanes == 1 else "v" if self.target.is_x86 else "w"
        return self._effect(
            x.type, f'call {_spell(x.type)} asm sideeffect "", "={kind},0"({_typed(x)})'
        )

    def convert(self, x: Value, dtype: DType) -> Value:
        """As C converts. A float that does not fit an integer type gives an arbitrary value."""
        source, type = x.dtype, Type(dtype, x.lanes)
        if source is dtype:
            return x
        if dtype is DType.BOOL:
            return x.differs(0)
        if source.is_float and dtype.is_float:
            name = "fpext" if dtype.bits > source.bits else "fptrunc"
        elif source.is_float:
            text = f"fpto{'s' if dtype.is_signed else 'u'}i {_typed(x)} to {_spell(type)}"
            loose = self._pure(type, text, x)
            return self._pure(type, f"freeze {_typed(loose)}", loose)
        elif dtype.is_float:
            name = "sitofp" if source.is_signed else "uitofp"
        elif _width(source) == dtype.bits:
            return Value(self, type, x.text, x.depth)
        else:
            name = "trunc" if dtype.bits < source.bits else "sext" if source.is_signed else "zext"
        return self._pure(type, f"{name} {_typed(x)} to {_spell(type)}", x)

    def bitcast(self, x: Value, dtype: DType) -> Value:
        """The same bits, as however many elements of `dtype` they fill."""
        type = Type(dtype, x.lanes * _width(x.dtype) // _width(dtype))
        if _spell(type) == _spell(x.type):
            return Value(self, type, x.text, x.depth)
        return self._pure(type, f"bitcast {_typed(x)} to {_spell(type)}", x)

    def shuffle(self, first: Value, second: Value | None, picks: Sequence[int]) -> Value:
        """Lanes picked from two vectors laid end to end."""
        if second is None:
            second = Value(self, first.type, "poison", 0)
        if len(picks) == 1:
            source = first if picks[0] < first.lanes else second
            text = f"extractelement {_typed(source)}, i32 {picks[0] % first.lanes}"
            return self._pure(Type(first.type.dtype), text, source)
        text = f"shufflevector {_typed(first, second, self.vector(picks, DType.INT32))}"
        return self._pure(Type(first.type.dtype, len(picks)), text, first, second)

    def insert(self, vector: Value, lane: int, value: Value) -> Value:
        text = f"insertelement {_typed(vector, value)}, i32 {lane}"
        return self._pure(vector.type, text, vector, value)

    def any(self, mask: Value) -> Value:
        if mask.lanes == 1:
            return mask
        return self.intrinsic(f"llvm.vector.reduce.or.{_suffix(mask.type)}", BOOL, mask)

    def lane_bits(self, mask: Value) -> Value:
        """An int64 with a bit for each lane, the first lowest."""
        packed = self._pure(mask.type, f"bitcast {_typed(mask)} to i{mask.lanes}", mask)
        return self._pure(INT64, f"zext i{mask.lanes} {packed.text} to i64", packed)

    def compress(self, vector: Value, mask: Value) -> Value:
        """The masked lanes at the front. Where the processor lacks this, LLVM may abort."""
        name = f"llvm.experimental.vector.compress.{_suffix(vector.type)}"
        return self.intrinsic(name, vector.type, vector, mask, self.constant(0, vector.type))

    # Memory

    def allocate(self, type: Type, count: int = 1) -> Value:
        """Stack memory that lasts as long as the call."""
        cell = Value(self, POINTER, f"%v{next(self._numbers)}", 0)
        self._cells.append(f"  {cell.text} = alloca {_spell(type)}, i32 {count}")
        return cell

    def variable(self, initial: Number, type: Type | None = None) -> Variable:
        variable = Variable(self, type or (initial.type if isinstance(initial, Value) else INT64))
        variable.set(initial)
        return variable

    def offset(self, pointer: Value, count: Number, dtype: DType = DType.UINT8) -> Value:
        """The address `count` elements on. A vector of counts gives a vector of addresses."""
        steps = count if isinstance(count, Value) else self.constant(count)
        if steps.constant == 0 and steps.lanes == 1:
            return pointer
        text = f"getelementptr i{dtype.bits}, {_typed(pointer, steps)}"
        return self._pure(Type(None, max(pointer.lanes, steps.lanes)), text, pointer, steps)

    def load(
        self, address: Value, type: Type, mask: Value | None = None, frozen: bool = False
    ) -> Value:
        """From consecutive elements, or from a vector of addresses. Masked lanes give zero.

        `frozen` says that this function never writes there, so the load may be moved or shared.
        """
        if type.dtype is DType.BOOL:
            return self.load(address, Type(DType.UINT8, type.lanes), mask, frozen).differs(0)
        if mask is None and address.lanes == 1:
            text = f"load {_spell(type)}, {_typed(address)}, align 1"
            return self._read(type, text, frozen, address)
        mask = self.coerce(1 if mask is None else mask, Type(DType.BOOL, type.lanes))
        operands = (address, self.constant(1, INT32), mask, self.constant(0, type))
        name = f"llvm.masked.{'load' if address.lanes == 1 else 'gather'}"
        name += f".{_suffix(type)}.{_suffix(address.type)}"
        return self._read(type, self._call_text(name, type, operands), frozen, address, mask)

    def load_once(self, address: Value, type: Type) -> Value:
        """From memory that never changes and is always there, so as early as possible."""
        return self._pure(type, f"load {_spell(type)}, {_typed(address)}", address)

    def store(self, address: Value, value: Value, mask: Value | None = None) -> None:
        if value.type.dtype is DType.BOOL:
            value = value.to(DType.UINT8)
        if mask is None and address.lanes == 1:
            return self._do(f"store {_typed(value, address)}, align 1")
        mask = self.coerce(1 if mask is None else mask, Type(DType.BOOL, value.lanes))
        name = f"llvm.masked.{'store' if address.lanes == 1 else 'scatter'}"
        name += f".{_suffix(value.type)}.{_suffix(address.type)}"
        return self.call(name, value, address, self.constant(1, INT32), mask)

    def prefetch(self, address: Value, nearness: int = 3) -> None:
        """`nearness` runs from 3, for the first-level cache, down to 0."""
        flags = [self.constant(flag, INT32) for flag in (0, nearness, 1)]
        self.call("llvm.prefetch.p0", address, *flags)

    def atomic_load(self, address: Value, type: Type = INT64) -> Value:
        return self._effect(type, f"load atomic {_spell(type)}, {_typed(address)} seq_cst, align 8")

    def atomic_store(self, address: Value, value: Value) -> None:
        """Whoever loads this value also sees what was stored before it."""
        self._do(f"store atomic {_typed(value, address)} release, align 8")

    def fence(self) -> None:
        self._do("fence seq_cst")

    def atomic_replace(self, address: Value, old: Number, new: Number) -> Value:
        """Store `new` if `old` is there, and tell whether it was."""
        a, b = self._unify(old, new)
        pair = self._effect(BOOL, f"cmpxchg {_typed(address, a, b)} seq_cst seq_cst")
        return self._effect(BOOL, f"extractvalue {{{_spell(a.type)}, i1}} {pair.text}, 1")

    def atomic_update(self, name: str, address: Value, value: Value) -> Value:
        """Apply "add", "sub", "or" or "xchg" in memory, and give what was there."""
        return self._effect(value.type, f"atomicrmw {name} {_typed(address, value)} seq_cst")

    # Control

    def call(self, callee: Function | Value | str, *operands: Argument) -> None:
        """Call one of our functions, a pointer, or a symbol of the process."""
        self._do(self._invocation(callee, None, operands))

    def call_for(self, returns: Type, callee: Function | Value | str, *operands: Argument) -> Value:
        return self._effect(returns, self._invocation(callee, returns, operands))

    def address_of(self, callee: Function) -> Value:
        self._callees[callee] = None
        self._declarations.setdefault(callee.name, f"declare void @{callee.name}()")
        return Value(self, POINTER, f"@{callee.name}", 0)

    def _arguments(self, x: Argument) -> list[Value]:
        if isinstance(x, tuple):
            return [value for field in x for value in self._arguments(field)]
        return [x if isinstance(x, Value) else self.constant(x)]

    def _invocation(
        self, callee: Function | Value | str, returns: Type | None, operands: Argument
    ) -> str:
        values = self._arguments(operands)
        if isinstance(callee, Value):
            return f"call {_spell(returns)} {callee.text}({_typed(*values)})"
        if isinstance(callee, Function):
            self._callees[callee] = None
            return self._call_text(callee.name, callee.returns, values)
        return self._call_text(callee, returns, values)

    def _label(self) -> str:
        return f"b{next(self._numbers)}"

    @contextmanager
    def _scope(self, entry: str, label: str, always_runs: bool) -> Iterator[None]:
        self._scopes.append(_Scope(always_runs))
        yield
        lines = self._scopes.pop().lines
        self._scopes[-1].lines += [f"  {entry}", f"{label}:", *lines]

    def _jump(self, jump: str, label: str) -> None:
        self._scopes[-1].lines += [f"  {jump}", f"{label}:"]

    @contextmanager
    def when(self, condition: Value, rarely: bool = False) -> Iterator[None]:
        inside, after = self._label(), self._label()
        jump = f"br {_typed(condition)}, label %{inside}, label %{after}"
        with self._scope(jump + rarely * _UNLIKELY, inside, False):
            yield
        self._jump(f"br label %{after}", after)

    @contextmanager
    def either(self, condition: Value) -> Iterator[Callable[[], None]]:
        """What is built inside runs if the condition holds, up to a call of what this gives."""
        then, other, after = self._label(), self._label(), self._label()

        def otherwise() -> None:
            self._jump(f"br label %{after}", other)
            self._scopes[-1].known.clear()

        with self._scope(f"br {_typed(condition)}, label %{then}, label %{other}", then, False):
            yield otherwise
        self._jump(f"br label %{after}", after)

    def successor(self, counter: Value, stride: Number = 1) -> Value:
        """A loop's next position, which cannot overflow."""
        return self._effect(INT64, f"add nsw {_typed(counter)}, {self.coerce(stride, INT64).text}")

    def hold_back_loads(self) -> None:
        """Later loads stay behind this point, where their addresses were found to be safe."""
        self._scopes[-1].always_runs = False

    @contextmanager
    def forever(self) -> Iterator[Callable[[Value], None]]:
        """An endless loop. Calling what it gives leaves the loop if a condition holds."""
        head, after = self._label(), self._label()

        def leave_if(condition: Value) -> None:
            onward = self._label()
            self._jump(f"br {_typed(condition)}, label %{after}, label %{onward}", onward)

        with self._scope(f"br label %{head}", head, True):
            yield leave_if
        self._jump(f"br label %{head}", after)

    @contextmanager
    def loop(self, start: Number, stop: Number, step: Number = 1) -> Iterator[Value]:
        """Python's `range`, with a positive step."""
        first, end, stride = self._unify(start, stop, step)
        if first.constant is None or end.constant is None or first.constant >= end.constant:
            with self.when(first < end), self._counting(first, end, stride) as counter:
                yield counter
        elif stride.constant is not None and first.constant + stride.constant >= end.constant:
            yield first
        else:
            with self._counting(first, end, stride) as counter:
                yield counter

    @contextmanager
    def _counting(self, first: Value, end: Value, stride: Value) -> Iterator[Value]:
        variable = self.variable(first)
        with self.forever() as leave_if:
            counter = variable.get()
            yield counter
            following = self.successor(counter, stride)
            variable.set(following)
            leave_if(following >= end)

    def leave(self, result: Number | None = None) -> None:
        """Return from the function."""
        if self._returns is None or result is None:
            return self._jump("ret void", self._label())
        return self._jump(f"ret {_typed(self.coerce(result, self._returns))}", self._label())
