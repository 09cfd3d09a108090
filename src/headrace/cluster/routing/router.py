"""`Engine` over many workers: picks one to decode and one to prefill, and survives their loss.

The router remembers each request's tokens. When a worker is lost, its requests go to another
with those tokens, and continue exactly as they would have.
"""

import itertools
import threading
import time
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from msgspec.structs import replace

from headrace.cluster.routing.resumable import Resumable
from headrace.cluster.routing.worker_pool import WorkerHandle, WorkerPool
from headrace.cluster.transport.link import Link
from headrace.cluster.transport.messages import Prefiller
from headrace.contract.admission import CLOSED, check_admissible
from headrace.contract.checks import check_requests
from headrace.contract.delivery import deliver
from headrace.contract.engine import Delta, EngineInfo, EngineStats, Request, Sink
from headrace.contract.errors import EngineError, InvalidRequestError
from headrace.system.threads import SharedLock

MIN_SPLIT_TOKENS = 48
_MISS_COST = 2  # of an uncached token, relative to a token of a running request
_EXPECTED_OUTPUT_TOKENS = 256
_RETRY_S = 0.1
_MAX_FAILOVERS = 5  # in a row with no output: the request itself may be what kills workers
# Requests that are routed between two sends. A worker drops a link that is silent for too long.
_DISPATCH_BATCH = 256


@dataclass(eq=False)
class _Routed(Resumable):
    """An unfinished request, and the workers that it is assigned to."""

    alias: str
    ping: int = 0  # sent before a failover; if unanswered, the new worker was already dead
    decode_worker: WorkerHandle | None = None
    decode_load: int = 0
    prefill_worker: WorkerHandle | None = None  # until the decode worker's first delta
    prefill_load: int = 0

    def arrived(self) -> bool:
        """Whether it may have reached its worker, and so be what made that fail."""
        return self.decode_worker is not None and self.decode_worker.link.last_answered >= self.ping

    def end_prefill(self) -> None:
        if self.prefill_worker:
            self.prefill_worker.load -= self.prefill_load
            self.prefill_worker = None

    def unassign(self) -> None:
        self.end_prefill()
        if self.decode_worker:
            self.decode_worker.load -= self.decode_load
            self.decode_worker = None


class Router:
    def __init__(
        self, pool: WorkerPool, min_split_tokens: int = MIN_SPLIT_TOKENS, patience_s: float = 0
    ) -> None:
        """It can be described, and take requests, once `pool.ready` is set.

        When the last worker is lost, its requests wait `patience_s` for one to return.
        """
        self.pool, self._min_split_tokens, self._patience_s = pool, min_split_tokens, patience_s
        self._lock = SharedLock()
        self._aliases = map(str, itertools.count())
        self._by_id: dict[str, _Routed] = {}
        self._by_alias: dict[str, _Routed] = {}
        self._closed = False
        self._prompt_tokens = self._cached_tokens = self._generated_tokens = 0

    def describe(self) -> EngineInfo:
        if self.pool.model is None:
            raise EngineError(self._no_worker())
        slots = sum(m.link.describe().max_num_seqs for m in self.pool.live if "decode" in m.roles)
        return replace(self.pool.model, max_num_seqs=slots or self.pool.model.max_num_seqs)

    def submit(self, requests: Sequence[Request], sink: Sink) -> None:
        info = self.describe()
        check_requests(requests, info)
        with self._lock:
            check_admissible(requests, self._by_id)
            batch = [_Routed(request, sink, next(self._aliases)) for request in requests]
            for routed in batch:
                self._by_id[routed.request.id] = self._by_alias[routed.alias] = routed
            try:
                self._dispatch(batch)
            except BaseException:
                self.abort(request.id for request in requests)
                raise

    def abort(self, request_ids: Iterable[str]) -> None:
        ids, by_link = list(request_ids), defaultdict[Link, list[str]](list)
        with self._lock:
            for routed in filter(None, map(self._by_id.get, ids)):
                if routed.decode_worker:
                    by_link[routed.decode_worker.link].append(routed.alias)
                self._forget(routed)
            for link, aliases in by_link.items():
                link.abort(aliases)

    def stats(self) -> EngineStats:
        reports = [worker.link.stats() for worker in self._working()]
        running = min(sum(stats.running for stats in reports), len(self._by_id))
        return EngineStats(
            running=running,
            waiting=max(len(self._by_id) - running, 0),
            pages_used=sum(stats.pages_used for stats in reports),
            pages_cached=sum(stats.pages_cached for stats in reports),
            pages_total=sum(stats.pages_total for stats in reports),
            prompt_tokens=self._prompt_tokens,
            cached_tokens=self._cached_tokens,
            generated_tokens=self._generated_tokens,
            failure=None if reports else self._no_worker(),  # it clears when one returns
            workers=self.pool.census(),
            **self.pool.totals(),
        )

    def reset_cache(self, tenant: str | None = None) -> None:
        with self._lock:
            for worker in self.pool.live:
                worker.prefixes.clear(tenant)
                worker.link.reset_cache(tenant)

    def close(self) -> None:
        self._closed = True
        self.pool.close()

    def _working(self) -> list[WorkerHandle]:
        """A link fails a moment before its worker leaves the pool."""
        return [worker for worker in self.pool.live if not worker.link.failure]

    def _no_worker(self) -> str:
        if self._closed:
            return CLOSED
        return " ".join(["No worker is available. Start one.", *self.pool.errors()])

    def _dispatch(self, batch: list[_Routed]) -> None:
        """Raises EngineError when no worker is left for some of them."""
        for start in range(0, len(batch), _DISPATCH_BATCH):
            left = batch[start : start + _DISPATCH_BATCH]
            while left:
                left = self._send(left)

    def _send(self, batch: list[_Routed]) -> list[_Routed]:
        """Returns the requests whose worker turned out to be dead."""
        live = self._working()
        if self._closed or not live:
            raise EngineError(self._no_worker())
        groups = defaultdict[tuple[WorkerHandle, WorkerHandle | None], list[Request]](list)
        for routed in batch:
            request = replace(routed.remainder(), id=routed.alias)
            groups[self._assign(routed, request, live), routed.prefill_worker].append(request)
        left = []
        for (decode_worker, prefill_worker), group in groups.items():
            placed = [self._by_alias[request.id] for request in group]
            ping = decode_worker.link.ping() if any(routed.failovers for routed in placed) else 0
            for routed in placed:
                routed.ping = ping
            limits = (self.pool.timeout_s, self._min_split_tokens)
            source = Prefiller(prefill_worker.address, *limits) if prefill_worker else None
            try:
                decode_worker.link.submit(group, self._on_deltas, source)
            except EngineError:
                if not decode_worker.link.failure:
                    raise  # retrying would pick the same worker for ever
                left += placed
        for routed in left:
            routed.unassign()
        return left

    def _assign(self, routed: _Routed, request: Request, live: list[WorkerHandle]) -> WorkerHandle:
        prompt, length = request.prompt, request.length

        def missing(worker: WorkerHandle) -> int:
            return length - worker.prefixes.known_tokens(prompt)

        def cost(worker: WorkerHandle) -> int:
            return _MISS_COST * missing(worker) + worker.load

        prefill_workers = [worker for worker in live if "prefill" in worker.roles]
        decode_workers = [worker for worker in live if "decode" in worker.roles]
        decode_worker = min(
            (decode_workers if request.max_tokens else prefill_workers) or live, key=cost
        )
        output = min(request.max_tokens - len(request.output_ids), _EXPECTED_OUTPUT_TOKENS)
        routed.decode_worker, routed.decode_load = decode_worker, length + output
        decode_worker.load += routed.decode_load
        # The decode worker knows its cache best, and skips a fetch that gains too little.
        if (
            prefill_workers
            and "prefill" not in decode_worker.roles
            and length >= self._min_split_tokens
        ):
            prefill_worker = routed.prefill_worker = min(prefill_workers, key=cost)
            routed.prefill_load = _MISS_COST * min(missing(prefill_worker), missing(decode_worker))
            prefill_worker.load += routed.prefill_load
            prefill_worker.prefixes.add(prompt)
        decode_worker.prefixes.add(prompt)
        return decode_worker

    def _forget(self, routed: _Routed) -> None:
        routed.unassign()
        del self._by_id[routed.request.id], self._by_alias[routed.alias]

    def _on_deltas(self, deltas: list[Delta]) -> None:
        """On a link's thread."""
        by_sink, stranded = defaultdict[Sink, list[Delta]](list), []
        with self._lock:
            for delta in deltas:
                if not (routed := self._by_alias.get(delta.id)):
                    continue
                failovers = routed.failovers + routed.arrived()
                if (
                    delta.finish_reason == "error"
                    and not delta.invalid
                    and failovers <= _MAX_FAILOVERS
                ):
                    routed.failovers = failovers
                    routed.unassign()
                    stranded.append(routed)
                else:
                    by_sink[routed.sink].append(self._record(routed, delta))
        deliver(self, by_sink)
        if stranded:
            self._resume(stranded, time.monotonic() + self._patience_s)

    def _resume(self, stranded: list[_Routed], deadline: float) -> None:
        """Give requests that have lost their worker to another, or fail them at the deadline."""
        by_sink = defaultdict[Sink, list[Delta]](list)
        with self._lock:
            stranded = [r for r in stranded if r.alias in self._by_alias and not r.decode_worker]
            try:
                self._dispatch(stranded)
            except (EngineError, InvalidRequestError) as error:
                if not self._closed and time.monotonic() < deadline:
                    retry = threading.Timer(_RETRY_S, self._resume, [stranded, deadline])
                    retry.daemon = True
                    retry.start()
                    return
                self.abort(routed.request.id for routed in stranded)
                for routed in stranded:
                    delta = Delta(routed.request.id, [], finish_reason="error", error=str(error))
                    by_sink[routed.sink].append(delta)
        deliver(self, by_sink)

    def _record(self, routed: _Routed, delta: Delta) -> Delta:
        routed.end_prefill()
        if not routed.reported:
            self._prompt_tokens += routed.request.prompt_length
            self._cached_tokens += delta.cached_tokens
        routed.record(delta)
        self._generated_tokens += len(delta.token_ids)
        if delta.finish_reason:
            self._forget(routed)
        delta.id = routed.request.id
        return delta
