"""One sequence's place in its grammar.

A call into llguidance can take seconds, so the methods here run on `FairWorkers`' threads, one at a
time. The engine's thread only reads their results.
"""

import time
from collections.abc import Callable
from functools import cache
from typing import TYPE_CHECKING, TypeVar

import numpy as np

from headrace.contract.errors import InvalidRequestError
from headrace.engine.grammars import Grammar, Grammars
from headrace.engine.token_tables import Mask
from headrace.system.fair_workers import SLOW_S

if TYPE_CHECKING:
    from llguidance import LLMatcher

T = TypeVar("T")

# A sequence's allowance of processor time, which each token refills a little.
BUDGET_S = 5.0
EARNED_PER_TOKEN_S = 0.2


def allows(mask: Mask, token: int) -> bool:
    return bool(int(mask[token >> 5]) >> (token & 31) & 1)


class Matcher:
    # After `begin`:
    _grammars: Grammars
    _grammar: Grammar
    _matcher: "LLMatcher"
    mask: Mask  # the tokens that may come next

    def __init__(self, source: str, tenant: str, vocab_size: int) -> None:
        self._source, self._tenant, self._words = source, tenant, -(-vocab_size // 32)
        self.forced: list[int] = []  # the next tokens, for as long as only one is allowed
        self.stopped = False
        self.mask_s = 0.0  # how long its last mask took
        self._budget_s = BUDGET_S
        self._tokens: list[int] = []  # those that it has consumed
        self._takes_drafts = True

    @property
    def slow(self) -> bool:
        return self.mask_s > SLOW_S

    def begin(self, grammars: Grammars, output: list[int]) -> None:
        """Compile the grammar, and replay the output that a resumed request came with."""
        self._grammars = grammars
        self._start(grammars.shared(self._source, self._tenant))
        self._consume(output)
        self._look_ahead()

    def advance(self, tokens: list[int], is_last: bool) -> None:
        self._budget_s = min(self._budget_s + EARNED_PER_TOKEN_S * len(tokens), BUDGET_S)
        self._consume(tokens)
        self.stopped = self._matcher.is_stopped()
        if not (self.stopped or is_last):
            self._look_ahead()

    def try_draft(self, draft: list[int], masks: list[Mask]) -> None:
        """Append the mask after each draft token, until one is illegal or completes the grammar.

        llguidance's `validate_tokens` would hold the GIL for as long as it takes.
        """
        consumed = 0
        try:
            for token in draft if self._takes_drafts else ():
                if self.slow or not allows(masks[-1] if masks else self.mask, token):
                    break
                self._consume([token])
                consumed += 1
                if self._matcher.is_stopped():
                    break
                masks.append(self._compute_mask())
        finally:
            if consumed or self._matcher.is_error():
                self._roll_back(consumed)

    def _look_ahead(self) -> None:
        self.mask = self._compute_mask()
        # This holds the GIL, but the mask has already done its parsing.
        self.forced = [] if self.slow else self._run(lambda matcher: matcher.compute_ff_tokens())

    def _compute_mask(self) -> Mask:
        started = time.thread_time()
        bits = self._run(lambda matcher: matcher.compute_bitmask())
        self.mask_s = time.thread_time() - started
        self._budget_s -= self.mask_s
        self._grammars.count_mask(self.mask_s)
        if self._budget_s < 0:
            raise InvalidRequestError(
                f"The grammar takes too long: over {BUDGET_S:g} s, plus "
                f"{1000 * EARNED_PER_TOKEN_S:g} ms for each token. Simplify it; rules that can "
                "match the same text in many ways are the usual cause."
            )
        return np.frombuffer(bits, np.int32)[: self._words]

    def _consume(self, tokens: list[int]) -> None:
        self._run(lambda matcher: _consume_each(matcher, tokens, self.slow))
        self._tokens += tokens

    def _run(self, call: Callable[["LLMatcher"], T]) -> T:
        """If the shared lexer has failed, another sequence may be the cause, so try a new one."""
        result = self._grammar.run(self._matcher, call)
        if self._grammar.broken:
            self._start(self._grammars.shared(self._source, self._tenant))
            result = self._grammar.run(self._matcher, call)
        if self._grammar.broken:
            self._start(self._grammars.compile(self._source))
            result = self._grammar.run(self._matcher, call)
        if self._matcher.is_error():
            raise InvalidRequestError(f"The grammar failed: {self._matcher.get_error()}")
        return result

    def _start(self, grammar: Grammar) -> None:
        self._grammar, self._matcher = grammar, grammar.new_matcher()
        grammar.run(self._matcher, lambda matcher: _consume_each(matcher, self._tokens, self.slow))

    def _roll_back(self, count: int) -> None:
        del self._tokens[len(self._tokens) - count :]
        self._grammar.run(self._matcher, lambda matcher: matcher.rollback(count))
        if self._matcher.is_error():  # a limit, or a rule with `stop` or `max_tokens`
            self._takes_drafts = self._grammar.broken
            self._start(self._grammar)


def _consume_each(matcher: "LLMatcher", tokens: list[int], slow: bool) -> None:
    """A token takes no longer than the mask that allowed it. Slow ones must not hold the GIL."""
    for done, token in enumerate(tokens):
        if slow:
            _consume_without_gil(matcher, tokens[done:])
            return
        started = time.thread_time()
        matcher.consume_token(token)
        slow = time.thread_time() - started > SLOW_S


def _consume_without_gil(matcher: "LLMatcher", tokens: list[int]) -> None:
    """Only an executor drops it, and only for two or more matchers. So add one that has failed."""
    from llguidance import LLExecutor
    from llguidance.numpy import consume_token_par

    executor, filler = LLExecutor(1), _failed_matcher().deep_copy()
    for token in tokens:
        consume_token_par(executor, [(matcher, token), (filler, 0)])


@cache
def _failed_matcher() -> "LLMatcher":
    from llguidance import LLMatcher, LLTokenizer

    return LLMatcher(LLTokenizer("byte"), "", log_level=0)
