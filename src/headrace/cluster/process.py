"""An engine in a child process, so that the parent's Python never holds up a step."""

import logging
import shutil
import tempfile
from collections.abc import Iterable, Sequence

from msgspec import Struct

from headrace.cluster.child import Child
from headrace.cluster.link import Link
from headrace.contract.engine import EngineInfo, EngineStats, Request, Sink
from headrace.contract.settings import EngineSettings

logger = logging.getLogger(__name__)

_NAME = "The engine's process"
_MAX_FOLDER_BYTES = 70  # a socket's whole path must fit in about 100


class EngineJob(Struct):
    settings: EngineSettings
    endpoint: str


class EngineProcess:
    def __init__(self, settings: EngineSettings) -> None:
        self._link: Link = None  # type: ignore[assignment]
        self._closing = False
        # Only our user can enter the folder, and nobody can connect once it is gone.
        short = len(tempfile.gettempdir().encode()) <= _MAX_FOLDER_BYTES
        folder = tempfile.mkdtemp(prefix="headrace-", dir=None if short else "/tmp")
        job = EngineJob(settings, f"ipc://{folder}/engine")
        try:
            self._child = Child("headrace.cluster.engine_main", job, _NAME, self._on_exit)
            try:
                self._child.started.result()
                self._link = Link(
                    job.endpoint, _NAME, settings.engine_timeout, on_change=self._on_change
                )
                self._link.wait()
            except BaseException:
                self.close()
                raise
        finally:
            shutil.rmtree(folder, ignore_errors=True)
        self.pid = self._child.pid

    def describe(self) -> EngineInfo:
        return self._link.describe()

    def submit(self, requests: Sequence[Request], sink: Sink) -> None:
        self._link.submit(requests, sink)

    def abort(self, request_ids: Iterable[str]) -> None:
        self._link.abort(request_ids)

    def stats(self) -> EngineStats:
        return self._link.stats()

    def reset_cache(self) -> None:
        self._link.reset_cache()

    def close(self) -> None:
        self._closing = True
        if self._link:
            self._link.close()
        self._child.kill()

    def _on_change(self, link: Link) -> None:
        if link.failure and not self._closing:
            logger.error("%s", link.failure)
            self._child.kill()

    def _on_exit(self, reason: str) -> None:
        if self._link:
            self._link.fail(reason)


def start_engine_process(settings: EngineSettings) -> EngineProcess:
    """Returns once the engine can serve, or raises what `start_engine` would."""
    return EngineProcess(settings)
