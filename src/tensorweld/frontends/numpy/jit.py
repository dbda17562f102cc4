"""`tw.jit`: trace a NumPy function, compile it, and find the right compilation at each call."""

from __future__ import annotations

import dataclasses
import functools
import sys
import threading
import warnings
from collections.abc import Callable, Hashable, Sequence
from types import MethodType
from typing import TYPE_CHECKING, Any, overload

from numpy import ndarray

from tensorweld.errors import InputError
from tensorweld.frontends.numpy import hints, tree
from tensorweld.frontends.numpy.call import Call, Callee, kind_of
from tensorweld.frontends.numpy.captures import Survey, Wrapper
from tensorweld.frontends.numpy.location import unsupported
from tensorweld.frontends.numpy.program import Bound, Family
from tensorweld.frontends.numpy.scalars import plain
from tensorweld.frontends.numpy.trace import ACTIVE, Stale
from tensorweld.frontends.numpy.tracer import Tracer
from tensorweld.frontends.numpy.tracing import Recorder
from tensorweld.ir.graph import Graph
from tensorweld.options import Options

if TYPE_CHECKING:
    from tensorweld.report import FusionReport

_MOST_ENTRIES = 1024
_WARN_AFTER = 32


class JitFunction(Wrapper):
    """A function that is traced and compiled when it is first called."""

    def __init__(self, function: Callable[..., Any], options: Options, static: Sequence[str]):
        functools.update_wrapper(self, function, updated=())
        self._options = options
        self._callee = Callee(function, static)
        self._lock = threading.RLock()
        self._reasons: list[str] = []
        self._last: tuple[dict[str, Any], dict[str, Hashable]] = {}, {}
        self._forget()

    def _forget(self) -> None:
        self._ready: dict[Hashable, Callable[[Sequence[Any]], Any]] = {}
        self._families: dict[Hashable, Family] = {}
        self._contexts: dict[Hashable, object] = {}
        """A token for each key of a survey. What a trace's own side effects change shares one."""

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        key = tuple(
            [(x.dtype, x.shape, x.strides) if type(x) is ndarray else type(x) for x in args]
        )
        ready = self._ready.get(key)
        if ready is not None and not kwargs:
            try:
                return ready(args)
            except Stale:
                pass
        if ACTIVE.get():
            return self._inline(args, kwargs)
        call = Call(self._callee, args, kwargs)
        bound, values, call = self._find(call)
        if not kwargs and all(call.variable) and not any(call.structures) and call.survey.shallow:
            if len(self._ready) >= _MOST_ENTRIES:
                self._ready.clear()
            if all(isinstance(part, tuple) or not issubclass(part, ndarray) for part in key):
                self._ready[key] = _watching(call.survey, bound.shortcut())
        return bound.run(values)

    def _inline(self, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        """Inside another trace, the function is just part of it."""
        named = zip(
            [*self._callee.names(len(args)), *kwargs], (*args, *kwargs.values()), strict=True
        )
        static = self._callee.static
        given = [tree.map_leaves(plain, x) if name in static else x for name, x in named]
        keywords = dict(zip(kwargs, given[len(args) :], strict=True))
        return self.__wrapped__(*given[: len(args)], **keywords)

    def _key(self, call: Call) -> Hashable:
        return call.form, tuple([self._contexts.get(key) for key in call.survey.keys])

    def _find(self, call: Call) -> tuple[Bound, list[Any], Call]:
        if family := self._families.get(self._key(call)):
            try:
                return *family.find(call), call
            except Stale:
                pass
        with self._lock:
            return self._compile(call)

    def _compile(self, call: Call) -> tuple[Bound, list[Any], Call]:
        if len(self._families) >= _MOST_ENTRIES or len(self._contexts) >= _MOST_ENTRIES:
            self._forget()
        settings, kinds = self._last
        changed = [k for k, v in call.survey.settings.items() if settings.get(k, v) != v]
        self._callee.restless.update(k for k in changed if not k.startswith("the static"))
        call = Call(self._callee, call.args, call.kwargs)
        tokens = [self._contexts.setdefault(key, object()) for key in call.survey.keys]
        family = self._families.setdefault(self._key(call), Family())
        try:
            return *family.find(call), call  # Another thread may have compiled it by now.
        except Stale as stale:
            reason = str(stale) or _difference(call, changed, kinds)
        found = family.add(call, self._options)

        after = call.surveyed()
        for label in call.survey.labels:
            if after.settings.get(label) is Tracer:
                raise unsupported(hints.stored(repr(label)), self._callee.origin)
        if after.labels == call.survey.labels:
            for key, token in zip(after.keys, tokens, strict=True):
                self._contexts.setdefault(key, token)
        self._last = after.settings, dict(zip(call.labels, call.kinds, strict=True))
        self._reasons.append(reason if self._reasons else "the first call")
        if len(self._reasons) == _WARN_AFTER:
            message = f"{self._callee.name} has been compiled {_WARN_AFTER} times. Now {reason}."
            warnings.warn(message, RuntimeWarning, stacklevel=4)
        return *found, call

    @property
    def compilations(self) -> list[str]:
        """Why the function was compiled, each time that it was."""
        return list(self._reasons)

    def graph(self, /, *args: Any, **kwargs: Any) -> Graph:
        """The graph of this call, before any pass. Its inputs are the array arguments."""
        call = Call(self._callee, args, kwargs)
        return Recorder(call, call.shapes, self._options.policy, closed=True).record().graph

    def _prepared(self, args: Sequence[Any], kwargs: dict[str, Any]) -> tuple[Any, list[Any]]:
        bound, values, _ = self._find(Call(self._callee, args, kwargs))
        return bound.executable, bound.inputs(values)

    def report(self, /, *args: Any, **kwargs: Any) -> FusionReport:
        """What fused in the plan that serves this call, and why the rest did not."""
        executable, arrays = self._prepared(args, kwargs)
        pairs = zip(executable.graph.inputs, arrays, strict=True)
        report: FusionReport = executable.report({x.name: array.shape for x, array in pairs})
        return report

    def profile(self, /, *args: Any, **kwargs: Any) -> FusionReport:
        """The report, with the time that each kernel takes on these arguments."""
        executable, arrays = self._prepared(args, kwargs)
        report: FusionReport = executable.profile(arrays)
        return report

    def verify(self, /, *args: Any, **kwargs: Any) -> Any:
        """Compare the kernels with the reference interpreter on these arguments."""
        executable, arrays = self._prepared(args, kwargs)
        return executable.verify(arrays)

    def __get__(self, instance: Any, owner: type | None = None) -> Any:
        return self if instance is None else MethodType(_Method(self, instance), instance)

    def __repr__(self) -> str:
        return f"<jitted {self._callee.name}>"

    def __copy__(self) -> JitFunction:
        return JitFunction(self.__wrapped__, self._options, tuple(self._callee.static))

    def __reduce__(self) -> Any:
        """By name if it has replaced its function there, as a decorator does."""
        name = getattr(self, "__qualname__", "")
        home = sys.modules.get(self.__module__)
        if (
            functools.reduce(lambda at, part: getattr(at, part, None), name.split("."), home)
            is self
        ):
            return name
        return JitFunction, (self.__wrapped__, self._options, tuple(self._callee.static))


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


def _watching(survey: Survey, run: Callable[[Sequence[Any]], Any]) -> Callable[[Any], Any]:
    """`run` on the arguments and captured leaves, for as long as the survey holds."""
    bindings, hidden = survey.bindings, survey.leaves
    arrays = [(x, (x.dtype, x.shape, x.strides)) for x in hidden if isinstance(x, ndarray)]
    if not bindings and not hidden:
        return run

    def checked(args: Sequence[Any]) -> Any:
        for read, value in bindings:
            if read() is not value:
                raise Stale
        for x, description in arrays:
            if (x.dtype, x.shape, x.strides) != description:
                raise Stale
        return run([*args, *hidden])

    return checked


def _describe(kind: Any) -> str:
    if isinstance(kind, type):
        return f"a {kind.__name__}"
    dtype, rank, order = kind
    layout = "" if order is None else "transposed " if order else "strided "
    return f"a {layout}{rank}-dimensional {dtype} array"


def _difference(call: Call, changed: list[str], kinds: dict[str, Hashable]) -> str:
    for label, leaf in zip(call.labels, call.leaves, strict=True):
        if label in kinds and kinds[label] != kind_of(leaf):
            return f"{label!r} is {_describe(kind_of(leaf))}, not {_describe(kinds[label])}"
    return f"{changed[0]} changed" if changed else "the arguments or captured values differ in form"


@overload
def jit(function: Callable[..., Any], /, **options: Any) -> JitFunction: ...
@overload
def jit(**options: Any) -> Callable[[Callable[..., Any]], JitFunction]: ...
def jit(function: Any = None, /, *, static: str | Sequence[str] = (), **options: Any) -> Any:
    """Compile a NumPy function into fused kernels. Use it as `@jit` or `@jit(option=...)`.

    `static` names the arguments that are Python values, with a compilation for each value.
    The other options are `threads`, `device`, `policy`, `fuse`, `passes`, `verbose` and `exact`.
    """
    known = [field.name for field in dataclasses.fields(Options)]
    if unknown := [name for name in options if name not in known]:
        raise InputError(f"jit has no option {unknown[0]!r}. It has static, {', '.join(known)}.")
    settled = Options(**options)
    names = [static] if isinstance(static, str | int) else list(static)
    if not all(isinstance(name, str) for name in names):
        raise InputError(f"static takes the names of arguments, not {static!r}.")

    def decorate(function: Any) -> JitFunction:
        if not callable(function):
            raise InputError(f"jit takes a function, not {type(function).__name__}.")
        return JitFunction(function, settled, names)

    return decorate if function is None else decorate(function)
