"""Loads models when they are wanted, and unloads the least recently used to make room.

Models get memory in the order in which they were asked for. One that is to give way first
finishes its running requests, and its new ones wait, so that steady traffic starves no model.
"""

import asyncio
import contextlib
import logging
import time
from collections.abc import Callable, Iterable
from concurrent.futures import Future
from functools import partial
from typing import TypeVar

from headrace.api.async_llm import AsyncLLM
from headrace.contract.errors import EngineError
from headrace.server.hosting import STOPPED, OnDemandEngine, queue_is_full
from headrace.system.heap import shrink_heap
from headrace.system.threads import start_unwaited

logger = logging.getLogger(__name__)

T = TypeVar("T")


class EngineLoader:
    """Used from the server's event loop only."""

    def __init__(self, hosts: Iterable[OnDemandEngine], memory_bytes: int, max_queued: int) -> None:
        self._hosts, self._memory_bytes, self._max_queued = list(hosts), memory_bytes, max_queued
        assert all(host.memory_bytes <= memory_bytes for host in self._hosts)
        # Each model's waiting requests. The model that has waited longest comes first.
        self._waiting: dict[OnDemandEngine, list[asyncio.Future[None]]] = {}
        self._giving_way: set[OnDemandEngine] = set()
        self._stopped = False

    def waiting(self, host: OnDemandEngine) -> int:
        return len(self._waiting.get(host, ()))

    def must_wait(self, host: OnDemandEngine) -> bool:
        return host.state != "loaded" or host in self._giving_way

    async def acquire(self, host: OnDemandEngine) -> None:
        """Wait until the model is loaded. It stays so until `release`."""
        if self._stopped:
            raise EngineError(STOPPED)
        if not self.must_wait(host):
            host.active_requests += 1
            return
        if self.waiting(host) >= host.info.max_num_seqs + self._max_queued:
            raise queue_is_full(self.waiting(host))
        turn: asyncio.Future[None] = asyncio.get_running_loop().create_future()
        self._waiting.setdefault(host, []).append(turn)
        self._advance()
        try:
            await turn
        except asyncio.CancelledError:
            if turn in (turns := self._waiting.get(host, [])):
                turns.remove(turn)
                if not turns:
                    del self._waiting[host]
                self._advance()
            elif not turn.cancelled() and not turn.exception():  # its turn had just come
                self.release(host)
            raise

    def release(self, host: OnDemandEngine) -> None:
        host.active_requests -= 1
        host.last_used = time.monotonic()
        if not host.active_requests:
            self._advance()

    def stop(self) -> None:
        self._stopped = True
        for host in list(self._waiting):
            self._answer(host, STOPPED)

    def _advance(self) -> None:
        """Take every step that is possible now. Called whenever anything changes."""
        free = self._memory_bytes - _bytes(h for h in self._hosts if h.state != "unloaded")
        coming = _bytes(host for host in self._hosts if host.state == "unloading")
        earlier, self._giving_way = self._giving_way, set()
        for host in list(self._waiting):
            if not self.must_wait(host):
                self._answer(host)
            elif host.state == "unloaded" and host.memory_bytes <= free:
                free -= host.memory_bytes
                self._load(host)
            elif host.state in ("unloaded", "unloading"):
                victims = self._choose_victims(host.memory_bytes - free - coming)
                left = max(free + coming + _bytes(victims) - host.memory_bytes, 0)
                free, coming = min(free, left), max(left - free, 0)  # for those that came later
                self._evict(victims, host, earlier)

    def _choose_victims(self, shortfall: int) -> list[OnDemandEngine]:
        """Idle models before busy ones, the least recently used first, and none needlessly.

        There are none if it takes the memory of a model that is still loading, or promised.
        """
        victims = [h for h in self._hosts if h.state == "loaded" and h not in self._giving_way]
        if _bytes(victims) < shortfall:
            return []
        for host in sorted(victims, key=lambda h: (h.active_requests > 0, h.last_used))[::-1]:
            if _bytes(victims) - host.memory_bytes >= shortfall:
                victims.remove(host)
        return victims

    def _evict(
        self, victims: list[OnDemandEngine], wanted: OnDemandEngine, told: set[OnDemandEngine]
    ) -> None:
        """None is unloaded until all are idle, since `wanted` may give up meanwhile."""
        if any(host.active_requests for host in victims):
            self._giving_way.update(victims)
            for host in victims:
                if host.active_requests and host not in told:
                    logger.info("%s waits for the requests of %s to end.", wanted.name, host.name)
            return
        for host in victims:
            logger.info("Unloading %s, to make room for %s.", host.name, wanted.name)
            self._unload(host)

    def _answer(self, host: OnDemandEngine, failure: str | None = None) -> None:
        """Each request holds the model from this moment, before its task has even woken."""
        for turn in self._waiting.pop(host, ()):
            if turn.cancelled():
                continue
            if failure:
                turn.set_exception(EngineError(failure))
            else:
                host.active_requests += 1
                turn.set_result(None)

    def _load(self, host: OnDemandEngine) -> None:
        logger.info("Loading %s.", host.name)
        host.state, gave_up, began = "loading", Future[str](), time.monotonic()

        def start() -> AsyncLLM:
            llm = host.start(gave_up)
            shrink_heap()  # of what loading used, and what the models that gave way had
            return llm

        def on_started(started: Future[AsyncLLM]) -> None:
            if error := started.exception():
                host.state = "unloaded"
                host.load_failure = f"{host.name} could not be loaded. {error}"
                logger.error("%s", host.load_failure)
            else:
                host.attach(started.result())
                logger.info("Loaded %s in %.2f s.", host.name, time.monotonic() - began)
                gave_up.add_done_callback(_on_loop(partial(self._discard, host)))
            self._answer(host, host.load_failure)
            self._advance()

        _in_thread(start, on_started)

    def _discard(self, host: OnDemandEngine, gave_up: Future[str]) -> None:
        """The engine has failed its requests, and the next one will start another."""
        if host.state == "loaded" and host.stats().failure:  # it may have been replaced already
            logger.error("Unloading %s. %s", host.name, gave_up.result())
            host.load_failure = gave_up.result()
            self._unload(host)
            self._advance()

    def _unload(self, host: OnDemandEngine) -> None:
        def on_closed(_: Future[None]) -> None:
            host.state = "unloaded"  # only now is its memory free
            self._advance()

        _in_thread(host.detach().close, on_closed)


def _bytes(hosts: Iterable[OnDemandEngine]) -> int:
    return sum(host.memory_bytes for host in hosts)


def _on_loop(callback: Callable[[Future[T]], None]) -> Callable[[Future[T]], None]:
    """Makes another thread's call happen on the running event loop."""
    loop = asyncio.get_running_loop()

    def forward(future: Future[T]) -> None:
        with contextlib.suppress(RuntimeError):  # the loop has closed
            loop.call_soon_threadsafe(callback, future)

    return forward


def _in_thread(work: Callable[[], T], on_done: Callable[[Future[T]], None]) -> None:
    start_unwaited("headrace-loader", work).add_done_callback(_on_loop(on_done))
