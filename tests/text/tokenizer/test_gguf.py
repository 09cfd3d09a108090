"""Tokenizers that are built from a GGUF file's metadata."""

import json

import pytest

from headrace.models.loading.source import fetch_tokenizer
from headrace.text.tokenizer.gguf import read_tokenizer, stop_token_ids
from headrace.text.tokenizer.tokenizer import Tokenizer
from tests.support.models import GPT2, PROSE, SMOLLM

TEXT = PROSE[:4000] + " it's 2024½ \n\n\t naïve 🦙<|im_end|> x<|endoftext|>"
PIECES = [
    "<unk>",
    "<s>",
    "</s>",
    "<0xC3>",
    "<0xA9>",
    "<think>",
    "▁",
    "a",
    "b",
    "c",
    "bc",
    "▁a",
    "ab",
]


def metadata(**keys):
    return {f"tokenizer.ggml.{key}": value for key, value in keys.items()}


def sentencepiece(**keys):
    types, scores = [2, 3, 3, 6, 6, 4] + [1] * 7, [0.0] * 10 + [-1.0, -3.0, -2.0]
    return metadata(model="llama", tokens=PIECES, token_type=types, scores=scores, **keys)


@pytest.mark.parametrize(("name", "pre"), [(SMOLLM, "smollm"), (GPT2, "gpt-2")])
def test_byte_level_ids_are_those_of_the_original(name, pre):
    files = fetch_tokenizer(name)
    model, original = json.loads(files.definition)["model"], Tokenizer(files)
    tokens = sorted(model["vocab"], key=model["vocab"].get)
    types = [3 if token in original.added_tokens else 1 for token in tokens]
    merges = [m if isinstance(m, str) else " ".join(m) for m in model["merges"]]
    stored = metadata(model="gpt2", pre=pre, merges=merges)
    stored |= metadata(tokens=[*tokens, "[PAD]"], token_type=[*types, 5])
    ours = Tokenizer(read_tokenizer(stored))
    assert ours.encode(TEXT) == original.encode(TEXT)
    assert ours.decode([*ours.encode(TEXT), len(tokens)]) == TEXT


def test_sentencepiece_merges_by_score_and_falls_back_to_bytes():
    tokenizer = Tokenizer(read_tokenizer(sentencepiece()))
    ids = tokenizer.encode("abc abé<think></s>")
    pieces = ["<s>", "▁a", "bc", "▁", "ab", "<0xC3>", "<0xA9>", "<think>", "</s>"]
    assert tokenizer.convert_ids_to_tokens(ids) == pieces
    assert tokenizer.decode(ids, skip_special_tokens=True) == "abc abé<think>"


def test_the_file_decides_the_prefix_space_and_bos():
    stored = sentencepiece(add_space_prefix=False, add_bos_token=False, add_eos_token=True)
    assert Tokenizer(read_tokenizer(stored)).encode("a") == [7, 2]


def test_gemma4_gets_its_bos_whatever_the_file_says():
    stored = sentencepiece(add_bos_token=False, bos_token_id=1) | {"tokenizer.ggml.model": "gemma4"}
    assert Tokenizer(read_tokenizer(stored)).encode("a") == [1, 7]


@pytest.mark.parametrize(
    ("scheme", "ids"), [("always", [11, 2, 11]), ("first", [11, 2, 7]), ("never", [7, 2, 7])]
)
def test_the_file_decides_where_a_space_is_put(scheme, ids):
    stored = sentencepiece() | {"tokenizer.ggml.metaspace.prepend_scheme": scheme}
    tokenizer = Tokenizer(read_tokenizer(stored))
    assert tokenizer.encode("a</s>a", False) == ids
    assert tokenizer.decode(ids[:1]) == "a"


@pytest.mark.parametrize("model", ["llama", "gpt2"])
@pytest.mark.parametrize(
    ("key", "text", "normal"),
    [("nfc", "e\u0301", "é"), ("lowercase", "AB", "ab"), ("strip_accents", "a\u0301", "a")],
)
def test_a_recorded_normalizer_is_applied(model, key, text, normal):
    byte_level = metadata(model="gpt2", pre="qwen2", tokens=[*"abeABÃ©Ìģ"])
    stored = sentencepiece() if model == "llama" else byte_level
    plain = Tokenizer(read_tokenizer(stored))
    ours = Tokenizer(read_tokenizer(stored | {f"tokenizer.ggml.normalizer.{key}": True}))
    assert ours.encode(text) == plain.encode(normal) != plain.encode(text)


@pytest.mark.parametrize("start", ["", "<s>", "{{- bos_token }}"])
def test_a_chat_prompt_has_one_bos_whether_or_not_the_template_writes_it(start):
    stored = sentencepiece() | {"tokenizer.chat_template": start + "{{ messages[0].content }}"}
    tokenizer = Tokenizer(read_tokenizer(stored))
    assert tokenizer.apply_chat_template([{"role": "user", "content": "a"}]) == [1, 11]


def test_phi3_drops_the_spaces_after_a_special_token():
    stored = sentencepiece(add_space_prefix=False) | {"general.architecture": "phi3"}
    assert Tokenizer(read_tokenizer(stored)).encode("</s> a<s> a", False) == [2, 7, 1, 11]


def test_named_templates_and_one_of_the_users():
    stored = sentencepiece(add_bos_token=False)
    stored |= {"tokenizer.chat_template": "a", "tokenizer.chat_template.rag": "b"}
    assert read_tokenizer(stored).chat_templates == {"default": "a", "rag": "b"}
    assert read_tokenizer(stored, "{{ messages }}").chat_templates == {"default": "{{ messages }}"}


def test_stop_tokens_are_known_by_key_or_by_spelling():
    tokens = ["</s>", "<|end|>", "x", "<end_of_turn>"]
    assert stop_token_ids(metadata(tokens=tokens, eot_token_id=2)) == [1, 2, 3]
    assert stop_token_ids(metadata(tokens=[*tokens, "<|return|>"])) == [3, 4]
    assert stop_token_ids(metadata(tokens=tokens, token_type=[3] * 4)) == [0, 1, 3]
    # Their order is part of the files' digest, which must be the same in every process.
    assert stop_token_ids(metadata(tokens=tokens, eos_token_id=3, eot_token_id=2)) == [1, 2, 3]
