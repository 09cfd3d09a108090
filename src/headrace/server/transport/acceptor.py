"""Accepts connections, all that are waiting at once.

uvloop's own server accepts one in each turn of the event loop. Under load a turn takes tens of
milliseconds, so a burst of new clients would wait for seconds behind those already connected.
"""

import asyncio
import contextlib
import logging
import socket
import ssl
from collections.abc import Callable

logger = logging.getLogger(__name__)

_BACKLOG = 4096
_RETRY_S = 1.0  # after an error, such as running out of file descriptors


class Acceptor:
    """Listens until it is closed. Create it on the event loop."""

    def __init__(
        self,
        listener: socket.socket,
        protocol: Callable[[], asyncio.Protocol],
        tls: ssl.SSLContext | None,
    ) -> None:
        self._listener, self._protocol, self._tls = listener, protocol, tls
        self._loop = asyncio.get_running_loop()
        self._connecting: set[asyncio.Task[None]] = set()
        self._retry: asyncio.TimerHandle | None = None
        self._closed = False
        listener.setblocking(False)
        listener.listen(_BACKLOG)
        self._watch()

    def close(self) -> None:
        self._closed = True
        self._loop.remove_reader(self._listener)
        if self._retry:
            self._retry.cancel()

    def _watch(self) -> None:
        self._loop.add_reader(self._listener, self._accept_waiting)

    def _accept_waiting(self) -> None:
        for _ in range(_BACKLOG):
            try:
                connection, _ = self._listener.accept()
            except (BlockingIOError, ConnectionAbortedError):
                return
            except OSError as error:
                logger.warning("New connections must wait: %s. See `ulimit -n`.", error)
                self._loop.remove_reader(self._listener)
                self._retry = self._loop.call_later(_RETRY_S, self._watch)
                return
            self._connecting.add(task := self._loop.create_task(self._connect(connection)))
            task.add_done_callback(self._connecting.discard)

    async def _connect(self, connection: socket.socket) -> None:
        with contextlib.suppress(OSError):  # the client left, or its TLS handshake failed
            transport, _ = await self._loop.connect_accepted_socket(
                self._protocol, connection, ssl=self._tls
            )
            if self._closed:  # the drain has missed it, and would wait for it until its deadline
                transport.close()
