import json

import pytest

from headrace import ModelError, SettingsError
from headrace.text.files import eos_token_id, load_tokenizer_files
from headrace.text.tokenizer import Tokenizer
from tests.support.scripted import byte_tokenizer

OPT_FILES = {
    "vocab.json": json.dumps({"<pad>": 0, "</s>": 1, "a": 2, "b": 3, "Ġ": 4, "ab": 5, "Ġab": 6}),
    "merges.txt": "#version: 0.2\na b\nĠ ab\n",
    "tokenizer_config.json": json.dumps(
        {"bos_token": {"content": "</s>"}, "eos_token": {"content": "</s>"}, "add_bos_token": True}
    ),
    "chat_template.jinja": "{% for m in messages %}\n{{ m.content }}\n{% endfor %}\n",
}


def write(folder, files, spoil=lambda text: text):
    folder.mkdir(exist_ok=True)
    for name, text in files.items():
        (folder / name).write_bytes(spoil(text).encode())
    return folder


def test_vocab_and_merges_add_bos_as_the_config_says(tmp_path):
    files = load_tokenizer_files(write(tmp_path, OPT_FILES))
    tokenizer = Tokenizer(files)
    assert tokenizer.encode("ab ab</s>") == [1, 5, 6, 1]
    assert tokenizer.encode("ab ab", add_special_tokens=False) == [5, 6]
    assert tokenizer.decode([1, 5, 6], skip_special_tokens=True) == "ab ab"
    assert eos_token_id(files) == 1


def test_bom_and_crlf_change_nothing(tmp_path):
    clean = write(tmp_path / "clean", OPT_FILES)
    saved = write(tmp_path / "saved", OPT_FILES, lambda t: "\ufeff" + t.replace("\n", "\r\n"))
    assert load_tokenizer_files(saved) == load_tokenizer_files(clean)


def test_t6_a_template_file_beats_the_config_and_an_override_beats_both(tmp_path):
    named = [
        {"name": "default", "template": "{{ 1 }}"},
        {"name": "tool_use", "template": "{{ 2 }}"},
    ]
    config = json.dumps({"chat_template": named})
    write(
        tmp_path, {"tokenizer.json": byte_tokenizer().definition, "tokenizer_config.json": config}
    )

    def templates(override=None):
        return load_tokenizer_files(tmp_path, override).chat_templates

    assert templates() == {"default": "{{ 1 }}", "tool_use": "{{ 2 }}"}
    write(tmp_path, {"chat_template.jinja": "{{ 3 }}", "mine.jinja": "{{ 4 }}"})
    assert templates() == {"default": "{{ 3 }}"}
    assert templates(str(tmp_path / "mine.jinja")) == {"default": "{{ 4 }}"}
    assert templates("{{ 5 }}" * 2000) == {"default": "{{ 5 }}" * 2000}
    with pytest.raises(SettingsError, match="neither a file nor"):
        templates("missing.jinja")


@pytest.mark.parametrize(
    ("files", "named"),
    [
        ({}, "no tokenizer"),
        ({"tokenizer.json": byte_tokenizer().definition[:-40]}, "tokenizer.json is damaged"),
        ({"tokenizer.json": '{"model": 3}'}, "tokenizer is damaged"),
        (OPT_FILES | {"merges.txt": "a b c"}, "merges.txt"),
        (OPT_FILES | {"vocab.json": "{"}, "vocab.json"),
        (OPT_FILES | {"vocab.json": '{"a": 0}'}, "special tokens"),
    ],
)
def test_damage_is_named(tmp_path, files, named):
    with pytest.raises(ModelError, match=named):
        Tokenizer(load_tokenizer_files(write(tmp_path, files)))
