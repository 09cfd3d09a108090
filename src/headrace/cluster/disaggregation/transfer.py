"""Moves a prompt's KV pages from the worker that computes them to the one that decodes.

The decode worker asks for the pages it lacks. The prefill worker sends each as soon as a step has
filled it. The request then starts on the decode worker, and finds its prompt in the prefix cache.
Both classes keep their state on the engine's thread, so they need no lock.
"""

import logging
from bisect import insort
from collections import Counter, defaultdict, deque
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Protocol

from msgspec.structs import replace

from headrace.cluster.transport.messages import PageSink, Prefiller
from headrace.cluster.transport.submission import error_deltas
from headrace.contract.checks import check_requests
from headrace.contract.engine import Delta, Engine, Request, Sink
from headrace.engine.exchange import PageExchange, PrefillPlan

logger = logging.getLogger(__name__)

_BATCH_BYTES = 2 << 20  # small enough to stay in the processor's cache while it is copied


class Transport(Protocol):
    """How pages travel. Its callbacks may run on any thread."""

    def fetch(
        self, source: Prefiller, request: Request, keys: list[bytes], pages: PageSink, done: Sink
    ) -> Callable[[], None]:
        """Have `source` run the request and send these pages. Returns a cancel function.

        `done` gets the request's one delta, last.
        """


class Exporter:
    """The prefill worker's side."""

    def __init__(self, engine: Engine, exchange: PageExchange) -> None:
        self._engine, self._exchange = engine, exchange
        self._unsent: dict[str, tuple[deque[bytes], PageSink]] = {}
        exchange.after_step.append(self._send_ready)

    def submit(self, request: Request, keys: list[bytes], pages: PageSink, sink: Sink) -> None:
        keys = [*dict.fromkeys(keys)]
        self._exchange.call_soon(partial(self._register, request.id, keys, pages))
        if request.prompt_logprobs is None and all(map(self._exchange.has, keys)):
            # It need not queue behind other prompts.
            done = Delta(request.id, [], None, "length", cached_tokens=request.length - 1)
            self._exchange.call_soon(partial(self._finish, sink, [done]))
        else:
            self._engine.submit([request], partial(self._finish, sink))

    def abort(self, ids: Iterable[str]) -> None:
        for id in ids:
            self._exchange.call_soon(partial(self._forget, id))

    def _register(self, id: str, keys: list[bytes], pages: PageSink) -> None:
        self._exchange.touch(keys)
        self._unsent[id] = deque(keys), pages

    def _forget(self, id: str) -> None:
        self._unsent.pop(id, None)

    def _send_ready(self) -> None:
        for keys, pages in self._unsent.values():
            ready = []
            while keys and self._exchange.has(keys[0]):
                ready.append(keys.popleft())
            self._send(ready, pages)

    def _finish(self, sink: Sink, deltas: list[Delta]) -> None:
        if (unsent := self._unsent.pop(deltas[0].id, None)) and not deltas[0].error:
            self._send([*filter(self._exchange.has, unsent[0])], unsent[1])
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
    round: int = 0  # each call has one place in a round of its tenant's queue
    plan: PrefillPlan | None = None
    requested: list[bytes] = field(default_factory=list)
    cancel: Callable[[], None] | None = None  # while its fetch is under way
    awaited: int = 0  # fetches, its own among them, that bring pages it lacks
    waiters: list["_Import"] = field(default_factory=list)
    prefilled: Delta | None = None


@dataclass
class _Queue:
    """One tenant's imports that have not begun. They go by priority, and its calls take turns."""

    items: list[_Import] = field(default_factory=list)
    round: int = 0  # of the last to begin
    last: _Import | None = None  # to be added; a call's requests arrive in a row

    def add(self, item: _Import) -> None:
        last, self.last, item.round = self.last, item, self.round
        if last and last.request.call == item.request.call:
            item.round = max(last.round + 1, self.round)
        insort(self.items, item, key=lambda queued: (queued.request.priority, queued.round))


class Importer:
    """The decode side. A fetch waits for free pages, or fetches would evict each other."""

    def __init__(self, engine: Engine, exchange: PageExchange, transport: Transport) -> None:
        self._engine, self._exchange, self._transport = engine, exchange, transport
        self._imports: dict[str, _Import] = {}  # until their first delta
        self._queues: dict[str, _Queue] = {}  # by tenant; none is empty
        self._in_flight: dict[bytes, _Import] = {}
        self._reserved_pages = Counter[str]()  # by tenant
        self._last_error: str | None = None  # the last one logged
        exchange.after_step.append(self._advance)

    def submit(self, requests: Sequence[Request], sink: Sink, source: Prefiller | None) -> None:
        if not source and not self._queues:  # or short prompts could starve the long ones
            self._engine.submit(requests, sink)
            return
        check_requests(requests, self._engine.describe())
        self._exchange.call_soon(partial(self._add, [_Import(r, sink, source) for r in requests]))

    def abort(self, ids: Iterable[str]) -> None:
        self._exchange.call_soon(partial(self._drop, list(ids)))

    def retry_waiting(self) -> None:
        """Retry waiting fetches: an abort can free pages between steps."""
        if self._queues:
            self._exchange.call_soon(self._advance)

    def _add(self, items: list[_Import]) -> None:
        for item in items:
            self._imports[item.request.id] = item
            self._queues.setdefault(item.request.prompt.tenant, _Queue()).add(item)
        self._advance()

    def _drop(self, ids: list[str]) -> None:
        self._engine.abort(ids)
        if not (dropped := [item for id in ids if (item := self._remove(id))]):
            return
        for queue in self._queues.values():
            queue.items = list(filter(self._is_active, queue.items))
        for item in {*dropped, *self._in_flight.values()}:
            if item.cancel and not any(map(self._is_active, item.waiters)):
                item.cancel()
                self._fetched(item, [])
        self._advance()

    def _is_active(self, item: _Import) -> bool:
        return self._imports.get(item.request.id) is item

    def _remove(self, id: str) -> _Import | None:
        if item := self._imports.pop(id, None):
            self._reserved_pages -= Counter({item.request.prompt.tenant: len(item.requested)})
        return item

    def _advance(self) -> None:
        for tenant in sorted(self._queues, key=self._reserved_pages.__getitem__):
            self._advance_queue(self._queues[tenant])
            if not self._queues[tenant].items:
                del self._queues[tenant]

    def _advance_queue(self, queue: _Queue) -> None:
        begun: list[_Import] = []
        for item in queue.items:
            if item.source and not item.plan:
                item.plan = self._plan(item.request, begun[-1] if begun else None)
            if item.source and item.plan and not self._begin(item, item.source, item.plan):
                break
            begun.append(item)
            queue.round = item.round
        del queue.items[: len(begun)]
        self._start([item for item in begun if not item.awaited])

    def _plan(self, request: Request, before: _Import | None) -> PrefillPlan:
        """A prompt's choices arrive in a row, and one cache lookup serves them all."""
        if before and before.plan and _is_sibling(request, before.request):
            return before.plan
        return self._exchange.plan_prefill(request)

    def _begin(self, item: _Import, source: Prefiller, plan: PrefillPlan) -> bool:
        request, exchange = item.request, self._exchange
        absent = [key for key in plan.keys if not exchange.has(key)]
        requested = [key for key in absent if key not in self._in_flight]
        scored = request.prompt_logprobs is not None
        if not scored and request.length - plan.cached_tokens < source.min_tokens:
            absent = requested = []
        if requested and not exchange.has_room(self._reserved_pages.total() + len(requested)):
            if self._reserved_pages[request.prompt.tenant] or exchange.would_wait(request):
                return False
            absent = requested = []  # the scheduler will find it room
        exchange.touch(plan.keys)
        fetches = {self._in_flight[key] for key in absent if key in self._in_flight}
        if requested or scored:
            fetches.add(item)
            item.requested = requested
            self._reserved_pages[request.prompt.tenant] += len(requested)
            self._in_flight.update(dict.fromkeys(requested, item))
            item.cancel = self._transport.fetch(
                source,
                plan.prefill,
                requested,
                lambda keys, content: exchange.call_soon(partial(self._write, item, keys, content)),
                lambda deltas: exchange.call_soon(partial(self._fetched, item, deltas)),
            )
        item.awaited = len(fetches)
        for fetch in fetches:
            fetch.waiters.append(item)
        return True

    def _write(self, item: _Import, keys: list[bytes], content: memoryview) -> None:
        """Ignore pages that were not requested, which could corrupt other prompts' cache hits."""
        if all(self._in_flight.get(key) is item for key in keys):
            self._exchange.write(keys, content)

    def _fetched(self, item: _Import, deltas: list[Delta]) -> None:
        if not item.cancel:
            return
        item.cancel = None
        for key in item.requested:
            del self._in_flight[key]
        if deltas:
            self._record_prefill(item, deltas[0])
        waiters, item.waiters = item.waiters, []
        for waiter in waiters:
            waiter.awaited -= 1
        self._start(
            [waiter for waiter in waiters if not waiter.awaited and self._is_active(waiter)]
        )

    def _record_prefill(self, item: _Import, delta: Delta) -> None:
        request, error = item.request, delta.error
        positions = request.length - request.prompt_logprobs_from
        if request.prompt_logprobs is not None and len(delta.prompt_logprobs or ()) < positions:
            error = error or "The prefill worker left out some logprobs."
        if error is None:
            item.prefilled = delta
        elif error != self._last_error:
            logger.warning("Computing prompts here instead: %s", error)
        self._last_error = error

    def _start(self, items: list[_Import]) -> None:
        """Submit the requests together, so that they share token tables and grammars."""
        by_sink = defaultdict(list)
        for item, before in zip(items, [None, *items], strict=False):
            request = item.request
            by_sink[item.sink].append(
                replace(request, prompt_logprobs=None) if item.prefilled else request
            )
            if item.plan and not (before and before.plan is item.plan):
                self._exchange.touch(item.plan.keys)
        for sink, requests in by_sink.items():
            try:
                self._engine.submit(requests, _AmendingSink(self._merge_prefill, sink))
            except Exception as error:  # raised on this thread, it would end the engine
                for request in requests:
                    self._remove(request.id)
                sink(error_deltas([request.id for request in requests], error))

    def _merge_prefill(self, deltas: list[Delta]) -> None:
        """Add the prefill worker's logprobs, cache hits and queue time to each first delta."""
        for delta in deltas:
            if (item := self._remove(delta.id)) and item.plan and (prefilled := item.prefilled):
                request = item.request
                cached = max(prefilled.cached_tokens, item.plan.cached_tokens)
                delta.cached_tokens = min(cached, request.prompt_length)
                delta.queued_s += prefilled.queued_s
                if request.prompt_logprobs is not None:
                    scored = max(request.prompt_length - request.prompt_logprobs_from, 0)
                    delta.prompt_logprobs = (prefilled.prompt_logprobs or [])[:scored]


def _is_sibling(request: Request, other: Request) -> bool:
    return replace(request, id=other.id, choice=other.choice) == other


@dataclass(frozen=True)
class _AmendingSink:
    """Wraps a sink. Wrappers of one sink are equal, so it is still called once a step."""

    amend: Sink
    sink: Sink

    def __call__(self, deltas: list[Delta]) -> None:
        self.amend(deltas)
        self.sink(deltas)
