"""Workers that we start ourselves, behind a router. One that dies or freezes is replaced."""

import logging
import os
import secrets
import threading
import time
from collections.abc import Iterator
from concurrent.futures import FIRST_EXCEPTION, Future, wait
from contextlib import AbstractContextManager, contextmanager
from typing import Protocol

from headrace.cluster.launch.replica import LocalSite, Replica, Site
from headrace.cluster.launch.shares import share_of_this_machine
from headrace.cluster.processes.specs import EngineSpec
from headrace.cluster.routing.router import Router
from headrace.cluster.routing.worker_pool import Role, WorkerPool
from headrace.cluster.transport.address import Address
from headrace.contract.engine import at_same_commit
from headrace.contract.errors import EngineError
from headrace.contract.settings import EngineSettings

logger = logging.getLogger(__name__)

_WATCH_S = 0.5
_MIN_ABSENCE_S = 5.0  # out of the router's reach, before a worker is replaced
_MAX_BACKOFF_S = 30.0


class Placement(Protocol):
    settings: EngineSettings  # for each process

    def sites(self, worker: int) -> AbstractContextManager[list[Site]]:
        """A place for each of a worker's ranks."""

    def close(self) -> None: ...


class ThisMachine:
    def __init__(self, settings: EngineSettings, workers: int) -> None:
        self._ranks = settings.tensor_parallel_size
        self.settings = share_of_this_machine(settings, workers * self._ranks)

    @contextmanager
    def sites(self, worker: int) -> Iterator[list[Site]]:
        yield [LocalSite(worker * self._ranks + rank) for rank in range(self._ranks)]

    def close(self) -> None:
        pass


class Fleet(Router):
    def __init__(self, placement: Placement, roles: list[Role]) -> None:
        """Returns once every worker can serve, or raises the first one's error."""
        settings = placement.settings
        self._placement, self._secret = placement, secrets.token_hex(16)
        # A single worker has no failover, so a short timeout would gain nothing.
        timeout_s = settings.worker_timeout if len(roles) > 1 else settings.engine_timeout
        super().__init__(WorkerPool(self._secret, timeout_s))
        self._closing, self._pid = threading.Event(), os.getpid()
        self.replicas = [Replica() for _ in roles]
        joined = [Future[None]() for _ in roles]
        self._supervisors = [
            threading.Thread(
                target=self._supervise, args=slot, name="fleet-supervisor", daemon=True
            )
            for slot in zip(range(len(roles)), roles, joined, strict=True)
        ]
        for supervisor in self._supervisors:
            supervisor.start()
        try:
            for first in wait(joined, return_when=FIRST_EXCEPTION).done:
                first.result()
        except BaseException:
            self.close()
            raise

    def close(self) -> None:
        if os.getpid() != self._pid:
            return  # a forked child's exit must not release its parent's placement groups
        self._closing.set()
        super().close()
        for replica in self.replicas:
            replica.kill()
        self._placement.close()

    def _supervise(self, worker: int, role: Role, joined: Future[None]) -> None:
        backoff_s = 0.0
        while not self._closing.wait(backoff_s):
            began = time.monotonic()
            try:
                reason = self._run(worker, role, joined)
            except Exception as error:
                reason = str(error)
                if not joined.done():
                    joined.set_exception(error)
                    return
            if not self._closing.is_set():
                logger.warning("Replacing worker %d. %s", worker, reason)
            brief = time.monotonic() - began < _MAX_BACKOFF_S
            backoff_s = min(2 * backoff_s + 0.1, _MAX_BACKOFF_S) if brief else 0.0
            self.replicas[worker] = Replica()

    def _run(self, worker: int, role: Role, joined: Future[None]) -> str:
        """One worker, from its start to its end. Returns why it ended."""
        replica, settings = self.replicas[worker], self._placement.settings
        if self.pool.model:
            settings = at_same_commit(settings, self.pool.model)
        with self._placement.sites(worker) as sites:
            address = None
            try:
                listen = Address(sites[0].host, 0)
                spec = EngineSpec(settings, listen, self._secret)
                address = replica.start(spec, sites).address
                assert address
                self.pool.add(address, [role])
                reason = self._watch(replica, address, joined)
            finally:
                if address:
                    self.pool.remove(address)
                replica.kill()
        if not joined.done():
            raise EngineError(reason)
        return reason

    def _watch(self, replica: Replica, address: Address, joined: Future[None]) -> str:
        absent_s = 0.0
        while absent_s < max(self.pool.timeout_s, _MIN_ABSENCE_S) + 1:
            pause_s = _WATCH_S if joined.done() else 0.01
            if wait([replica.ended], pause_s).done:
                return replica.ended.result()
            present = any(member.address == address for member in self.pool.live)
            absent_s = 0.0 if present else absent_s + pause_s
            if present and not joined.done():
                joined.set_result(None)
        return " ".join(self.pool.errors()) or f"The worker at {address} is out of reach."
