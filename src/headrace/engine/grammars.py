"""Compiles and caches grammars. It runs on its own threads, so steps never wait for it."""

import threading
from collections.abc import Callable
from functools import cached_property, lru_cache
from typing import TYPE_CHECKING, TypeVar

from headrace.contract.engine import EngineInfo
from headrace.contract.errors import InvalidRequestError
from headrace.text.tokenizer.definition import for_grammars

if TYPE_CHECKING:
    from llguidance import LLMatcher, LLTokenizer

T = TypeVar("T")

_CACHE_SIZE = 128
# Each optional property of an object takes four. A mask's time grows with the square of this.
_ITEMS_IN_ROW = 5000
# A hundred times llguidance's default, at which `(\w+\s?){1,300}` fails in the middle of a reply.
_LEXER_FUEL_PER_MASK = 20_000_000
_LEXER_STATES = 250_000  # llguidance's default
# Lexers grow by up to about 15 MB for each second of masks. After so many, all are dropped.
_MASK_S_PER_CACHE = 20.0


class Grammar:
    """A compiled grammar. Its matchers share one lexer, which gains states as they run."""

    def __init__(self, start: "LLMatcher") -> None:
        self._start = start
        self._lock = threading.Lock()  # some calls would wait for the lexer, and keep the GIL
        self.broken = False  # once any matcher has taken the lexer past a limit, all of them fail

    def new_matcher(self) -> "LLMatcher":
        return self.run(self._start, lambda start: start.deep_copy())

    def run(self, matcher: "LLMatcher", call: Callable[["LLMatcher"], T]) -> T:
        """Every call that may use the lexer goes through here."""
        with self._lock:
            result = call(matcher)
            if matcher.is_error() and "lexer error" in matcher.get_error():
                self.broken = True
        return result


class Grammars:
    def __init__(self, info: EngineInfo) -> None:
        self._info = info
        self._cached = lru_cache(_CACHE_SIZE)(lambda source, tenant: self.compile(source))
        self._mask_s = 0.0

    def shared(self, source: str, tenant: str) -> Grammar:
        """Each tenant has its own, since a grammar's matchers wait for each other."""
        if self._cached(source, tenant).broken:
            self._cached.cache_clear()
        return self._cached(source, tenant)

    def count_mask(self, seconds: float) -> None:
        self._mask_s += seconds
        if self._mask_s > _MASK_S_PER_CACHE:
            self._mask_s = 0.0
            self._cached.cache_clear()

    @cached_property
    def _tokenizer(self) -> "LLTokenizer":
        from llguidance import LLTokenizer

        info = self._info
        assert info.tokenizer
        ends = list(info.eos_token_ids) or None
        definition = for_grammars(info.tokenizer.definition, info.vocab_size)
        return LLTokenizer(definition, n_vocab=info.vocab_size, eos_token=ends)

    def compile(self, source: str) -> Grammar:
        from llguidance import LLMatcher, LLParserLimits

        limits = LLParserLimits(
            max_items_in_row=_ITEMS_IN_ROW,
            step_lexer_fuel=_LEXER_FUEL_PER_MASK,
            max_lexer_states=_LEXER_STATES,
            verbose_errors=False,
        )
        matcher = LLMatcher(self._tokenizer, source, log_level=0, limits=limits)
        matcher.compute_bitmask()  # builds the first lexer states, for every copy
        if matcher.is_error():
            raise InvalidRequestError(f"The grammar does not compile: {matcher.get_error()}")
        return Grammar(matcher)
