"""JSON replies and server-sent events."""

import asyncio
import contextlib
import json
from typing import Any, Protocol

import msgspec
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from headrace.api.outputs.async_stream import AsyncStream
from headrace.api.outputs.results import Chunk, Usage, is_large
from headrace.server.errors import HttpError, as_http_error

DONE = b"data: [DONE]\n\n"
COMMENT = b": keep-alive\n\n"
KEEP_ALIVE_S = 2.5  # a silent stream sends something at least every two of these
STATUS_WAIT_S = 0.5  # for the first chunk, before the headers are sent without it
_YIELD_BYTES = 1 << 14  # a backlog yields to the event loop after this many

_encode = msgspec.json.Encoder().encode


def json_reply(content: Any, status: int = 200, headers: dict[str, str] | None = None) -> Response:
    return Response(_encode(content), status, headers, "application/json")


def frame(content: Any) -> bytes:
    """One event. It is ASCII, for clients that decode each read apart or split at U+2028."""
    data = _encode(content)
    return b"data: %b\n\n" % (data if data.isascii() else _as_ascii(data))


def _as_ascii(data: bytes) -> bytes:
    """Escape the JSON as if it were a string, and then undo that for quotes and backslashes."""
    escaped = json.dumps(data.decode())[1:-1].encode()
    return escaped.replace(b'\\"', b'"').replace(b"\\\\", b"\\")


def encoded(content: Any) -> msgspec.Raw:
    """Encode part of a large reply early: JSON text takes far less memory than objects."""
    return msgspec.Raw(_encode(content))


def named_frame(content: dict[str, Any]) -> bytes:
    return b"event: %b\n%b" % (content["type"].encode(), frame(content))


class EventWriter(Protocol):
    """Writes one reply as events. Each method returns any number of whole frames."""

    def write(self, chunk: Chunk) -> bytes: ...

    def end(self, usage: Usage) -> bytes: ...

    def fail(self, error: HttpError) -> bytes: ...


async def event_reply(
    stream: AsyncStream, writer: EventWriter, keep_alive: bytes = COMMENT
) -> Response:
    """The status waits briefly for the first chunk, so that an early failure is not a 200."""
    first: list[Chunk] = []
    with contextlib.suppress(TimeoutError):
        async with asyncio.timeout(STATUS_WAIT_S):
            first = await stream.read_ready()
    return EventStream(stream, first, writer, keep_alive)


class EventStream(Response):
    """A client that reads slowly holds up only its own task, also while it catches up."""

    media_type = "text/event-stream"

    def __init__(
        self,
        stream: AsyncStream,
        first: list[Chunk],
        writer: EventWriter,
        keep_alive: bytes = COMMENT,
    ) -> None:
        self._stream, self._first, self._writer = stream, first, writer
        self._keep_alive, self._silent = keep_alive, True
        self.init_headers({"cache-control": "no-cache", "x-accel-buffering": "no"})

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        await send({"type": "http.response.start", "status": 200, "headers": self.raw_headers})
        pinger = asyncio.create_task(self._ping(send))
        try:
            await self._send_chunks(send)
            body = self._writer.end(self._stream.usage)
        except Exception as error:
            body = self._writer.fail(as_http_error(error))
        finally:
            pinger.cancel()
        await send({"type": "http.response.body", "body": body})

    async def _send_chunks(self, send: Send) -> None:
        stream, write = self._stream, self._writer.write
        chunks = self._first or await stream.read_ready()
        while chunks:
            body, last = b"", chunks[-1]
            for chunk in chunks:
                body += await asyncio.to_thread(write, chunk) if is_large(chunk) else write(chunk)
                if (full := len(body) > _YIELD_BYTES) or (body and chunk is last):
                    await send({"type": "http.response.body", "body": body, "more_body": True})
                    body, self._silent = b"", False
                if full:
                    await asyncio.sleep(0)
            chunks = await stream.read_ready()

    async def _ping(self, send: Send) -> None:
        """Proxies and clients give up on a stream that is silent through a long prefill."""
        ping = {"type": "http.response.body", "body": self._keep_alive, "more_body": True}
        while True:
            await asyncio.sleep(KEEP_ALIVE_S)
            if self._silent:
                await send(ping)
            self._silent = True
