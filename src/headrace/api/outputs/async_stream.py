"""Async streams. The engine wakes an event loop once a step, for all of that loop's streams.

Deltas are parsed on the loop, unless their stream has stop patterns or has proved to be slow.
"""

import asyncio
import contextlib
from collections import defaultdict, deque
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from time import perf_counter
from typing import Self

from msgspec.structs import replace

from headrace.api.inputs.prepared import PreparedPrompt
from headrace.api.outputs.batch import Batch, OutputCollector
from headrace.api.outputs.pixel_budget import PixelBudget
from headrace.api.outputs.pooling import PoolingRun
from headrace.api.outputs.results import Chunk, RequestOutput
from headrace.api.outputs.stream import BaseStream
from headrace.contract.engine import Delta, Engine
from headrace.contract.errors import EngineError, InvalidRequestError
from headrace.system.fair_workers import FairWorkers

_ORDINARY_DELTA_S = 1e-4  # several times what parsing one takes
_MAX_OVERTIME_S = 0.02  # that a stream may take from the loop, beyond ordinary deltas

_Parsed = list[tuple[Delta, Chunk]]


class _Inbox:
    """A stream's queue. The dispatcher holds only this, so an unused stream can be freed."""

    __slots__ = (
        "batch",
        "by_token",
        "consumer",
        "failed",
        "observer",
        "off_loop",
        "on_generated",
        "overtime_s",
        "ready",
        "waiter",
    )

    def __init__(self, batch: Batch, ready: deque[Chunk], by_token: bool) -> None:
        self.batch, self.ready, self.by_token = batch, ready, by_token
        self.consumer: Callable[[Chunk], None] | None = None  # saves waking a task for each chunk
        self.observer: Callable[[Chunk], None] | None = None
        self.on_generated: Callable[[], None] | None = None
        self.waiter: asyncio.Future[None] | None = None
        self.off_loop = any(prepared.params.stop_regex for prepared in batch.prompts)
        self.overtime_s = 0.0
        self.failed = False  # as a whole: its other choices could each take long, and then fail

    def parse(self, delta: Delta) -> _Parsed:
        """On any one thread. An error fails this stream, and no other."""
        parsed: _Parsed = []
        try:
            for piece in _by_token(delta) if self.by_token else (delta,):
                if self.failed or (chunk := self.batch.parse(piece)) is None:
                    break
                parsed.append((piece, chunk))
                self.failed = self.is_fatal(chunk)
        except Exception as error:
            parsed.append((delta, _failure(error)))
        return parsed

    def is_fatal(self, chunk: Chunk) -> bool:
        return isinstance(chunk.error, InvalidRequestError) and self.batch.fail_together

    def deliver(self, chunk: Chunk) -> None:
        if self.consumer is None or self.ready or chunk.finish_reason:
            self.ready.append(chunk)
            self.wake()
        else:
            self.consumer(chunk)

    def wake(self) -> None:
        waiter, self.waiter = self.waiter, None
        if waiter is not None and not waiter.done():
            waiter.set_result(None)


class Dispatcher:
    """Receives the engine's deltas for one event loop, and routes them to its streams."""

    def __init__(self, engine: Engine, loop: asyncio.AbstractEventLoop) -> None:
        self.engine, self.loop = engine, loop
        self.inboxes: dict[str, _Inbox] = {}
        self.sink = self._from_engine_thread  # one object, as engines group deltas by their sink
        self.pixels = PixelBudget()
        self._pooling: dict[PoolingRun, asyncio.Queue[list[Delta]]] = {}
        self._workers = FairWorkers("headrace-parser")

    async def pool(self, run: PoolingRun) -> None:
        """Wait for all its vectors."""
        steps = self._pooling[run] = asyncio.Queue()

        def sink(deltas: list[Delta]) -> None:
            with contextlib.suppress(RuntimeError):  # the loop has closed
                self.loop.call_soon_threadsafe(steps.put_nowait, deltas)

        try:
            while run.left:
                run.submit_more(sink)
                run.receive(await steps.get())
        finally:
            del self._pooling[run]
            run.abort()

    def unfinished(self) -> int:
        vectors = sum(run.left for run in self._pooling)
        return len(self.inboxes) + vectors + self.pixels.waiting.total()

    def unfinished_by_tenant(self) -> dict[str, list[int]]:
        sizes = defaultdict(list)
        for inbox in set(self.inboxes.values()):
            sizes[inbox.batch.tenant].append(len(inbox.batch.unfinished))
        for run in self._pooling:
            sizes[run.inputs.tenant].append(run.left)
        for tenant, calls in self.pixels.waiting.items():
            sizes[tenant] += [1] * calls
        return sizes

    def drop(self, batch: Batch) -> None:
        for request_id in batch.unfinished:
            self.inboxes.pop(request_id, None)
        self.pixels.release(batch)
        batch.abort()

    def fail(self, reason: str) -> None:
        """End every unfinished choice with an `EngineError`, and leave the engine running."""
        ids = list(self.inboxes)
        self.engine.abort(ids)
        self._dispatch([Delta(id, [], finish_reason="error", error=reason) for id in ids])
        for steps in self._pooling.values():
            steps.put_nowait([Delta("", [], finish_reason="error", error=reason)])

    def _from_engine_thread(self, deltas: list[Delta]) -> None:
        try:
            self.loop.call_soon_threadsafe(self._dispatch, deltas)
        except RuntimeError:  # the loop has closed, so nobody is reading
            self.engine.abort(list(self.inboxes))

    def _dispatch(self, deltas: list[Delta]) -> None:
        deferred = defaultdict[_Inbox, list[Delta]](list)
        for delta in deltas:
            if (inbox := self.inboxes.get(delta.id)) is None:
                continue
            if inbox.batch.abandoned:
                self.drop(inbox.batch)
            elif inbox.off_loop:
                deferred[inbox].append(delta)
            else:
                started = perf_counter()
                parsed = inbox.parse(delta)
                overtime_s = inbox.overtime_s + perf_counter() - started - _ORDINARY_DELTA_S
                inbox.overtime_s, inbox.off_loop = max(overtime_s, 0), overtime_s > _MAX_OVERTIME_S
                self._deliver(inbox, parsed)
        for inbox, own in deferred.items():
            job = partial(self._parse_off_loop, inbox, own)
            self._workers.submit(inbox.batch.tenant, inbox.batch.prompts[0].id, job)
        self._workers.start()

    def _parse_off_loop(self, inbox: _Inbox, deltas: list[Delta]) -> None:
        parsed = [pair for delta in deltas for pair in inbox.parse(delta)]
        with contextlib.suppress(RuntimeError):  # the loop has closed
            self.loop.call_soon_threadsafe(self._deliver, inbox, parsed)

    def _deliver(self, inbox: _Inbox, parsed: _Parsed) -> None:
        try:
            for delta, chunk in parsed:
                if self.inboxes.get(delta.id) is not inbox:  # it was dropped meanwhile
                    continue
                inbox.batch.record(delta, chunk)
                if chunk.finish_reason:
                    del self.inboxes[delta.id]
                    if not inbox.batch.unfinished:
                        self.pixels.release(inbox.batch)
                if inbox.observer is not None:
                    inbox.observer(chunk)
                inbox.deliver(chunk)
                if inbox.is_fatal(chunk):
                    self.drop(inbox.batch)
        except Exception as error:
            inbox.deliver(_failure(error))
        if inbox.on_generated is not None and not inbox.batch.unfinished:
            callback, inbox.on_generated = inbox.on_generated, None
            callback()


def _failure(error: Exception) -> Chunk:
    return Chunk(0, 0, "", [], 0, 0, finish_reason="error", error=error)


def _by_token(delta: Delta) -> Iterator[Delta]:
    if len(delta.token_ids) <= 1:
        yield delta
        return
    for count, token in enumerate(delta.token_ids, 1):
        yield replace(
            delta,
            token_ids=[token],
            logprobs=delta.logprobs and [delta.logprobs[count - 1]],
            finish_reason=delta.finish_reason if count == len(delta.token_ids) else None,
        )


class AsyncStream(BaseStream):
    """An async iterator of chunks. Stop strings take effect even while nobody reads."""

    def __init__(
        self,
        dispatcher: Dispatcher,
        prompts: Sequence[PreparedPrompt],
        owner: object,
        by_token: bool,
    ) -> None:
        super().__init__(dispatcher.engine, prompts, owner)
        self._dispatcher = dispatcher
        self._inbox = _Inbox(self.batch, self._ready, by_token)
        self.batch.submit(dispatcher.sink)
        dispatcher.inboxes.update(dict.fromkeys(self.batch.unfinished, self._inbox))
        dispatcher.pixels.hold(self.batch)

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Chunk:
        while not self._ready:
            if not self.batch.unfinished:
                raise StopAsyncIteration
            await self._next_delivery()
        return self._pop()

    async def read_ready(self) -> list[Chunk]:
        """Every chunk that is ready, waiting for one if need be. Empty at the end."""
        while not self._ready and self.batch.unfinished:
            await self._next_delivery()
        chunks = [self._pop()] if self._ready else []
        while self._ready and self._ready[0].error is None:
            chunks.append(self._ready.popleft())
        return chunks

    def observe(self, observer: Callable[[Chunk], None]) -> None:
        """Call `observer` with each chunk, errors too, when it arrives and before it is read."""
        self._inbox.observer = observer

    def when_generated(self, callback: Callable[[], None]) -> None:
        """Call it once the last unfinished choice has ended, however much is still unread."""
        self._inbox.on_generated = callback

    async def results(self) -> list[RequestOutput]:
        """Wait for complete results, instead of iterating."""
        return (await self._collect()).results()

    async def merged_chunks(self) -> list[Chunk]:
        """Wait for the end, and return one chunk for each choice. Any failure is raised."""
        self.batch.fail_together = True
        return (await self._collect()).merged_chunks()

    async def _collect(self) -> OutputCollector:
        self._check_unconsumed()
        collector = OutputCollector(self.batch)
        with self:
            self._inbox.consumer = lambda chunk: collector.add((chunk,))
            while self._ready or self.batch.unfinished:
                if not self._ready:
                    await self._next_delivery()
                collector.add(self._pop_all())
            self._check_unconsumed()
        return collector

    def close(self) -> None:
        self._dispatcher.drop(self.batch)
        super().close()
        if not self._dispatcher.loop.is_closed():
            self._inbox.wake()

    def _next_delivery(self) -> asyncio.Future[None]:
        if self._inbox.waiter is not None and not self._inbox.waiter.done():
            raise EngineError("Another task is waiting on this stream. Read it from one task.")
        self._inbox.waiter = self._dispatcher.loop.create_future()
        return self._inbox.waiter
