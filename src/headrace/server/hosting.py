"""One model's engine as a server holds it, loaded or not, with its metrics and its queue."""

import contextlib
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future
from typing import Literal

from headrace.api.async_llm import AsyncLLM
from headrace.contract.adapters import LoRAModule
from headrace.contract.engine import Engine, EngineInfo, EngineStats, probe_request
from headrace.contract.errors import EngineError
from headrace.contract.settings import EngineSettings
from headrace.server.errors import HttpError
from headrace.server.metrics import Metrics

STOPPED = "The server is shutting down. Send the request again, to it or to another."

State = Literal["unloaded", "loading", "loaded", "unloading"]


class HostedEngine:
    """An engine that runs for as long as the server does."""

    def __init__(
        self, engine: Engine | None, settings: EngineSettings | None, llm: AsyncLLM | None = None
    ) -> None:
        """Of `settings`, only the served name, the seed and the parsers' names matter here.

        `llm` is the engine's front end, if it has one already.
        """
        self.state: State = "loaded" if engine else "unloaded"
        self.metrics = Metrics()
        self.active_requests = 0  # HTTP requests that hold this engine
        self._engine, self._settings, self._llm = engine, settings, llm
        self._stopped = False

    @property
    def engine(self) -> Engine:
        if self._engine is None:
            raise EngineError("The model's engine has stopped. Send the request again.")
        return self._engine

    @property
    def llm(self) -> AsyncLLM:
        """Raises `EngineError`, a 503, while the engine is a router that has no worker yet."""
        self._llm = self._llm or AsyncLLM.from_engine(self.engine, self._settings)
        return self._llm

    @property
    def info(self) -> EngineInfo:
        return self.llm.info

    @property
    def settings(self) -> EngineSettings:
        return self._settings or self.llm.frontend.settings

    @property
    def name(self) -> str:
        return self.settings.served_model_name or self.info.model

    @property
    def lora_modules(self) -> list[LoRAModule]:
        """The adapters that this server was told to serve. A router ignores its workers' own."""
        return (self._settings and self._settings.lora_modules) or []

    def stats(self) -> EngineStats:
        return self._engine.stats() if self._engine else EngineStats()

    def reset_cache(self, tenant: str) -> None:
        (self._llm.frontend if self._llm else self.engine).reset_cache(tenant)

    def check_health(self) -> None:
        self.engine.describe()
        if failure := self.engine.stats().failure:
            raise EngineError(failure)

    def check_capacity(self, max_queued: int, tenant: str, sequences: int) -> None:
        """A queue with any room takes a whole request, so that a large batch is never starved."""
        if self._stopped:
            raise EngineError(STOPPED)
        slots = self.engine.describe().max_num_seqs
        queued = self.llm.unfinished() - slots
        if queued >= max_queued and not self._is_owed_room(slots + max_queued, tenant, sequences):
            raise queue_is_full(queued)

    def _is_owed_room(self, places: int, tenant: str, sequences: int) -> bool:
        """Whether a full queue must admit a request: its tenant or size is within a fair share."""
        unfinished = self.llm.unfinished_by_tenant()
        own = unfinished.get(tenant, [])
        share = places / len({*unfinished, tenant})
        return sum(own) < share or sequences <= share / (len(own) + 1)

    def stop(self) -> None:
        """Fail the running requests, and refuse any that are submitted later."""
        self._stopped = True
        if self.active_requests:
            with contextlib.suppress(EngineError):
                self.llm.fail_unfinished(STOPPED)

    def close(self) -> None:
        if self._engine:
            self._engine.close()


class OnDemandEngine(HostedEngine):
    """An engine that an `EngineLoader` starts when it is wanted, and stops to make room."""

    def __init__(
        self,
        start: Callable[[Future[str]], Engine],
        settings: EngineSettings,
        info: EngineInfo,
        memory_bytes: int,
    ) -> None:
        """`start` gets a future in which to say why, if its engine ever fails for good."""
        super().__init__(None, settings)
        self.memory_bytes = memory_bytes
        self.last_used = 0.0
        self.load_failure: str | None = None  # of the latest try
        self._start, self._planned = start, info
        self._fingerprint: str | None = None  # of its first engine

    @property
    def info(self) -> EngineInfo:
        return self._llm.info if self._llm else self._planned

    def check_health(self) -> None:
        if self.state == "loaded":
            super().check_health()
        elif self.load_failure:
            raise EngineError(self.load_failure)

    def start(self, gave_up: Future[str]) -> AsyncLLM:
        """Blocks until a new engine is warm. Pass the result to `attach`, on the event loop."""
        with contextlib.ExitStack() as undo:
            undo.callback((engine := self._start(gave_up)).close)
            self._check_same_model(engine.describe())
            warm_up(llm := AsyncLLM.from_engine(engine, self._settings))
            undo.pop_all()
        return llm

    def attach(self, llm: AsyncLLM) -> None:
        self._engine, self._llm, self.state = llm.frontend.engine, llm, "loaded"
        self.load_failure, self.last_used = None, time.monotonic()

    def detach(self) -> Engine:
        """The caller closes the engine."""
        engine = self.engine
        self.metrics.keep_totals(engine.stats())
        self._engine, self._llm, self.state = None, None, "unloading"
        return engine

    def _check_same_model(self, info: EngineInfo) -> None:
        """Or an eviction would change a conversation's model, or the space of stored vectors."""
        same_weights = self._fingerprint in (None, info.fingerprint)
        if not same_weights or info.files_digest != self._planned.files_digest:
            raise EngineError(
                "Its files have changed since the server started. Put them back, or restart the "
                "server to use the new ones."
            )
        self._fingerprint = info.fingerprint


def warm_up(llm: AsyncLLM) -> None:
    """Do the imports and compilation that would otherwise slow the first request."""
    finished = threading.Event()
    grammar = 'start: "a"' if llm.info.tokenizer else None
    request = probe_request(f"warm-up-{time.time_ns()}", llm.info, grammar)
    llm.frontend.engine.submit([request], lambda _: finished.set())
    llm.warm_up()
    finished.wait()


def queue_is_full(queued: int) -> HttpError:
    return HttpError(
        429,
        f"The queue is full, with {queued} requests waiting. Try again shortly, or start "
        "the server with a higher --max-queued-requests.",
        code="rate_limit_exceeded",
    )
