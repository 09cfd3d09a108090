"""uvicorn's server, with a warm-up, a ready message and a bounded drain at shutdown."""

import asyncio
import contextlib
import gc
import logging
import socket
import time
from functools import partial
from types import FrameType

import uvicorn

from headrace.contract.errors import EngineError
from headrace.server.app import create_app
from headrace.server.hosting import warm_up
from headrace.server.options import ServerOptions
from headrace.server.registry import ModelRegistry
from headrace.server.throughput import log_throughput
from headrace.server.transport.acceptor import Acceptor
from headrace.server.transport.connection import Connection
from headrace.server.transport.listener import cannot_listen
from headrace.system.open_files import raise_open_file_limit

logger = logging.getLogger(__name__)

_KEEP_ALIVE_S = 75  # longer than clients and load balancers keep theirs, so they close first
_ERROR_GRACE_S = 3  # after the drain, for failed requests to send their errors


class HttpServer(uvicorn.Server):
    def __init__(self, registry: ModelRegistry, options: ServerOptions, start_time: float) -> None:
        self._registry, self._options, self._start_time = registry, options, start_time
        config = uvicorn.Config(
            create_app(registry, options),
            loop="uvloop",
            http=Connection,
            ws="none",
            lifespan="off",
            log_config=None,
            access_log=options.access_log,
            proxy_headers=False,
            server_header=False,
            timeout_keep_alive=_KEEP_ALIVE_S,
            timeout_graceful_shutdown=int(options.shutdown_timeout_s) + _ERROR_GRACE_S,
            ssl_certfile=options.ssl_certfile,
            ssl_keyfile=options.ssl_keyfile,
        )
        if options.access_log:
            logging.getLogger("uvicorn.access").setLevel(logging.INFO)
        super().__init__(config)

    def warm_up(self) -> None:
        started = time.perf_counter()
        for host in self._registry.hosts:
            with contextlib.suppress(EngineError):  # a router with no worker, or a model not loaded
                warm_up(host.llm)
                logger.info("Warmed up in %.2f s.", time.perf_counter() - started)
        raise_open_file_limit()
        gc.freeze()  # keeps imported objects out of later collections, which pause streams

    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        assert sockets
        connection = partial(Connection, self.config, self.server_state, self.lifespan.state)
        try:
            self._acceptor = Acceptor(sockets[0], connection, self.config.ssl)
        except OSError as error:  # another server took the port while this one loaded
            raise cannot_listen(self._options, error) from None
        await super().startup([])
        host, port = sockets[0].getsockname()[:2]
        scheme, host = "https" if self.config.ssl else "http", f"[{host}]" if ":" in host else host
        elapsed_s = time.perf_counter() - self._start_time
        logger.info("Ready in %.2f s, at %s://%s:%d", elapsed_s, scheme, host, port)
        logger.info("Open that address in a browser to chat.")

    async def main_loop(self) -> None:
        logging_task = asyncio.create_task(log_throughput(self._registry.hosts))
        try:
            await super().main_loop()
        finally:
            logging_task.cancel()

    def handle_exit(self, sig: int, frame: FrameType | None) -> None:
        """The first signal drains and a second cuts that short. Neither is raised again."""
        if self.should_exit:
            asyncio.get_running_loop().call_soon_threadsafe(self._registry.stop)
        self.should_exit = True

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        timeout_s = self._options.shutdown_timeout_s
        logger.info("Stopping: running requests have %g s to finish.", timeout_s)
        deadline = asyncio.get_running_loop().call_later(timeout_s, self._registry.stop)
        self._acceptor.close()
        await super().shutdown(sockets)
        deadline.cancel()
