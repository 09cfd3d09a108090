"""Keeps a link open to each of a router's workers, as they start, die and return."""

import logging
import threading
from collections import Counter
from collections.abc import Collection, Iterable
from dataclasses import dataclass, field
from operator import attrgetter
from typing import Literal

from headrace.cluster.routing.affinity import RecentPrefixes
from headrace.cluster.transport.address import Address
from headrace.cluster.transport.link import Link
from headrace.contract.engine import EngineInfo
from headrace.contract.errors import EngineError
from headrace.system.threads import SharedLock

logger = logging.getLogger(__name__)

Role = Literal["prefill", "decode"]
TOTALS = (
    "steps",
    "computed_tokens",
    "preemptions",
    "drafted_tokens",
    "accepted_tokens",
    "encoded_tiles",
    "pages_sent",
    "pages_received",
)

_RETRY_S, _RETRY_REFUSED_S = 0.1, 2.0
_MUST_MATCH = {
    "fingerprint": "weights, precision, backend or number of ranks",
    "max_model_len": "max_model_len",
    "eos_token_ids": "end-of-sequence tokens",
    "generation_defaults": "sampling defaults",
    "tokenizer": "tokenizer or chat template",
    "settings.served_model_name": "served_model_name",
    "settings.reasoning_parser": "reasoning_parser",
    "settings.tool_call_parser": "tool_call_parser",
}


@dataclass(eq=False)
class WorkerHandle:
    """The router's view of a worker. A reconnection makes a new handle."""

    address: Address
    roles: frozenset[Role]
    link: Link
    prefixes: RecentPrefixes = field(default_factory=lambda: RecentPrefixes(0))
    load: int = 0  # in tokens


class WorkerPool:
    def __init__(self, secret: str | None, timeout_s: float) -> None:
        self.timeout_s, self._secret = timeout_s, secret
        self.model: EngineInfo | None = None  # the first worker's, which all others must match
        self.ready = threading.Event()  # set with `model`
        self.live: tuple[WorkerHandle, ...] = ()
        self._lock = SharedLock()
        self._workers: dict[Address, WorkerHandle] = {}
        # The most workers of each role so far: one that is being replaced has no address.
        self._wanted = Counter[Role]()
        self._errors: dict[Address, str] = {}
        self._past: dict[str, int] = dict.fromkeys(TOTALS, 0)
        self._at_joining: dict[WorkerHandle, dict[str, int]] = {}

    def add(self, address: Address, roles: Iterable[Role]) -> None:
        name = f"The worker at {address}"
        with self._lock:
            link = Link(address, name, self.timeout_s, secret=self._secret, on_change=self._changed)
            self._workers[address] = WorkerHandle(address, frozenset(roles), link)
            self._wanted |= Counter(role for w in self._workers.values() for role in w.roles)

    def add_all(self, prefill: Collection[Address], decode: Collection[Address]) -> None:
        """A worker in both lists takes both roles."""
        lists: dict[Role, Collection[Address]] = {"prefill": prefill, "decode": decode}
        for address in dict.fromkeys([*decode, *prefill]):
            self.add(address, [role for role, listed in lists.items() if address in listed])

    def remove(self, address: Address) -> None:
        with self._lock:
            worker = self._workers.pop(address, None)
            self._errors.pop(address, None)
        if worker:
            worker.link.close()

    def close(self) -> None:
        for address in list(self._workers):
            self.remove(address)

    def totals(self) -> dict[str, int]:
        """The workers' summed counters, which do not fall when a worker leaves."""
        with self._lock:
            shares = [self._past, *map(self._since_joining, self.live)]
        return {name: sum(share[name] for share in shares) for name in TOTALS}

    def census(self) -> dict[str, dict[str, int]]:
        """How many workers of each role are up, and how many are down."""
        with self._lock:
            up = Counter(role for worker in self.live for role in worker.roles)
            return {
                role: {"up": up[role], "down": n - up[role]} for role, n in self._wanted.items()
            }

    def errors(self) -> list[str]:
        with self._lock:
            return list(self._errors.values())

    def _since_joining(self, worker: WorkerHandle) -> dict[str, int]:
        stats = worker.link.stats()
        return {name: getattr(stats, name) - at for name, at in self._at_joining[worker].items()}

    def _changed(self, link: Link) -> None:
        refusal = None
        with self._lock:
            known = (*self._workers.values(), *self.live)
            if worker := next((m for m in known if m.link is link), None):
                if link.failure:
                    self._leave(worker, link.failure)
                elif not (refusal := self._mismatch(link)):
                    self._join(worker)
        if refusal:
            link.fail(refusal)

    def _mismatch(self, link: Link) -> str | None:
        for name, meaning in _MUST_MATCH.items():
            if self.model and attrgetter(name)(link.describe()) != attrgetter(name)(self.model):
                return (
                    f"{link.name} is refused: it differs from the first worker in its {meaning}. "
                    "Start every worker alike, or restart the router to change model."
                )
        return None

    def _join(self, worker: WorkerHandle) -> None:
        stats = worker.link.stats()
        worker.prefixes = RecentPrefixes(stats.pages_total)
        self._at_joining[worker] = {name: getattr(stats, name) for name in TOTALS}
        self._errors.pop(worker.address, None)
        self.model = self.model or worker.link.describe()
        self.live += (worker,)
        self.ready.set()
        logger.info("%s has joined, for %s.", worker.link.name, " and ".join(sorted(worker.roles)))

    def _leave(self, worker: WorkerHandle, reason: str) -> None:
        if had_joined := worker in self.live:
            for name, count in self._since_joining(worker).items():
                self._past[name] += count
            del self._at_joining[worker]
            self.live = tuple(other for other in self.live if other is not worker)
        if self._workers.get(worker.address) is worker:
            # A refused worker is tried less often, since each handshake carries a whole tokenizer.
            refused = worker.link.welcome and not had_joined
            self._retry_later(worker, reason, _RETRY_REFUSED_S if refused else _RETRY_S)

    def _retry_later(self, worker: WorkerHandle, reason: str, delay_s: float) -> None:
        if self._errors.get(worker.address) != reason:
            logger.warning("%s", reason)
        self._errors[worker.address] = reason
        retry = threading.Timer(delay_s, self._retry, [worker])
        retry.daemon = True
        retry.start()

    def _retry(self, worker: WorkerHandle) -> None:
        with self._lock:
            if self._workers.get(worker.address) is worker:
                try:
                    self.add(worker.address, worker.roles)
                except EngineError as error:
                    self._retry_later(worker, str(error), _RETRY_S)
