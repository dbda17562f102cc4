"""Reading a vector whose lanes lie anywhere in a tensor."""

from collections.abc import Iterable
from typing import NamedTuple

from tensorweld.backends.cpu.loop_ir.values import Type, Value
from tensorweld.ir.dtype import DType


class Places(NamedTuple):
    """Offsets from `base` in elements of `unit`: a part that all lanes share, and their own."""

    base: Value
    shared: Value
    own: Value
    unit: DType

    @property
    def addresses(self) -> Value:
        code = self.base.code
        return code.offset(code.offset(self.base, self.shared, self.unit), self.own, self.unit)

    def gather(self, dtype: DType, mask: Value | None, frozen: bool) -> Value:
        """Lanes outside the mask hold anything. The tensor must not be empty."""
        code, (base, shared, own, unit) = self.base.code, self
        if code.target.has_quick_gathers(dtype):
            return code.load(self.addresses, Type(dtype, own.lanes), mask, frozen)
        if mask is None:
            base = code.offset(base, shared, unit)
        else:  # They read the first element, which saves a branch for each.
            own = code.select(mask, own + shared.to(own.dtype), 0)
        offsets = (code.shuffle(own, None, [lane]).to(DType.INT64) for lane in range(own.lanes))
        return load_lanes([code.offset(base, x, unit) for x in offsets], dtype, frozen)


def load_lanes(addresses: Iterable[Value], dtype: DType, frozen: bool) -> Value:
    lanes = [x.code.load(x, Type(dtype), None, frozen) for x in addresses]
    code = lanes[0].code
    vector = code.constant(0, Type(dtype, len(lanes)))
    for lane, value in enumerate(lanes):
        vector = code.insert(vector, lane, value)
    return vector
