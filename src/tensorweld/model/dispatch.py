"""From a call's inputs to the plan that serves them, or the error that says why none does."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any, TypeVar, cast

import numpy as np

from tensorweld.errors import InputError, UnsupportedError
from tensorweld.frontends import dlpack
from tensorweld.frontends.signature import Spec, require_names
from tensorweld.ir.checks import SizeMismatch
from tensorweld.ir.dtype import Array
from tensorweld.model.saved import Parts
from tensorweld.plan.executable import Executable
from tensorweld.plan.variants import Variants

if TYPE_CHECKING:
    from tensorweld.frontends.onnx.program import CallPlan, OnnxProgram

T = TypeVar("T")
Feeds = Mapping[str, Any]

_MOST_DERIVED = 16


class Dispatcher:
    def __init__(self, parts: Parts) -> None:
        self.inputs, self.outputs, self.options = parts.inputs, parts.outputs, parts.options
        self.input_names = tuple(x.name for x in self.inputs)
        self.output_names = tuple(dict.fromkeys(x.name for x in self.outputs))
        self.general = self.latest = parts.executable
        self._program, self.origin = parts.program, parts.origin
        self._special: CallPlan | None = None
        self._lenient = parts.lenient
        self.derived: Variants[Any] = Variants(_MOST_DERIVED)
        """The plans that the model's states share."""

    def onnx_program(self) -> OnnxProgram:
        assert self._program
        return self._program()

    def overridable(self) -> tuple[Spec, ...]:
        return self._program().overridable if self._program else ()

    def tensors(self, feeds: Feeds) -> Feeds:
        """A call's inputs as `apply` takes them."""
        return feeds

    def results(self, feeds: Feeds) -> list[Array]:
        if type(feeds) is dict:
            results = None
            try:
                if self.general and len(feeds) == len(self.inputs):
                    results = self.general.latest(*map(feeds.get, self.input_names))
                if results is None and self._special:
                    results = self._special.again(feeds)
            except SizeMismatch:  # From a subgraph.
                return self._apply_specially(_run, self._checked(feeds))
            if results is not None:
                return results
        return self.apply(_run, feeds)

    def apply(self, action: Callable[[Executable, list[Array]], T], feeds: Feeds) -> T:
        if self.general and type(feeds) is dict and len(feeds) == len(self.inputs):
            arrays: list[Any] = []
            for spec in self.inputs:
                array = feeds.get(spec.name)
                is_plain = type(array) is np.ndarray and array.dtype == spec.dtype
                if not is_plain and (array := self._on_device(array, spec)) is None:
                    break
                arrays.append(array)
            else:
                try:
                    return action(self.general, arrays)
                except SizeMismatch:
                    return self._apply_specially(action, self._checked(feeds))
        if action is _run and isinstance(feeds, Mapping):
            for value in feeds.values():
                if hasattr(type(value), "__tensorweld_inline__"):
                    return cast(T, self._inlined(value, feeds))
        checked = self._checked(feeds)
        if self.general and len(checked) == len(self.inputs):
            return self.apply(action, checked)
        return self._apply_specially(action, checked)

    def _inlined(self, traced: Any, feeds: Feeds) -> Any:
        """Called inside `tw.jit`, the model becomes part of the caller's graph."""
        require_names(list(feeds), self.inputs, self.inputs)
        if not self.general:
            raise UnsupportedError(
                "This model is compiled for the values of each call's inputs, which a traced "
                "function does not have. Call it outside the jitted function."
            )
        operands = [feeds[name] for name in self.input_names]
        return traced.__tensorweld_inline__(self.general.source, operands)

    def _checked(self, feeds: Feeds) -> dict[str, Array]:
        require_dict(feeds)
        checked = {}
        for spec in self._accepted(feeds):
            if spec.name in feeds:
                value = self._on_device(feeds[spec.name], spec)
                checked[spec.name] = spec.convert(feeds[spec.name]) if value is None else value
                if spec.shape != () or not self._lenient:  # ONNX Runtime gives a scalar any shape.
                    spec.require_shape(tuple(checked[spec.name].shape))
        return checked

    def _accepted(self, feeds: Feeds) -> tuple[Spec, ...]:
        if feeds.keys() == set(self.input_names):
            return self.inputs
        require_names(list(feeds), accepted := self.inputs + self.overridable(), self.inputs)
        return accepted

    def _on_device(self, value: Any, spec: Spec) -> Any:
        """The value as an array that stays where it is, or None."""
        if self.options.device == "cpu" or not dlpack.is_foreign(value):
            return None
        value = dlpack.described(value)
        if (dtype := dlpack.dtype_of(value)) != spec.dtype:
            raise InputError(f"{spec.name!r} has dtype {dtype}, but the model takes {spec.dtype}.")
        return value

    def _apply_specially(
        self, action: Callable[[Executable, list[Array]], T], feeds: dict[str, Array]
    ) -> T:
        """Serve a call that the general plan does not fit, or say why nothing could."""

        def on(plan: CallPlan) -> T:
            self._special, self.latest = plan, plan.executable
            return action(plan.executable, [feeds[name] for name in plan.executable.input_names])

        if self._program is None:
            assert self.general
            return action(self.general, list(feeds.values()))
        known = {name: dlpack.readable(value) for name, value in feeds.items()}
        return self._program().apply(on, known, self.general)


def require_dict(feeds: object) -> None:
    if not isinstance(feeds, Mapping):
        raise InputError(f"The inputs must be a dict by name, not {type(feeds).__name__}.")


def _run(executable: Executable, arrays: list[Array]) -> list[Array]:
    return executable.run(arrays)
