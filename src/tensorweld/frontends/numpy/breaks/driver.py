"""Calls a compiled function, and where that cannot be traced, splits it and calls its pieces."""

from __future__ import annotations

import sys
from collections.abc import Callable, Sequence
from functools import partial
from types import CellType, CodeType, FunctionType, MethodType
from typing import Any, Protocol

import numpy as np

from tensorweld.frontends.numpy.breaks.account import OBSERVER, Account
from tensorweld.frontends.numpy.breaks.locating import Site, site_of
from tensorweld.frontends.numpy.calls.compiled import Redo
from tensorweld.frontends.numpy.calls.compiler import Compiler, NotWorthIt, Untraceable
from tensorweld.frontends.numpy.control.bodies import Absent
from tensorweld.frontends.numpy.syntax import flow, source, splitting
from tensorweld.frontends.numpy.tracing.error_state import heeds_errors
from tensorweld.frontends.numpy.tracing.location import INSTALLED

_DEEPEST = 48
"""Each break nests the rest of the function one call deeper."""
_MOST_FORMS = 64


class Compiled(Protocol):
    def __call__(self, function: Any, compiler: Compiler) -> Any:
        """Gives an object whose `attempt(args, kwargs)` makes the compiled call."""


def form_of(args: Sequence[Any], kwargs: dict[str, Any]) -> object:
    """Calls of one form are taken to break at the same places."""
    kinds = [
        x.dtype if type(x) is np.ndarray else x if type(x) is bool else type(x)
        for x in (*args, *kwargs.values())
    ]
    return *kinds, *kwargs


class Splitter:
    """Makes the drivers of one jitted function, and of the functions that it calls."""

    def __init__(
        self, account: Account, new_compiler: Callable[[bool], Compiler], compiled: Compiled
    ):
        self.account, self._new_compiler, self.compiled = account, new_compiler, compiled
        self._splits: dict[object, tuple[CodeType, list[tuple[CodeType, Any]]] | None] = {}
        self._compilers: dict[tuple[CodeType, bool], Compiler] = {}

    def compiler_for(self, code: CodeType, in_loop: bool) -> Compiler:
        """Closures that are made anew at each call share their compilations."""
        if (code, in_loop) not in self._compilers:
            self._compilers[code, in_loop] = compiler = self._new_compiler(in_loop)
            self.account.compilers.append(compiler)
        return self._compilers[code, in_loop]

    def driver(self, function: Any, error: Exception, depth: int = 0, in_loop: bool = False) -> Any:
        """What to call in place of `function`, or None if that has to run as it is."""
        inner, rebind = _opened(function)
        if inner is None:
            self.account.note_break(site_of(error, _opened.__code__).reason, is_plain=True)
            return None
        site = site_of(error, inner.__code__)
        found = self.driver_at(inner, site, depth, in_loop)
        self.account.note_break(site.reason, is_plain=found is None and not depth)
        return found and rebind(found)

    def driver_at(self, function: FunctionType, site: Site, depth: int, in_loop: bool) -> Any:
        code = function.__code__
        key = code, site[:3], depth
        if key not in self._splits:
            self._splits[key] = _split(code, site, depth)
        if not (parts := self._splits[key]):
            return None
        runtime = _Runtime(self, depth + 1, in_loop)
        cells = source.cells_of(function) | {source.PREFIX: CellType(runtime)}
        for piece_code, piece in parts[1]:
            own = source.function_of(piece_code, function.__globals__, cells)
            runtime.pieces.append(_Piece(own, piece, self, depth + 1, in_loop or piece.in_loop))
        driver = source.function_of(parts[0], function.__globals__, cells)
        return partial(_with_defaults_of, function, driver) if _has_defaults(function) else driver


def gains(driver: Any) -> bool:
    """Whether any part of a driver that has run may still be compiled."""
    while type(driver) is partial:
        driver = driver.args[1] if driver.func is _with_defaults_of else driver.func
    cell = type(driver) is FunctionType and source.cells_of(driver).get(source.PREFIX)
    return bool(cell and cell.cell_contents.is_active)


def _has_defaults(function: FunctionType) -> bool:
    return bool(function.__defaults__ or function.__kwdefaults__)


def _with_defaults_of(function: Any, driver: Any, /, *args: Any, **kwargs: Any) -> Any:
    driver.__defaults__, driver.__kwdefaults__ = function.__defaults__, function.__kwdefaults__
    return driver(*args, **kwargs)


def _split(code: CodeType, site: Site, depth: int) -> Any:
    definition = source.definition_of(code)
    if definition is None or depth > _DEEPEST:
        return None
    if not (parts := splitting.split(definition, *site[:3], depth)):
        return None
    pieces = [(source.compile_like(x.definition, code), x) for x in parts.pieces]
    return source.compile_like(parts.driver, code, is_final=True), pieces


def _opened(function: Any) -> tuple[FunctionType | None, Callable[[Any], Any]]:
    """The user's function behind a callable, and how to put another in its place."""
    if type(function) is FunctionType and not function.__code__.co_filename.startswith(INSTALLED):
        return function, lambda other: other
    if type(function) is MethodType:
        inner, rebind = _opened(function.__func__)
        return inner, lambda other: partial(rebind(other), function.__self__)
    if type(function) is partial:
        inner, rebind = _opened(function.func)
        return inner, lambda other: partial(rebind(other), *function.args, **function.keywords)
    method = getattr(type(function), "__call__", None)  # noqa: B004
    if type(method) is FunctionType and not method.__module__.startswith("tensorweld."):
        return _opened(MethodType(method, function))
    return None, lambda other: other


class _Part:
    """A piece, or a function that a driver calls. It is compiled only if that is worth while."""

    def __init__(self, function: Any, splitter: Splitter, depth: int, in_loop: bool) -> None:
        self._function, self._splitter, self._depth = function, splitter, depth
        self._compiler = splitter.compiler_for(function.__code__, in_loop)
        self._compiled, self._in_loop = splitter.compiled(function, self._compiler), in_loop
        self._drivers: dict[object, Any] = {}
        self.is_active = not self._compiler.is_retired

    def attempt(self, args: Sequence[Any], kwargs: dict[str, Any]) -> tuple[Any] | None:
        """The result, or None if Python has to do the work."""
        if heeds_errors():
            return None
        sites, account = self._compiler.breaks, self._splitter.account
        if sites and (form := form_of(args, kwargs)) in sites:
            if form not in self._drivers:
                self._drivers[form] = self._driver(sites[form])
            driver = self._drivers[form]
            made = driver and (driver(*args, **kwargs),)
            self.is_active &= gains(driver)
            return made
        try:
            if observer := OBSERVER.get():
                observer(self._compiled, args, kwargs)
            return (self._compiled.attempt(args, kwargs),)
        except Redo:
            return None
        except NotWorthIt as verdict:
            self.is_active = False
            account.notes |= dict.fromkeys(verdict.args)
            return None
        except Untraceable as failure:
            site = site_of(failure.error, self._function.__code__)
        self.is_active = len(sites) < _MOST_FORMS
        sites[form_of(args, kwargs)] = site
        account.note_break(site.reason, is_plain=False)
        return self.attempt(args, kwargs)

    def _driver(self, site: Site) -> Any:
        return self._splitter.driver_at(self._function, site, self._depth, self._in_loop)


class _Piece(_Part):
    def __init__(self, function: Any, piece: splitting.PieceOfSource, *rest: Any) -> None:
        super().__init__(function, *rest)
        names = flow.parameters_of(piece.definition)
        self._names = [name if name in piece.inputs else "" for name in names]

    def __call__(self) -> tuple[Any] | None:
        variables = sys._getframe(1).f_locals
        return self.attempt([variables.get(name, Absent.UNBOUND) for name in self._names], {})


class _Runtime:
    """What a driver's code calls `_tw_`."""

    UNBOUND = Absent.UNBOUND

    def __init__(self, splitter: Splitter, depth: int, in_loop: bool) -> None:
        self.pieces: list[_Piece] = []
        self._settings = splitter, depth, in_loop
        self._callee: _Part | None = None

    @property
    def is_active(self) -> bool:
        return any(part and part.is_active for part in (*self.pieces, self._callee))

    def callee(self, function: Any, in_loop: bool) -> Any:
        """A function with a break in it is split in its turn."""
        inner, rebind = _opened(function)
        if inner is None:
            return function
        splitter, depth, repeats = self._settings
        if not ((part := self._callee) and part._function is inner):
            part = self._callee = _Part(inner, splitter, depth, repeats or in_loop)

        def call(*args: Any, **kwargs: Any) -> Any:
            made = part.is_active and part.attempt(args, kwargs)
            return made[0] if made else inner(*args, **kwargs)

        return rebind(call)
