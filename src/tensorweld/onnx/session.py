"""`InferenceSession`: a compiled model behind ONNX Runtime's interface."""

from __future__ import annotations

import contextlib
import copy
import operator
import os
import time
import traceback
import warnings
import weakref
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from tensorweld.errors import InputError, ModelError, TensorweldError, UnsupportedError
from tensorweld.frontends.onnx.source import Metadata, NotOnnx
from tensorweld.frontends.signature import require_names
from tensorweld.model import Model, compile_onnx
from tensorweld.model.sharing import run_sharing
from tensorweld.onnx import errors
from tensorweld.onnx.binding import IOBinding
from tensorweld.onnx.description import Description, NodeArg
from tensorweld.onnx.environment import CPU
from tensorweld.onnx.options import RunOptions, SessionOptions
from tensorweld.onnx.profiling import Profile
from tensorweld.onnx.values import OrtValue
from tensorweld.options import Options

if TYPE_CHECKING:
    from concurrent.futures import ThreadPoolExecutor

Providers = Sequence[str | tuple[str, Any]] | None


class InferenceSession:
    """Takes what `tw.compile` takes as an ONNX model. `model` is the compiled `tw.Model`."""

    def __init__(
        self,
        path_or_bytes: Any,
        sess_options: SessionOptions | None = None,
        providers: Providers = None,
        provider_options: Sequence[Any] | None = None,
        **without_effect: Any,
    ) -> None:
        _pass_over(providers)
        # Clients read these private attributes of ONNX Runtime's session.
        is_path = isinstance(path_or_bytes, str | os.PathLike)
        self._model_path = os.fspath(path_or_bytes) if is_path else None
        self._model_bytes = path_or_bytes if isinstance(path_or_bytes, bytes) else None
        self._providers, self._provider_options = self.get_providers(), self.get_provider_options()
        self._sess_options = options = sess_options or SessionOptions()
        if not isinstance(options, SessionOptions):
            kind = f"{type(options).__module__}.{type(options).__name__}"
            raise errors.WrongType(f"sess_options must be tensorweld's SessionOptions, not {kind}.")

        self._profile = Profile(options.profile_file_prefix) if options.enable_profiling else None
        self._profiling_start_time_ns = self._profile.start_ns if self._profile else 0
        self.model: Model = _compiled(path_or_bytes, options)
        self._description = Description(self.model)
        self._input_names = {x.name for x in self.model.inputs}
        self._output_names = [x.name for x in self.model.outputs]
        self._is_plain = not any(x.type for x in (*self.model.inputs, *self.model.outputs))
        self._workers: dict[int, ThreadPoolExecutor] = {}
        if self._profile:
            self._profile.note("session_initialization", self._profile.start_ns)
            self._write_profile = weakref.finalize(self, self._profile.write)

    def __getstate__(self) -> dict[str, Any]:
        left_behind: dict[str, Any] = {"_workers": {}, "_profile": None, "_write_profile": None}
        return vars(self) | left_behind

    def run(
        self,
        output_names: Iterable[str] | None,
        input_feed: Mapping[str, Any],
        run_options: RunOptions | None = None,
    ) -> list[Any]:
        """The named outputs, or all of them."""
        names = list(output_names or ()) or self._output_names
        if not self._is_plain and isinstance(input_feed, dict):  # Tensors unwrap themselves.
            input_feed = _unwrapped(input_feed)
        results = self._run(names, input_feed, run_options, self.model.run)
        if len(names) == 1 or len(set(names)) == len(names):
            return [results[name] for name in names]
        return [copy.deepcopy(results[name]) for name in names]

    def run_with_ort_values(
        self,
        output_names: Iterable[str] | None,
        input_dict_ort_values: Mapping[str, OrtValue],
        run_options: RunOptions | None = None,
    ) -> list[OrtValue]:
        names = list(output_names or ()) or self._output_names
        results = self.run(names, _unwrapped(input_dict_ort_values), run_options)
        return list(map(self._as_value, names, results))

    def run_async(
        self,
        output_names: Iterable[str] | None,
        input_feed: Mapping[str, Any],
        callback: Callable[[list[Any], Any, str], object],
        user_data: Any,
        run_options: RunOptions | None = None,
    ) -> None:
        """Another thread runs it, then calls `callback(results, user_data, error_text)`."""
        from concurrent.futures import ThreadPoolExecutor

        names, feeds = list(output_names or ()), dict(input_feed)
        if self._lacks_inputs(feeds):
            self.run(names, feeds)  # It raises at once.

        def work() -> None:
            try:
                results, fault = self.run(names, feeds, run_options), ""
            except Exception as error:
                results, fault = [], f"{type(error).__name__}: {error}"
            try:
                callback(results, user_data, fault)
            except Exception:
                traceback.print_exc()

        if (process := os.getpid()) not in self._workers:  # A forked child has none of the threads.
            self._workers.setdefault(process, ThreadPoolExecutor(None, "tensorweld-session"))
        self._workers[process].submit(work)

    def io_binding(self) -> IOBinding:
        return IOBinding(self)

    def run_with_iobinding(
        self, iobinding: IOBinding, run_options: RunOptions | None = None
    ) -> None:
        if not (names := list(iobinding._outputs)):
            raise errors.InvalidArgument("No output is bound. Call bind_output for at least one.")

        def run(feeds: Mapping[str, Any]) -> dict[str, Any]:
            if (pairs := iobinding._shared()) and self._is_plain and not self._profile:
                return run_sharing(self.model._dispatcher, feeds, pairs)
            return self.model.run(feeds)

        results = self._run(names, iobinding._inputs, run_options, run)
        iobinding._store({name: results[name] for name in names if name in results})

    def _run(
        self,
        names: list[str],
        feeds: Mapping[str, Any],
        options: RunOptions | None,
        run: Callable[[Mapping[str, Any]], dict[str, Any]],
    ) -> dict[str, Any]:
        if names != self._output_names and (unknown := set(names).difference(self._output_names)):
            raise errors.InvalidArgument(
                f"The model has no output {unknown.pop()!r}. Its outputs are {self._output_names}."
            )
        if options is not None and options.terminate:
            raise errors.Fail("Exiting due to terminate flag being set to true.")
        profile = self._profile
        start = time.time_ns() if profile else 0
        try:
            results = run(feeds)
        except TensorweldError as error:
            raise self._class_for(error, feeds)(*error.args) from error.__cause__
        if profile:
            profile.note_run(self.model, feeds, start)
        return results

    def _class_for(self, error: TensorweldError, feeds: Mapping[str, Any]) -> type[Exception]:
        if not isinstance(error, InputError):
            return errors.NotSupported if isinstance(error, UnsupportedError) else errors.BadModel
        if isinstance(feeds, Mapping) and self._lacks_inputs(feeds):
            return errors.MissingInput
        with contextlib.suppress(InputError, TypeError):
            require_names(list(feeds), self.model.inputs, ())
            for x in (x for x in self.model.inputs if not x.type):
                x.require_shape(x.convert(feeds[x.name]).shape)
            return errors.RunFailed
        return errors.InvalidArgument

    def _lacks_inputs(self, feeds: Mapping[str, Any]) -> bool:
        needed = (x for x in self.model.inputs if not x.type.startswith("optional"))
        return any(x.name not in feeds for x in needed)

    def _require_input(self, name: str) -> None:
        if name not in self._input_names:
            overridable = self.model._dispatcher.overridable()
            try:
                require_names([name], self.model.inputs + overridable, ())
            except InputError as error:
                raise errors.InvalidArgument(*error.args) from None

    def _as_value(self, name: str, result: Any) -> OrtValue:
        if not isinstance(result, list):
            return OrtValue(result)
        return OrtValue(result, self._description.outputs[self._output_names.index(name)].type)

    def end_profiling(self) -> str:
        """The path of the trace, which this writes."""
        profile, self._profile = self._profile, None
        return (profile and self._write_profile()) or ""

    def get_profiling_start_time_ns(self) -> int:
        return self._profiling_start_time_ns

    def get_inputs(self) -> list[NodeArg]:
        return list(self._description.inputs)

    def get_outputs(self) -> list[NodeArg]:
        return list(self._description.outputs)

    def get_overridable_initializers(self) -> list[NodeArg]:
        return list(self._description.overridable)

    def get_modelmeta(self) -> Metadata:
        return self.model._dispatcher.onnx_program().model.metadata

    _inputs_meta, _outputs_meta = property(get_inputs), property(get_outputs)
    _model_meta = property(get_modelmeta)

    def get_session_options(self) -> SessionOptions:
        return self._sess_options

    def get_providers(self) -> list[str]:
        return [CPU]

    def get_provider_options(self) -> dict[str, dict[str, str]]:
        return {CPU: {}}

    def set_providers(
        self, providers: Providers = None, provider_options: Sequence[Any] | None = None
    ) -> None:
        _pass_over(providers)

    def disable_fallback(self) -> None:
        """There is no other provider to fall back from."""

    enable_fallback = disable_fallback


def _unwrapped(feeds: Mapping[str, Any]) -> dict[str, Any]:
    return {name: x._held if type(x) is OrtValue else x for name, x in feeds.items()}


def _pass_over(providers: Providers) -> None:
    """As in ONNX Runtime, a provider that is not available only gets a warning."""
    entries = [providers] if isinstance(providers, str) else providers or ()
    names = [entry if isinstance(entry, str) else entry[0] for entry in entries]
    if others := [name for name in names if name != CPU]:
        warnings.warn(f"Running on the CPU; not available: {', '.join(others)}.", stacklevel=3)


def _compiled(source: Any, settings: SessionOptions) -> Model:
    options = Options(threads=max(operator.index(settings.intra_op_num_threads), 0) or None)
    is_path = isinstance(source, str | os.PathLike)
    try:
        model = compile_onnx(source, options, lenient=True, overrides=settings._overrides)
        if settings.optimized_model_filepath:
            from tensorweld.frontends.onnx.editing import write_copy

            source = Path(os.fsdecode(source)) if is_path else source
            write_copy(source, settings._overrides, Path(settings.optimized_model_filepath))
    except InputError as error:
        raise errors.WrongType(*error.args) from None
    except UnsupportedError as error:
        raise errors.NotSupported(*error.args) from None
    except ModelError as error:
        if is_path and not os.path.exists(source) and "://" not in str(source):
            raise errors.NoSuchFile(*error.args) from None
        kind = errors.InvalidProtobuf if isinstance(error, NotOnnx) else errors.BadModel
        raise kind(*error.args) from error.__cause__
    return model
