"""Constrained decoding: which tokens a sequence may produce next, and when it stops.

That covers grammars, thinking budgets, bad words and stop tokens. All of it is a function of the
request and its tokens so far, so an engine that resumes a request rebuilds it by replaying them.
"""

from array import array
from itertools import takewhile

from headrace.backends.backend import NO_TOKEN, SampleRequest
from headrace.contract.engine import EngineInfo, FinishReason, Request
from headrace.engine.matcher import Matcher, allows
from headrace.engine.token_tables import Mask, TokenTables


class DecodingConstraints:
    def __init__(
        self, request: Request, info: EngineInfo, tables: TokenTables | None = None
    ) -> None:
        self._request, self._vocab_size = request, info.vocab_size
        self._tables = tables or TokenTables(request.sampling, info)
        self._start = request.prompt_length
        self.end = min(self._start + request.max_tokens, info.max_model_len)  # its greatest length
        self._logprobs = self._clamp(request.logprobs)
        source, tenant = request.grammar, request.prompt.tenant
        self.matcher = None if source is None else Matcher(source, tenant, info.vocab_size)
        self.draft_masks: list[Mask] = []  # the grammar's, after each token of the latest draft
        self._unmatched: list[int] = []  # of the answer, that the matcher has not been given
        self._thinking = request.thinking  # None once the answer has begun, or if it cannot matter
        if self._thinking and self._thinking.max_tokens is None and request.grammar is None:
            self._thinking = None
        sampling = request.sampling
        self._unconstrained = not (
            request.grammar is not None
            or request.min_tokens
            or sampling.bad_token_sequences
            or sampling.allowed_token_ids is not None
        )
        if request.output_ids:
            tokens = array("i", request.token_ids)
            for known in range(self._start + 1, len(tokens) + 1):
                self.accept(tokens, known)

    @property
    def answer_matcher(self) -> Matcher | None:
        """The matcher, once the thinking is over."""
        return None if self._thinking else self.matcher

    def take_unmatched(self) -> list[int]:
        tokens, self._unmatched = self._unmatched, []
        return tokens

    def prompt_logprob_request(self, tokens: "array[int]", position: int) -> SampleRequest:
        logprobs = self._clamp(self._request.prompt_logprobs)
        return SampleRequest(self._request, tokens, position, tokens[position], logprobs=logprobs)

    def sample_requests(self, tokens: "array[int]", first: int) -> list[SampleRequest]:
        """One for each position from `first` on, assuming that the draft before it is accepted."""
        bias, logprobs, requests = self._tables.bias, self._logprobs, []
        for position in range(first, len(tokens) + 1):
            forced, mask = self._forced(tokens, position) if self._thinking else NO_TOKEN, None
            if not self._unconstrained and forced == NO_TOKEN:
                mask = self._mask(tokens, position, position - first)
            requests.append(
                SampleRequest(self._request, tokens, position, forced, mask, bias, logprobs)
            )
        return requests

    def forced_tokens(self) -> list[int]:
        """The next tokens, for as long as the grammar allows only one."""
        return matcher.forced if (matcher := self.answer_matcher) else []

    def validate_draft(self, draft: list[int], position: int) -> list[int]:
        """Cut a draft where it stops the reply or ends thinking. `Masking` may cut it further."""
        if (matcher := self.answer_matcher) and (
            matcher.slow or not allows(matcher.mask, draft[0])
        ):
            return []
        banned = self._tables.stops_and_ends
        if thinking := self._thinking:
            thought = position - self._start - len(thinking.start_ids)
            left = len(draft) if thinking.max_tokens is None else thinking.max_tokens - thought
            draft = draft[: max(left, 0) * (thought >= 0)]
            draft = list(takewhile(lambda token: token not in thinking.end_ids, draft))
        return list(takewhile(lambda token: token not in banned, draft))

    def accept(self, tokens: "array[int]", length: int) -> FinishReason | None:
        """Advance past tokens[length - 1]. Whether it ends the grammar is known only later."""
        token = tokens[length - 1]
        if self._thinking:
            self._follow_thinking(tokens, length)
        elif self.matcher:
            self._unmatched.append(token)
        if token in self._tables.stops:
            return "stop"
        return "length" if length >= self.end else None

    def _clamp(self, logprobs: int | None) -> int | None:
        return None if logprobs is None else min(logprobs, self._vocab_size)

    def _follow_thinking(self, tokens: "array[int]", length: int) -> None:
        assert self._thinking
        opening, closing = self._thinking.start_ids, self._thinking.end_ids
        count = length - self._start
        if count <= len(opening):
            token, tails = tokens[length - 1], self._thinking.start_tails
            if token != opening[count - 1] and not (count == len(opening) and token in tails):
                self._thinking = None  # it answers without thinking
                self._unmatched.append(token)
        elif self._has_written(closing, tokens, length):
            self._thinking = None

    def _has_written(self, closing: tuple[int, ...], tokens: "array[int]", length: int) -> bool:
        """Whether the thinking in tokens[:length] ends with `closing`, a start of `end_ids`."""
        assert self._thinking
        first = length - len(closing)
        return (
            first >= self._start + len(self._thinking.start_ids)
            and tuple(tokens[first + 1 : length]) == closing[1:]
            and (tokens[first] == closing[0] or tokens[first] in self._thinking.end_leads)
        )

    def _forced(self, tokens: "array[int]", position: int) -> int:
        assert self._thinking
        opening, cap = self._thinking.start_ids, self._thinking.max_tokens
        count = position - self._start
        if self.matcher and 0 < count < len(opening):
            return opening[count]  # half an opening would be outside the grammar
        closing = self._thinking.end_ids
        if self._thinking.end_leads and self._has_written(closing[:-1], tokens, position):
            return closing[-1]
        if cap is None or (over := count - len(opening) - cap) < 0:
            return NO_TOKEN
        # A resumed request may have thought past its cap, so look at how much it has closed.
        return next(
            closing[done]
            for done in range(min(over, len(closing) - 1), -1, -1)
            if tuple(tokens[position - done : position]) == closing[:done]
        )

    def _mask(self, tokens: "array[int]", position: int, drafted: int) -> Mask | None:
        tables = self._tables
        mask, count = tables.static_mask, position - self._start
        may_stop = count >= self._request.min_tokens
        if self.matcher:
            opening = self._thinking.start_ids[:1] if self._thinking else ()
            if not self._thinking or (opening and not count):
                grammar = self.draft_masks[drafted - 1] if drafted else self.matcher.mask
                mask = mask & (grammar | tables.only(opening) if opening else grammar)
            else:
                may_stop = False  # the constrained answer is still to come
        if banned := self._bad_after(tokens, position):
            mask = mask & ~tables.only(banned)
        if not may_stop:
            without_stops = mask & tables.all_but_stops
            mask = without_stops if without_stops.any() else mask
        return mask

    def _bad_after(self, tokens: "array[int]", position: int) -> list[int]:
        """The tokens that would complete a bad word which the output has begun."""
        banned: list[int] = []
        node = self._tables.bad_endings
        for at in range(position - 1, self._start - 1, -1):
            if not (earlier := node.before.get(tokens[at])):
                break
            node = earlier
            banned += node.banned
        return banned
