import importlib
import sys

import pytest

import tensorweld as tw
from tensorweld.generation.folder import ModelFolder
from tensorweld.generation.text import TextCodec
from tests.generation.folders import ASSISTANT, END, START, SYSTEM, TEMPLATE, USER, write_folder


def codec(folder, **settings):
    return TextCodec(ModelFolder(write_folder(folder, **settings)))


@pytest.mark.parametrize("template", [TEMPLATE, [{"name": "default", "template": TEMPLATE}]])
def test_a_chat_has_one_start_token_and_a_turn_for_each_prompt(tmp_path, template):
    ids = codec(tmp_path, chat_template=template).encode("a<b", system="é")
    assert ids == [START, SYSTEM, *"é".encode(), USER, *b"a<b", ASSISTANT]


def test_a_template_in_its_own_file_comes_first(tmp_path):
    (tmp_path / "chat_template.jinja").write_text("{{ messages[0].content | tojson }}")
    assert codec(tmp_path).encode("<é") == list('"<é"'.encode())


def test_a_raw_prompt_or_a_model_with_no_template_gets_the_text_alone(tmp_path):
    assert codec(tmp_path).encode("word", raw=True) == [START, *b"word"]
    assert codec(tmp_path, chat_template=None).encode("word") == [START, *b"word"]
    with pytest.raises(tw.InputError, match="needs a chat template"):
        codec(tmp_path, chat_template=None).encode("word", system="Be brief.")


@pytest.mark.parametrize(
    ("template", "message"),
    [
        ("{{ raise_exception('No system role') }}", "No system role"),
        ("{{ messages.__class__.__mro__ }}", "unsafe"),
        ("{% if %}", "Expected an expression"),
    ],
)
def test_a_template_runs_in_a_sandbox_and_its_failure_is_reported(tmp_path, template, message):
    with pytest.raises(tw.ModelError, match=f"chat template failed.*{message}"):
        codec(tmp_path, chat_template=template).encode("word")


def test_every_file_may_name_end_tokens(tmp_path):
    (tmp_path / "generation_config.json").write_text('{"eos_token_id": [5, 7]}')
    (tmp_path / "genai_config.json").write_text('{"model": {"eos_token_id": 11}}')
    assert codec(tmp_path).end_tokens() == {END, 5, 7, 11}


def test_characters_of_several_tokens_come_whole(tmp_path):
    pieces = codec(tmp_path).decode([*"a語".encode(), USER, *"🙂".encode()], [START, *b"before"])
    assert list(pieces) == ["a", "語", "🙂"]


def test_an_answer_that_is_cut_off_inside_a_character_shows_it(tmp_path):
    assert list(codec(tmp_path).decode("a語".encode()[:2], [START])) == ["a", "\ufffd"]


def test_a_missing_library_names_the_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "tokenizers", None)
    monkeypatch.delitem(sys.modules, "tensorweld.generation.text")
    with pytest.raises(tw.UnsupportedError, match=r"tensorweld\[generate\]"):
        importlib.import_module("tensorweld.generation.text")
