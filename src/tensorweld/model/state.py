"""Outputs that are the next call's inputs, kept between calls."""

from __future__ import annotations

from collections.abc import Collection, Hashable, Mapping
from functools import partial
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from tensorweld.cache.plans import PlanEntry
from tensorweld.concurrency import ProcessLock
from tensorweld.errors import InputError
from tensorweld.frontends import dlpack
from tensorweld.frontends.signature import Spec, require_names
from tensorweld.ir.dtype import Array, DType
from tensorweld.ir.interpreter import named_sizes
from tensorweld.ir.size import Size, as_atom, evaluate, symbols_of
from tensorweld.limits import within_memory
from tensorweld.model.carrying import Cache, Carrying, carrying
from tensorweld.model.dispatch import Dispatcher
from tensorweld.pipeline import compile_graph, restore
from tensorweld.plan.executable import Executable

_LEAST_CAPACITY = 256
_GROWING_NAMES = "past", "seq", "len"


class _Stateful(NamedTuple):
    """The plan that appends to caches in place. The rest is as in `Carrying`."""

    executable: Executable
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    caches: dict[str, Cache]
    lengths: dict[str, Size]


class _Held(NamedTuple):
    """Replaced whole after a call. A cache's buffer only ever changes beyond its length."""

    arrays: dict[str, Array]
    stateful: _Stateful | None = None
    lengths: Mapping[str, int] = {}

    def values(self) -> dict[str, Array]:
        caches = self.stateful.caches if self.stateful else {}
        return self.arrays | {
            name: self.arrays[name][(*[slice(None)] * axis, slice(self.lengths[length]))]
            for name, (_, axis, length) in caches.items()
        }


_Outcome: TypeAlias = tuple[dict[str, Array], _Held]


class State:
    """One sequence of calls. A model's states are independent, and may run on any threads."""

    def __init__(
        self,
        model: Dispatcher,
        pairs: Mapping[str, str] | None,
        capacity: int,
        last: Collection[str],
    ) -> None:
        if not isinstance(capacity, int) or capacity < 0:
            raise InputError(f"capacity must be a whole number from 0 up, not {capacity!r}.")
        self._model, self._pairs = model, _checked_pairs(model, pairs)
        self._last, self._capacity = tuple(last), max(capacity, _LEAST_CAPACITY)
        self.inputs = tuple(x for x in model.inputs if x.name not in self._pairs)
        self.outputs = tuple(x for x in model.outputs if x.name not in self._pairs.values())
        self._output_names = tuple(dict.fromkeys(x.name for x in self.outputs))
        ranks = {x.name: 2 if x.shape is None else len(x.shape) for x in self.outputs}
        if wrong := [name for name in self._last if ranks.get(name, 0) < 2]:
            raise InputError(f"last names {wrong[0]!r}, which is no output with a second axis.")
        self._lock = ProcessLock()
        self.reset()

    def reset(self) -> None:
        """Start again, empty or at zero."""
        with self._lock():
            self._held = _Held({})

    def copy(self) -> State:
        """A state that goes on from here on its own."""
        twin = object.__new__(State)
        # The values can be shared, since they never change. The room after them cannot.
        vars(twin).update(vars(self), _held=_Held(self._held.values()), _lock=ProcessLock())
        return twin

    def __deepcopy__(self, memo: object = None) -> State:
        return self.copy()

    __copy__ = __deepcopy__

    def run(self, feeds: Mapping[str, Any]) -> dict[str, Array]:
        """As `Model.run`, without what is carried. If it fails, nothing has changed."""
        if not isinstance(feeds, Mapping):
            raise InputError(f"The inputs must be a dict by name, not {type(feeds).__name__}.")
        if carried := self._pairs.keys() & feeds:
            raise InputError(f"The state carries {min(carried)!r}, so leave it out.")
        if any(x.name not in feeds for x in self.inputs):
            require_names(list(feeds), self.inputs, self.inputs)
        with self._lock():
            results, self._held = self._straight_on(feeds) or self._from_values(feeds)
        return results

    def _straight_on(self, feeds: Mapping[str, Any]) -> _Outcome | None:
        """A token takes milliseconds, so this way does nothing in Python for each cache."""
        stateful, general = self._held.stateful, self._model.general
        if not stateful or stateful is not self._model.derived.find(self._key(general)):
            return None
        plain = (type(a := feeds[x.name]) is np.ndarray and a.dtype == x.dtype for x in self.inputs)
        if len(feeds) != len(self.inputs) or not all(plain):
            return None
        return self._in_place(self._held, {**feeds})

    @within_memory()
    def _from_values(self, feeds: Mapping[str, Any]) -> _Outcome:
        values = self._held.values() or self._first_values(feeds)
        return self._model.apply(self._step, {**feeds, **values})

    def _step(self, plain: Executable, arrays: list[Array]) -> _Outcome:
        sizes = plain.first.plan.bind(arrays).values
        given = dict(zip(self._names(plain), arrays, strict=True))
        if stateful := self._model.derived.obtain(self._key(plain), partial(self._compile, plain)):
            carried = {name: given[name] for name in self._pairs}
            for name, (_, _, length) in stateful.caches.items():
                wanted = evaluate(stateful.lengths[length], sizes)
                carried[name] = self._with_room(stateful, name, given[name], wanted)
            held = _Held(carried, stateful, {name: sizes[name] for name in stateful.lengths})
            if outcome := self._in_place(held, given):
                return outcome
        results = dict(zip(self._model.output_names, plain.run_on_device(arrays), strict=True))
        results |= {name: results[name][:, -1:] for name in self._last}
        held = _Held({name: results[output] for name, output in self._pairs.items()})
        return self._returned(plain, results, given), held

    def _names(self, plain: Executable) -> tuple[str, ...]:
        return self._model.input_names if plain is self._model.general else plain.input_names

    def _key(self, plain: Executable | None) -> Hashable:
        return plain, tuple(self._pairs.items()), self._last

    def _compile(self, plain: Executable) -> _Stateful | tuple[()]:
        model, constants = self._model, plain.first.stored.image.constants
        rewritten = partial(_rewritten, plain, self._names(plain), self._pairs, self._last)
        # Its weights are the plain plan's, so with this entry a warm start never reads the graph.
        is_cached = model.origin is not None and plain is model.general
        entry = PlanEntry((model.origin, self._pairs, self._last), constants) if is_cached else None
        if entry and (found := entry.read()):
            stored, *rest = found
            return _Stateful(restore(lambda: rewritten().graph, model.options, stored), *rest)
        graph, caches, lengths = rewritten()
        if not caches and not self._last:
            return ()
        overwrites = [cache.position for cache in caches.values()]
        executable = compile_graph(graph, model.options, cached=not entry, overwrites=overwrites)
        stateful = _Stateful(executable, self._names(plain), graph.output_names, caches, lengths)
        if entry:
            entry.write((executable.first.stored.without_recipes(), *stateful[1:]))
        return stateful

    def _in_place(self, held: _Held, feeds: dict[str, Array]) -> _Outcome | None:
        """None if the call does more than append, or is wrong: the plain plan knows which."""
        carried, stateful, lengths = held
        assert stateful
        arrays = list(map((feeds | carried).__getitem__, stateful.inputs))
        arrays += [np.empty((0, length), np.uint8) for length in lengths.values()]
        try:
            sizes = stateful.executable.select(arrays)[1].values
            outputs = stateful.executable.run_on_device(arrays)
        except InputError:
            return None
        results = dict(zip(stateful.outputs, outputs, strict=False))
        if len(stateful.caches) < len(carried):
            others = carried.keys() - stateful.caches
            carried = carried | {name: results[self._pairs[name]] for name in others}
        lengths = {name: evaluate(length, sizes) for name, length in stateful.lengths.items()}
        return self._returned(stateful.executable, results, feeds), _Held(
            carried, stateful, lengths
        )

    def _with_room(self, stateful: _Stateful, name: str, value: Any, length: int) -> Any:
        """Doubling makes the copies cost a constant for each position."""
        backend, axis = stateful.executable.first.backend, stateful.caches[name].axis
        is_buffer = self._held.stateful and name in self._held.stateful.caches
        if is_buffer and (buffer := self._held.arrays[name]).shape[axis] >= length:
            return buffer
        capacity, dtype = self._capacity if length <= self._capacity else 2 * length, _dtype(value)
        buffer = backend.zeros((*value.shape[:axis], capacity, *value.shape[axis + 1 :]), dtype)
        buffer[tuple(map(slice, value.shape))] = backend.on_device(value, dtype)
        return buffer

    def _returned(
        self, executable: Executable, results: Mapping[str, Any], feeds: Mapping[str, Any]
    ) -> dict[str, Any]:
        """They come to the host if that is where the caller's arrays are."""
        found = {name: results[name] for name in self._output_names}
        if any(dlpack.is_foreign(feeds.get(x.name)) for x in self.inputs):
            return found
        on_host = executable.first.backend.on_host
        return {k: x if type(x) is np.ndarray else on_host(x, _dtype(x)) for k, x in found.items()}

    def _first_values(self, feeds: Mapping[str, Any]) -> dict[str, Array]:
        given = {x.name: _shape_of(x, feeds[x.name]) for x in self.inputs}
        batch = next((shape[0] for shape in given.values() if shape), 1)
        named = {
            name: size
            for x in self.inputs
            for name, size in zip(x.shape or (), given[x.name], strict=False)
        }
        outputs = {x.name: x for x in self._model.outputs}
        values = {}
        for x in (x for x in self._model.inputs if x.name in self._pairs):
            found = self._sizes_in_graph(x.name, given)
            shape = _first_shape(x, outputs[self._pairs[x.name]], found, named, batch)
            values[x.name] = np.zeros(shape, x.dtype)
        return values

    def _sizes_in_graph(self, name: str, given: Mapping[str, tuple[int, ...]]) -> dict[int, int]:
        """What the compiled graph shows of a carried input's first sizes, by axis."""
        if not (general := self._model.general):
            return {}
        layout = general.first.plan.layout
        pairs = zip(self._model.input_names, layout.inputs, strict=True)
        inputs = {key: x.shape for key, (_, x) in pairs}
        sizes = named_sizes([inputs[key] for key in given], given.values())
        after = layout.outputs[self._model.output_names.index(self._pairs[name])][1].shape
        found = {}
        for axis, (old, new) in enumerate(zip(inputs[name], after, strict=False)):
            known = [size for size in (old, new) if sizes.keys() >= set(symbols_of(size))]
            changes = old != new and set(symbols_of(old)) & set(symbols_of(new))
            # A file may give a cache's length the name of the new tokens' count.
            if changes and (not known or as_atom(new - old) is not None):
                found[axis] = 0
            elif known:
                found[axis] = evaluate(known[0], sizes)
        return found


def _dtype(value: Any) -> DType:
    return DType.of(dlpack.dtype_of(value))


def _rewritten(
    plain: Executable, names: tuple[str, ...], pairs: Mapping[str, str], last: Collection[str]
) -> Carrying:
    return carrying(plain.source, names, pairs, last)


def _shape_of(x: Spec, value: Any) -> tuple[int, ...]:
    shape = tuple((value if hasattr(value, "shape") else x.convert(value)).shape)
    x.require_shape(shape)
    return shape


def _first_shape(
    x: Spec, output: Spec, found: Mapping[int, int], named: Mapping[int | str, int], batch: int
) -> list[int]:
    """A size that grows starts at 0. One that nothing else settles is the batch's."""
    if x.shape is None:
        raise InputError(f"The file gives {x.name!r} no rank, so a state cannot start it.")
    after = output.shape if output.shape and len(output.shape) == len(x.shape) else x.shape

    def first(axis: int, old: int | str, new: int | str) -> int:
        if axis in found or isinstance(old, int):
            return found[axis] if axis in found else int(old)
        is_named = old != f"{x.name}_dim{axis}"
        if is_named and any(word in old.lower() for word in _GROWING_NAMES):
            return 0
        return named.get(old, new if isinstance(new, int) else batch)

    return [first(axis, *sizes) for axis, sizes in enumerate(zip(x.shape, after, strict=True))]


def _cache_pairs(model: Dispatcher) -> dict[str, str]:
    """The output for each input that is named as exporters name a key/value cache."""
    return {
        x.name: name
        for x in model.inputs
        for name in (x.name.replace(past, "present", 1) for past in ("past", "past_key_values"))
        if name != x.name and name in model.output_names
    }


def _checked_pairs(model: Dispatcher, pairs: Mapping[str, str] | None) -> dict[str, str]:
    if pairs is None and not (pairs := _cache_pairs(model)):
        raise InputError(
            "The model has no inputs named past… with outputs named present…. Say which output "
            'feeds each input, as in model.state({"state": "stateN"}).'
        )
    if not isinstance(pairs, Mapping):
        raise InputError(f"A state takes a dict of outputs by input name, not {pairs!r}.")
    require_names(list(pairs), model.inputs, ())
    outputs = {x.name: x for x in model.outputs}
    for x in (x for x in model.inputs if x.name in pairs):
        if (y := outputs.get(pairs[x.name])) is None:
            raise InputError(f"The model has no output {pairs[x.name]!r} to feed {x.name!r}.")
        ranks = {len(shape) for shape in (x.shape, y.shape) if shape is not None}
        if len(ranks) > 1 or (y.dtype is not None and y.dtype != x.dtype):
            raise InputError(f"The output {y} cannot feed the input {x}.")
    return dict(pairs)
