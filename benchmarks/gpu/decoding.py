"""A token of a Llama-shaped model: in torch with a static cache, and in a state of tensorweld's."""

from collections.abc import Callable

import numpy as np
import torch
from torch import nn
from torch.nn import functional

import tensorweld as tw
from benchmarks.language.llama import Llama


class TorchLlama(nn.Module):
    """Takes one token and its position, and writes that position of its caches."""

    def __init__(self, shape: Llama, dtype: str) -> None:
        super().__init__()
        self.shape = shape
        for name, array in shape.weights(dtype).items():
            self.register_buffer(name, torch.from_numpy(array))
        room = 1, shape.key_heads, shape.context, shape.head
        for name in (f"{part}{n}" for n in range(shape.layers) for part in ("keys", "values")):
            self.register_buffer(name, torch.zeros(room, dtype=getattr(torch, dtype)))

    def forward(self, token: torch.Tensor, position: torch.Tensor) -> torch.Tensor:
        shape, cos, sin = self.shape, self.cos[position], self.sin[position]
        visible = torch.arange(shape.context, device=token.device)[None] <= position

        def norm(x: torch.Tensor, number: int) -> torch.Tensor:
            return functional.rms_norm(x, (shape.width,), getattr(self, f"norm{number}"), 1e-5)

        def linear(x: torch.Tensor, name: str) -> torch.Tensor:
            return functional.linear(x, getattr(self, name))

        def rotated(x: torch.Tensor) -> torch.Tensor:
            first, second = x.chunk(2, -1)
            return torch.cat([first * cos - second * sin, second * cos + first * sin], -1)

        x = self.words[token]
        for n in range(shape.layers):
            heads = linear(norm(x, 2 * n), f"qkv{n}").view(1, -1, 1, shape.head)
            q, k, v = heads.split([shape.heads, shape.key_heads, shape.key_heads], 1)
            keys = getattr(self, f"keys{n}").index_copy_(2, position, rotated(k))
            values = getattr(self, f"values{n}").index_copy_(2, position, v)
            mixed = functional.scaled_dot_product_attention(
                rotated(q), keys, values, visible, enable_gqa=True
            )
            x = x + linear(mixed.reshape(x.shape), f"out{n}")
            normed = norm(x, 2 * n + 1)
            gated = functional.silu(linear(normed, f"gate{n}")) * linear(normed, f"up{n}")
            x = x + linear(gated, f"down{n}")
        return linear(norm(x, 2 * shape.layers), "words")


def by_torch(step: Callable[..., torch.Tensor], tokens: torch.Tensor) -> Callable[[], torch.Tensor]:
    """A call feeds all the tokens, one at a time, and gives the last logits."""
    steps = list(zip(tokens, torch.arange(len(tokens), device=tokens.device)[:, None], strict=True))
    steps = [(token.reshape(1, 1).clone(), position.clone()) for token, position in steps]

    def decode() -> torch.Tensor:
        for arguments in steps:
            logits = step(*arguments)
        return logits.clone()

    return decode


def by_tensorweld(shape: Llama, dtype: str, tokens: torch.Tensor) -> Callable[[], torch.Tensor]:
    state = tw.compile(shape.onnx(dtype), device="cuda").state(capacity=shape.context)
    mask = torch.from_numpy(np.ones((1, len(tokens)), np.int64)).to(tokens.device)
    steps = [
        {"input_ids": token.reshape(1, 1).clone(), "attention_mask": mask[:, :total]}
        for total, token in enumerate(tokens, 1)
    ]

    def decode() -> torch.Tensor:
        state.reset()
        for feeds in steps:
            logits = state.run(feeds)["logits"]
        return logits

    return decode
