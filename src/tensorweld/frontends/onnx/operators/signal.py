"""Fourier transforms. ONNX keeps the real and imaginary parts along a last axis."""

from tensorweld.errors import ModelError
from tensorweld.frontends.onnx.context import OnnxNode
from tensorweld.frontends.onnx.registry import operator
from tensorweld.ir.checks import require_at_most
from tensorweld.ir.node import Tensor
from tensorweld.ops import host, views, windows
from tensorweld.ops.shapes import normalize_axis


@operator("DFT")
def dft(node: OnnxNode) -> Tensor:
    x = node.input(0)
    [axis] = (
        node.ints(2) if node.has_input(2) else [node.attr("axis", 1 if node.opset < 20 else -2)]
    )
    axis = normalize_axis(axis, x.rank)
    inverse, onesided = bool(node.attr("inverse", 0)), bool(node.attr("onesided", 0))
    natural = 2 * (x.shape[axis] - 1) if inverse and onesided else x.shape[axis]
    [length] = node.sizes(1) if node.has_input(1) else [natural]
    node.literal(x.shape[-1])
    return host.fourier(x, axis=axis, length=length, inverse=inverse, onesided=onesided)


@operator("STFT")
def stft(node: OnnxNode) -> Tensor:
    signal, [step], window = node.input(0), node.ints(1), node.optional(2)
    if signal.rank == 2:  # torch exports a real signal without its last axis.
        signal = views.expand_dims(signal, -1)
    if signal.rank != 3 or step < 1:
        raise ModelError("it needs a signal of three axes and a positive step")
    node.literal(signal.shape[-1])
    natural = signal.shape[1] if window is None else window.size
    [length] = node.sizes(3) if node.has_input(3) else [natural]
    require_at_most(length, signal.shape[1], "the signal must be as long as one frame")
    frames = views.matrix_transpose(windows.along(signal, 1, length, step))
    if window is not None:
        frames = frames * views.reshape(window, (length, 1))
    onesided = bool(node.attr("onesided", 1))
    return host.fourier(frames, axis=2, length=length, inverse=False, onesided=onesided)
