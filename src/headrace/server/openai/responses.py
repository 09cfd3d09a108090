"""`POST /v1/responses`. Nothing is stored, so each request carries its whole conversation."""

from starlette.responses import Response

from headrace.server.call import Call
from headrace.server.endpoint import route
from headrace.server.openai.items import Tools, chat_choice, chat_messages
from headrace.server.openai.response_events import ResponseWriter
from headrace.server.openai.response_fields import ResponseFields


async def create_response(call: Call) -> Response:
    body = await call.fields(ResponseFields)
    tools = await call.digest(lambda: Tools(body.tools or []))
    scored = body.top_logprobs or "message.output_text.logprobs" in body.include
    jobs = await body.prepare(
        call,
        await call.digest(lambda: chat_messages(body.instructions, body.input)),
        body.reasoning.effort,
        tools.functions,
        chat_choice(body.tool_choice),
        constraint=body.text.format.constraint() if body.text.format else None,
        max_tokens=0 if body.prompt_cache_options.prewarm else body.max_output_tokens,
        logprobs=(body.top_logprobs or 0) if scored else None,
    )
    return await ResponseWriter(call, body, tools, jobs).reply()


ROUTES = [route("POST", "/v1/responses", create_response)]
