"""`tw.jit`: a compiled function that does what the plain one does, whatever that is."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, overload

import numpy as np

from tensorweld.errors import InputError, TensorweldError, UnsupportedError
from tensorweld.frontends.numpy.breaks.account import Account, Cost, Warner
from tensorweld.frontends.numpy.breaks.driver import Splitter, form_of, gains
from tensorweld.frontends.numpy.calls.compiled import Redo
from tensorweld.frontends.numpy.calls.compiler import Compiler, Untraceable
from tensorweld.frontends.numpy.calls.function import JitFunction
from tensorweld.frontends.numpy.tracing import hints, tree
from tensorweld.frontends.numpy.tracing.error_state import DEFAULT, current, heeds_errors
from tensorweld.frontends.numpy.tracing.location import located
from tensorweld.frontends.numpy.tracing.trace import ACTIVE
from tensorweld.options import Options

_PIECE_SECONDS = 15e-6
"""In a loop that Python runs, a piece that NumPy does sooner than this is left to it."""


class FaithfulFunction(JitFunction):
    """Where the function cannot be one graph, a driver runs it, unless it has to be `whole`."""

    def __init__(
        self, function: Callable[..., Any], options: Options, static: Sequence[str], whole: bool
    ) -> None:
        super().__init__(function, options, static, Compiler(options, whole))
        self._whole, self._warner = whole, Warner(self._callee.name)
        self._drivers: dict[object, tuple[Callable[..., Any], Account]] = {}

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if current() is not DEFAULT and heeds_errors() and not ACTIVE.get():
            return self._heeding_errors()(*args, **kwargs)
        if not kwargs and (outputs := self._latest(*args)) is not None:
            return outputs[0]
        form = form_of(args, kwargs) if self._drivers and not ACTIVE.get() else None
        if found := self._drivers.get(form):
            result = found[0](*args, **kwargs)
            if found[0] is not self.__wrapped__ and not found[1].compiles and not gains(found[0]):
                self._drivers[form] = self.__wrapped__, found[1]
            return result
        try:
            return self.attempt(args, kwargs)
        except Untraceable as failure:
            error = failure.error
        except Redo as redo:
            if self._whole and isinstance(error := redo.args[0], UnsupportedError):
                raise error from None
            self._warn_of_redo(redo.args[0])
            error = None
        if error is None:
            return self.__wrapped__(*args, **kwargs)
        if self._whole:
            raise error
        if isinstance(error, UnsupportedError):
            return self._split(error, args, kwargs)[0](*args, **kwargs)
        result = self._plainly_despite(error, args, kwargs)
        self._split(error, args, kwargs)
        return result

    def _heeding_errors(self) -> Callable[..., Any]:
        reason = located(hints.error_state(), self._callee.origin)
        if self._whole:
            raise UnsupportedError(reason)
        self._warner.warn(reason, Cost.PLAIN)
        return self.__wrapped__

    def _warn_of_redo(self, error: BaseException) -> None:
        if isinstance(error, UnsupportedError):
            self._warner.warn(str(error), Cost.PLAIN)

    def _plainly_despite(
        self, error: Exception, args: Sequence[Any], kwargs: dict[str, Any]
    ) -> Any:
        """The plain function tells whether the error is its own, or was the stand-ins' doing."""
        try:
            return self.__wrapped__(*args, **kwargs)
        except Exception as own:
            if not (isinstance(error, TensorweldError) and isinstance(error, type(own))):
                raise
        raise error

    def _split(
        self, error: Exception, args: Sequence[Any], kwargs: dict[str, Any]
    ) -> tuple[Callable[..., Any], Account]:
        options, account = self._options, Account(self._warner)
        splitter = Splitter(
            account,
            lambda in_loop: Compiler(options, False, _PIECE_SECONDS * in_loop),
            lambda function, compiler: JitFunction(function, options, (), compiler),
        )
        driver = splitter.driver(self.__wrapped__, error) or self.__wrapped__
        return self._drivers.setdefault(form_of(args, kwargs), (driver, account))

    @property
    def compilations(self) -> list[str]:
        compilers = (x for _, account in self._drivers.values() for x in account.compilers)
        return [*super().compilations, *(reason for x in compilers for reason in x.reasons)]

    def _examined(self, method: str, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        from tensorweld.frontends.numpy.breaks.examining import examined, recalled

        if found := self._drivers.get(form_of(args, kwargs)):
            if method == "report" and (found[0] is self.__wrapped__ or found[1].compilers):
                return recalled(found[1])
        else:
            try:
                return super()._examined(method, args, kwargs)
            except Exception as error:
                if self._whole or (
                    isinstance(error, TensorweldError) and not isinstance(error, UnsupportedError)
                ):
                    raise
                found = self._split(error, args, kwargs)
        args, kwargs = tree.map_leaves(_own_copy, (args, kwargs))
        return examined(method, found[1], lambda: found[0](*args, **kwargs))

    def _remade(self) -> tuple[Any, ...]:
        return type(self), (self.__wrapped__, self._options, self._static, self._whole)


def _own_copy(value: Any) -> Any:
    return value.copy("K") if isinstance(value, np.ndarray) else value


@overload
def jit(function: Callable[..., Any], /, **options: Any) -> JitFunction: ...
@overload
def jit(**options: Any) -> Callable[[Callable[..., Any]], JitFunction]: ...
def jit(
    function: Any = None,
    /,
    *,
    static: str | Sequence[str] = (),
    whole: bool = False,
    **options: Any,
) -> Any:
    """Compile a NumPy function into fused kernels. Use it as `@jit` or `@jit(option=...)`.

    `static` names the arguments that are Python values, with a compilation for each value.
    With `whole`, what Python or another library would have to run is an `UnsupportedError`.
    The other options are `threads`, `device`, `policy`, `fuse`, `passes`, `verbose`, `exact`
    and `precision`.
    """
    known = [field.name for field in dataclasses.fields(Options)]
    if unknown := [name for name in options if name not in known]:
        raise InputError(
            f"jit has no option {unknown[0]!r}. It has static, whole, {', '.join(known)}."
        )
    settled = Options(**options)
    names = [static] if isinstance(static, str | int) else list(static)
    if not all(isinstance(name, str) for name in names):
        raise InputError(f"static takes the names of arguments, not {static!r}.")

    def decorate(function: Any) -> JitFunction:
        if not callable(function):
            raise InputError(f"jit takes a function, not {type(function).__name__}.")
        return FaithfulFunction(function, settled, names, bool(whole))

    return decorate if function is None else decorate(function)
