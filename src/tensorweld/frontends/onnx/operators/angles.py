"""The phase of a Fourier transform, as torch's exporter spells it.

ONNX has no atan2, so torch writes one from Atan that gives -pi, not pi, on the negative real axis.
The first and last frequencies of a real signal lie exactly there. ONNX Runtime's rounding moves
them off it by chance, and ours does not, so the phase gets the meaning that it had in torch.
"""

import math

from tensorweld.ir.node import Kind, Tensor
from tensorweld.ops import maps


def where_or_phase(condition: Tensor, chosen: Tensor, angle: Tensor) -> Tensor:
    """Finds `where(x < 0, where(y > 0, angle + pi, angle - pi), angle)`, for `atan(y / x)`."""
    ratio = _operands(angle, "atan2")
    parts, inner = _operands(ratio[0], "div") if ratio else (), _operands(chosen, "where")
    if parts and inner and all(map(_is_from_transform, parts)):
        (y, x), (is_above, up, down) = parts, inner
        if (
            _is(angle, "atan2", ratio[0], 1)
            and _is(condition, "less", x, 0)
            and _is(is_above, "less", 0, y)
            and _is(up, "add", angle, math.pi)
            and _is(down, "sub", angle, math.pi)
        ):
            return maps.atan2(y + 0.0, x)  # The sum makes 0 of -0.
    return maps.where(condition, chosen, angle)


def _operands(x: Tensor, name: str) -> tuple[Tensor, ...]:
    return x.node.inputs if x.node and x.node.op.name == name else ()


def _is(x: Tensor, name: str, *wanted: Tensor | float) -> bool:
    def fits(given: Tensor, other: Tensor | float) -> bool:
        if isinstance(other, Tensor) or given.scalar is None or given.rank > 1:
            return given is other
        return math.isclose(given.scalar, other, rel_tol=1e-7)

    return bool(operands := _operands(x, name)) and all(map(fits, operands, wanted))


def _is_from_transform(x: Tensor) -> bool:
    while x.node and x.node.inputs and x.node.op.kind in (Kind.VIEW, Kind.GATHER):
        x = x.node.inputs[0]
    return bool(x.rank and _operands(x, "fourier"))
