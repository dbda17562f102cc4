"""What the schedules hand on: Triton functions, and the operands to launch them with."""

from collections.abc import Sequence
from typing import NamedTuple, TypeAlias

from tensorweld.backends.cuda.code import Value
from tensorweld.backends.cuda.target import Target
from tensorweld.ir.dtype import DType
from tensorweld.ir.node import Tensor
from tensorweld.ir.size import Size

ENTRY, _AWAIT = "fused", "await_previous_kernel()"


class Fault(NamedTuple):
    """A 64-bit word that is 0 until an index is out of range for `extent`, and then holds it."""

    extent: Size


Operand: TypeAlias = Tensor | Size | Fault


class Function(NamedTuple):
    """Equal functions are compiled once."""

    source: str
    signature: tuple[tuple[str, str], ...]
    """Each parameter's name, and its type as Triton spells it."""
    warps: int
    pipeline_stages: int

    @property
    def lines(self) -> list[str]:
        """As `function_of` took them."""
        return [x[4:] for x in self.source.splitlines()[1:] if x[4:] != _AWAIT]


def function_of(
    lines: Sequence[str],
    signature: Sequence[tuple[str, str]],
    target: Target,
    warps: int,
    pipeline_stages: int,
) -> Function:
    header = f"def {ENTRY}({', '.join(name for name, _ in signature)}):"
    source = "\n    ".join([header, *[_AWAIT] * target.overlaps_launches, *lines]) + "\n"
    return Function(source, tuple(signature), warps, pipeline_stages)


class Launch(NamedTuple):
    function: Function
    operands: tuple[Operand, ...]
    programs: Size


def _spelled(dtype: DType) -> str:
    if dtype.is_float:
        return "bf16" if dtype is DType.BFLOAT16 else f"fp{dtype.bits}"
    return f"{'i' if dtype.is_signed else 'u'}{dtype.bits}"


class Parameters:
    """The parameters of a function, in the order that its code first needs them."""

    def __init__(self) -> None:
        self.signature: dict[Operand, tuple[str, str]] = {}

    def _add(self, operand: Operand, prefix: str, spelled: str, dtype: DType) -> Value:
        name, _ = self.signature.setdefault(operand, (f"{prefix}{len(self.signature)}", spelled))
        return Value(0, (), name, dtype)

    def buffer(self, x: Tensor) -> Value:
        """Bools are kept as bytes."""
        return self._add(x, "buffer", f"*{_spelled(x.dtype)}", x.dtype)

    def size(self, size: Size, dtype: DType) -> Value:
        return self._add(size, "size", _spelled(dtype), dtype)

    def fault(self, extent: Size) -> Value:
        return self._add(Fault(extent), "fault", "*i64", DType.INT64)
