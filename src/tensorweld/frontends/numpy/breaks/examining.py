"""`report`, `profile` and `verify` for a function that has breaks."""

from collections.abc import Callable
from typing import Any

from tensorweld.frontends.numpy.breaks.account import OBSERVER, Account
from tensorweld.report import FusionReport, Verification
from tensorweld.report.joining import joined


def recalled(account: Account) -> FusionReport:
    """Of the calls so far, so that the function's effects do not happen again."""
    parts = [compiler.latest.report() for compiler in account.compilers if compiler.latest]
    return joined(parts, account.notes)


def examined(method: str, account: Account, run: Callable[[], Any]) -> Any:
    """Only a run tells what each piece is given."""
    found: dict[Any, Any] = {}

    def observe(function: Any, args: Any, kwargs: Any) -> None:
        executable, arrays = function.prepared(args, kwargs)
        if executable not in found:
            found[executable] = getattr(executable, method)(arrays)

    token = OBSERVER.set(observe)
    try:
        run()
    finally:
        OBSERVER.reset(token)
    if method != "verify":
        return joined(list(found.values()), account.notes)
    nothing = Verification(True, 0.0, None, "No kernel ran.")
    return max(found.values(), key=lambda x: (not x.ok, x.max_error), default=nothing)
