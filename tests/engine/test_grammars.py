"""The widest grammars that the front end accepts run to their end, however often they are used."""

import random
import sys
import threading
from types import SimpleNamespace

import pytest

from headrace import InvalidRequestError, StructuredOutputsParams
from headrace.engine import grammars
from headrace.engine.grammars import Grammars
from headrace.engine.matcher import Matcher, allows
from headrace.models.loading.source import fetch_tokenizer
from headrace.text.chat.tools import MAX_TOOLS, read_tools
from headrace.text.grammar.build import build_grammar
from headrace.text.grammar.schema import MAX_OPTIONAL_PROPERTIES
from headrace.text.parsers.tool_formats import FUNCTION_TAGS, HERMES
from headrace.text.tokenizer.tokenizer import Tokenizer
from tests.support.models import SMOLLM
from tests.support.scripted import byte_tokenizer


def wide(count):
    return {"type": "object", "properties": {f"p{i}": {"type": "integer"} for i in range(count)}}


def calls(format, names, parameters=None):
    tools = [{"function": {"name": name, "parameters": parameters}} for name in names]
    return build_grammar(None, read_tools(tools, "required", True), format, {})


def follow(source, text, files=None, vocab_size=None):
    files = files or byte_tokenizer()
    vocab_size = vocab_size or len(Tokenizer(files).added_tokens) + 256
    info = SimpleNamespace(tokenizer=files, vocab_size=vocab_size, eos_token_ids=(0,))
    matcher = Grammars(info).compile(source).new_matcher()
    for token in Tokenizer(files).encode(text):
        matcher.compute_bitmask()
        assert matcher.consume_token(token), matcher.get_error()
    return matcher.is_accepting()


def test_the_most_optional_properties_allowed_can_be_generated():
    constraint = StructuredOutputsParams(json=wide(MAX_OPTIONAL_PROPERTIES))
    assert follow(build_grammar(constraint, None, HERMES, {}), '{"p0": 1, "p1000": 2}')


def constrained(files, tools=None, **constraint):
    params, tools = StructuredOutputsParams(**constraint), read_tools(tools, "auto", True)
    return build_grammar(params, tools, HERMES, Tokenizer(files).added_tokens)


def test_a_tokenizer_may_have_more_tokens_than_its_model():
    files = byte_tokenizer(words=["<image>"])
    assert follow(constrained(files, regex="[ab]+"), "ab", files, vocab_size=259)


@pytest.mark.parametrize(
    ("constraint", "text"),
    [
        ({"choice": ["a<div>b"]}, "a<div>b"),
        ({"regex": r"\x3cdiv>\[INST\]"}, "<div>[INST]"),
        ({"json": {"const": "<tool_call>"}}, '"<tool_call>"'),
        ({"grammar": 'root ::= "<" "div>"'}, "<div>"),
        ({"choice": ["<div>"], "tools": [{"function": {"name": "f"}}]}, "<div>"),
    ],
)
def test_fixed_text_may_spell_an_added_token(constraint, text):
    files = byte_tokenizer(words=["<div>", "<tool_call>"], special=["[INST]"])
    info = SimpleNamespace(tokenizer=files, vocab_size=262, eos_token_ids=(0,))
    matcher = Grammars(info).compile(constrained(files, **constraint)).new_matcher()
    for char in text:
        [token] = Tokenizer(files).encode(char)
        assert matcher.compute_logit_bias()[token] and matcher.consume_token(token)
    assert matcher.is_accepting()


def test_other_fixed_text_is_still_forced():
    files = byte_tokenizer(words=["<div>"])
    info = SimpleNamespace(tokenizer=files, vocab_size=260, eos_token_ids=(0,))
    matcher = Grammars(info).compile(constrained(files, choice=["a < b"])).new_matcher()
    assert matcher.compute_ff_tokens() == Tokenizer(files).encode("a < b")


def test_too_many_optional_properties_are_refused_at_once():
    schema = {"type": "array", "items": wide(MAX_OPTIONAL_PROPERTIES + 1)}
    with pytest.raises(InvalidRequestError, match="1025 optional properties"):
        build_grammar(StructuredOutputsParams(json=schema), None, HERMES, {})


@pytest.mark.parametrize(
    ("format", "text"),
    [
        (HERMES, '<tool_call>\n{"name": "f7", "arguments": {}}\n</tool_call>'),
        (FUNCTION_TAGS, "<tool_call>\n<function=f7>\n</function>\n</tool_call>"),
    ],
    ids=["json", "tags"],
)
def test_the_most_tools_allowed_can_be_called(format, text):
    assert follow(calls(format, [f"f{i}" for i in range(MAX_TOOLS)]), text)


def test_counted_words_do_not_exhaust_the_lexer():
    files = fetch_tokenizer(SMOLLM)
    source = constrained(files, regex=r"(\w+\s?){1,300}\.")
    assert follow(source, "The quick fox likes internationalization " * 12 + ".", files, 49152)


MANY_STATES = 'start: "xyz" /[ab]*a[ab]{12}/'  # one for each ending of 13 letters


@pytest.fixture
def small_lexers(monkeypatch):
    monkeypatch.setattr(grammars, "_LEXER_STATES", 200)
    return Grammars(SimpleNamespace(tokenizer=byte_tokenizer(), vocab_size=259, eos_token_ids=(0,)))


def begin(source, cache):
    (matcher := Matcher(source, "", 259)).begin(cache, Tokenizer(byte_tokenizer()).encode("xyz"))
    return matcher


@pytest.mark.parametrize("at_once", [1, 30])
def test_a_lexer_that_other_replies_have_filled_fails_no_reply(small_lexers, at_once):
    rng, (a, b) = random.Random(0), Tokenizer(byte_tokenizer()).encode("ab")
    first = small_lexers.shared(MANY_STATES, "")
    for _ in range(30 // at_once):
        replies = {begin(MANY_STATES, small_lexers): [] for _ in range(at_once)}
        for _ in range(30):
            for matcher, tokens in replies.items():
                matcher.try_draft(rng.choices([a, b], k=3), [])
                tokens.append(rng.choice([a, b]))
                matcher.advance(tokens[-1:], is_last=False)
                may_end = len(tokens) >= 13 and tokens[-13] == a
                assert {t for t in range(259) if allows(matcher.mask, t)} == {a, b, *[0] * may_end}
    assert first.broken


def test_a_reply_that_fills_a_lexer_alone_fails_alone(small_lexers):
    rng, letters = random.Random(0), Tokenizer(byte_tokenizer()).encode("ab")
    long, short = begin(MANY_STATES, small_lexers), begin(MANY_STATES, small_lexers)
    with pytest.raises(InvalidRequestError, match="The grammar failed"):
        long.advance(rng.choices(letters, k=1000), is_last=False)
    for matcher in (short, begin(MANY_STATES, small_lexers)):
        matcher.advance(letters[:1] * 13, is_last=False)
        assert allows(matcher.mask, 0)


def test_lexers_are_dropped_before_they_grow_large(small_lexers, monkeypatch):
    first = small_lexers.shared(MANY_STATES, "")
    begin(MANY_STATES, small_lexers)
    assert small_lexers.shared(MANY_STATES, "") is first
    monkeypatch.setattr(grammars, "_MASK_S_PER_CACHE", 0.0)
    begin(MANY_STATES, small_lexers)
    assert small_lexers.shared(MANY_STATES, "") is not first


def test_tenants_share_no_lexer(small_lexers):
    first, again, other = (small_lexers.shared(MANY_STATES, tenant) for tenant in "aab")
    assert first is again is not other


@pytest.mark.parametrize("limit", ['stop="."', "max_tokens=5"])
def test_a_draft_fails_no_grammar_that_cannot_roll_back(small_lexers, limit):
    a, b = Tokenizer(byte_tokenizer()).encode("ab")
    matcher = begin(f'start: "xyz" text\ntext[{limit}]: /ab+/', small_lexers)
    for token in (a, b, b):
        matcher.try_draft([token, b], [])
        matcher.advance([token], is_last=False)
        assert allows(matcher.mask, b) and not allows(matcher.mask, a)


def test_other_threads_run_while_a_slow_grammar_consumes_tokens(small_lexers):
    [a] = Tokenizer(byte_tokenizer()).encode("a")
    matcher, go, ran = begin('start: "xyz" s\ns: s s | "a"', small_lexers), threading.Event(), []
    matcher.mask_s = 1.0
    matcher.advance([a], is_last=True)  # whose imports would drop the GIL too
    (other := threading.Thread(target=lambda: ran.append(go.wait()))).start()
    interval = sys.getswitchinterval()
    sys.setswitchinterval(60)  # so that the GIL is only ever given up, and never taken
    try:
        go.set()
        matcher.advance([a] * 300, is_last=True)
        assert ran
    finally:
        sys.setswitchinterval(interval)
        other.join()
