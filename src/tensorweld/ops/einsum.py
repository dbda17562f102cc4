"""`einsum` and `tensordot`, as matrix products between views."""

from collections import Counter
from collections.abc import Collection, Iterable, Sequence
from itertools import combinations
from typing import NamedTuple

from tensorweld.errors import ModelError
from tensorweld.ir.dtype import DType
from tensorweld.ir.node import Tensor
from tensorweld.ir.size import Size, evaluate, product, symbols_of
from tensorweld.ops import indexing, maps, reductions, views
from tensorweld.ops.shapes import normalize_axis

# What a symbolic size is taken to be, when choosing the order of several products.
_ASSUMED_SIZE = 64


class _Term(NamedTuple):
    """A tensor with a label on each axis. The axes of an ellipsis are numbered from the end."""

    tensor: Tensor
    labels: tuple[str, ...]

    @property
    def sizes(self) -> dict[str, Size]:
        return dict(zip(self.labels, self.tensor.shape, strict=True))

    def arranged(self, labels: Iterable[str]) -> Tensor:
        return views.transpose(self.tensor, map(self.labels.index, labels))

    def summed_to(self, wanted: Collection[str]) -> "_Term":
        axes = [axis for axis, label in enumerate(self.labels) if label not in wanted]
        kept = tuple(label for label in self.labels if label in wanted)
        return _Term(reductions.sum(self.tensor, axes), kept)


def einsum(equation: str, *operands: Tensor) -> Tensor:
    """`np.einsum`, for operands of one dtype."""
    if operands and operands[0].dtype is DType.BOOL:
        return einsum(equation, *(maps.cast(x, DType.FLOAT32) for x in operands)) > 0
    try:
        terms, output = _parse(equation, operands)
        return _evaluate(terms, output)
    except ModelError as error:
        given = ", ".join(str(x.type) for x in operands)
        raise ModelError(f"einsum({equation!r}, {given}): {error}") from None


def tensordot(left: Tensor, right: Tensor, axes: int | Sequence[int | Sequence[int]] = 2) -> Tensor:
    """`np.tensordot`: `axes` is a count, or the axes of `left` and those of `right`."""
    if left.dtype is DType.BOOL:
        return tensordot(maps.cast(left, DType.FLOAT32), maps.cast(right, DType.FLOAT32), axes) > 0
    pair = (range(-axes, 0), range(axes)) if isinstance(axes, int) else axes
    first, second = (
        [normalize_axis(axis, x.rank) for axis in (side if isinstance(side, Iterable) else [side])]
        for x, side in zip((left, right), pair, strict=True)
    )
    if not len(first) == len(second) == len(set(first)) == len(set(second)):
        raise ModelError(f"tensordot needs as many distinct axes on each side, not {axes}")
    ours = [f"left {axis}" for axis in range(left.rank)]
    theirs = [f"right {axis}" for axis in range(right.rank)]
    for a, b in zip(first, second, strict=True):
        if (left.shape[a] == 1) != (right.shape[b] == 1):
            raise ModelError(f"tensordot cannot pair axis {a} of {left.type} with {right.type}")
        theirs[b] = ours[a]
    output = [label for label, count in Counter(ours + theirs).items() if count == 1]
    return _evaluate([_Term(left, tuple(ours)), _Term(right, tuple(theirs))], output)


def _labels(subscripts: str, rank: int) -> tuple[str, ...]:
    before, ellipsis, after = subscripts.partition("...")
    if not all(label.isalpha() for label in before + after):
        raise ModelError(f"{subscripts!r} must be letters, with at most one '...'")
    hidden = rank - len(before + after)
    if hidden < 0 or (hidden and not ellipsis):
        raise ModelError(f"{subscripts!r} does not fit {rank} axes")
    return (*before, *(str(axis) for axis in reversed(range(hidden))), *after)


def _parse(equation: str, operands: Sequence[Tensor]) -> tuple[list[_Term], Sequence[str]]:
    left, arrow, right = equation.replace(" ", "").partition("->")
    if len(parts := left.split(",")) != len(operands):
        raise ModelError(f"the equation has {len(parts)} operands")
    terms = [_Term(x, _labels(part, x.rank)) for x, part in zip(operands, parts, strict=True)]
    counts = Counter(label for term in terms for label in term.labels)
    if not arrow:
        right = "..." + "".join(sorted(x for x, n in counts.items() if n == 1 and x.isalpha()))
    hidden = sum(label.isdigit() for label in counts) if "..." in right else 0
    output = _labels(right, len(right.replace("...", "")) + hidden)
    if len(set(output)) != len(output) or not set(output) <= set(counts):
        raise ModelError("each label of the result must appear once there, and in an operand")
    return terms, output


def _diagonal(term: _Term) -> _Term:
    """Read the axes that share a label together."""
    x, labels = term
    if len(set(labels)) == len(labels):
        return term
    sizes = term.sizes
    x = views.reshape(x, [sizes[label] for label in labels])  # Which insists that they agree.
    sources = tuple(list(sizes).index(label) for label in labels)
    return _Term(indexing.gather(x, [], sources, tuple(sizes.values())), tuple(sizes))


def _evaluate(terms: Sequence[_Term], output: Sequence[str]) -> Tensor:
    """Multiply pairs of terms, each time the pair that takes the least work."""
    pending = [_diagonal(term) for term in terms]

    def work(pair: tuple[int, int]) -> tuple[bool, int]:
        a, b = (pending[position].sizes for position in pair)
        count = product((a | b).values())
        unrelated = not a.keys() & b.keys()
        return unrelated, evaluate(count, dict.fromkeys(symbols_of(count), _ASSUMED_SIZE))

    while len(pending) > 1:
        first, second = min(combinations(range(len(pending)), 2), key=work)
        right, left = pending.pop(second), pending.pop(first)
        needed = {*output, *(label for term in pending for label in term.labels)}
        pending.insert(first, _multiply(left, right, needed))
    return pending[0].summed_to(output).arranged(output)


def _multiply(left: _Term, right: _Term, needed: Collection[str]) -> _Term:
    # An axis of size 1 that is summed against a longer one only scales that one's sum.
    shared = {
        label
        for label in left.labels
        if label in right.labels and (left.sizes[label] == 1) == (right.sizes[label] == 1)
    }
    left, right = (term.summed_to({*needed, *shared}) for term in (left, right))
    inner = [label for label in left.labels if label not in needed]
    batch = [label for label in left.labels if label in right.labels and label in needed]
    rows = [label for label in left.labels if label not in right.labels]
    columns = [label for label in right.labels if label not in left.labels]

    def grouped(term: _Term, *groups: Sequence[str]) -> Tensor:
        arranged = term.arranged(label for group in groups for label in group)
        return views.reshape(arranged, [product(map(term.sizes.__getitem__, g)) for g in groups])

    each_batch, each_row, each_column = ([[x] for x in group] for group in (batch, rows, columns))
    if not inner:
        a = grouped(left, *each_batch, *each_row, *[()] * len(columns))
        b = grouped(right, *each_batch, *[()] * len(rows), *each_column)
        return _Term(a * b, (*batch, *rows, *columns))
    a = grouped(left, *each_batch, *([rows] if batch or not rows else each_row), inner)
    result = a @ grouped(right, *each_batch, inner, columns)
    free = [*(left.sizes[x] for x in rows), *(right.sizes[x] for x in columns)]
    shape = (*result.shape[: len(batch)], *free)
    return _Term(views.reshape(result, shape), (*batch, *rows, *columns))
