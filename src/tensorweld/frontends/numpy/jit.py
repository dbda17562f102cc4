"""`tw.jit`: trace a NumPy function, compile it, and find the right compilation at each call."""

from __future__ import annotations

import dataclasses
import functools
import sys
from collections.abc import Callable, Hashable, Sequence
from types import MethodType
from typing import TYPE_CHECKING, Any, overload

from numpy import ndarray, number

from tensorweld.errors import InputError
from tensorweld.frontends.numpy import tree
from tensorweld.frontends.numpy.call import Call, Callee
from tensorweld.frontends.numpy.captures import Survey, Wrapper
from tensorweld.frontends.numpy.compiler import Compiler
from tensorweld.frontends.numpy.program import MOST_ENTRIES, Bound
from tensorweld.frontends.numpy.scalars import plain
from tensorweld.frontends.numpy.trace import ACTIVE, Stale
from tensorweld.frontends.numpy.tracing import Recorder
from tensorweld.ir.graph import Graph
from tensorweld.options import Options

if TYPE_CHECKING:
    from tensorweld.report import FusionReport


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
        self._callee = Callee(function, static, compiler.attributes, compiler.restless)
        self._ready: dict[Hashable, Callable[[Sequence[Any]], Any]] = {}
        """Shortcuts for calls whose arguments are all arrays and numbers, given by position."""
        self._latest: Callable[..., Any] = _nothing
        """The last shortcut that is one native call. It gives None for other arguments."""

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if not kwargs:
            if (outputs := self._latest(*args)) is not None:
                return outputs[0]
            if ready := self._ready.get(_quick_key(args)):
                try:
                    return ready(args)
                except Stale:
                    pass
        if ACTIVE.get():
            return self._inline(args, kwargs)
        bound, values, call = self._compiler.find(Call(self._callee, args, kwargs))
        is_plain = all(type(x) is ndarray or isinstance(x, int | float | number) for x in args)
        if is_plain and not kwargs and all(call.variable) and call.survey.shallow:
            self._remember(call, bound)
        return bound.run(values)

    def _remember(self, call: Call, bound: Bound) -> None:
        if len(self._ready) >= MOST_ENTRIES:
            self._ready.clear()
        self._ready[_quick_key(call.args)] = _watching(call.survey, bound.shortcut())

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
        """The graph of this call, before any pass. Its inputs are the array arguments."""
        call = Call(self._callee, args, kwargs)
        return Recorder(call, call.shapes, self._options.policy, closed=True).record().graph

    def _prepared(self, args: Sequence[Any], kwargs: dict[str, Any]) -> tuple[Any, list[Any]]:
        bound, values, _ = self._compiler.find(Call(self._callee, args, kwargs))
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
        """For use inside a trace, where only `__wrapped__` is called."""
        twin = object.__new__(type(self))
        vars(twin).update(vars(self))
        return twin

    def __reduce__(self) -> Any:
        """By name if it has replaced its function there, as a decorator does."""
        name = getattr(self, "__qualname__", "")
        home = sys.modules.get(self.__module__)
        if (
            functools.reduce(lambda at, part: getattr(at, part, None), name.split("."), home)
            is self
        ):
            return name
        return JitFunction, (self.__wrapped__, self._options, self._static)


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


def _nothing(*args: Any) -> None:
    return None


def _quick_key(args: Sequence[Any]) -> Hashable:
    return tuple([(x.dtype, x.shape, x.strides) if type(x) is ndarray else type(x) for x in args])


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
