"""Rearranging the lanes of several vectors."""

from collections.abc import Sequence

from tensorweld.backends.cpu.loop_ir.values import Value


def woven(parts: Sequence[Value]) -> Value:
    """The first lane of each part, then the second of each, and so on."""
    code, lanes, joined = parts[0].code, parts[0].lanes, list(parts)
    while len(joined) > 2:
        joined += joined[: len(joined) % 2]
        pairs = zip(joined[::2], joined[1::2], strict=True)
        joined = [code.shuffle(a, b, range(2 * a.lanes)) for a, b in pairs]
    picks = [part * lanes + lane for lane in range(lanes) for part in range(len(parts))]
    return code.shuffle(joined[0], joined[-1], picks)


def transposed(rows: list[Value]) -> list[Value]:
    """Each round swaps the off-diagonal blocks of squares twice the size of the last round's."""
    code, count, block = rows[0].code, len(rows), 1
    while block < count:
        low = [count + lane - block if lane & block else lane for lane in range(count)]
        high = [pick + block for pick in low]
        rows = [
            code.shuffle(rows[n & ~block], rows[n | block], high if n & block else low)
            for n in range(count)
        ]
        block *= 2
    return rows
