"""Where in a function's source an attempt to trace it has failed."""

import re
import traceback
from itertools import islice
from types import CodeType
from typing import NamedTuple

from tensorweld.errors import TensorweldError
from tensorweld.frontends.numpy.syntax.control import BODY
from tensorweld.frontends.numpy.syntax.hoisting import Position
from tensorweld.frontends.numpy.tracing.location import is_plumbing, located


class Site(NamedTuple):
    position: Position | None
    variable: str | None
    """One that cannot leave a piece."""
    in_callee: bool
    reason: str


def site_of(error: Exception, code: CodeType) -> Site:
    position, in_callee, origin = None, False, f"{code.co_filename}:{code.co_firstlineno}"
    entry = error.__traceback__
    while entry:
        running = entry.tb_frame.f_code
        is_own = running.co_filename == code.co_filename and (
            running.co_name.startswith(BODY) if position else running.co_name == code.co_name
        )
        if is_own and not in_callee:
            line, end_line, *columns = next(
                islice(running.co_positions(), entry.tb_lasti // 2, None)
            )
            if line and end_line and None not in columns:
                position = Position(line, columns[0] or 0, end_line, columns[1] or 0)
        elif position and not is_plumbing(running.co_filename):
            in_callee = True
        if not is_plumbing(running.co_filename):
            origin = f"{running.co_filename}:{entry.tb_lineno}"
        entry = entry.tb_next
    reason = str(error)
    if not (isinstance(error, TensorweldError) and re.match(r".*:\d+: ", reason)):
        reason = located(traceback.format_exception_only(error)[0].strip() + ".", origin)
    return Site(position, getattr(error, "variable", None), in_callee, reason)
