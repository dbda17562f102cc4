"""The transforms of `numpy.fft` and `scipy.fft`: their shapes and derivatives."""

from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

from tensorweld.ir.node import Tensor
from tensorweld.ir.size import Shape, Size
from tensorweld.ops import maps, views
from tensorweld.ops.host.library import Function, Shapes, call, define, no_derivative
from tensorweld.ops.shapes import normalize_axis, replace_at

_UNSET: Any = object()


class _Transform(NamedTuple):
    """What a name such as `irfft2` stands for."""

    module: str
    base: str
    suffix: str

    @property
    def halves_input(self) -> bool:
        return self.base in ("irfft", "hfft")

    @property
    def halves_result(self) -> bool:
        return self.base in ("rfft", "ihfft")

    def lengths(
        self,
        shape: Shape,
        n: Any = None,
        axis: int = -1,
        s: Any = None,
        axes: Any = _UNSET,
        **_: Any,
    ) -> dict[int, Size]:
        """The whole length of the transform along each of its axes, in their order."""
        if not self.suffix:
            s, axes = [n], [axis]
        axes = ((-2, -1) if self.suffix == "2" else None) if axes is _UNSET else axes
        s, axes = ([x] if isinstance(x, int) else x for x in (s, axes))
        axes = range(-len(shape if s is None else s), 0) if axes is None else axes
        lengths: dict[int, Size] = {}
        for place, given in enumerate(axes):
            along, length = normalize_axis(given, len(shape)), None if s is None else s[place]
            doubles = length is None and self.halves_input and place == len(axes) - 1
            own = 2 * (shape[along] - 1) if doubles else shape[along]
            lengths[along] = own if length in (None, -1) else length
        return lengths

    def shapes(self, x: Tensor, **options: Any) -> Shapes:
        lengths = self.lengths(x.shape, **options)
        if self.halves_result:
            last = list(lengths)[-1]
            lengths[last] = lengths[last] // 2 + 1
        return [[lengths.get(axis, size) for axis, size in enumerate(x.shape)]]

    def batched(self, x: Tensor, **options: Any) -> Mapping[str, Any] | None:
        lengths = self.lengths(x.shape[1:], **options)
        if len(lengths) != _count_of(options.get("axes"), len(lengths)):
            return None
        axes, sizes = tuple(axis + 1 for axis in lengths), tuple(lengths.values())
        along = {"s": sizes, "axes": axes} if self.suffix else {"n": sizes[0], "axis": axes[0]}
        return {"": x, **options, **along}

    def vjp(
        self, grads: Sequence[Tensor], results: Sequence[Tensor], x: Tensor, **options: Any
    ) -> list[Tensor]:
        """A transform's matrix is symmetric, so its transpose is the same transform."""
        lengths, [grad] = self.lengths(x.shape, **options), grads
        if len(lengths) != _count_of(options.get("axes"), len(lengths)):
            raise no_derivative("A transform that takes an axis twice")
        last, norm = list(lengths)[-1], options.get("norm")
        if self.halves_result:
            grad = _resized(grad, replace_at(grad.shape, last, lengths[last]))
        name = f"{self.module}.{'i' * self.base.startswith('i')}fftn"
        [grad] = call(name, grad, dtypes=[grad.dtype.complex], axes=tuple(lengths), norm=norm)
        if self.halves_input:  # Each frequency stands for its mirror too, if that is another.
            grad = views.narrow(grad, last, 0, lengths[last] // 2 + 1)
            frequencies = views.iota(grad.shape[last], grad.rank - 1 - last)
            alone = maps.equal(frequencies, 0) | maps.equal(frequencies * 2, lengths[last])
            grad = maps.where(alone, grad, grad + grad)
        return [_resized(grad, x.shape)]

    def cosine_vjp(
        self, grads: Sequence[Tensor], results: Sequence[Tensor], x: Tensor, **options: Any
    ) -> list[Tensor]:
        """The transpose of an orthogonal transform is its inverse."""
        if options.get("norm") != "ortho" or options.get("orthogonalize") is False:
            raise no_derivative(f"{self.module}.{self.base} without norm='ortho'")
        name = self.base[1:] if self.base.startswith("i") else f"i{self.base}"
        axes, kind = tuple(self.lengths(x.shape, **options)), options.get("type", 2)
        [grad] = call(f"{self.module}.{name}n", grads[0], type=kind, axes=axes, norm="ortho")
        return [_resized(grad, x.shape)]


def _count_of(axes: Any, default: int) -> int:
    return len(axes) if isinstance(axes, tuple) else default


def _resized(x: Tensor, shape: Shape) -> Tensor:
    """Cropped, or filled up with zeros, at the end of each axis."""
    widths = [(0, new - old) for old, new in zip(x.shape, shape, strict=True)]
    return views.reshape(views.pad(x, widths), shape)


def _define(module: str, bases: str, suffixes: Sequence[str], vjp: Any = _Transform.vjp) -> None:
    for transform in (_Transform(module, base, end) for base in bases.split() for end in suffixes):
        function = Function(transform.shapes, partial(vjp, transform), transform.batched)
        define(module, transform.base + transform.suffix, function)


_define("numpy.fft", "fft ifft rfft irfft", ["", "2", "n"])
_define("numpy.fft", "hfft ihfft", [""])
_define("scipy.fft", "fft ifft rfft irfft hfft ihfft", ["", "2", "n"])
_define("scipy.fft", "dct idct dst idst", ["", "n"], _Transform.cosine_vjp)
