"""`IOBinding`: a session's inputs and outputs, in memory that the caller chooses."""

from __future__ import annotations

import copy
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from tensorweld.ir.dtype import Array
from tensorweld.onnx.errors import InvalidArgument
from tensorweld.onnx.values import OrtValue, array_at, require_cpu
from tensorweld.pages import address_of

if TYPE_CHECKING:
    from tensorweld.onnx.session import InferenceSession


class IOBinding:
    def __init__(self, session: InferenceSession) -> None:
        self._session = session
        self._inputs: dict[str, Any] = {}
        self._outputs: dict[str, OrtValue] = {}
        self._unsized: set[str] = set()
        """The outputs whose memory is not the caller's."""

    def bind_cpu_input(self, name: str, arr_on_cpu: Array) -> None:
        self.bind_ortvalue_input(name, OrtValue.ortvalue_from_numpy(arr_on_cpu))

    def bind_input(
        self,
        name: str,
        device_type: str,
        device_id: int,
        element_type: Any,
        shape: Sequence[int],
        buffer_ptr: int,
    ) -> None:
        require_cpu(device_type)
        self._session._require_input(name)
        self._inputs[name] = array_at(buffer_ptr, element_type, shape)

    def bind_ortvalue_input(self, name: str, ortvalue: OrtValue) -> None:
        self._session._require_input(name)
        self._inputs[name] = _checked(ortvalue)._held

    def bind_output(
        self,
        name: str,
        device_type: str = "cpu",
        device_id: int = 0,
        element_type: Any = None,
        shape: Sequence[int] | None = None,
        buffer_ptr: int | None = None,
    ) -> None:
        """Without a buffer, the first run makes one, and later runs write into it if it fits."""
        require_cpu(device_type)
        if buffer_ptr is None:
            self._outputs[name] = OrtValue(None)
            self._unsized.add(name)
        elif element_type is None or shape is None:
            raise ValueError(f"The buffer for {name!r} needs its element_type and its shape.")
        else:
            self.bind_ortvalue_output(name, OrtValue(array_at(buffer_ptr, element_type, shape)))

    def bind_ortvalue_output(self, name: str, ortvalue: OrtValue) -> None:
        if not _checked(ortvalue).numpy().flags.writeable:
            raise InvalidArgument(f"The buffer for {name!r} is read-only.")
        self._outputs[name] = ortvalue
        self._unsized.discard(name)

    def get_outputs(self) -> list[OrtValue]:
        return list(self._outputs.values())

    def copy_outputs_to_cpu(self) -> list[Any]:
        return [copy.deepcopy(value._held) for value in self._outputs.values()]

    def clear_binding_inputs(self) -> None:
        self._inputs.clear()

    def clear_binding_outputs(self) -> None:
        self._outputs.clear()
        self._unsized.clear()

    def synchronize_inputs(self) -> None:
        """A run on the CPU has finished when it returns."""

    synchronize_outputs = synchronize_inputs

    def _shared(self) -> dict[str, str]:
        """For each input whose very buffer is bound as an output, that output.

        It is empty if an input overlaps one of those, which must then not change during the run.
        """
        inputs = {name: x for name, x in self._inputs.items() if type(x) is np.ndarray and x.size}
        shapes = {x.shape for x in inputs.values()}
        outputs = {
            _place(y): name
            for name, value in self._outputs.items()
            if type(y := value._held) is np.ndarray and y.shape in shapes
        }
        places = {name: _place(x) for name, x in inputs.items()} if outputs else {}
        pairs = {x: outputs[at] for x, at in places.items() if at in outputs}
        pairs = {x: y for x, y in pairs.items() if inputs[x].flags.writeable}
        reach, owner = 0, ""
        for start, name in sorted((place[0], name) for name, place in places.items()):
            if start < reach and (name in pairs or owner in pairs):
                return {}
            reach, owner = max((reach, owner), (start + inputs[name].nbytes, name))
        return pairs

    def _store(self, results: Mapping[str, Any]) -> None:
        """Nothing is written unless all the caller's buffers fit."""
        fitting = {name for name, y in results.items() if _fits(y, self._outputs[name]._held)}
        for name in results.keys() - fitting - self._unsized:
            y, buffer = np.asarray(results[name]), self._outputs[name]._held
            raise InvalidArgument(
                f"The output {name!r} is {y.dtype} of shape {y.shape}, but its buffer is "
                f"{buffer.dtype} of shape {buffer.shape}."
            )
        for name, y in results.items():
            if name in fitting:
                self._outputs[name]._held[...] = y
            else:
                self._outputs[name] = self._session._as_value(name, y)


def _checked(value: OrtValue) -> OrtValue:
    if not isinstance(value, OrtValue):
        raise InvalidArgument(f"An OrtValue is needed, not {type(value).__name__}.")
    return value


def _place(x: Array) -> tuple[int, object, object]:
    return address_of(x), x.shape, x.dtype


def _fits(result: Any, buffer: Any) -> bool:
    are_arrays = type(result) is type(buffer) is np.ndarray
    return are_arrays and result.shape == buffer.shape and result.dtype == buffer.dtype
