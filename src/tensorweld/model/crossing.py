"""Calls of a model that takes or gives strings, sequences, optionals or maps."""

from dataclasses import replace
from typing import Any

from tensorweld.errors import UnsupportedError
from tensorweld.frontends.border import Border, given_tensors, input_tensors, output_tensors
from tensorweld.frontends.signature import Spec, require_names
from tensorweld.model.dispatch import Dispatcher, Feeds, require_dict
from tensorweld.model.saved import Parts


class BorderDispatcher(Dispatcher):
    """Its own inputs and outputs are the graph's tensors. Its calls take and give the model's."""

    def __init__(self, parts: Parts) -> None:
        inputs = tuple(x for spec in parts.inputs for x in input_tensors(spec))
        outputs = tuple(x for spec in parts.outputs for x in output_tensors(spec))
        super().__init__(replace(parts, inputs=inputs, outputs=outputs))
        self._border = Border(parts.inputs, parts.outputs, parts.strings)
        self._declared, self._names = parts.inputs, {x.name for x in parts.inputs}

    def results(self, feeds: Feeds) -> list[Any]:
        tensors, strangers = self._border.inward(self._named(feeds))
        return self._border.outward(Dispatcher.results(self, tensors), strangers)

    def tensors(self, feeds: Feeds) -> Feeds:
        return self._border.inward(self._named(feeds))[0]

    def _named(self, feeds: Feeds) -> Feeds:
        if type(feeds) is not dict or feeds.keys() != self._names:
            require_dict(feeds)
            needed = [x for x in self._declared if not x.type.startswith("optional")]
            require_names(list(feeds), (*self._declared, *self.overridable()), needed)
        return feeds

    def _accepted(self, feeds: Feeds) -> tuple[Spec, ...]:
        is_usual = feeds.keys() == set(self.input_names)
        extra = () if is_usual else self.overridable()
        return tuple(given_tensors((*self._declared, *extra), feeds))

    def _inlined(self, traced: Any, feeds: Feeds) -> Any:
        raise UnsupportedError(
            "A jitted function can call only a model whose inputs and outputs are tensors of "
            "numbers. Call this one outside it."
        )
