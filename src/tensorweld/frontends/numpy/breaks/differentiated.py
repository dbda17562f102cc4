"""A derivative of a function, which is rerun at every call if it cannot be traced once."""

from collections.abc import Callable, Sequence
from typing import Any

from tensorweld.frontends.numpy.breaks.account import Cost, Warner
from tensorweld.frontends.numpy.breaks.driver import form_of
from tensorweld.frontends.numpy.calls.compiled import Redo
from tensorweld.frontends.numpy.calls.compiler import Untraceable
from tensorweld.frontends.numpy.calls.function import JitFunction
from tensorweld.frontends.numpy.calls.rerun import Rerun
from tensorweld.frontends.numpy.tracing.trace import ACTIVE, NeedsPython
from tensorweld.report import FusionReport
from tensorweld.report.joining import joined


class Derivative(JitFunction):
    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if not kwargs and (outputs := self._latest(*args)) is not None:
            return outputs[0]
        return self.either(args, kwargs, lambda rerun: rerun(self.__wrapped__, *args, **kwargs))

    def either(
        self, args: Sequence[Any], kwargs: dict[str, Any], otherwise: Callable[[Rerun], Any]
    ) -> Any:
        """The compiled call if there can be one."""
        reasons = self._compiler.breaks
        reason = reasons and not ACTIVE.get() and reasons.get(form_of(args, kwargs))
        if reason:
            return otherwise(Rerun(self._compiler, self._callee.home))
        try:
            return self.attempt(args, kwargs)
        except Untraceable as failure:
            error = failure.error
        except Redo as redo:
            raise redo.args[0] from None
        if not isinstance(error, NeedsPython):
            raise error
        result = otherwise(Rerun(self._compiler, self._callee.home))
        warner = Warner(self._callee.name, has_warned=bool(reasons))
        reasons[form_of(args, kwargs)] = str(error)
        warner.warn(str(error), Cost.RERUN)
        return result

    def report(self, /, *args: Any, **kwargs: Any) -> FusionReport:
        reason, latest = self._compiler.breaks.get(form_of(args, kwargs)), self._compiler.latest
        if not (reason and latest):
            return super().report(*args, **kwargs)
        return joined([latest.report()], [f"Break at {reason.splitlines()[0]}"])
