"""States and generation on the GPU, against ONNX Runtime and the CPU."""

from unittest.mock import patch

import numpy as np
import pytest
import torch

import tensorweld as tw
from benchmarks.gpu.decoding import TorchLlama, by_tensorweld, by_torch
from benchmarks.language.llama import Llama
from tensorweld.backends.cuda import device
from tests.frontends.onnx.text import parse
from tests.generation.decoders import decoder, greedy

TINY, PROMPT = Llama(1, 64, 96, 4, 2, 67, 300), [3, 5, 7, 9, 11]


def feeds(ids, past):
    return {"input_ids": np.int64([ids]), "attention_mask": np.ones((1, past + len(ids)), np.int64)}


@pytest.mark.parametrize("cache", ["concat", "merged"])
def test_generation_gives_onnx_runtimes_tokens(place, cache):
    model = tw.compile(decoder(cache), device="cuda")
    assert list(tw.generate(model, PROMPT, 5)) == greedy(decoder(cache), PROMPT, 5)


@pytest.mark.parametrize(
    ("dtype", "bits", "level", "tolerance"),
    [("float16", 0, 0, 1e-2), ("float32", 4, 0, 1e-5), ("float16", 8, 4, 5e-2)],
)
def test_a_llama_has_the_cpus_logits_and_keeps_its_codes(place, dtype, bits, level, tolerance):
    proto = TINY.onnx(dtype, bits, level)
    with patch.object(
        device.Device, "upload", autospec=True, side_effect=device.Device.upload
    ) as spy:
        states = [tw.compile(proto, device=name).state() for name in ("cuda", "cpu")]
        for ids, past in (PROMPT, 0), ([2], 5), ([8], 6):
            found, wanted = (state.run(feeds(ids, past))["logits"] for state in states)
            np.testing.assert_allclose(
                found, wanted, atol=tolerance * abs(wanted).max(), strict=True
            )
    gates = [x.args[1] for x in spy.call_args_list if TINY.hidden in x.args[1].shape]
    assert max(x.nbytes for x in gates) == TINY.hidden * TINY.width * (bits or 16) // 8


def test_tokens_replay_one_graph_and_no_cache_comes_to_the_host(place):
    kind = device.Gpu if place == "cuda" else device.Interpreter
    make_sender, sent = kind.sender, []

    def watched(self, jobs, frame, awaited):
        send = make_sender(self, jobs, frame, awaited)
        return lambda changed: (sent.append((jobs, [jobs[n] for n in changed])), send(changed))

    proto, tensors = (
        TINY._replace(layers=2).onnx(),
        {"input_ids": torch.tensor([[2]], device=place)},
    )
    mask = torch.ones(1, 99, dtype=torch.int64, device=place)
    with patch.object(kind, "sender", watched), patch.object(kind, "download", None):
        state = tw.compile(proto, device="cuda").state()
        state.run({"input_ids": mask[:, :34], "attention_mask": mask[:, :34]})
        for total in range(35, 41):
            logits = state.run(tensors | {"attention_mask": mask[:, :total]})["logits"]
    [_, (jobs, _), *later] = sent
    assert len(later) == 5
    assert all(same is jobs for same, _ in later)
    # The sizes' writer, and whatever reads the mask's length or writes the fresh logits.
    assert max(len(changed) for _, changed in later) <= 4 < len(jobs)
    wanted = tw.compile(proto).state().run(feeds([1] * 34 + [2] * 6, 0))["logits"]
    np.testing.assert_allclose(logits.cpu(), wanted[:, -1:], atol=1e-4)


def test_a_state_outgrows_its_room_and_is_copied(place):
    model = parse(
        """(float[past, 3] cache, float[new, 3] rows, float[3] total) => (grown, summed, y) {
        grown = Concat<axis = 0>(cache, rows)  peak = ReduceMax<keepdims = 0>(grown)
        summed = Add(total, peak)  y = Mul(summed, summed) }"""
    )
    state = tw.compile(model, device="cuda").state({"cache": "grown", "total": "summed"})
    total, rows = 0, np.float32(np.arange(1800).reshape(600, 3) % 701)
    for start, end in (0, 200), (200, 256), (256, 257), (257, 600):
        twin, total = state.copy(), total + rows[:end].max()
        for each in (state, twin):
            np.testing.assert_array_equal(each.run({"rows": rows[start:end]})["y"], total**2)


def test_the_benchmarks_decoder_in_torch_is_the_same_model(place):
    tokens = torch.tensor(PROMPT[:3], device=place)
    wanted = by_torch(TorchLlama(TINY, "float32").to(place), tokens)()
    torch.testing.assert_close(by_tensorweld(TINY, "float32", tokens)(), wanted)
