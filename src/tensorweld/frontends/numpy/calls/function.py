"""A function that is traced and compiled, and finds the right compilation at each call."""

from __future__ import annotations

import functools
import sys
import weakref
from collections.abc import Callable, Sequence
from types import MethodType
from typing import TYPE_CHECKING, Any, cast

from numpy import ndarray

from tensorweld.frontends.dlpack import is_foreign
from tensorweld.frontends.numpy.calls.call import Call, Callee, is_variable, twins_among
from tensorweld.frontends.numpy.calls.compiled import MOST_ENTRIES, Bound, Redo
from tensorweld.frontends.numpy.calls.compiler import Compiler, Untraceable
from tensorweld.frontends.numpy.calls.recorder import Recorder
from tensorweld.frontends.numpy.captures.survey import Wrapper, is_held_weakly
from tensorweld.frontends.numpy.control.bodies import Absent
from tensorweld.frontends.numpy.tracing import tree
from tensorweld.frontends.numpy.tracing.scalars import plain
from tensorweld.frontends.numpy.tracing.trace import ACTIVE, Stale
from tensorweld.ir.graph import Graph
from tensorweld.limits import MOST_VALUES
from tensorweld.options import Options
from tensorweld.plan.backend import declining

if TYPE_CHECKING:
    from tensorweld.plan.executable import Executable
    from tensorweld.report import FusionReport, Verification


_LEAVES = frozenset({ndarray, float, int})
_PLAIN = frozenset({type(None), bool, str, Absent})


class JitFunction(Wrapper):
    """A function that is traced and compiled when it is first called."""

    def __init__(
        self,
        function: Callable[..., Any],
        options: Options,
        static: Sequence[str] = (),
        compiler: Compiler | None = None,
    ) -> None:
        functools.update_wrapper(self, function, updated=())
        self._options, self._static = options, tuple(static)
        self._compiler = compiler = compiler or Compiler(options)
        self._callee = Callee(
            function, static, compiler.attributes, compiler.restless, options.device == "cuda"
        )
        self._callee.can_break = compiler.can_break
        self._ready: dict[object, Callable[[Sequence[Any]], Any]] = {}
        """Shortcuts for calls that need no survey of their arguments."""
        self._latest: Callable[..., Any] = declining
        """The last shortcut that is one native call. It gives None for other arguments."""

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if not kwargs and (outputs := self._latest(*args)) is not None:
            return outputs[0]
        try:
            return self.attempt(args, kwargs)
        except Untraceable as failure:
            error = failure.error
        except Redo as redo:
            [error] = redo.args
        raise error

    def attempt(self, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        """The compiled call. Raises `Untraceable` or `Redo` if there can be none."""
        key, leaves = _quick_key(args, kwargs, by_value=bool(self._static))
        if ready := self._ready.get(key):
            try:
                return ready(leaves)
            except Stale:
                pass
        if ACTIVE.get():
            return self._inline(args, kwargs)
        bound, values, call = self._compiler.find(Call(self._callee, args, kwargs))
        result = bound.run(values)
        own = call.given[: call.argument_count]
        if key and call.survey.guarded and list(map(id, own)) == list(map(id, leaves)):
            if len(self._ready) >= MOST_ENTRIES:
                self._ready.clear()
            if key not in self._ready:
                for item in call.items:
                    if is_held_weakly(type(item)):  # The key holds its id.
                        weakref.finalize(item, self._ready.pop, key, None)
            self._ready[key] = _shortcut(call, bound)
            only_arrays = not kwargs and all(type(x) is ndarray for x in args)
            unconditional = only_arrays and not call.survey.leaves and not call.twins
            if unconditional and (entry := bound.direct_entry()):
                self._latest = _guarded(call.survey.bindings, entry)
        return result

    def _inline(self, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        """Inside another trace, the function is just part of it."""
        named = zip(
            [*self._callee.names(len(args)), *kwargs], (*args, *kwargs.values()), strict=True
        )
        static = self._static
        given = [tree.map_leaves(plain, x) if name in static else x for name, x in named]
        keywords = dict(zip(kwargs, given[len(args) :], strict=True))
        return self.__wrapped__(*given[: len(args)], **keywords)

    @property
    def compilations(self) -> list[str]:
        """Why the function was compiled, each time that it was."""
        return list(self._compiler.reasons)

    def graph(self, /, *args: Any, **kwargs: Any) -> Graph:
        """The graph of this call, before any pass. Its inputs are the array arguments.

        The new value of each array that is written to follows the results, as `new_` and its name.
        """
        call = Call(self._callee, args, kwargs)
        return Recorder(call, call.shapes, self._options.policy, closed=True).record().graph

    def prepared(self, args: Sequence[Any], kwargs: dict[str, Any]) -> tuple[Executable, list[Any]]:
        """Raises `Untraceable` if no one plan serves the call."""
        bound, values, _ = self._compiler.find(Call(self._callee, args, kwargs))
        return bound.executable, bound.inputs(values)

    def _examined(self, method: str, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        try:
            executable, arrays = self.prepared(args, kwargs)
        except Untraceable as failure:
            raise failure.error from None
        return getattr(executable, method)(arrays)

    def report(self, /, *args: Any, **kwargs: Any) -> FusionReport:
        """What fused in the plan that serves this call, and why the rest did not."""
        return cast("FusionReport", self._examined("report", args, kwargs))

    def profile(self, /, *args: Any, **kwargs: Any) -> FusionReport:
        """The report, with the time that each kernel takes on these arguments."""
        return cast("FusionReport", self._examined("profile", args, kwargs))

    def verify(self, /, *args: Any, **kwargs: Any) -> Verification:
        """Compare the kernels with the reference interpreter on these arguments."""
        return cast("Verification", self._examined("verify", args, kwargs))

    def __get__(self, instance: Any, owner: type | None = None) -> Any:
        return self if instance is None else MethodType(_Method(self, instance), instance)

    def __repr__(self) -> str:
        return f"<jitted {self._callee.name}>"

    def __copy__(self) -> JitFunction:
        """For use inside a trace, where only `__wrapped__` is called."""
        twin = object.__new__(type(self))
        vars(twin).update(vars(self), _ready={}, _latest=declining)
        return twin

    def __reduce__(self) -> Any:
        """By name if it has replaced its function there, as a decorator does."""
        name = getattr(self, "__qualname__", "")
        home: Any = sys.modules.get(self.__module__)
        if (
            functools.reduce(lambda at, part: getattr(at, part, None), name.split("."), home)
            is self
        ):
            return name
        return self._remade()

    def _remade(self) -> tuple[Any, ...]:
        return type(self), (self.__wrapped__, self._options, self._static)


class _Method(Wrapper):
    """The function of a bound method, whose `report` and the like are bound too."""

    def __init__(self, function: JitFunction, instance: Any) -> None:
        self.__wrapped__, self._instance = function, instance

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self.__wrapped__(*args, **kwargs)

    def __copy__(self) -> _Method:
        return _Method(self.__wrapped__, self._instance)  # type: ignore[arg-type]

    def __getattr__(self, name: str) -> Any:
        found = getattr(self.__wrapped__, name)
        takes_call = name in ("graph", "report", "profile", "verify")
        return functools.partial(found, self._instance) if takes_call else found


def _quick_key(args: Any, kwargs: dict[str, Any], by_value: bool) -> tuple[object, list[Any]]:
    """A key and the leaves for a call of arrays, numbers, plain values and objects, or no key."""
    items, structure = args, None
    if kwargs or (not _LEAVES.issuperset(map(type, args)) and any(map(tree.is_container, args))):
        for x in args:
            if type(x) is list and len(x) > MOST_VALUES:
                return None, []
        items = []
        structure = tree.flatten((args, kwargs), items)
    key: list[object] = [structure]
    leaves = []
    for x in items:
        kind = type(x)
        if kind is ndarray:
            key.append((x.dtype, x.shape, x.strides))
        elif kind in _PLAIN or (by_value and kind in (int, float)):
            key.append((kind, repr(x)))
            continue
        elif not by_value and (kind in _LEAVES or (is_variable(x) and not isinstance(x, ndarray))):
            key.append(kind)
        elif is_foreign(x):
            key.append((kind, getattr(x, "dtype", None), getattr(x, "shape", None)))
        elif is_held_weakly(kind) and not by_value:
            key.append(id(x))
            continue
        else:
            return None, []
        leaves.append(x)
    return tuple(key), leaves


def _shortcut(call: Call, bound: Bound) -> Callable[[Sequence[Any]], Any]:
    """From the arguments to the result, for as long as the survey holds."""
    bindings, hidden, twins = call.survey.bindings, call.survey.leaves, call.twins
    arrays = [(x, (x.dtype, x.shape, x.strides)) for x in hidden if isinstance(x, ndarray)]

    def run(args: Sequence[Any]) -> Any:
        for read, value in bindings:
            if read() is not value:
                raise Stale
        for x, key in arrays:
            if (x.dtype, x.shape, x.strides) != key:
                raise Stale
        leaves = [*args, *hidden]
        if twins and twins_among(leaves) != twins:
            raise Stale
        return bound.run(bound.replay(leaves))

    return run


def _guarded(bindings: Sequence[tuple[Any, Any]], entry: Callable[..., Any]) -> Callable[..., Any]:
    def run(*args: Any) -> Any:
        for read, value in bindings:
            if read() is not value:
                return None
        return entry(*args)

    return run if bindings else entry
