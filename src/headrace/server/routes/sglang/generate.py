"""`POST /generate`, and the routes that describe and control the server."""

import asyncio
from array import array

from starlette.responses import Response

from headrace.api.frontend import image_placeholder
from headrace.api.inputs.pooling import PreparedInputs
from headrace.api.outputs.results import Chunk, Usage
from headrace.api.sglang import CumulativeReplies, describe_server
from headrace.contract.errors import InvalidRequestError
from headrace.contract.params import SamplingParams
from headrace.contract.pooling import Pooling
from headrace.server.errors import HttpError
from headrace.server.handling.context import RequestContext, check_id
from headrace.server.handling.endpoint import route
from headrace.server.handling.replies import DONE, encoded, event_reply, frame, json_reply
from headrace.server.registry import ANY_KIND
from headrace.server.routes.sglang.request import GenerateRequest
from headrace.server.routes.status import health


class _GenerateWriter:
    def __init__(self, replies: CumulativeReplies) -> None:
        self._replies = replies

    def write(self, chunk: Chunk) -> bytes:
        reply = self._replies.add(chunk)
        return b"" if reply is None else frame(reply)

    def end(self, usage: Usage) -> bytes:
        return DONE

    def fail(self, error: HttpError) -> bytes:
        return frame(error.body("/generate"))


async def generate(context: RequestContext) -> Response:
    body = await context.parse(GenerateRequest)
    given = await context.offload(body.prompts)
    model = await context.acquire_model(body.lora_path or body.model)
    context.check_capacity(len(given))
    for request_id in body.rid if isinstance(body.rid, list) else [body.rid]:
        check_id("rid", request_id)
    params = await context.offload(lambda: body.params(len(given)))
    context.check_capacity(sum(each.n for each in params))
    for each in params:
        context.check_logprobs("top_logprobs_num", each.logprobs)
    prompts = await model.llm.prepare(
        given,
        params,
        priority=body.priority,
        cache_salt=body.cache_salt,
        tenant=context.tenant,
        separate_reasoning=False,
    )
    stream = context.submit(prompts)
    replies = CumulativeReplies(stream, bool(body.return_text_in_logprobs), body.rid, encoded)
    if body.stream:
        return await event_reply(stream, _GenerateWriter(replies))
    finished = await replies.collect()
    content = finished if body.is_batch or len(finished) > 1 else finished[0]
    return await context.render(lambda: json_reply(content), prompts)


async def model_info(context: RequestContext) -> Response:
    model = context.registry.find(None)
    info = model.info
    return json_reply(
        {
            "model_path": info.model,
            "tokenizer_path": model.host.settings.tokenizer or info.model,
            "served_model_name": model.name,
            "is_generation": info.kind == "generate",
            "has_image_understanding": info.vision is not None,
            "image_placeholder": image_placeholder(info),
            "context_length": info.max_model_len,
            "max_logprobs": context.options.max_logprobs,
            "serves_tokenizer": True,
        }
    )


async def tokenizer(context: RequestContext) -> Response:
    """So that a client can render and tokenize exactly as this server would."""
    model = await context.acquire_model(kinds=ANY_KIND)
    if (files := model.llm.info.tokenizer) is None:
        raise InvalidRequestError("There is no tokenizer. Start without --skip-tokenizer-init.")
    return await asyncio.to_thread(json_reply, files)


async def server_info(context: RequestContext) -> Response:
    host = context.registry.find(None).host
    return json_reply(describe_server(host.info, host.stats()))


async def flush_cache(context: RequestContext) -> Response:
    for host in context.registry.hosts:
        if host.state == "loaded":
            host.reset_cache(context.tenant)
    return Response()


async def health_generate(context: RequestContext) -> Response:
    if len(context.registry.hosts) > 1:  # a health check must not load a model, or keep it loaded
        return await health(context)
    model = await context.acquire_model()
    if model.llm.info.pooler:
        await model.llm.pool(PreparedInputs([array("i", [0])], [Pooling()], "", context.tenant, 0))
        return Response()
    params = SamplingParams(max_tokens=1, seed=0)
    prompts = await model.llm.prepare([0], params, tenant=context.tenant)
    await context.submit(prompts).merged_chunks()
    return Response()


ROUTES = [
    route("POST", "/generate", generate, takes_images=True),
    route("GET", "/get_model_info", model_info),
    route("GET", "/model_info", model_info),
    route("GET", "/get_tokenizer", tokenizer),
    route("GET", "/get_server_info", server_info),
    route("GET", "/server_info", server_info),
    route("POST", "/flush_cache", flush_cache),
    route("GET", "/health_generate", health_generate),
]
