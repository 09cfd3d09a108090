"""Moves a prompt's KV pages from the worker that computes them to the one that decodes.

The decode worker asks for the pages it lacks. The prefill worker sends each as soon as a step has
filled it. The request then starts on the decode worker, and finds its prompt in the prefix cache.
Both classes keep their state on the engine's thread, so they need no lock.
"""

import logging
from bisect import insort
from collections import deque
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Protocol

from msgspec.structs import replace

from headrace.cluster.messages import Prefiller
from headrace.contract.checks import check_requests
from headrace.contract.engine import Delta, Engine, Request, Sink
from headrace.contract.errors import HeadraceError
from headrace.engine.exchange import Need, PageExchange

logger = logging.getLogger(__name__)

PageSink = Callable[[list[bytes], memoryview], None]

_BATCH_BYTES = 2 << 20  # small enough to stay in the processor's cache while it is copied


class Transport(Protocol):
    """How pages travel. Its callbacks may run on any thread."""

    def fetch(
        self, source: Prefiller, request: Request, keys: list[bytes], pages: PageSink, done: Sink
    ) -> None:
        """Have `source` run the request and send these pages. `done` gets its one delta, last."""

    def cancel(self, source: Prefiller, request_id: str) -> None: ...


class Exporter:
    """The prefill worker's side."""

    def __init__(self, engine: Engine, exchange: PageExchange) -> None:
        self._engine, self._exchange = engine, exchange
        self._owed: dict[str, tuple[deque[bytes], PageSink]] = {}
        exchange.after_step.append(self._send_ready)

    def submit(self, request: Request, keys: list[bytes], pages: PageSink, sink: Sink) -> None:
        self._exchange.later(partial(self._owe, request.id, keys, pages))
        if request.prompt_logprobs is None and all(map(self._exchange.has, keys)):
            # It need not queue behind other prompts.
            done = Delta(request.id, [], None, "length", cached_tokens=len(request.token_ids) - 1)
            self._exchange.later(partial(self._finish, sink, [done]))
        else:
            self._engine.submit([request], partial(self._finish, sink))

    def abort(self, ids: Iterable[str]) -> None:
        for id in ids:
            self._exchange.later(partial(self._forget, id))

    def _owe(self, id: str, keys: list[bytes], pages: PageSink) -> None:
        self._exchange.touch(keys)
        self._owed[id] = deque(keys), pages

    def _forget(self, id: str) -> None:
        self._owed.pop(id, None)

    def _send_ready(self) -> None:
        for keys, pages in self._owed.values():
            ready = []
            while keys and self._exchange.has(keys[0]):
                ready.append(keys.popleft())
            self._send(ready, pages)

    def _finish(self, sink: Sink, deltas: list[Delta]) -> None:
        if (owed := self._owed.pop(deltas[0].id, None)) and not deltas[0].error:
            self._send([*filter(self._exchange.has, owed[0])], owed[1])
        sink(deltas)

    def _send(self, keys: list[bytes], pages: PageSink) -> None:
        size = max(_BATCH_BYTES // self._exchange.page_bytes, 1)
        for start in range(0, len(keys), size):
            batch = keys[start : start + size]
            pages(batch, self._exchange.read(batch))


@dataclass(eq=False)
class _Import:
    request: Request
    sink: Sink
    source: Prefiller | None
    need: Need | None = None
    asked: list[bytes] = field(default_factory=list)
    fetching: bool = False
    awaited: int = 0  # fetches, its own among them, that bring pages it needs
    waiters: list["_Import"] = field(default_factory=list)
    prefilled: Delta | None = None


class Importer:
    """The decode worker's side. A fetch waits for room, or its pages would evict one another."""

    def __init__(self, engine: Engine, exchange: PageExchange, transport: Transport) -> None:
        self._engine, self._exchange, self._transport = engine, exchange, transport
        self._imports: dict[str, _Import] = {}  # until their first delta
        self._queue: list[_Import] = []
        self._coming: dict[bytes, _Import] = {}
        self._promised_pages = 0
        exchange.after_step.append(self._advance)

    def submit(self, requests: Sequence[Request], sink: Sink, source: Prefiller | None) -> None:
        if not source and not self._queue:  # or short prompts could starve the long ones
            self._engine.submit(requests, sink)
            return
        check_requests(requests, self._engine.describe())
        self._exchange.later(partial(self._add, [_Import(r, sink, source) for r in requests]))

    def abort(self, ids: Iterable[str]) -> None:
        self._exchange.later(partial(self._drop, list(ids)))

    def poke(self) -> None:
        """Room can also appear between steps, when somebody else's requests are aborted."""
        if self._queue:
            self._exchange.later(self._advance)

    def _add(self, items: list[_Import]) -> None:
        for item in items:
            self._imports[item.request.id] = item
            insort(self._queue, item, key=lambda queued: queued.request.priority)
        self._advance()

    def _drop(self, ids: list[str]) -> None:
        self._engine.abort(ids)
        if not (dropped := [item for id in ids if (item := self._retire(id))]):
            return
        self._queue = list(filter(self._wanted, self._queue))
        for item in {*dropped, *self._coming.values()}:
            if item.fetching and item.source and not any(map(self._wanted, item.waiters)):
                self._transport.cancel(item.source, item.request.id)
                self._fetched(item, [])
        self._advance()

    def _wanted(self, item: _Import) -> bool:
        return self._imports.get(item.request.id) is item

    def _retire(self, id: str) -> _Import | None:
        if item := self._imports.pop(id, None):
            self._promised_pages -= len(item.asked)
        return item

    def _advance(self) -> None:
        while self._queue and self._begin(self._queue[0]):
            del self._queue[0]

    def _begin(self, item: _Import) -> bool:
        request, source, exchange = item.request, item.source, self._exchange
        if source is None:
            self._start(item)
            return True
        need = item.need = item.need or exchange.need(request)
        absent = [key for key in need.keys if not exchange.has(key)]
        asked = [key for key in absent if key not in self._coming]
        scored = request.prompt_logprobs is not None
        if not scored and len(request.token_ids) - need.cached_tokens < source.least_tokens:
            absent = asked = []
        if asked and not exchange.has_room(self._promised_pages + len(asked)):
            if self._promised_pages or exchange.would_wait(request):
                return False
            absent = asked = []  # the scheduler will preempt for it
        exchange.touch(need.keys)
        fetches = {self._coming[key] for key in absent if key in self._coming}
        if asked or scored:
            fetches.add(item)
            item.asked, item.fetching = asked, True
            self._promised_pages += len(asked)
            self._coming.update(dict.fromkeys(asked, item))
            self._transport.fetch(
                source,
                need.prefill,
                asked,
                lambda keys, content: exchange.later(partial(exchange.write, keys, content)),
                lambda deltas: exchange.later(partial(self._fetched, item, deltas)),
            )
        item.awaited = len(fetches)
        for fetch in fetches:
            fetch.waiters.append(item)
        if not fetches:
            self._start(item)
        return True

    def _fetched(self, item: _Import, deltas: list[Delta]) -> None:
        if not item.fetching:
            return
        item.fetching = False
        for key in item.asked:
            del self._coming[key]
        if deltas and deltas[0].error:
            logger.warning("Computing a prompt here instead: %s", deltas[0].error)
        elif deltas:
            item.prefilled = deltas[0]
        waiters, item.waiters = item.waiters, []
        for waiter in waiters:
            waiter.awaited -= 1
            if not waiter.awaited and self._wanted(waiter):
                self._start(waiter)

    def _start(self, item: _Import) -> None:
        request = replace(item.request, prompt_logprobs=None) if item.prefilled else item.request
        if item.need:
            self._exchange.touch(item.need.keys)
        try:
            self._engine.submit([request], _Relay(self._introduce, item.sink))
        except HeadraceError as error:
            self._retire(request.id)
            item.sink([Delta(request.id, [], finish_reason="error", error=str(error))])

    def _introduce(self, deltas: list[Delta]) -> None:
        """First deltas tell what the request cost in all, not just what it cost here."""
        for delta in deltas:
            if (item := self._retire(delta.id)) and item.need and (prefilled := item.prefilled):
                request, cached = (
                    item.request,
                    max(prefilled.cached_tokens, item.need.cached_tokens),
                )
                delta.cached_tokens = min(cached, request.prompt_length)
                delta.queued_s += prefilled.queued_s
                if prefilled.prompt_logprobs is not None:
                    scored = max(request.prompt_length - request.prompt_logprobs_from, 0)
                    delta.prompt_logprobs = prefilled.prompt_logprobs[:scored]


@dataclass(frozen=True)
class _Relay:
    """Equal for one reader's requests, so that a step still reaches it as one message."""

    amend: Sink
    sink: Sink

    def __call__(self, deltas: list[Delta]) -> None:
        self.amend(deltas)
        self.sink(deltas)
