"""A real 4-bit language model against ONNX Runtime. Run with `pytest -m models`."""

import subprocess
import sys

import pytest

import tensorweld as tw
from benchmarks.language.engines import Ours
from benchmarks.language.files import SMALL, distance
from tensorweld.generation.decoder import CHUNK

pytestmark = pytest.mark.models


@pytest.mark.parametrize("length", [9, CHUNK + 37])
def test_with_accuracy_level_0_the_greedy_tokens_are_onnx_runtimes(length):
    prompt = SMALL.sample_text(length)
    answer = list(tw.generate(tw.compile(SMALL.in_floats()), prompt, 32))
    # Each is its choice after all those before it, so its own loop would give the same.
    theirs = SMALL.logits(prompt + answer, in_floats=True)[length - 1 : length + 31]
    assert answer == theirs.argmax(-1).tolist()


def test_with_accuracy_level_4_the_logits_are_as_near_to_floats_as_onnx_runtimes():
    ids = SMALL.sample_text(257)
    exact, theirs = SMALL.logits(ids, in_floats=True), SMALL.logits(ids, in_floats=False)
    assert distance(Ours(SMALL.onnx()).logits(ids), exact) <= 1.15 * distance(theirs, exact)


def test_the_command_answers_a_question_and_stops():
    question = "What is the capital of France?"
    command = [sys.executable, "-m", "tensorweld", "generate", SMALL.onnx().parent, question]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    assert "Paris" in done.stdout
    assert "tokens/s" in done.stderr and "Stopped" not in done.stderr
