import re

import pytest
from typer.testing import CliRunner

import tensorweld as tw
from tensorweld.cli.commands import app
from tensorweld.generation.text import TextCodec
from tests.generation.decoders import CONTEXT, decoder, greedy
from tests.generation.folders import ASSISTANT, END, START, USER, write_folder


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return write_folder(tmp_path_factory.mktemp("chat"), "onnx/model.onnx")


def generate(*arguments):
    return CliRunner().invoke(app, ["generate", *arguments], catch_exceptions=False)


def test_the_answer_goes_to_standard_output_and_the_speed_to_standard_error(folder, monkeypatch):
    monkeypatch.setattr(TextCodec, "decode", lambda _, tokens, __: (f"{x} " for x in tokens))
    prompt = [START, USER, *b"Hi", ASSISTANT]
    wanted = greedy(decoder("grouped"), prompt, CONTEXT - len(prompt) + 1)
    assert END not in wanted
    result = generate(folder, "Hi")
    assert list(map(int, result.stdout.split())) == wanted
    assert re.search(rf"{len(wanted)} tokens at [\d.]+ tokens/s", result.stderr)
    assert "Stopped at the context length" in result.stderr


def test_options_reach_the_sampler_and_control_characters_are_spelled_out(folder, monkeypatch):
    def answer(model, *arguments):
        assert arguments == ([START, *b"Hi"], 99, 0.7, 5, 0.9, 3, {END})
        return iter("a\x1b[2J\r\x9b\tb\né\u200d".encode())

    monkeypatch.setattr(tw, "generate", answer)
    options = "--raw --max-new-tokens 99 --temperature 0.7 --top-k 5 --top-p 0.9 --seed 3"
    assert generate(folder, "Hi", *options.split()).stdout == "a\\x1b[2J\\r\\x9b\tb\né\u200d\n"


def test_the_precision_and_the_threads_reach_the_compiler(folder, monkeypatch):
    given, compile = {}, tw.compile
    monkeypatch.setattr(tw, "compile", lambda x, **rest: given.update(rest) or compile(x))
    generate(folder, "Hi", "--max-new-tokens=1", "--precision=bfloat16", "--threads=1")
    assert (given["precision"], given["threads"]) == ("bfloat16", 1)
