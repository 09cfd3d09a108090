"""What all of a server's requests share."""

import contextlib
import time
from functools import cached_property

from headrace.api.async_llm import AsyncLLM
from headrace.contract.engine import Engine
from headrace.contract.errors import EngineError
from headrace.contract.settings import EngineSettings
from headrace.server.errors import HttpError
from headrace.server.metrics import Metrics
from headrace.server.options import ServerOptions

_STOPPED = "The server is shutting down. Send the request again, to it or to another."


class Service:
    def __init__(
        self, engine: Engine, settings: EngineSettings | None, options: ServerOptions
    ) -> None:
        """Of `settings`, only the served name, the seed and the parsers' names matter here."""
        self.engine, self.options = engine, options
        self.metrics = Metrics()
        self.started = int(time.time())
        self._settings = settings
        self._stopped = False

    @cached_property
    def llm(self) -> AsyncLLM:
        """Raises `EngineError`, which is a 503, for as long as the engine's `describe` does."""
        return AsyncLLM.from_engine(self.engine, self._settings)

    @property
    def model_name(self) -> str:
        return self.llm.frontend.settings.served_model_name or self.llm.info.model

    def check_health(self) -> None:
        self.engine.describe()
        if failure := self.engine.stats().failure:
            raise EngineError(failure)

    def check_model(self, name: str | None) -> None:
        if name and name != self.model_name:
            raise HttpError(
                404,
                f"The model {name!r:.200} is not served here. Ask for {self.model_name!r}, or "
                "start the server with --served-model-name.",
                "model",
                "model_not_found",
            )

    def check_room(self) -> None:
        """A request is taken whole if the queue has any room, so no batch is too big to get in."""
        if self._stopped:
            raise EngineError(_STOPPED)
        queued = self.llm.unfinished() - self.engine.describe().max_num_seqs
        if queued >= self.options.max_queued_requests:
            raise HttpError(
                429,
                f"The queue is full, with {queued} requests waiting. Try again shortly, or start "
                "the server with a higher --max-queued-requests.",
                code="rate_limit_exceeded",
            )

    def stop(self) -> None:
        """Fail the requests that are running, and any that are still on their way."""
        self._stopped = True
        with contextlib.suppress(EngineError):
            self.llm.fail_unfinished(_STOPPED)
