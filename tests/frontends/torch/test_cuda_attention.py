"""The attention operators that torch picks for CUDA tensors, traced and run on the CPU."""

import pytest
import torch
from torch.fx.experimental.proxy_tensor import make_fx

from tensorweld.frontends.torch.backend import backend
from tensorweld.frontends.torch.program import compile_program
from tensorweld.frontends.torch.settings import Settings

aten = torch.ops.aten


def flash(q, k, v, bias):
    return aten._scaled_dot_product_flash_attention(q, k, v, 0.0, True, scale=0.3)[0]


def efficient(q, k, v, bias):
    return aten._scaled_dot_product_efficient_attention(q, k, v, bias, False, scale=0.3)[0]


def cudnn(q, k, v, bias):
    return aten._scaled_dot_product_cudnn_attention(q, k, v, bias, False, scale=0.3)[0]


@pytest.mark.parametrize("attend", [flash, efficient, cudnn])
def test_its_result(attend):
    q, k, v = (torch.randn(2, 3, 7, 8) for _ in range(3))
    bias = torch.randn(2, 3, 7, 7)
    module = make_fx(attend, tracing_mode="fake")(q, k, v, bias)
    module.graph.eliminate_dead_code()
    mask = {"is_causal": True} if attend is flash else {"attn_mask": bias}
    wanted = torch.nn.functional.scaled_dot_product_attention(q, k, v, scale=0.3, **mask)
    torch.testing.assert_close(compile_program(module, Settings.of({}))(q, k, v, bias), wanted)


@pytest.mark.filterwarnings("error::tensorweld.frontends.torch.recording.FallbackWarning")
@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize("name", ["flash", "efficient", "cudnn"])
def test_its_gradients(name, dynamic):
    operator = getattr(aten, f"_scaled_dot_product_{name}_attention")

    def attend(q, k, v, bias):
        options = (0.0, True) if name == "flash" else (bias, True)
        return operator(q, k, v, *options, scale=0.3)[0]

    def plain(q, k, v, bias):
        mask = {"is_causal": True} if name == "flash" else {"attn_mask": bias, "enable_gqa": True}
        return torch.nn.functional.scaled_dot_product_attention(q, k, v, scale=0.3, **mask)

    keys, groups = (37, 4) if name == "flash" else (11, 2 if name == "cudnn" else 4)
    shapes = (2, 4, 37, 8), (2, groups, keys, 8), (2, groups, keys, 8), (2, 4, 37, keys)
    operands = [torch.randn(shape) for shape in shapes]
    operands[3][0, 1, 5] = -torch.inf
    wanted = [x.requires_grad_() for x in operands[: 4 if name == "efficient" else 3]]
    torch.compiler.reset()
    ours, grad = torch.compile(attend, backend=backend, dynamic=dynamic), torch.randn(shapes[0])
    torch.testing.assert_close(
        *(torch.autograd.grad(f(*operands), wanted, grad) for f in (ours, plain))
    )
