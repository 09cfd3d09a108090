"""Health, metrics and the list of models."""

from datetime import UTC, datetime
from typing import Any

from prometheus_client import CONTENT_TYPE_LATEST, REGISTRY, Metric, generate_latest
from starlette.responses import Response

import headrace
from headrace.contract.errors import EngineError
from headrace.server.call import Call
from headrace.server.endpoint import route
from headrace.server.replies import json_reply
from headrace.server.service import Service


async def health(call: Call) -> Response:
    try:
        call.service.check_health()
    except EngineError:
        if call.service.options.api_keys:  # anyone may ask, and the cause may name hosts or files
            raise EngineError("The engine cannot serve. The server's log says why.") from None
        raise
    return Response()


class _Scrape:
    def __init__(self, service: Service) -> None:
        self._service = service

    def collect(self) -> list[Metric]:
        service = self._service
        ours = service.metrics.families(service.model_name, service.engine.stats())
        return [*REGISTRY.collect(), *ours]


async def metrics(call: Call) -> Response:
    return Response(generate_latest(_Scrape(call.service)), media_type=CONTENT_TYPE_LATEST)


def _card(service: Service) -> dict[str, Any]:
    """OpenAI's fields, then vLLM's, then Anthropic's."""
    return {
        "id": service.model_name,
        "object": "model",
        "created": service.started,
        "owned_by": "headrace",
        "root": service.llm.info.model,
        "parent": None,
        "max_model_len": service.llm.info.max_model_len,
        "type": "model",
        "display_name": service.model_name,
        "created_at": datetime.fromtimestamp(service.started, UTC),
        "lifecycle": "active",
        "max_input_tokens": service.llm.info.max_model_len - 1,
    }


async def models(call: Call) -> Response:
    return json_reply({"object": "list", "data": [_card(call.service)], "has_more": False})


async def model(call: Call) -> Response:
    call.service.check_model(call.request.path_params["model"])
    return json_reply(_card(call.service))


async def version(call: Call) -> Response:
    return json_reply({"version": headrace.__version__})


ROUTES = [
    route("GET", "/health", health),
    route("GET", "/metrics", metrics),
    route("GET", "/v1/models", models),
    route("GET", "/v1/models/{model:path}", model),
    route("GET", "/version", version),
]
