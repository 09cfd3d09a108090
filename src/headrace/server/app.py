"""The ASGI application: every protocol's routes, behind one guard."""

from starlette.middleware.cors import CORSMiddleware
from starlette.requests import ClientDisconnect, Request
from starlette.routing import Router
from starlette.types import ASGIApp, Receive, Scope, Send

from headrace.server import sglang, status, tokens, triton
from headrace.server.access import Access
from headrace.server.anthropic import messages
from headrace.server.call import Call
from headrace.server.errors import as_http_error
from headrace.server.openai import chat, completions, responses
from headrace.server.replies import json_reply
from headrace.server.service import Service

_PROTOCOLS = (completions, chat, responses, messages, triton, sglang, tokens, status)
ROUTES = [route for protocol in _PROTOCOLS for route in protocol.ROUTES]


def create_app(service: Service) -> ASGIApp:
    router, access = Router(ROUTES), Access(service.options)

    # Not a `Starlette`, whose middleware would wrap the sending of every chunk twice over.
    async def app(scope: Scope, receive: Receive, send: Send) -> None:
        call = Call(service, Request(scope, receive))
        scope.update(call=call, app=app)  # with an app, the router raises its 404s and 405s
        try:
            call.cache_scope = access.admit(call.request)
            call.take_id("x-request-id", call.request.headers.get("x-request-id"))
            await router(scope, receive, send)
        except ClientDisconnect:
            pass
        except Exception as raised:
            error = as_http_error(raised)
            headers = error.headers | call.id_headers
            await json_reply(error.body(scope["path"]), error.status, headers)(scope, receive, send)
        finally:
            del scope["call"]  # a cycle, which would keep the body until the collector ran

    if origins := service.options.allowed_origins:
        exposed = ["retry-after", "x-request-id", "request-id"]
        return CORSMiddleware(app, origins, ["GET", "POST"], ["*"], expose_headers=exposed)
    return app
