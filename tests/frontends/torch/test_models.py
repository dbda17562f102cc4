"""Real models from transformers. Leaving an operator to torch fails a test."""

import pytest
import torch

from tests.frontends.torch.helpers import assert_same, compiled, no_fallback

pytestmark = [pytest.mark.models, no_fallback]


def text(length=29):
    mask = (torch.arange(length) < torch.tensor([[length], [length - 6]])).long()
    return {"input_ids": torch.randint(1000, 20000, (2, length)), "attention_mask": mask}


def image():
    return {"pixel_values": torch.randn(1, 3, 224, 224)}


MODELS = {
    "sentence-transformers/all-MiniLM-L6-v2": ("AutoModel", text),
    "microsoft/resnet-50": ("AutoModelForImageClassification", image),
    "distilbert/distilgpt2": ("AutoModelForCausalLM", text),
    "HuggingFaceTB/SmolLM2-135M-Instruct": ("AutoModelForCausalLM", text),
}


def load(name):
    import transformers

    return getattr(transformers, MODELS[name][0]).from_pretrained(name, dtype=torch.float32).eval()


@pytest.mark.parametrize("freeze", [False, True])
@pytest.mark.parametrize("name", MODELS)
@torch.no_grad()
def test_a_model_matches_eager_mode(name, freeze):
    model, feeds = load(name), MODELS[name][1]()
    actual = compiled(model, freeze=freeze)(**feeds)[0]
    torch.testing.assert_close(actual, model(**feeds)[0], rtol=0, atol=1e-3)


def test_minilm_gradients_match_eager_mode():
    model, feeds = load("sentence-transformers/all-MiniLM-L6-v2"), text()
    weights = list(model.parameters())
    losses = (f(**feeds)[0].sin().mean() for f in (compiled(model), model))
    assert_same(*(torch.autograd.grad(loss, weights, materialize_grads=True) for loss in losses))


def test_generate():
    model = load("distilbert/distilgpt2")
    prompt = torch.tensor([[464, 3139, 286, 4881, 318]])
    settings = {"max_new_tokens": 12, "do_sample": False, "pad_token_id": 50256}
    expected = model.generate(prompt, **settings)
    model.forward = compiled(model.forward, dynamic=None)
    assert torch.equal(model.generate(prompt, **settings), expected)
