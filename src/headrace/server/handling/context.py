"""One HTTP request, as a route's handler sees it."""

import asyncio
import secrets
import sys
import time
from collections.abc import Callable, Collection, Sequence

from starlette.requests import Request
from starlette.responses import Response

from headrace.api.inputs.pooling import PreparedInputs
from headrace.api.inputs.prepared import PreparedPrompt
from headrace.api.outputs.async_stream import AsyncStream
from headrace.api.outputs.pooling import PoolingRun
from headrace.contract.errors import InvalidRequestError
from headrace.contract.pooling import ModelKind
from headrace.server.handling.body import decode_body
from headrace.server.handling.fields import F, T, parse_fields
from headrace.server.handling.response_store import ResponseStore
from headrace.server.metrics import RequestTimer
from headrace.server.options import ServerOptions
from headrace.server.registry import GENERATES, ModelRegistry, ServedModel

MAX_SEQUENCES = 4096  # of one request: its prompts times its choices
MAX_PROMPT_ENTRIES = 4_000_000  # in one reply; a short request can ask for gigabytes of them
MAX_ID_CHARS = 256  # every frame of a stream repeats the id
_INLINE_BODY_BYTES = 1 << 18  # a smaller body is processed on the event loop


class RequestContext:
    """Holds the request's model while it generates, and its streams until the reply ends.

    A handler calls `parse` and `acquire_model`, prepares its prompts, and calls `submit`.
    """

    def __init__(
        self,
        registry: ModelRegistry,
        options: ServerOptions,
        responses: ResponseStore,
        request: Request,
    ) -> None:
        self.registry, self.options, self.request = registry, options, request
        self.responses = responses
        self.id = secrets.token_hex(16)
        self.tenant = ""  # pass it to `prepare`: it names the key's cache and fair share
        self.body = b""
        self._arrival = time.perf_counter()
        self._model: ServedModel | None = None
        self._holds_model = False
        self._max_queued = options.max_queued_requests
        self._streams: list[AsyncStream] = []

    @property
    def id_headers(self) -> dict[str, str]:
        """OpenAI's clients read the first, and Anthropic's the second."""
        return {"x-request-id": self.id, "request-id": self.id}

    def adopt_id(self, param: str, given: str | None) -> None:
        """Use the client's own request id, if it sent one."""
        self.id = check_id(param, given) or self.id

    async def offload(self, work: Callable[[], T]) -> T:
        """Run work whose cost grows with the body. It gets a thread if the body is large."""
        return work() if len(self.body) < _INLINE_BODY_BYTES else await asyncio.to_thread(work)

    async def parse(self, kind: type[F]) -> F:
        return await self.offload(lambda: parse_fields(decode_body(self.body), kind))

    async def acquire_model(
        self, name: str | None = None, kinds: Collection[ModelKind] = GENERATES
    ) -> ServedModel:
        """Hold the named model, or the first of these `kinds`, while the request needs it."""
        assert self._model is None
        if self.registry.must_wait_for(self.registry.find(name, kinds).host):
            # The loader limits its own queue, and a request that has waited there is not refused.
            self._max_queued = sys.maxsize
        self._model = await self.registry.acquire(name, kinds)
        self._holds_model = True
        return self._model

    @property
    def model(self) -> ServedModel:
        """The model that `acquire_model` returned."""
        assert self._model is not None
        return self._model

    def check_logprobs(self, param: str, count: int | None) -> None:
        limit = self.options.max_logprobs
        if count is not None and not 0 <= count <= limit:
            raise InvalidRequestError(
                f"{param} must be from 0 to {limit}. Ask for fewer, or start the server with a "
                "higher --max-logprobs.",
                param,
            )

    def check_capacity(self, sequences: int = 1) -> None:
        """Refuse now what `submit` would refuse, before any time goes into preparing it."""
        if sequences > MAX_SEQUENCES:
            raise InvalidRequestError(
                f"The prompts times n come to {sequences} sequences, and the limit is "
                f"{MAX_SEQUENCES}. Send several smaller requests.",
                "prompt",
            )
        self.model.host.check_capacity(self._max_queued, self.tenant, sequences)

    def submit(self, prompts: Sequence[PreparedPrompt], by_token: bool = False) -> AsyncStream:
        """Queue the prompts on the model's engine. If one choice fails, they all do."""
        self.check_capacity(sum(len(prepared.requests) for prepared in prompts))
        _check_reply_size(sum(map(_count_prompt_logprobs, prompts)), "logprobs")
        if adapter := self.model.adapter:
            prompts = [prepared.with_adapter(adapter) for prepared in prompts]
        self._streams.append(stream := self.model.llm.submit(prompts, by_token))
        stream.batch.fail_together = True
        stream.observe(RequestTimer(self.model.metrics, stream.batch, self._arrival))
        return stream

    async def pool(self, inputs: PreparedInputs) -> PoolingRun:
        """Wait for the vectors of an embedder, reranker or classifier."""
        model, count = self.model, len(inputs.token_ids)
        model.host.check_capacity(self._max_queued, self.tenant, count)
        try:
            run = await model.llm.pool(inputs)
        except BaseException as error:
            model.metrics.finished["error" if isinstance(error, Exception) else "abort"] += count
            raise
        seconds = time.perf_counter() - self._arrival
        model.metrics.observe_vectors(map(len, inputs.token_ids), seconds)
        return run

    async def render(
        self, work: Callable[[], Response], prompts: Sequence[PreparedPrompt]
    ) -> Response:
        """Build a non-streamed reply, on a thread if it has logprobs, which can take megabytes."""
        small = all(p.params.logprobs is None and p.params.prompt_logprobs is None for p in prompts)
        return work() if small else await asyncio.to_thread(work)

    def release_when_generated(self) -> None:
        """For when the handler is done. A client that reads slowly must not delay an eviction."""
        if running := next((stream for stream in self._streams if stream.batch.unfinished), None):
            running.when_generated(self.release_when_generated)
        else:
            self._release()

    def close(self) -> None:
        """Abort what is still running, and release the model."""
        for stream in self._streams:
            stream.close()
            self.model.metrics.finished["abort"] += stream.batch.aborted
        self._release()

    def _release(self) -> None:
        if self._holds_model:
            self._holds_model = False
            self.registry.release(self.model)


def check_id(param: str, given: str | None) -> str | None:
    if given and len(given) > MAX_ID_CHARS:
        raise InvalidRequestError(f"{param} is over {MAX_ID_CHARS} characters. Shorten it.", param)
    return given


def check_echo_size(prompts: Sequence[PreparedPrompt]) -> None:
    """For a reply in which every choice repeats its prompt."""
    _check_reply_size(
        sum(len(prepared.prompt_token_ids) * len(prepared.requests) for prepared in prompts), "n"
    )


def _check_reply_size(entries: int, param: str) -> None:
    if entries > MAX_PROMPT_ENTRIES:
        raise InvalidRequestError(
            f"The reply would hold {entries} tokens or logprobs of prompts, and the limit is "
            f"{MAX_PROMPT_ENTRIES}. Ask for fewer prompts, choices or alternatives.",
            param,
        )


def _count_prompt_logprobs(prepared: PreparedPrompt) -> int:
    first = prepared.requests[0]
    if first.prompt_logprobs is None:
        return 0
    positions = first.prompt_length - first.prompt_logprobs_from
    return positions * (first.prompt_logprobs + 1) * len(prepared.requests)
