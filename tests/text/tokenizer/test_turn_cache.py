import random

import pytest
import tokenizers
from tokenizers import AddedToken, models, normalizers, pre_tokenizers, processors

from headrace import LLM, SamplingParams
from headrace.contract.engine import TokenizerFiles
from headrace.text.tokenizer.tokenizer import Tokenizer
from headrace.text.tokenizer.turn_cache import TurnCache
from tests.support.scripted import ScriptedEngine, byte_tokenizer

CONTENTS = ["<s>", "<s>a", "a<s>", "<e>", "[i]", "[i]<s>", " b", "ab"]
FLAGS = ("lstrip", "rstrip", "single_word", "normalized", "special")


def random_tokenizer(rng):
    """Its added tokens may overlap, strip spaces and need whole words, and it may add a prefix."""
    vocabulary = {text: id for id, text in enumerate([*"?▁ \nabsei<>[]", "▁a", "a▁"])}
    inner = tokenizers.Tokenizer(models.BPE(vocabulary, [("▁", "a"), ("a", "▁")], unk_token="?"))
    inner.pre_tokenizer = pre_tokenizers.Metaspace("▁", rng.choice(["first", "always"]), False)
    if rng.random() < 0.3:
        inner.normalizer = normalizers.Prepend("▁")
    if rng.random() < 0.3:
        inner.post_processor = processors.TemplateProcessing("? $A ?", special_tokens=[("?", 0)])
    for content in rng.sample(CONTENTS, 3):
        inner.add_tokens([AddedToken(content, **{flag: rng.random() < 0.2 for flag in FLAGS})])
    return Tokenizer(TokenizerFiles(inner.to_str(), {}, {"default": "".join(CONTENTS)}))


def test_turns_give_the_ids_of_the_whole_text():
    rng, were_cut = random.Random(0), 0
    for _ in range(200):
        tokenizer = random_tokenizer(rng)
        cache = TurnCache(tokenizer, rng.choice([4, 4096]))
        for _ in range(20):
            parts = rng.choices([*CONTENTS, *" \na<"], k=8)
            text = "".join(tokenizer.quote(part) if rng.random() < 0.2 else part for part in parts)
            were_cut += len(tokenizer.split_turns(text)) > 1
            for special in True, False:
                assert cache.encode(text, special) == tokenizer.encode_quoted(text, special)
    assert were_cut > 500


@pytest.fixture
def tokenized(monkeypatch):
    texts, encode = [], Tokenizer.encode
    monkeypatch.setattr(Tokenizer, "encode", lambda *a: texts.append(a[1]) or encode(*a))
    return texts


def test_a_chat_tokenizes_only_its_new_turns_and_salts_share_none(tokenized):
    first = [{"role": "user", "content": "One"}]
    second = [*first, {"role": "assistant", "content": "Two"}, {"role": "user", "content": "Three"}]
    with LLM.from_engine(ScriptedEngine("Two")) as llm:
        llm.chat(first, SamplingParams())
        tokenized.clear()
        llm.chat(second, SamplingParams())
        assert tokenized == ["<|im_start|>assistant\nTwo", "<|im_start|>user\nThree"]
        llm.chat(first, SamplingParams(), cache_salt="other")
        assert "<|im_start|>user\nOne" in tokenized


@pytest.mark.parametrize(
    ("tenant", "forgotten"), [(None, ["", "a", "a'b"]), ("", [""]), ("a", ["a"])]
)
def test_a_flush_forgets_one_tenants_turns_under_every_salt(tokenized, tenant, forgotten):
    def tokenizes(owner, salt):
        tokenized.clear()
        llm.chat([{"role": "user", "content": "One"}], tenant=owner, cache_salt=salt)
        return "<|im_start|>user\nOne" in tokenized

    scopes = [(owner, salt) for owner in ("", "a", "a'b") for salt in (None, "salt")]
    with LLM.from_engine(ScriptedEngine("Two")) as llm:
        assert all(tokenizes(*scope) for scope in scopes)
        llm.frontend.reset_cache(tenant)
        assert [tokenizes(*scope) for scope in scopes] == [who in forgotten for who, _ in scopes]


def test_old_turns_are_dropped(tokenized):
    cache = TurnCache(Tokenizer(byte_tokenizer()), context_tokens=16)
    for number in [*range(100), 0]:
        cache.encode(f"<|im_start|>{number}<|im_end|>", False)
    assert (tokenized.count("<|im_start|>0"), tokenized.count("<|im_end|>")) == (2, 1)
