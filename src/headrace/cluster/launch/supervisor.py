"""An `Engine` that replaces the one it wraps when that fails, and resumes its requests."""

import contextlib
import logging
import threading
import time
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import Future
from functools import partial
from operator import attrgetter

from msgspec.structs import replace

from headrace.cluster.routing.resumable import Resumable
from headrace.cluster.routing.worker_pool import TOTALS
from headrace.contract.admission import CLOSED, check_admissible
from headrace.contract.checks import check_requests
from headrace.contract.delivery import deliver
from headrace.contract.engine import (
    Delta,
    Engine,
    EngineInfo,
    EngineStats,
    Request,
    Sink,
    probe_request,
)
from headrace.contract.errors import EngineError
from headrace.system.heap import shrink_heap

logger = logging.getLogger(__name__)

MAX_FAILURES = 5  # engines in a row that did not start, or died soon after with no work done
_STABLE_S = 60.0  # an idle engine that lives this long has not died "soon after"
_WATCH_S = 0.05
_BACKOFF_S = 0.25  # for each failure in a row after the first
_START_ALLOWANCE = 10  # a replacement may take this many times as long to start as the first
# A request that has lost this many engines with no output between may be what kills them. Such
# suspects are resumed one at a time, and one that loses another engine fails.
_SUSPECT_FAILOVERS = 2
_COUNTERS = (*TOTALS, "prompt_tokens", "cached_tokens", "generated_tokens")
_identity = attrgetter("fingerprint", "max_model_len", "eos_token_ids", "tokenizer")
_BLAMED = "The engine died each time it ran this request. Change it, and please report it."


class Supervisor:
    def __init__(
        self,
        start: Callable[[], Engine],
        timeout_s: float,
        gave_up: Future[str],
        is_worker: bool = False,
    ) -> None:
        """Start the first engine, or raise its error. `gave_up` is told why, if it comes to that.

        A replacement has at least `timeout_s` to start. Meanwhile, requests wait for it. A worker
        cannot see which of a router's requests kills it, so only its failed starts are counted.
        """
        began = time.monotonic()
        first = start()
        self._start, self._gave_up, self._info = start, gave_up, first.describe()
        self._start_timeout_s = max(timeout_s, _START_ALLOWANCE * (time.monotonic() - began))
        self._is_worker = is_worker
        self._lock = threading.RLock()
        self._unfinished: dict[str, Resumable] = {}
        self._held: dict[str, Resumable] = {}  # those of them that no engine has
        self._suspect: str | None = None  # the id of the one that is being tried
        self._past = Counter[str]()  # the counters of earlier engines
        self._outage = ""  # why there is no working engine
        self._failure: str | None = None  # why there will be no other
        self._ended = threading.Event()
        self._engine: Engine | None = first
        self._sink = partial(self._on_deltas, first)
        threading.Thread(
            target=self._supervise, args=[first], name="supervisor", daemon=True
        ).start()

    def describe(self) -> EngineInfo:
        engine = self._engine
        return engine.describe() if engine else self._info

    def submit(self, requests: Sequence[Request], sink: Sink) -> None:
        with self._lock:
            check_admissible(requests, self._unfinished, self._failure)
            entries = {request.id: Resumable(request, sink) for request in requests}
            if not self._try_submit(requests):
                check_requests(requests, self._info)
                self._held |= entries
            self._unfinished |= entries

    def abort(self, request_ids: Iterable[str]) -> None:
        ids = list(request_ids)
        with self._lock:
            for id in ids:
                self._unfinished.pop(id, None)
                self._held.pop(id, None)
            if self._engine:
                self._engine.abort(ids)
            if self._suspect in ids:
                self._try_next_suspect()

    def stats(self) -> EngineStats:
        with self._lock:
            down = EngineStats(failure=self._failure or self._outage)
            stats = self._engine.stats() if self._engine else down
            totals = {name: getattr(stats, name) + self._past[name] for name in _COUNTERS}
            waiting, restarts = stats.waiting + len(self._held), self._past["restarts"]
        return replace(stats, waiting=waiting, restarts=restarts, **totals)

    def reset_cache(self, tenant: str | None = None) -> None:
        if engine := self._engine:
            engine.reset_cache(tenant)

    def close(self) -> None:
        self._end(CLOSED)

    def _has_failed(self, engine: Engine) -> bool:
        """Once True, it stays so: a fleet recovers when a worker returns, but not its requests."""
        with self._lock:
            self._outage = self._outage or engine.stats().failure or ""
            return bool(self._outage)

    def _try_submit(self, requests: Sequence[Request]) -> bool:
        """False if there is no working engine."""
        if self._engine is None:
            return False
        try:
            self._engine.submit(requests, self._sink)
        except EngineError:
            if not self._has_failed(self._engine):
                raise
            return False
        return True

    def _resume(self, entries: list[Resumable]) -> None:
        if entries and self._try_submit([entry.remainder() for entry in entries]):
            for entry in entries:
                del self._held[entry.request.id]

    def _try_next_suspect(self) -> None:
        self._suspect = next(iter(self._held), None)
        if self._suspect is not None:
            self._resume([self._held[self._suspect]])

    def _on_deltas(self, engine: Engine, deltas: list[Delta]) -> None:
        by_sink = defaultdict[Sink, list[Delta]](list)
        with self._lock:
            if engine is not self._engine:
                return
            for delta in deltas:
                entry = self._unfinished.get(delta.id)
                if entry is None or (
                    delta.error and not delta.invalid and self._has_failed(engine)
                ):
                    continue  # aborted, or to be resumed
                entry.record(delta)
                by_sink[entry.sink].append(delta)
                if delta.finish_reason:
                    del self._unfinished[delta.id]
                if delta.id == self._suspect:
                    self._try_next_suspect()
        deliver(self, by_sink)

    def _fail(self, entries: Iterable[Resumable], reason: str, invalid: bool = False) -> None:
        by_sink = defaultdict[Sink, list[Delta]](list)
        with self._lock:
            for entry in list(entries):
                if self._unfinished.pop(id := entry.request.id, None):
                    self._held.pop(id, None)
                    delta = Delta(id, [], finish_reason="error", error=reason, invalid=invalid)
                    by_sink[entry.sink].append(delta)
        deliver(self, by_sink)

    def _end(self, reason: str) -> None:
        with self._lock:
            self._failure = self._failure or reason
            engine, self._engine = self._engine, None
        self._ended.set()
        if engine:
            engine.close()
        self._fail(self._unfinished.values(), reason)

    def _give_up(self, reason: str) -> None:
        with self._lock:
            if self._failure:
                return
            self._failure = reason
        self._end(reason)
        self._gave_up.set_result(reason)

    # The rest runs on the supervisor's thread.

    def _supervise(self, engine: Engine | None) -> None:
        failures = 0
        while not self._ended.is_set():
            failures = 1 if engine and self._watch(engine) else failures + 1
            if failures >= MAX_FAILURES:
                self._give_up(f"The engine failed {failures} times in a row. {self._outage}")
            if not self._ended.wait((failures - 1) * _BACKOFF_S):
                engine = self._replace()
                shrink_heap()  # each engine sent its whole tokenizer

    def _watch(self, engine: Engine) -> bool:
        """Wait for the engine to fail, and take its requests back. True if it had worked."""
        began = time.monotonic()
        while not self._has_failed(engine):
            if self._ended.wait(_WATCH_S):
                return True
        with self._lock:
            self._engine, self._suspect, stats = None, None, engine.stats()
            self._past.update({name: getattr(stats, name) for name in _COUNTERS})
            lost = [entry for id, entry in self._unfinished.items() if id not in self._held]
            for entry in lost:
                entry.failovers += 1
            self._held = dict(self._unfinished)
        engine.close()
        blamed = [entry for entry in lost if entry.failovers > _SUSPECT_FAILOVERS]
        self._fail(blamed, _BLAMED, invalid=True)
        # The first step, or token, is a probe's.
        served = (stats.steps if self._info.pooler else stats.generated_tokens) > 1
        stable = time.monotonic() - began > _STABLE_S
        return served or stable or bool(blamed) or self._is_worker

    def _replace(self) -> Engine | None:
        logger.warning("Replacing the engine, with %d requests waiting.", len(self._held))
        late = f"A new engine has not started in {self._start_timeout_s:.0f} s. {self._outage}"
        deadline = threading.Timer(self._start_timeout_s, self._give_up, [late])
        deadline.daemon = True
        deadline.start()
        with contextlib.ExitStack() as undo:
            try:
                undo.callback((engine := self._start()).close)
                self._check(engine)
                with self._lock:
                    if self._failure:
                        return None
                    self._adopt(engine)
            except Exception as error:
                logger.error("%s", error)
                self._engine, self._outage = None, str(error)
                return None
            finally:
                deadline.cancel()
            undo.pop_all()
        return engine

    def _check(self, engine: Engine) -> None:
        """It must be the same model, and run a request: only then can another be blamed."""
        if _identity(engine.describe()) != _identity(self._info):
            raise EngineError(
                "The model's files, or the room for its context, have changed. Restart the server."
            )
        reply = Future[list[Delta]]()
        engine.submit([probe_request("probe", self._info)], reply.set_result)
        if error := reply.result()[0].error:
            raise EngineError(error)

    def _adopt(self, engine: Engine) -> None:
        self._engine, self._sink, self._outage = engine, partial(self._on_deltas, engine), ""
        self._past["restarts"] += 1
        self._resume([e for e in self._held.values() if e.failovers < _SUSPECT_FAILOVERS])
        self._try_next_suspect()
