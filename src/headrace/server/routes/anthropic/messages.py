"""`POST /v1/messages` and its `count_tokens`."""

import math
from collections.abc import Sequence
from typing import Any

from starlette.responses import Response

from headrace.api.inputs.prepared import PreparedPrompt
from headrace.api.outputs.results import Chunk, Usage
from headrace.contract.errors import HeadraceError
from headrace.contract.params import SamplingParams, StructuredOutputsParams
from headrace.server.errors import HttpError
from headrace.server.handling import compatibility
from headrace.server.handling.blocks import Block, BlockWriter
from headrace.server.handling.body import decode_object
from headrace.server.handling.context import RequestContext
from headrace.server.handling.endpoint import route
from headrace.server.handling.replies import json_reply, named_frame
from headrace.server.routes.anthropic.conversation import Conversation

_DELTAS = {
    "text": ("text_delta", "text"),
    "thinking": ("thinking_delta", "thinking"),
    "call": ("input_json_delta", "partial_json"),
}
_STOP_REASONS = {"stop": "end_turn", "length": "max_tokens", "tool_calls": "tool_use"}


class MessagesRequest(Conversation, kw_only=True):
    rules = compatibility.ANTHROPIC_MESSAGES

    max_tokens: int
    stream: bool = False
    stop_sequences: list[str] | None = None
    temperature: float | None = None
    top_p: float | None = None
    top_k: int | None = None
    # Not Anthropic's, but load testers, evaluations and front ends for local models send them.
    min_p: float | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    repetition_penalty: float | None = None
    seed: int | None = None
    min_tokens: int = 0
    ignore_eos: bool = False
    priority: int = 0
    cache_salt: str | None = None


async def create_message(context: RequestContext) -> Response:
    body = await context.parse(MessagesRequest)
    model = await context.acquire_model(body.model)
    context.check_capacity()
    format = body.output_config.format or body.output_format
    outputs = None
    if format:
        outputs = StructuredOutputsParams(json=format.schema, strict=format.strict is not False)
    params = SamplingParams(
        **body.sampling_values(),
        reasoning_max_tokens=body.thinking_tokens(model.llm.frontend.tokenizer),
        structured_outputs=outputs,
    )
    messages = await context.offload(body.chat_messages)
    options = await context.offload(body.chat_options)
    options |= {"priority": body.priority, "cache_salt": body.cache_salt}
    options["tenant"] = context.tenant
    prompts = await model.llm.prepare_chat(messages, params, body.chat_variables(), **options)
    return await _MessageWriter(context, body, prompts).reply()


async def count_tokens(context: RequestContext) -> Response:
    body = await context.parse(Conversation)
    model = await context.acquire_model(body.model)
    messages = await context.offload(body.chat_messages)
    options = await context.offload(body.chat_options)
    options["tenant"] = context.tenant
    ids = await model.llm.tokenize(messages, body.chat_variables(), **options)
    return json_reply({"input_tokens": len(ids)})


class _MessageWriter(BlockWriter):
    keep_alive = named_frame({"type": "ping"})

    def __init__(
        self, context: RequestContext, body: MessagesRequest, prompts: Sequence[PreparedPrompt]
    ) -> None:
        shown = body.thinking is None or body.thinking.display in (None, "summarized")
        super().__init__(context, prompts, body.stream, shown)
        self._max_tokens = body.max_tokens if body.max_tokens >= 0 else math.inf
        self._message: dict[str, Any] = {
            "id": f"msg_{context.id}",
            "type": "message",
            "role": "assistant",
            "model": context.model.name,
            "content": [],
            "stop_reason": None,
            "stop_sequence": None,
        }

    def on_start(self, first: Chunk) -> None:
        usage = Usage(len(self.prompts[0].prompt_token_ids), 0, first.cached_tokens)
        self.emit("message_start", message=self._message | {"usage": _usage(usage)})

    def on_block_start(self, block: Block) -> None:
        self.emit("content_block_start", index=block.index, content_block=_content(block))

    def on_block_delta(self, block: Block, text: str) -> None:
        type, field = _DELTAS[block.kind]
        self.emit("content_block_delta", index=block.index, delta={"type": type, field: text})

    def on_block_end(self, block: Block) -> None:
        self.emit("content_block_stop", index=block.index)

    def on_end(self, last: Chunk, usage: Usage) -> dict[str, Any]:
        stop = {"stop_reason": _STOP_REASONS[last.finish_reason or "stop"], "stop_sequence": None}
        if last.finish_reason == "stop" and isinstance(last.stop_reason, str):
            stop = {"stop_reason": "stop_sequence", "stop_sequence": last.stop_reason}
        elif last.finish_reason == "length" and usage.completion_tokens < self._max_tokens:
            stop["stop_reason"] = "model_context_window_exceeded"
        self.emit("message_delta", delta=stop, usage=_usage(usage))
        self.emit("message_stop")
        whole = {"content": [*map(_content, self.blocks)], "usage": _usage(usage)}
        return self._message | stop | whole

    def fail(self, error: HttpError) -> bytes:
        return named_frame(error.body("/v1/messages"))


def _content(block: Block) -> dict[str, Any]:
    if block.call is not None:
        input = _input(block.text or "{}")
        return {"type": "tool_use", "id": block.call.id, "name": block.call.name, "input": input}
    if block.kind == "thinking":
        return {"type": "thinking", "thinking": block.text, "signature": ""}
    return {"type": "text", "text": block.text}


def _input(arguments: str) -> dict[str, Any]:
    """A tool call's input must be an object, even if the call is truncated or malformed."""
    try:
        return decode_object(arguments.encode())
    except HeadraceError:
        return {"INVALID_JSON": arguments}


def _usage(usage: Usage) -> dict[str, Any]:
    """Anthropic's three input counts add up to the prompt's length."""
    return {
        "input_tokens": usage.prompt_tokens - usage.cached_tokens,
        "cache_creation_input_tokens": 0,
        "cache_read_input_tokens": usage.cached_tokens,
        "output_tokens": usage.completion_tokens,
        "output_tokens_details": {"thinking_tokens": usage.reasoning_tokens},
    }


ROUTES = [
    route("POST", "/v1/messages", create_message, takes_images=True),
    route("POST", "/v1/messages/count_tokens", count_tokens, takes_images=True),
]
