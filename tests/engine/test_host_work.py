"""No request's work on the host holds up a step, or fails another request."""

import random
import threading
from types import SimpleNamespace

import pytest
from msgspec.structs import replace

from headrace import InvalidRequestError
from headrace.contract.engine import Request, Thinking
from headrace.contract.prompt import Prompt
from headrace.contract.sampling import Sampling
from headrace.engine import matcher, start
from headrace.engine.constraints import DecodingConstraints
from headrace.engine.grammars import Grammar, Grammars
from headrace.text.tokenizer.tokenizer import Tokenizer
from tests.engine.test_overlap import Queueing
from tests.support.engines import Reader, local_engine, run, wait_until
from tests.support.models import save_tiny
from tests.support.scripted import byte_tokenizer

PLAIN = Request("plain", Prompt([5, 6]), 30, call="plain")
ORDINARY = replace(PLAIN, id="ordinary", grammar='start: ("one " /[a-z]/ " two ")+', call="o")
STUCK = "start: /[a-c]{40}/"


class Hooked:
    """An `LLMatcher` that calls a hook before each mask but the first."""

    def __init__(self, inner, hook):
        self._inner, self._hook, self._masks = inner, hook, 0

    def __getattr__(self, name):
        return getattr(self._inner, name)

    def deep_copy(self):
        return Hooked(self._inner.deep_copy(), self._hook)

    def compute_bitmask(self):
        if self._masks:
            self._hook()
        self._masks += 1
        return self._inner.compute_bitmask()


@pytest.fixture
def hooks(monkeypatch):
    """Gives the tiny models a tokenizer. The masks of a grammar in `hooks` call its hook."""
    tokenizer, info, hooks = byte_tokenizer(), start.EngineInfo, {}

    def grammars(info):
        real = (hooked := Grammars(info)).shared
        hooked.shared = lambda s, tenant: (
            Grammar(Hooked(real(s, tenant).new_matcher(), hooks[s]))
            if s in hooks
            else real(s, tenant)
        )
        return hooked

    monkeypatch.setattr(start, "EngineInfo", lambda **f: info(**f | {"tokenizer": tokenizer}))
    monkeypatch.setattr(start, "Grammars", grammars)
    # A `Hooked` cannot go to llguidance's executor, where slow matchers consume their tokens.
    monkeypatch.setattr(
        "llguidance.numpy.consume_token_par",
        lambda executor, pairs: executor.consume_token_par(
            [(getattr(m, "_inner", m), token) for m, token in pairs]
        ),
    )
    return hooks


@pytest.fixture(params=["plain", "overlap"])
def loop(request, monkeypatch):
    if request.param == "overlap":
        monkeypatch.setattr(start, "open_backend_for", lambda *_: Queueing())


@pytest.fixture
def engine(tiny_llama, hooks):
    with local_engine(tiny_llama, max_num_seqs=16, threads=1) as engine:
        yield engine


@pytest.mark.parametrize(("tenant", "calls"), [("", 1), ("other", 12)])
def test_stuck_masks_hold_up_nobody_else(loop, engine, hooks, tenant, calls):
    flood = [
        Request(str(i), Prompt([5], tenant=tenant), 9, seed=i, grammar=STUCK, call=str(i % calls))
        for i in range(12)
    ]
    expected, undisturbed, reader = run(engine, *flood), run(engine, PLAIN, ORDINARY), Reader()
    entered, free = threading.Event(), threading.Event()
    hooks[STUCK] = lambda: entered.set() or free.wait(60)
    engine.submit(flood, reader)
    try:
        assert entered.wait(30)
        assert run(engine, PLAIN, ORDINARY) == undisturbed
        assert engine.stats().running == len(flood)
    finally:
        free.set()
    assert reader.wait(flood) == expected


@pytest.mark.parametrize("family", ["llama", "qwen3_5_text"])
def test_late_masks_change_no_answer(tmp_path, loop, hooks, monkeypatch, family):
    rng, grammars = random.Random(0), [ORDINARY.grammar, 'start: /[a-c]{5}/ " the end"', None]
    requests = [
        Request(
            str(i),
            Prompt([5] * rng.choice([1, 16, 17, 40])),
            rng.choice([0, 1, 13, 20]),
            seed=i,
            grammar=grammars[i % 3],
            thinking=rng.choice([None, Thinking((8, 9), (), 3)]),
            logprobs=1,
            prompt_logprobs=rng.choice([None, 1]),
            call=str(i % 5),
        )
        for i in range(24)
    ]
    with local_engine(save_tiny(tmp_path, family), max_num_seqs=6, threads=1) as engine:
        expected = [run(engine, request)[0] for request in requests]
        assert {answer.finish_reason for answer in expected} == {"stop", "length"}
        pause = threading.Event().wait
        hooks.update(dict.fromkeys(grammars, lambda: pause(rng.choice([0, 0, 0.005]))))
        assert run(engine, *requests) == expected
        monkeypatch.setattr(matcher, "SLOW_S", 0)
        assert run(engine, *requests) == expected
        wait_until(lambda: engine.stats().pages_used == 0)


def test_a_grammar_over_its_budget_fails_alone(engine, hooks, monkeypatch):
    clock = SimpleNamespace(seconds=0.0)
    monkeypatch.setattr(matcher, "time", SimpleNamespace(thread_time=lambda: clock.seconds))
    hooks[STUCK] = lambda: setattr(clock, "seconds", clock.seconds + 2)
    slow, plain = run(engine, replace(PLAIN, id="slow", grammar=STUCK), PLAIN)
    assert (len(slow.tokens), plain.finish_reason) == (3, "length")
    assert "takes too long" in slow.error


def test_queued_grammars_are_compiled_on_admission(engine, monkeypatch):
    begun, most, begin = [], [], matcher.Matcher.begin
    monkeypatch.setattr(matcher.Matcher, "begin", lambda *a: begun.append(1) or begin(*a))
    reader, finished = Reader(), []

    def sink(deltas):
        finished.extend(delta for delta in deltas if delta.finish_reason)
        most.append(len(begun) - len(finished))
        reader(deltas)

    requests = [Request(str(i), Prompt([5]), 3, grammar=f'start: "{i}" /a+/') for i in range(100)]
    engine.submit(requests, sink)
    assert not any(answer.error for answer in reader.wait(requests))
    assert max(most) <= 16


@pytest.mark.parametrize(("output", "rest"), [((5,) * 7, [8, 9]), ((5,) * 7 + (8,), [9])])
def test_resuming_past_the_thinking_cap_closes_the_thought(engine, output, rest):
    request = replace(PLAIN, output_ids=output, thinking=Thinking((8, 9), (), 3))
    [answer] = run(engine, request)
    assert (answer.tokens[: len(rest)], answer.finish_reason) == (rest, "length")


@pytest.mark.parametrize("method", ["sample_requests", "accept"])
def test_a_fault_in_one_requests_bookkeeping_fails_it_alone(loop, engine, monkeypatch, method):
    real = getattr(DecodingConstraints, method)
    monkeypatch.setattr(
        DecodingConstraints, method, lambda self, *a: real(self, *a) if self.end > 9 else [][0]
    )
    faulty, plain = run(engine, Request("faulty", Prompt([5]), 4), PLAIN)
    assert ("IndexError" in faulty.error, plain.finish_reason) == (True, "length")
    assert engine.stats().failure is None


def test_bad_words_cost_only_the_tokens_that_match(engine):
    class Counted(list):
        reads = 0

        def __getitem__(self, at):
            self.reads += 1
            return super().__getitem__(at)

    words = (*((4,) * size for size in range(2, 300)), (5, 6, 7))
    request = Request("a", Prompt([1]), 500, Sampling(bad_token_sequences=words))
    tokens = Counted([1] + [5] * 400 + [6])
    [sample] = DecodingConstraints(request, engine.describe()).sample_requests(tokens, len(tokens))
    assert [t for t in range(300) if not matcher.allows(sample.mask, t)] == [7]
    assert tokens.reads == 3


def test_a_draft_that_passes_the_budget_leaves_the_grammar_where_it_was(engine):
    info, grammar = engine.describe(), matcher.Matcher('start: "abc"', "", 300)
    a, b = (Tokenizer(info.tokenizer).encode(letter)[0] for letter in "ab")
    grammar.begin(Grammars(info), [])
    grammar.mask_s, grammar._budget_s = 0.0, 0.0
    with pytest.raises(InvalidRequestError, match="too long"):
        grammar.try_draft([a], [])
    grammar.advance([a], is_last=False)
    assert matcher.allows(grammar.mask, b)
