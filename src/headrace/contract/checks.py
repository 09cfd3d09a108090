"""What a request must satisfy before an engine takes it.

Kernels check no bounds, so the engine runs these on everything it receives. Front ends run them
too, to refuse a request before they start a reply.
"""

import math
from collections.abc import Sequence
from itertools import chain

from headrace.contract.engine import EngineInfo, Request, Sampling
from headrace.contract.errors import ContextLengthError, InvalidRequestError


def check_token_ids(ids: Sequence[int], vocab_size: int, param: str) -> None:
    if ids and not 0 <= min(ids) <= max(ids) < vocab_size:
        wrong = next(i for i in ids if not 0 <= i < vocab_size)
        raise InvalidRequestError(
            f"{param} holds the token id {wrong}, which is outside this model's vocabulary. "
            f"Use ids from 0 to {vocab_size - 1}.",
            param,
        )


def check_requests(requests: Sequence[Request], info: EngineInfo) -> None:
    passed = None
    for request in requests:
        check_request(request, info, passed)
        passed = request


def check_request(request: Request, info: EngineInfo, passed: Request | None = None) -> None:
    """Lists that it shares with `passed`, a request already checked, are not read again."""
    _check_counts(request)
    _check_sampling(request.sampling)
    _check_fits(request, info.max_model_len)
    if not (passed and passed.token_ids is request.token_ids):
        check_token_ids(request.token_ids, info.vocab_size, "prompt")
    if not (passed and passed.samples_like(request)):
        _check_lists(request, info.vocab_size)
    if thinking := request.thinking:
        check_token_ids(thinking.start_ids + thinking.end_ids, info.vocab_size, "thinking")
        if not thinking.end_ids:
            raise InvalidRequestError("The end of thinking has no tokens. Give it one.")
    if request.grammar is not None and info.tokenizer is None:
        raise InvalidRequestError(
            "Structured output needs a tokenizer. Start without skip_tokenizer_init.",
            "structured_outputs",
        )


def _check_lists(request: Request, vocab_size: int) -> None:
    sampling = request.sampling
    for param, ids in (
        ("stop_token_ids", request.stop_token_ids),
        ("logit_bias", [token for token, _ in sampling.logit_bias]),
        ("allowed_token_ids", sampling.allowed_token_ids or ()),
        ("bad_words", list(chain(*sampling.bad_token_sequences))),
    ):
        check_token_ids(ids, vocab_size, param)
    if not all(abs(bias) < 1e30 for _, bias in sampling.logit_bias):
        raise InvalidRequestError("A bias is not finite. Keep it from -100 to 100.", "logit_bias")
    if not all(sampling.bad_token_sequences):
        raise InvalidRequestError("A bad word has no tokens. Give it one.", "bad_words")


def _check_counts(request: Request) -> None:
    if request.prompt_length < 1:
        raise InvalidRequestError("The prompt is empty. Give at least one token.", "prompt")
    for param, value, least in (
        ("generated", request.generated, 0),
        ("max_tokens", request.max_tokens, request.generated),
        ("seed", request.seed, 0),
        ("choice", request.choice, 0),
        ("logprobs", request.logprobs, 0),
        ("prompt_logprobs", request.prompt_logprobs, 0),
        ("prompt_logprobs_from", request.prompt_logprobs_from, 1),
        ("reasoning_max_tokens", request.thinking.max_tokens if request.thinking else 0, 0),
    ):
        if value is not None and value < least:
            raise InvalidRequestError(f"{param} is {value}; it must be {least} or more.", param)
    if request.seed >= 1 << 64 or request.choice >= 1 << 31:
        raise InvalidRequestError("The seed must fit in 64 bits, and the choice in 31.", "seed")


def _check_sampling(sampling: Sampling) -> None:
    """Only what would derail a kernel. `SamplingParams` holds users to narrower ranges."""
    for param, valid in (
        ("temperature", sampling.temperature == 0 or 1e-30 < sampling.temperature < 1e30),
        ("top_p", 0 <= sampling.top_p <= 1),
        ("top_k", sampling.top_k >= 0),
        ("min_p", 0 <= sampling.min_p <= 1),
        ("presence_penalty", math.isfinite(sampling.presence_penalty)),
        ("frequency_penalty", math.isfinite(sampling.frequency_penalty)),
        ("repetition_penalty", 0 < sampling.repetition_penalty < math.inf),
    ):
        if not valid:
            raise InvalidRequestError(f"{param} cannot be {getattr(sampling, param)}.", param)


def _check_fits(request: Request, context_tokens: int) -> None:
    answer_tokens = max(request.min_tokens, request.generated + 1) if request.max_tokens else 0
    if request.prompt_length + answer_tokens > context_tokens:
        # Agents look for the words up to "maximum", and then shorten their conversation.
        raise ContextLengthError(
            f"The prompt is too long: {request.prompt_length} tokens > "
            f"{max(context_tokens - answer_tokens, 0)} maximum, in a context of {context_tokens} "
            f"with at least {answer_tokens} kept for the answer. Shorten it, or raise "
            "max_model_len if the model and kv_cache_memory allow.",
            "prompt",
        )
