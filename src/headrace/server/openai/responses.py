"""`POST /v1/responses`. Nothing is stored, so each request carries its whole conversation."""

import itertools
import time
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar, Literal

from msgspec import Struct
from starlette.responses import Response

from headrace.api.job import Job
from headrace.api.results import Chunk, Usage
from headrace.server.blocks import Block, BlockWriter
from headrace.server.body import Refused
from headrace.server.call import Call, route
from headrace.server.errors import HttpError
from headrace.server.openai.chat import REFUSED_SERVICES, ConversationFields
from headrace.server.openai.fields import HINTS, ResponseFormat
from headrace.server.openai.items import Item, chat_messages, chat_tool
from headrace.server.openai.logprobs import chat_logprobs
from headrace.server.thinking import Effort

_STATELESS = Refused("This server keeps nothing. Send the whole conversation in input.")
_CHAT_ONLY = Refused("Use /v1/chat/completions.")
_ID_PREFIXES = {"thinking": "rs", "text": "msg", "call": "fc"}
_EVENT_PREFIXES = {
    "thinking": "response.reasoning_text",
    "text": "response.output_text",
    "call": "response.function_call_arguments",
}


class _Text(Struct, frozen=True):
    format: ResponseFormat | None = None
    verbosity: Literal["medium"] | None = None


class _Reasoning(Struct, frozen=True):
    effort: Effort | None = None
    summary: Literal["auto"] | None = None  # the reasoning comes whole


class _Body(ConversationFields, kw_only=True):
    refused: ClassVar[Mapping[str, Refused]] = {
        **REFUSED_SERVICES,
        "previous_response_id": _STATELESS,
        "conversation": _STATELESS,
        "prompt": _STATELESS,
        "context_management": _STATELESS,
        "storage_routing": _STATELESS,
        **dict.fromkeys(
            ("background", "background_options"), Refused("Wait for the reply, or stream it.")
        ),
        "truncation": Refused("Drop old items yourself.", ("disabled",)),
        "n": _CHAT_ONLY._replace(harmless=(1,)),
        "prompt_logprobs": _CHAT_ONLY._replace(harmless=()),
        "return_token_ids": _CHAT_ONLY,
    }
    hints = HINTS | {"max_tool_calls"}  # which counts only the tools that OpenAI runs itself

    input: str | list[Item]
    instructions: str | None = None
    max_output_tokens: int | None = None
    text: _Text = _Text()
    reasoning: _Reasoning = _Reasoning()
    include: list[str] = []  # noqa: RUF012
    metadata: dict[str, str] = {}  # noqa: RUF012


async def create_response(call: Call) -> Response:
    body = await call.fields(_Body)
    choice = body.tool_choice
    scored = body.top_logprobs or "message.output_text.logprobs" in body.include
    jobs = await body.prepare(
        call,
        await call.digest(lambda: chat_messages(body.instructions, body.input)),
        body.reasoning.effort,
        [chat_tool(tool, "tools") for tool in body.tools or ()],
        chat_tool(choice, "tool_choice") if isinstance(choice, dict) else choice,
        constraint=body.text.format.constraint() if body.text.format else None,
        max_tokens=body.max_output_tokens,
        logprobs=(body.top_logprobs or 0) if scored else None,
    )
    return await _Writer(call, body, jobs).reply(body.stream)


class _Writer(BlockWriter):
    def __init__(self, call: Call, body: _Body, jobs: Sequence[Job]) -> None:
        super().__init__(call, jobs, body.include_reasoning)
        sampling = jobs[0].requests[0].sampling
        self._response = {
            "id": f"resp_{call.id}",
            "object": "response",
            "created_at": int(time.time()),
            "model": call.service.model_name,
            "status": "in_progress",
            "error": None,
            "incomplete_details": None,
            "instructions": body.instructions,
            "max_output_tokens": body.max_output_tokens,
            "metadata": body.metadata,
            "output": [],
            "parallel_tool_calls": body.parallel_tool_calls,
            "store": False,
            "temperature": sampling.temperature,
            "tool_choice": body.tool_choice or "auto",
            "tools": body.tools or [],
            "top_p": sampling.top_p,
            "usage": None,
        }
        self._as_ids = body.return_tokens_as_token_ids
        self._numbers = itertools.count()
        self._output: list[dict[str, Any]] = []
        self._logprobs: list[dict[str, Any]] = []  # since the last text closed
        self._logprobs_sent = 0
        self._cut_short = False

    def emit(self, type: str, **fields: Any) -> None:
        super().emit(type, sequence_number=next(self._numbers), **fields)

    def read(self, chunk: Chunk) -> None:
        if chunk.logprobs:
            self._logprobs += chat_logprobs(chunk.logprobs, self._as_ids)
        super().read(chunk)
        self._cut_short = chunk.finish_reason == "length"

    def begun(self, first: Chunk) -> None:
        self.emit("response.created", response=self._response)
        self.emit("response.in_progress", response=self._response)

    def opened(self, block: Block) -> None:
        item = self._item(block, "in_progress", [])
        self.emit("response.output_item.added", output_index=block.index, item=item)
        if block.kind != "call":
            self.emit("response.content_part.added", **self._place(block), part=_part(block, []))

    def grew(self, block: Block, text: str) -> None:
        fields = self._place(block)
        if block.kind == "text":
            fields["logprobs"] = self._logprobs[self._logprobs_sent :]
            self._logprobs_sent = len(self._logprobs)
        self.emit(f"{_EVENT_PREFIXES[block.kind]}.delta", **fields, delta=text)

    def closed(self, block: Block) -> None:
        done, place, logprobs = f"{_EVENT_PREFIXES[block.kind]}.done", self._place(block), []
        if block.call is not None:
            self.emit(done, **place, name=block.call.name, arguments=block.text)
        elif block.kind == "thinking":
            self.emit(done, **place, text=block.text)
        else:
            logprobs, self._logprobs, self._logprobs_sent = self._logprobs, [], 0
            self.emit(done, **place, text=block.text, logprobs=logprobs)
        part = _part(block, logprobs)
        if block.call is None:
            self.emit("response.content_part.done", **place, part=part)
        item = self._item(block, "incomplete" if self._cut_short else "completed", [part])
        self._output.append(item)
        self.emit("response.output_item.done", output_index=block.index, item=item)

    def ended(self, last: Chunk, usage: Usage) -> dict[str, Any]:
        status = "incomplete" if self._cut_short else "completed"
        response = self._response | {
            "status": status,
            "incomplete_details": {"reason": "max_output_tokens"} if self._cut_short else None,
            "output": self._output,
            "usage": {
                "input_tokens": usage.prompt_tokens,
                "input_tokens_details": {
                    "cached_tokens": usage.cached_tokens,
                    "cache_write_tokens": 0,
                },
                "output_tokens": usage.completion_tokens,
                "output_tokens_details": {"reasoning_tokens": usage.reasoning_tokens},
                "total_tokens": usage.total_tokens,
            },
        }
        self.emit(f"response.{status}", response=response)
        return response

    def fail(self, error: HttpError) -> bytes:
        """The SDK raises at an event with an `error`; other clients wait for `response.failed`."""
        cause = {"code": "server_error" if error.status >= 500 else "invalid_prompt"}
        cause["message"] = str(error)
        failed = {"status": "failed", "error": cause, "output": self._output}
        self.emit("error", **cause, param=error.param, **error.body("/v1"))
        self.emit("response.failed", response=self._response | failed)
        return self.take_frames()

    def _id(self, block: Block) -> str:
        return f"{_ID_PREFIXES[block.kind]}_{self.call.id}_{block.index}"

    def _place(self, block: Block) -> dict[str, Any]:
        place = {"item_id": self._id(block), "output_index": block.index}
        return place if block.kind == "call" else place | {"content_index": 0}

    def _item(self, block: Block, status: str, content: list[dict[str, Any]]) -> dict[str, Any]:
        item = {"id": self._id(block), "status": status}
        if block.call is not None:
            call = {"call_id": block.call.id, "name": block.call.name, "arguments": block.text}
            return {"type": "function_call", **item, **call}
        if block.kind == "thinking":
            return {"type": "reasoning", **item, "summary": [], "content": content}
        return {"type": "message", **item, "role": "assistant", "content": content}


def _part(block: Block, logprobs: list[dict[str, Any]]) -> dict[str, Any]:
    if block.kind == "thinking":
        return {"type": "reasoning_text", "text": block.text}
    return {"type": "output_text", "text": block.text, "annotations": [], "logprobs": logprobs}


ROUTES = [route("POST", "/v1/responses", create_response)]
