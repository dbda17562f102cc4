import json
import pickle
from functools import cache

import numpy as np
import onnx
import pytest

import tensorweld as tw
from tensorweld.model.state import State
from tests.generation.decoders import CONTEXT, VOCABULARY, decoder, greedy

PROMPT = [7, 250, 3, 3, 91, 0, 18, 260, 44, 5, 129]

LAYOUTS = {
    "optimum": {},
    "no position_ids": {"positions": "counted"},
    "merged": {"cache": "merged"},
    "fixed batch": {"batch": 3},
    "no cache": {"cache": None},
    "builder": {"cache": "grouped"},
}


@cache
def compiled(layout="optimum"):
    return tw.compile(decoder(**LAYOUTS[layout]))


@pytest.fixture
def calls(monkeypatch):
    """The shapes of the ids and of the logits of each call, with chunks of four tokens."""
    seen, run = [], State.run

    def watched(state, feeds):
        outputs = run(state, feeds)
        seen.append((feeds["input_ids"].shape, outputs["logits"].shape))
        return outputs

    monkeypatch.setattr(State, "run", watched)
    monkeypatch.setattr("tensorweld.generation.decoder.CHUNK", 4)
    return seen


@pytest.mark.parametrize("layout", LAYOUTS)
def test_greedy_tokens_are_those_of_a_plain_loop_up_to_the_end_of_the_context(layout, calls):
    wanted = greedy(decoder(**LAYOUTS[layout]), PROMPT, CONTEXT - len(PROMPT) + 1)
    assert len(set(wanted)) > 5
    assert list(tw.generate(compiled(layout), PROMPT, 10**12)) == wanted


@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_prompt_past_the_context_is_refused_at_the_call(layout):
    assert len(list(tw.generate(compiled(layout), [1] * CONTEXT))) == 1
    with pytest.raises(tw.InputError, match=f"{CONTEXT + 1} tokens.*context length is {CONTEXT}"):
        tw.generate(compiled(layout), [1] * (CONTEXT + 1))


def test_a_prompt_goes_in_chunks_and_each_token_is_computed_when_it_is_asked_for(calls):
    tokens = tw.generate(compiled(), PROMPT)
    assert calls == []
    assert {type(next(tokens)), type(next(tokens))} == {int}
    assert calls == [((1, length), (1, 1, VOCABULARY)) for length in (4, 4, 3, 1)]


def test_a_decoder_for_single_tokens_takes_its_prompt_one_by_one():
    model = tw.compile(decoder(length=1))
    assert list(tw.generate(model, PROMPT, 5)) == greedy(decoder(), PROMPT, 5)


def test_a_stop_token_ends_the_answer_and_is_left_out():
    wanted = greedy(decoder(), PROMPT, 9)
    for stop in (wanted[5], {wanted[5], wanted[8]}, np.array([wanted[5]])):
        got = list(tw.generate(compiled(), np.array([PROMPT]), stop=stop))
        assert got == wanted[: wanted.index(wanted[5])]
    assert list(tw.generate(compiled(), PROMPT, 0)) == []


def test_two_answers_of_one_model_do_not_disturb_each_other():
    prompts = PROMPT, PROMPT[:3]
    together = zip(*(tw.generate(compiled("builder"), x, 7) for x in prompts), strict=True)
    apart = zip(*(greedy(decoder("grouped"), x, 7) for x in prompts), strict=True)
    assert list(together) == list(apart)


def test_a_seed_repeats_the_draws():
    def sampled(seed):
        return list(tw.generate(compiled(), PROMPT, 20, 1.3, 50, 0.95, seed))

    assert sampled(1) == sampled(1) != sampled(2)


def test_a_saved_or_pickled_model_generates_and_keeps_its_context_length(tmp_path):
    compiled("builder").save(tmp_path / "model.tw")
    for model in (tw.load(tmp_path / "model.tw"), pickle.loads(pickle.dumps(compiled("builder")))):
        assert model.context_length == CONTEXT
        assert list(tw.generate(model, PROMPT, 5)) == greedy(decoder("grouped"), PROMPT, 5)


@pytest.mark.parametrize(
    ("file", "settings"),
    [
        ("onnx/genai_config.json", {"model": {"context_length": 13}}),
        ("config.json", {"max_position_embeddings": 13}),
    ],
)
def test_a_model_with_no_table_takes_its_context_from_its_configuration(tmp_path, file, settings):
    (tmp_path / "onnx").mkdir()
    (tmp_path / file).write_text(json.dumps(settings))
    onnx.save(model := decoder(positions=None), path := tmp_path / "onnx/model.onnx")
    assert list(tw.generate(tw.compile(path), PROMPT)) == greedy(model, PROMPT, 3)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"prompt": "Hello"}, "must be token ids"),
        ({"prompt": [1.0]}, "must be token ids"),
        ({"prompt": []}, "is empty"),
        ({"prompt": 5}, "one sequence"),
        ({"prompt": [[1], [2]]}, "one sequence"),
        ({"prompt": [[1], [2, 3]]}, "one sequence"),
        ({"prompt": [1, -1]}, "negative"),
        ({"prompt": [VOCABULARY]}, f"vocabulary has {VOCABULARY}"),
        ({"max_new_tokens": -1}, "max_new_tokens"),
        ({"max_new_tokens": 2.5}, "max_new_tokens"),
        ({"temperature": -0.1}, "temperature"),
        ({"temperature": float("nan")}, "temperature"),
        ({"temperature": "1"}, "temperature"),
        ({"top_k": 0}, "top_k"),
        ({"top_p": 0}, "top_p"),
        ({"top_p": 1.5}, "top_p"),
        ({"seed": -1}, "seed"),
        ({"stop": ["</s>"]}, "token id in stop"),
        ({"model": "model.onnx"}, "from tw.compile"),
    ],
)
def test_a_bad_argument_is_refused_at_the_call(arguments, message):
    with pytest.raises(tw.InputError, match=message):
        tw.generate(**{"model": compiled(), "prompt": PROMPT, **arguments})


@pytest.mark.parametrize(
    ("layout", "reason"),
    [
        ({"extra": ["float[batch, 5] encoder_hidden_states"]}, "'encoder_hidden_states'"),
        ({"cache": None, "causal": False}, "depend on later tokens"),
    ],
)
def test_an_encoder_or_half_of_a_translator_is_no_decoder(layout, reason):
    with pytest.raises(tw.ModelError, match=f"not a decoder.*{reason}"):
        tw.generate(tw.compile(decoder(**layout)), PROMPT)


def test_a_model_that_takes_no_tokens_is_no_decoder():
    graph = tw.jit(np.tanh).graph(np.ones(3, np.float32))
    with pytest.raises(tw.ModelError, match="no input 'input_ids'"):
        tw.generate(tw.compile(graph), PROMPT)
