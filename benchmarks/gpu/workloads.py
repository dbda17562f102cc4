"""The rows of the GPU benchmark. Each makes one call for each engine, the first being eager's."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from torch import nn
from torch.nn import functional

import tensorweld as tw
from benchmarks.gpu.decoding import TorchLlama, by_tensorweld, by_torch
from benchmarks.groups import arrays, images
from benchmarks.language.llama import Llama
from benchmarks.workload import OURS, Call
from tensorweld.frontends.torch.backend import backend

F16, F32 = torch.float16, torch.float32


class Contest(NamedTuple):
    calls: dict[str, Call]
    bytes_moved: int = 0
    """If memory is what bounds it."""


def _function(ours, theirs, shapes, dtype=F32, memory_bound=True) -> Contest:
    operands = [torch.randn(shape, device="cuda", dtype=dtype) for shape in shapes]
    if not memory_bound:  # Sums of products stay near 1.
        operands[1:] = [x * x.shape[-2] ** -0.5 if x.dim() == 2 else x for x in operands[1:]]
    engines = {
        "eager": theirs,
        "Inductor": torch.compile(theirs, dynamic=False),
        OURS: tw.jit(ours, device="cuda"),
    }
    moved = sum(x.nbytes for x in (*operands, theirs(*operands)))
    calls = {name: partial(engine, *operands) for name, engine in engines.items()}
    return Contest(calls, moved * memory_bound)


def _boxes() -> Contest:
    frame, boxes = images.frame_and_boxes()
    listed = boxes.tolist()
    frame, boxes, scale, shift = (
        torch.from_numpy(x).cuda() for x in (frame, boxes, images.SCALE, images.SHIFT)
    )

    def theirs(frame):
        planes = frame.permute(2, 0, 1)[None]
        crops = [planes[..., y : y + h, x : x + w].float() for x, y, w, h in listed]
        resized = [functional.interpolate(x, images.SIZE, mode="bilinear") for x in crops]
        return torch.cat(resized).flip(1) * scale[:, None, None] + shift[:, None, None]

    # Inductor would compile again for every frame's boxes, so it has no entry.
    ours = tw.jit(images.prepare, device="cuda")
    return Contest({"eager": partial(theirs, frame), OURS: partial(ours, frame, boxes)})


class _Layer(nn.Module):
    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.heads = heads
        self.query, self.key, self.value, self.out = (nn.Linear(width, width) for _ in range(4))
        self.up, self.down = nn.Linear(width, 4 * width), nn.Linear(4 * width, width)
        self.first_norm, self.second_norm = nn.LayerNorm(width), nn.LayerNorm(width)

    def forward(self, x, visible):
        q, k, v = (
            linear(x).unflatten(-1, (self.heads, -1)).transpose(1, 2)
            for linear in (self.query, self.key, self.value)
        )
        mixed = functional.scaled_dot_product_attention(q, k, v, visible)
        x = self.first_norm(x + self.out(mixed.transpose(1, 2).flatten(2)))
        return self.second_norm(x + self.down(functional.gelu(self.up(x))))


class Encoder(nn.Module):
    """all-MiniLM-L6-v2's shape, with random weights."""

    def __init__(self, layers: int = 6, width: int = 384, heads: int = 12) -> None:
        super().__init__()
        self.words, self.places = nn.Embedding(30522, width), nn.Embedding(512, width)
        self.norm = nn.LayerNorm(width)
        self.layers = nn.ModuleList(_Layer(width, heads) for _ in range(layers))

    def forward(self, ids, visible):
        x = self.norm(self.words(ids) + self.places.weight[: ids.shape[1]])
        for layer in self.layers:
            x = layer(x, visible[:, None, None, :])
        return x


def _module(model: nn.Module, *operands: torch.Tensor) -> Contest:
    import torch._inductor.config

    torch._inductor.config.freezing = True
    engines = {
        "eager": model,
        "Inductor": torch.compile(model),
        "Inductor, CUDA graphs": torch.compile(model, mode="reduce-overhead"),
        OURS: torch.compile(model, backend=backend, options={"freeze": True}),
    }
    return Contest({name: partial(engine, *operands) for name, engine in engines.items()})


def _encoder(batch: int, dtype: torch.dtype) -> Contest:
    ids = torch.randint(1000, 20000, (batch, 128), device="cuda")
    visible = (torch.arange(128, device="cuda") < 120).repeat(batch, 1)
    return _module(Encoder().to("cuda", dtype).eval(), ids, visible)


def _convolution(dtype: torch.dtype) -> Contest:
    model = nn.Sequential(nn.Conv2d(128, 128, 3, padding=1), nn.BatchNorm2d(128), nn.ReLU())
    place = {"device": "cuda", "dtype": dtype, "memory_format": torch.channels_last}
    return _module(model.to(**place).eval(), torch.randn(32, 128, 56, 56).to(**place))


def _decoding(shape: Llama) -> Contest:
    tokens = torch.randint(0, shape.vocabulary, (shape.context,), device="cuda")
    eager, graphed = (TorchLlama(shape, "float16").cuda() for _ in range(2))
    for buffer in graphed.buffers():
        torch._dynamo.mark_static_address(buffer)
    graphed = torch.compile(graphed, mode="reduce-overhead", fullgraph=True)
    calls = {"eager": by_torch(eager, tokens), "Inductor, CUDA graphs": by_torch(graphed, tokens)}
    return Contest(calls | {OURS: by_tensorweld(shape, "float16", tokens)})


def _attention_gradients() -> Contest:
    *operands, grad = torch.randn(4, 8, 12, 1024, 64, device="cuda", dtype=F16)
    operands = [x.clone().requires_grad_() for x in operands]

    def attend(q, k, v):
        return functional.scaled_dot_product_attention(q, k, v)

    @torch.enable_grad()
    def gradients(function: Callable[..., torch.Tensor]) -> torch.Tensor:
        return torch.autograd.grad(function(*operands), operands, grad)[1]

    compiled = {"Inductor": torch.compile(attend), OURS: torch.compile(attend, backend=backend)}
    return Contest({k: partial(gradients, x) for k, x in {"eager": attend, **compiled}.items()})


def _linear_gelu(x, w, b):
    return tw.nn.gelu(tw.nn.linear(x, w, b))


_SQUARE, _TOKENS, _ROWS, _CHANNELS = (8192, 8192), (65536, 768), (65536, 1024), (64, 1, 1)

_MEMORY_BOUND = {
    "x*y + z 8192x8192": (arrays.mul_add, arrays.mul_add, [_SQUARE] * 3),
    "relu(x + b)*s 8192x8192": (
        arrays.add_relu_mul,
        lambda x, b, s: torch.relu(x + b) * s,
        [_SQUARE, (8192,), (8192,)],
    ),
    "sigmoid(x)*y 8192x8192": (arrays.sigmoid_mul, lambda x, y: x.sigmoid() * y, [_SQUARE] * 2),
    "tanh(x)*1.5 8192x8192": (arrays.tanh_scale, lambda x: x.tanh() * 1.5, [_SQUARE]),
    "batch norm 256x64x56x56": (
        arrays.batch_norm,
        lambda x, mean, d, gamma, beta: (x - mean) / (d * d + 1e-5).sqrt() * gamma + beta,
        [(256, 64, 56, 56), *[_CHANNELS] * 4],
    ),
    "layer norm 65536x768": (
        arrays.layer_norm,
        lambda x, gamma, beta: functional.layer_norm(x, (768,), gamma, beta),
        [_TOKENS, (768,), (768,)],
    ),
    "residual RMS norm 65536x768": (
        arrays.residual_rms_norm,
        lambda x, r, gamma: functional.rms_norm(x + r, (768,), gamma, 1e-6),
        [_TOKENS, _TOKENS, (768,)],
    ),
    "softmax 65536x1024": (arrays.softmax, lambda x: x.softmax(-1), [_ROWS]),
    "row variance 65536x1024": (arrays.row_variance, lambda x: x.var(-1, correction=0), [_ROWS]),
    "column sum 65536x1024": (lambda x: np.sum(x, 0), lambda x: x.sum(0), [_ROWS]),
}
_PRODUCTS = {
    "gelu(x@w + b) 4096x768x3072": (
        _linear_gelu,
        lambda x, w, b: functional.gelu(torch.addmm(b, x, w)),
        [(4096, 768), (768, 3072), (3072,)],
    ),
    "SwiGLU 4096x576x1536": (
        lambda x, gate, up: tw.nn.swiglu(x, gate, up),
        lambda x, gate, up: functional.silu(x @ gate) * (x @ up),
        [(4096, 576), (576, 1536), (576, 1536)],
    ),
    "attention 8x12x1024x64": (
        lambda q, k, v: tw.nn.attention(q, k, v),
        lambda q, k, v: functional.scaled_dot_product_attention(q, k, v),
        [(8, 12, 1024, 64)] * 3,
    ),
}
_PRECISIONS = {"float16": F16, "float32": F32}

ROWS: dict[str, Callable[[], Contest]] = {
    **{name: partial(_function, *row) for name, row in _MEMORY_BOUND.items()},
    **{
        f"{name} {precision}": partial(_function, *row, dtype, memory_bound=False)
        for name, row in _PRODUCTS.items()
        for precision, dtype in _PRECISIONS.items()
    },
    **{
        f"conv 3x3, batch norm, ReLU 32x128x56x56 {precision}": partial(_convolution, dtype)
        for precision, dtype in _PRECISIONS.items()
    },
    "50 boxes of 1080p to 128x64 planes": _boxes,
    **{
        f"MiniLM-shaped encoder {batch}x128 {precision}": partial(_encoder, batch, dtype)
        for precision, dtype in _PRECISIONS.items()
        for batch in (1, 8, 64)
    },
    "attention and its gradients 8x12x1024x64 float16": _attention_gradients,
    "256 tokens of SmolLM2-135M's shape float16": partial(_decoding, Llama(context=256)),
}
