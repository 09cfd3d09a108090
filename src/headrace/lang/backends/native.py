"""Programs on an engine, in this process or behind a server.

Both are given the same token ids and `SamplingParams`, so both give the same results.
"""

import asyncio
from abc import ABC, abstractmethod
from collections.abc import AsyncGenerator, Sequence
from contextlib import aclosing
from functools import cached_property, partial

from msgspec.structs import replace

from headrace.api.inputs.truncation import encode_bounded
from headrace.api.sglang import logprob_params
from headrace.contract.errors import InvalidRequestError
from headrace.contract.params import SamplingParams, StructuredOutputsParams
from headrace.lang.backends.base import Backend, Emit, Json, Reply, check_greedy, hit_max_tokens
from headrace.lang.backends.responses import malformed, unfinished
from headrace.lang.choices import (
    ChoicesDecision,
    ChoicesSamplingMethod,
    ScoredTokens,
    common_prefix_length,
    decide,
)
from headrace.lang.images import Image
from headrace.lang.layout import Layout
from headrace.lang.options import GenOptions
from headrace.lang.transcript import Transcript
from headrace.lang.values import NUMBERS, PATTERNS, PEEK_TOKENS, check_truncated, complete_number
from headrace.text.parsers.stops import stop_scanner
from headrace.text.tokenizer.tokenizer import Tokenizer
from headrace.text.tokenizer.turn_cache import TurnCache

_THREADED_CHARS = 20_000  # tokenizing more would hold up every other program
_TAIL_CHARS, _ANCHOR_TOKENS = 256, 8
_BODY_TOKENS = 1 << 19  # each choice repeats the prefix, and a server limits a body's size
_BODY_IMAGES, _BODY_IMAGE_BYTES = 128, 64 << 20  # and each choice repeats the images
_PARTIAL_CHARACTER = "\ufffd"  # what a reply ends in if it is cut within one
# After a number the model may write anything, or it could end one only by ending its reply.
_AFTER_NUMBER = r"(?:[^0-9](?s:.)*)?"
_PAST_NUMBER = {"int": r"(?<=[0-9]),?[^0-9,]", "float": r"(?<=[0-9])[,.]?[^0-9,.]"}
_SHARED_FIELDS = {*GenOptions.__struct_fields__} & {*SamplingParams.__struct_fields__}

TokenPrompts = list[int] | list[list[int]]  # one prompt, or a batch
Images = Sequence[Image]  # one for each placeholder, and the same for each prompt of a batch


class NativeBackend(Backend, ABC):
    _scores_start_position = True  # SGLang's server sends null at `logprob_start_len`
    _top_logprobs = 20  # how many to request at each scored position

    def __init__(self, tokenizer: Tokenizer, layout: Layout, context_tokens: int) -> None:
        self._tokenizer, self.layout, self._context_tokens = tokenizer, layout, context_tokens
        self._turn_cache = TurnCache(tokenizer, context_tokens)

    @abstractmethod
    async def _complete(
        self, prompts: TokenPrompts, images: Images, params: SamplingParams, text_in_logprobs: bool
    ) -> list[Json]:
        """One reply for each choice of each prompt, with its `text` and SGLang's `meta_info`."""

    @abstractmethod
    def _stream(
        self, prompt: list[int], images: Images, params: SamplingParams, text_in_logprobs: bool
    ) -> AsyncGenerator[Json, None]:
        """The replies so far, as they grow. With several choices, each has its `index`."""

    async def generate(
        self, transcript: Transcript, options: GenOptions, emit: Emit | None
    ) -> Reply:
        prompt = self._prompt(transcript)
        # The likeliest next tokens are reported only with a generated token.
        logprobs_only = not (options.limit or options.dtype) and options.top_logprobs_num
        if logprobs_only:
            options, emit = replace(options, max_tokens=1), None
        elif options.dtype:
            (prompt, options), emit = _constrain_to_dtype(prompt, options), None
        ids = await self._encode(prompt, transcript) or [self._start_token()]
        params = _sampling_params(options, self.layout.stops if transcript.role else ())
        images, with_text = transcript.images, options.return_text_in_logprobs
        if emit:
            replies = await _emit_stream(
                self._stream(ids, images, params, with_text), params.n, emit
            )
        else:
            replies = await self._complete(ids, images, params, with_text)
        texts = [
            "" if logprobs_only else await self._reply_text(reply, options, prompt, transcript)
            for reply in replies
        ]
        metas = [reply["meta_info"] for reply in replies]
        return Reply(texts, metas[0] | {"choices": metas} if options.n > 1 else metas[0])

    async def select(
        self,
        transcript: Transcript,
        choices: Sequence[str],
        temperature: float,
        method: ChoicesSamplingMethod,
    ) -> ChoicesDecision:
        check_greedy(temperature)
        prompt = self._prompt(transcript)
        prefix = await self._encode(prompt, transcript)
        suffixes = await self._choice_suffixes(transcript, prompt, prefix, choices)
        if not all(start for start, _ in suffixes):  # nothing predicts a text's first token
            prefix = [self._start_token(), *prefix]
            suffixes = [(start + 1, ids) for start, ids in suffixes]
        scored = await self._score(prefix, transcript.images, suffixes)
        unconditional = None
        if method.requires_unconditional_logprobs:
            alone = await self._score_tails([], (), [ids for _, ids in suffixes], 0)
            unconditional = [alone[ids][0] for _, ids in suffixes]
        return decide(method, choices, scored, unconditional)

    async def cache_prefix(self, transcript: Transcript, until: str) -> None:
        prompt = self._prompt(transcript).partition(until)[0]
        if ids := await self._encode(prompt, transcript):
            count = prompt.count(self.layout.image_text) if transcript.images else 0
            await self._complete(
                ids, transcript.images[:count], SamplingParams(max_tokens=0), False
            )

    def _prompt(self, transcript: Transcript) -> str:
        tokenizer = self._tokenizer
        return transcript.prompt(
            tokenizer.quote, lambda text: tokenizer.quote_tokens(text, self._image_tokens)
        )

    @cached_property
    def _image_tokens(self) -> list[str]:
        return [token for token in self._tokenizer.added_tokens if token in self.layout.image_text]

    async def _reply_text(
        self, reply: Json, options: GenOptions, prompt: str, transcript: Transcript
    ) -> str:
        """The reply's text, checked: a truncated constrained value may still look complete."""
        text: str = reply["text"]
        truncated = hit_max_tokens(reply["meta_info"])

        async def peek() -> str:
            ids = await self._encode(prompt + text, transcript)
            params = SamplingParams(max_tokens=PEEK_TOKENS, temperature=0)
            [more] = await self._complete(ids, transcript.images, params, False)
            return str(more["text"])

        if options.dtype in NUMBERS:
            return await complete_number(text, options.dtype, truncated, peek)
        if options.dtype:
            return text.lstrip()
        if truncated and options.constrained:
            text = text.rstrip(_PARTIAL_CHARACTER)
            check_truncated(text, options)
        return text

    async def _encode(self, prompt: str, transcript: Transcript) -> list[int]:
        special = not (transcript.has_turns and self.layout.includes_bos)
        encode = partial(self._turn_cache.encode, add_special_tokens=special)
        if len(prompt) < _THREADED_CHARS:
            return encode(prompt)
        return await asyncio.to_thread(encode_bounded, encode, prompt, self._context_tokens)

    async def _choice_suffixes(
        self, transcript: Transcript, prompt: str, prefix: list[int], choices: Sequence[str]
    ) -> list[tuple[int, tuple[int, ...]]]:
        """For each choice: how many of the prompt's tokens it keeps, and the tokens that follow.

        Only the prompt's tail is tokenized again, provided that this reproduces its last tokens.
        """
        tail, encode = prompt[-_TAIL_CHARS:], self._tokenizer.encode_quoted
        tail_ids = encode(tail, False)
        agreed = common_prefix_length(tail_ids[::-1], prefix[::-1])
        suffixes = []
        for choice in choices:
            ids = encode(tail + choice, False)
            kept = common_prefix_length(tail_ids, ids)
            start = len(prefix) - (len(tail_ids) - kept)
            if len(prefix) - start + _ANCHOR_TOKENS > agreed:
                ids = await self._encode(prompt + choice, transcript)
                start = kept = common_prefix_length(prefix, ids)
            if kept == len(ids):
                raise InvalidRequestError(
                    f"The choice {choice!r:.80} adds no token to the text. Change it.", "choices"
                )
            suffixes.append((start, tuple(ids[kept:])))
        return suffixes

    def _start_token(self) -> int:
        for token in (self._tokenizer.bos_token_id, self._tokenizer.eos_token_id):
            if token is not None:
                return token
        raise InvalidRequestError("This model needs text before a gen or select. Append some.")

    async def _score(
        self, prefix: list[int], images: Images, suffixes: list[tuple[int, tuple[int, ...]]]
    ) -> list[ScoredTokens]:
        """Score each choice. Those that differ only in their last token share one request.

        That token is looked up in the shared request's top logprobs, so one-token labels cost one
        forward pass in all. A choice whose token is not there gets a request of its own.
        """
        base = min(start for start, _ in suffixes)
        tails = [(*prefix[base:start], *ids) for start, ids in suffixes]
        request_for_stem: dict[tuple[int, ...], tuple[int, ...]] = {}
        stems = {tail[:-1] for tail in tails}
        lengths = {*map(len, stems)}
        for tail in sorted(tails, key=len, reverse=True):
            if tail[:-1] not in request_for_stem:
                for stem in (tail[:length] for length in range(len(tail)) if length in lengths):
                    if stem in stems:
                        request_for_stem.setdefault(stem, tail)
        requests = list(dict.fromkeys(request_for_stem.values()))
        top_logprobs = self._top_logprobs if len({*tails}) > len(requests) else 0
        scored = await self._score_tails(prefix[:base], images, requests, top_logprobs)
        scores = {tail: tokens for tail, (tokens, _) in scored.items()}
        for tail in {*tails} - scores.keys():
            tokens, top = scored[request_for_stem[tail[:-1]]]
            at = len(tail) - 1
            seen = (tokens[at], *((len(top) > at and top[at]) or ()))
            if last := [entry for entry in seen if entry[1] == tail[at] and entry[0] is not None]:
                scores[tail] = [*tokens[:at], last[0]]
        if missing := [tail for tail in dict.fromkeys(tails) if tail not in scores]:
            scored = await self._score_tails(prefix[:base], images, missing, 0)
            scores |= {tail: tokens for tail, (tokens, _) in scored.items()}
        return [
            scores[tail][start - base :] for tail, (start, _) in zip(tails, suffixes, strict=True)
        ]

    async def _score_tails(
        self, prefix: list[int], images: Images, tails: list[tuple[int, ...]], top_logprobs: int
    ) -> dict[tuple[int, ...], tuple[ScoredTokens, list[ScoredTokens]]]:
        """The logprobs of each tail's tokens, and the top logprobs at each position."""
        start = max(len(prefix) - (not self._scores_start_position), 0)
        batch_size = max(_BODY_TOKENS // (len(prefix) + max(map(len, tails))), 1)
        if images:
            size = sum(len(image.file) for image in images)
            batch_size = max(
                min(batch_size, _BODY_IMAGES // len(images), _BODY_IMAGE_BYTES // size), 1
            )
        logprobs = logprob_params(True, start, top_logprobs, 0)
        params = SamplingParams(max_tokens=0, temperature=0, **logprobs)
        replies = []
        for first in range(0, len(tails), batch_size):
            prompts = [[*prefix, *tail] for tail in tails[first : first + batch_size]]
            replies += await self._complete(prompts, images, params, True)
        scored = {}
        for tail, reply in zip(tails, replies, strict=True):
            meta = reply["meta_info"]
            tokens, top = (
                (meta.get(f"input_{kind}_logprobs") or [])[-len(tail) :]
                for kind in ("token", "top")
            )
            # Nothing predicts a text's first token, so only that may lack a score.
            unscored = any(token[0] is None for token in tokens[not prefix :])
            if unscored or tuple(token[1] for token in tokens) != tail:
                raise malformed("it does not score each token of the choices")
            scored[tail] = tokens, top
        return scored


async def _emit_stream(frames: AsyncGenerator[Json, None], count: int, emit: Emit) -> list[Json]:
    """Emit the first choice's text as it grows, and return the `count` final replies."""
    replies: dict[int, Json] = {}
    emitted = ""
    async with aclosing(frames):
        async for frame in frames:
            if (index := frame.get("index", 0)) not in range(count):
                raise malformed(f"there is no result {index}")
            replies[index] = frame
            if index == 0:
                if not frame["text"].startswith(emitted):
                    raise malformed("its frames are not cumulative")
                text = frame["text"].rstrip(_PARTIAL_CHARACTER)  # `_reply_text` may drop that
                emit(text[len(emitted) :], dict(frame["meta_info"]))
                emitted = text
    if sum(bool(reply["meta_info"].get("finish_reason")) for reply in replies.values()) < count:
        raise unfinished()
    return [replies[index] for index in range(count)]


def _constrain_to_dtype(prompt: str, options: GenOptions) -> tuple[str, GenOptions]:
    """A space before a minus or a quote is part of its token, so the model must write the space."""
    assert options.dtype is not None
    kept, stop_regex = prompt.removesuffix(" ") or prompt, options.stop_regex
    space = " ?" if kept == prompt else " "
    if scanner := stop_scanner((), stop_regex):
        scanner.feed(" ")
        if scanner.found is not None:  # the space would end the value before it began
            kept, space = prompt, ""
    regex = f"{space}(?:{PATTERNS[options.dtype]})"
    if options.dtype in NUMBERS:
        regex, stop_regex = regex + _AFTER_NUMBER, (*stop_regex, _PAST_NUMBER[options.dtype])
    stop = tuple(stop for stop in options.stop if stop != " ")
    limit = options.limit + (kept != prompt)
    return kept, replace(options, regex=regex, stop=stop, stop_regex=stop_regex, max_tokens=limit)


def _sampling_params(options: GenOptions, template_stops: tuple[str, ...]) -> SamplingParams:
    values = {name: getattr(options, name) for name in _SHARED_FIELDS}
    values |= {"max_tokens": options.limit, "stop": [*options.stop, *template_stops]}
    values |= logprob_params(
        options.wants_logprobs, options.logprob_start_len, options.top_logprobs_num, options.limit
    )
    if options.regex is not None or options.json_schema is not None:
        constraint = StructuredOutputsParams(regex=options.regex, json=options.json_schema)
        values["structured_outputs"] = constraint
    return SamplingParams(**values)
