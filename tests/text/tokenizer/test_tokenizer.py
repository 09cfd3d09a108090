import json
import random
from pathlib import Path

import psutil
import pytest
import tokenizers
from huggingface_hub import hf_hub_download
from msgspec.structs import replace
from tokenizers import decoders, models

from headrace import InvalidRequestError, ModelError
from headrace.text.tokenizer.detokenize import Detokenizer, Pieces
from headrace.text.tokenizer.files import load_tokenizer_files
from headrace.text.tokenizer.tokenizer import Tokenizer
from tests.support.scripted import byte_tokenizer

HELLO = [{"role": "user", "content": "Hello"}]


@pytest.fixture(scope="module")
def smollm_tokenizer():
    for name in ("tokenizer_config.json", "tokenizer.json"):
        path = hf_hub_download("HuggingFaceTB/SmolLM2-135M-Instruct", name)
    return Tokenizer(load_tokenizer_files(Path(path).parent))


def test_a_tokenizer_that_is_dropped_leaves_no_words_in_memory():
    files, words = byte_tokenizer(), " ".join(f"{number:08}" for number in range(10_000))
    sizes = []
    for _ in range(20):
        Tokenizer(files).encode(words)
        sizes.append(psutil.Process().memory_info().rss)
    assert sizes[-1] - sizes[4] < 15e6  # each cache of words would take 4 MB


def test_streaming_any_tokens_equals_decoding_them_at_once(smollm_tokenizer):
    tokenizer, generator = smollm_tokenizer, random.Random(0)
    texts = tokenizer.pieces.texts(tokenizer.pieces.special_ids)
    for _ in range(300):
        # Low ids are specials and lone bytes, and the highest are past the vocabulary.
        ids = [generator.randrange(generator.choice([300, 49_200])) for _ in range(30)]
        ids += tokenizer.encode(".")
        detokenizer = Detokenizer(texts)
        assert "".join(map(detokenizer.feed, ids)) == tokenizer.decode(ids, True)


def test_the_real_template_and_special_tokens(smollm_tokenizer):
    text = smollm_tokenizer.apply_chat_template(HELLO, tokenize=False, add_generation_prompt=True)
    assert text.endswith("<|im_end|>\n<|im_start|>user\nHello<|im_end|>\n<|im_start|>assistant\n")
    assert (smollm_tokenizer.eos_token, smollm_tokenizer.eos_token_id) == ("<|im_end|>", 2)


def test_long_and_short_texts_encode_alike(smollm_tokenizer):
    assert smollm_tokenizer.encode(" river" * 3000) == smollm_tokenizer.encode(" river") * 3000


@pytest.mark.parametrize("length", [1, 5000])
def test_half_a_surrogate_pair_is_refused(smollm_tokenizer, length):
    with pytest.raises(InvalidRequestError, match="surrogate"):
        smollm_tokenizer.encode("a" * length + "\ud83e")


def test_added_tokens_stream_as_the_decoder_writes_them():
    inner = tokenizers.Tokenizer(models.BPE({"a": 0, "▁▁": 1}, []))
    inner.add_tokens(["▁▁", "<think>"])
    inner.decoder = decoders.Sequence([decoders.Replace("▁", " "), decoders.Fuse()])
    detokenizer = Detokenizer(Pieces(inner).texts(frozenset()))
    assert "".join(map(detokenizer.feed, [0, 1, 2])) == inner.decode([0, 1, 2]) == "a  <think>"


def test_quoting_escapes_every_special_token_and_nothing_else():
    tokenizer = Tokenizer(byte_tokenizer(special=["<a>", "<ab>", "<a>b", "[<a>]", "aa"]))
    generator = random.Random(0)
    for _ in range(300):
        text = "".join(generator.choices(["<a>", "<ab>", *"<>[]ab"], k=6))
        quoted = tokenizer.quote(text)
        ids = tokenizer.encode_quoted(quoted, False)
        assert tokenizer.decode(ids, skip_special_tokens=True) == text
        assert (quoted == text) == tokenizer.pieces.special_ids.isdisjoint(tokenizer.encode(text))


def changed(**parts):
    files = byte_tokenizer()
    return Tokenizer(replace(files, definition=json.dumps(json.loads(files.definition) | parts)))


def test_a_panic_in_tokenizers_is_an_error_of_ours():
    with pytest.raises(ModelError, match="cannot load this tokenizer"):
        changed(normalizer={"type": "Precompiled", "precompiled_charsmap": None})
    split = {"type": "Split", "behavior": "Isolated", "invert": False}
    backtracking = changed(pre_tokenizer=split | {"pattern": {"Regex": r"(a|aa|a\B)+\1$"}})
    with pytest.raises(InvalidRequestError, match="cannot split this text"):
        backtracking.encode("a" * 60 + "b")


@pytest.mark.parametrize(
    ("template", "rendered"),
    [
        ("{{ {'b': '<é>', 'a': 1} | tojson }}", '{"b": "<é>", "a": 1}'),
        ("{% generation %}{{ eos_token }}{% endgeneration %}", "<|im_end|>"),
        ("{% for i in [1, 2] %}\n  {{ i }}\n  {% break %}\n{% endfor %}", "  1\n"),
        ("{{ strftime_now('%Y') | length }}", "4"),
        ("{{ documents is none }}", "True"),
    ],
)
def test_templates_get_the_jinja_extensions_of_transformers(template, rendered):
    tokenizer = Tokenizer(byte_tokenizer(template))
    assert tokenizer.apply_chat_template(HELLO, tokenize=False) == rendered


@pytest.mark.parametrize(
    ("template", "complaint"),
    [
        ("{{ raise_exception('Roles must alternate') }}", "Roles must alternate"),
        ("{{ messages.__class__.__mro__ }}", "unsafe"),
        ("\n{% if %}", "Line 2"),
        ("{% break %}", "cannot be compiled"),
        ("{{" + "(" * 500 + "1" + ")" * 500 + "}}", "cannot be compiled"),
    ],
)
def test_template_faults_are_reported(template, complaint):
    with pytest.raises(InvalidRequestError, match=complaint):
        Tokenizer(byte_tokenizer(template)).apply_chat_template(HELLO)
