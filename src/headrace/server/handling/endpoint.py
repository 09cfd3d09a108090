"""Routes whose handlers take a `RequestContext`, and are cancelled when the client disconnects."""

import asyncio
from collections.abc import Awaitable, Callable
from typing import Any

from starlette.responses import Response
from starlette.routing import Route
from starlette.types import Receive, Scope, Send

from headrace.server.handling.body import MAX_BODY_BYTES, MAX_IMAGE_BODY_BYTES, receive_body
from headrace.server.handling.context import RequestContext

Handler = Callable[[RequestContext], Awaitable[Response]]


def route(method: str, path: str, handler: Handler, takes_images: bool = False) -> Route:
    limit = MAX_IMAGE_BODY_BYTES if takes_images else MAX_BODY_BYTES
    return Route(path, _Endpoint(handler, limit), methods=[method])


class _Endpoint:
    def __init__(self, handler: Handler, max_body_bytes: int) -> None:
        self._handler, self._max_body_bytes = handler, max_body_bytes

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        context: RequestContext = scope["context"]
        context.body = await receive_body(context.request, self._max_body_bytes)
        task = asyncio.current_task()
        assert task is not None
        watcher = asyncio.create_task(_cancel_on_disconnect(receive, task))
        try:
            response = await self._handler(context)
            context.release_when_generated()
            response.headers.update(context.id_headers)
            await response(scope, receive, send)
        except asyncio.CancelledError:
            if not watcher.done():
                raise
        finally:
            watcher.cancel()
            context.close()


async def _cancel_on_disconnect(receive: Receive, task: asyncio.Task[Any]) -> None:
    while (await receive())["type"] != "http.disconnect":
        pass
    task.cancel()
