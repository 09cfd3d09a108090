"""The `Engine` interface: token ids in, token ids out.

The local engine, a link to another process and the cluster's router all implement it, so
everything that crosses it is plain data that msgspec can encode.
"""

from collections.abc import Callable, Iterable, Sequence
from typing import Any, Literal, Protocol

from msgspec import Struct
from msgspec.structs import replace

from headrace.contract.adapters import AdapterLimits
from headrace.contract.images import VisionInfo
from headrace.contract.pooling import ModelKind, PoolerInfo, Pooling, model_kind
from headrace.contract.prompt import Prompt
from headrace.contract.sampling import Sampling
from headrace.contract.settings import EngineSettings

FinishReason = Literal["stop", "length", "error"]


class Thinking(Struct, frozen=True, omit_defaults=True):
    """Where a reply's thinking starts and ends. A grammar applies only after it."""

    end_ids: tuple[int, ...]
    # Empty when the prompt has already opened the block. Otherwise the model is thinking only if
    # its output begins with these.
    start_ids: tuple[int, ...] = ()
    max_tokens: int | None = None  # after this many thinking tokens, `end_ids` are forced
    # A marker of ordinary tokens merges with its neighbours, as in ".</", "think", "><".
    start_tails: frozenset[int] = frozenset()  # what may stand for the last of `start_ids`
    # What may stand for the first of `end_ids`. If there are any, the last of `end_ids` is forced
    # after the others, so that it holds no part of the answer.
    end_leads: frozenset[int] = frozenset()


class Request(Struct, frozen=True, omit_defaults=True):
    """One choice. `n` samples are `n` requests with the same `prompt` and `sampling` objects."""

    id: str  # unique among the engine's unfinished requests
    prompt: Prompt
    max_tokens: int  # a ceiling on output, `output_ids` included; 0 only runs the prefill
    sampling: Sampling = Sampling()
    output_ids: tuple[int, ...] = ()  # already generated, when resuming after a failover
    min_tokens: int = 0  # stop tokens are masked until then
    seed: int = 0  # 0 to 2**64 - 1; randomness is a function of (seed, choice, position)
    choice: int = 0
    priority: int = 0  # lower goes first, among the requests of `prompt.tenant`
    grammar: str | None = None  # llguidance source
    thinking: Thinking | None = None
    logprobs: int | None = None  # how many top logprobs to return for each generated token
    prompt_logprobs: int | None = None  # the same for prompt tokens
    prompt_logprobs_from: int = 1  # the first position scored; the cache serves what precedes it
    call: str = ""  # names its HTTP request or batch; a tenant's calls get equal shares
    pooling: Pooling | None = None  # asks a pooling model for its vector, with `max_tokens` 0

    @property
    def prompt_length(self) -> int:
        return len(self.prompt.token_ids)

    @property
    def length(self) -> int:
        return self.prompt_length + len(self.output_ids)

    @property
    def token_ids(self) -> list[int]:
        """A new list of the prompt's tokens, then the output so far."""
        return [*self.prompt.token_ids, *self.output_ids]


class TokenLogprobs(Struct, frozen=True, array_like=True):
    """One position's probabilities, from before temperature, penalties and masks."""

    logprob: float
    rank: int  # 1 is the likeliest
    top_ids: list[int]  # likeliest first
    top_logprobs: list[float]


class Delta(Struct, omit_defaults=True, gc=False):
    """What one step added to one request."""

    id: str
    token_ids: list[int]  # a stop token is included; may hold several tokens, or none
    logprobs: list[TokenLogprobs] | None = None  # one for each of `token_ids`
    finish_reason: FinishReason | None = None  # set on the last delta
    error: str | None = None  # why, when `finish_reason` is "error"
    # With an error: True if the request is to blame, False if the engine is.
    invalid: bool = False
    # On the first delta only:
    prompt_logprobs: list[TokenLogprobs] | None = None  # positions from `prompt_logprobs_from` on
    cached_tokens: int = 0
    queued_s: float = 0.0  # from arrival until the first step that worked on it
    vector: bytes | None = None  # the answer to `Request.pooling`, in little-endian float32


class TokenizerFiles(Struct, frozen=True):
    """A tokenizer as data, so that a front end needs no copy of the checkpoint."""

    definition: str  # the text of tokenizer.json
    config: dict[str, Any]  # tokenizer_config.json, with special tokens as plain strings
    chat_templates: dict[str, str]  # by name: "default", and sometimes "tool_use"


class EngineInfo(Struct, frozen=True):
    model: str  # the name or folder that the user gave
    vocab_size: int
    max_model_len: int  # prompt plus output, already lowered to what the cache can hold
    max_num_seqs: int
    eos_token_ids: tuple[int, ...]  # from config.json, generation_config.json and the tokenizer
    # What the checkpoint's generation_config.json sets, of `SAMPLING_FIELDS` and max_tokens. Its
    # `suppress_tokens` are here as a logit_bias.
    generation_defaults: dict[str, Any]
    tokenizer: TokenizerFiles | None  # None with `skip_tokenizer_init`
    # Equal for engines that give the same answers: weights, precision, backend, version, ranks.
    fingerprint: str
    settings: EngineSettings | None = None  # a worker's, for front ends that have none of their own
    pooler: PoolerInfo | None = None  # None for a model that generates text
    vision: VisionInfo | None = None  # None for a model that takes no images
    adapters: AdapterLimits | None = None  # None without `enable_lora`
    # Of the config, the tokenizer and samples of the weight files. No hardware has a part in it.
    files_digest: str = ""
    commit: str | None = None  # of a model from the Hub

    @property
    def kind(self) -> ModelKind:
        return model_kind(len(self.pooler.labels)) if self.pooler else "generate"


class EnginePlan(Struct, frozen=True):
    """What is known of an engine before its weights are loaded."""

    info: EngineInfo  # with no fingerprint
    least_bytes: int  # the `memory_limit` that it needs
    cache_share: float  # the fraction of spare memory that its KV cache may take; 0 if it is fixed


def at_same_commit(settings: EngineSettings, info: EngineInfo) -> EngineSettings:
    """For starting that model again. By then another program may have downloaded a newer one."""
    return replace(settings, revision=info.commit) if info.commit else settings


def probe_request(id: str, info: EngineInfo, grammar: str | None = None) -> Request:
    """The least work that runs the model, of whichever kind it is. It gets one delta."""
    if info.pooler:
        return Request(id, Prompt([0]), 0, pooling=Pooling())
    return Request(id, Prompt([0]), 1, grammar=grammar)


class EngineStats(Struct, frozen=True):
    running: int = 0
    waiting: int = 0
    pages_used: int = 0  # held by unfinished requests
    pages_cached: int = 0  # held only by the prefix cache
    pages_total: int = 0
    # Totals since the start:
    steps: int = 0
    prompt_tokens: int = 0
    cached_tokens: int = 0  # prompt tokens that the prefix cache served
    computed_tokens: int = 0  # tokens that went through the model
    generated_tokens: int = 0
    preemptions: int = 0
    drafted_tokens: int = 0
    accepted_tokens: int = 0  # drafted tokens that matched the sampled token
    encoded_tiles: int = 0  # of images, that went through the vision tower
    pages_sent: int = 0  # to decode workers
    pages_received: int = 0  # from prefill workers
    restarts: int = 0  # engines that were replaced
    workers: dict[str, dict[str, int]] | None = None  # a router's, counted by role and state
    step_running_s: float = 0.0  # how long the current step has taken; 0 when idle
    failure: str | None = None  # set once the engine can no longer serve


Sink = Callable[[list[Delta]], None]


class Engine(Protocol):
    """Every method may be called from any thread, and none waits for a step."""

    def describe(self) -> EngineInfo: ...

    def submit(self, requests: Sequence[Request], sink: Sink) -> None:
        """Queue all the requests, or raise and queue none.

        `sink` is called on the engine's thread, at most once a step, with the deltas of all the
        requests that were submitted with it, so it must not block. Each request that is not
        aborted gets exactly one delta with a finish reason, even if the engine dies.
        """

    def abort(self, request_ids: Iterable[str]) -> None:
        """Drop these requests. Unknown ids are ignored; deltas under way may still arrive."""

    def stats(self) -> EngineStats: ...

    def reset_cache(self, tenant: str | None = None) -> None:
        """Clear the prefix cache of one tenant, or of all: later requests get no cache hits."""

    def close(self) -> None:
        """Fail unfinished requests, end threads and processes, and free memory. Idempotent."""
