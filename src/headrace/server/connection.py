"""uvicorn's HTTP/1.1 connection, with the limits that it lacks on a request's head."""

import asyncio

from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

MAX_HEAD_BYTES = 1 << 19  # two of the event loop's reads, so that no body is taken for a head


class Connection(HttpToolsProtocol):
    """Without these, a caller with no key could fill memory, or hold sockets open for ever."""

    _head_bytes: int | None = 0  # None from the end of one head to the start of the next

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self._close_if_silent()

    def on_message_begin(self) -> None:
        self._head_bytes = 0
        super().on_message_begin()

    def on_headers_complete(self) -> None:
        self._head_bytes = None
        super().on_headers_complete()

    def data_received(self, data: bytes) -> None:
        super().data_received(data)
        if self._head_bytes is None or self.transport.is_closing():
            return
        self._head_bytes += len(data)
        if self._head_bytes > MAX_HEAD_BYTES:
            self.send_400_response(f"The headers are over {MAX_HEAD_BYTES} bytes. Send fewer.")
        elif self.cycle is None or self.cycle.response_complete:
            self._close_if_silent()

    def _close_if_silent(self) -> None:
        self.timeout_keep_alive_task = self.loop.call_later(
            self.timeout_keep_alive, self.timeout_keep_alive_handler
        )
