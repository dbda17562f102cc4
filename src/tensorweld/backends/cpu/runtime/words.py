"""Records of 64-bit words, which Python lays out and native code reads."""

from typing import NamedTuple

from tensorweld.backends.cpu.loop_ir.values import INT64, POINTER, Number, Value
from tensorweld.ir.dtype import DType


class Words(NamedTuple):
    """Native code's view of the words from `start` on."""

    start: Value

    def address(self, position: Number) -> Value:
        return self.start.code.offset(self.start, position, DType.INT64)

    def skip(self, count: Number) -> "Words":
        return Words(self.address(count))

    def number(self, position: Number) -> Value:
        return self.start.code.load(self.address(position), INT64)

    def pointer(self, position: Number) -> Value:
        return self.start.code.load(self.address(position), POINTER)

    def follow(self, position: Number) -> "Words":
        return Words(self.pointer(position))

    def set(self, position: Number, value: Number) -> None:
        code = self.start.code
        word = value if isinstance(value, Value) else code.constant(value)
        code.store(self.address(position), word)

    # For words that threads share

    def observe(self, position: Number) -> Value:
        return self.start.code.atomic_load(self.address(position))

    def publish(self, position: Number, value: Number) -> None:
        code = self.start.code
        code.atomic_store(self.address(position), code.coerce(value, INT64))

    def update(self, name: str, position: Number, value: Number) -> Value:
        code = self.start.code
        return code.atomic_update(name, self.address(position), code.coerce(value, INT64))
