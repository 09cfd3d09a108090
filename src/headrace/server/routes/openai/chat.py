"""`POST /v1/chat/completions`."""

from collections.abc import Sequence
from typing import Any, Literal

from starlette.responses import Response

from headrace.api.inputs.prepared import PreparedPrompt
from headrace.api.outputs.results import Chunk
from headrace.contract.errors import InvalidRequestError
from headrace.server.handling import compatibility
from headrace.server.handling.context import RequestContext
from headrace.server.handling.endpoint import route
from headrace.server.handling.fields import Fields, log_hosted_tool
from headrace.server.handling.thinking import Effort
from headrace.server.routes.openai.conversation import ConversationFields
from headrace.server.routes.openai.logprobs import chat_logprobs, prompt_logprobs
from headrace.server.routes.openai.prepare import prepare_conversation
from headrace.server.routes.openai.writer import ChoicesWriter
from headrace.text.parsers.call_reader import ToolCallDelta


class _Thinking(Fields):
    """As DeepSeek's and GLM's own APIs take it."""

    type: Literal["enabled", "adaptive", "disabled"] | None = None
    budget_tokens: int | None = None


class _Reasoning(Fields):
    """As OpenRouter takes it."""

    rules = compatibility.RESPONSES_REASONING

    enabled: bool | None = None
    effort: Effort | None = None
    max_tokens: int | None = None
    exclude: bool = False


class ChatRequest(ConversationFields, kw_only=True):
    rules = compatibility.CHAT

    messages: list[dict[str, Any]]
    max_tokens: int | None = None
    max_completion_tokens: int | None = None
    logprobs: bool = False
    reasoning_effort: Effort | None = None
    thinking: _Thinking | bool | None = None
    reasoning: _Reasoning | bool | None = None
    web_search_options: Any = None
    # What `tools` and `tool_choice` replaced. A reply to them has one `function_call`.
    functions: list[dict[str, Any]] | None = None
    function_call: str | dict[str, Any] | None = None


async def complete_chat(context: RequestContext) -> Response:
    body = await context.parse(ChatRequest)
    if body.top_logprobs and not body.logprobs:
        raise InvalidRequestError("top_logprobs needs logprobs. Set it to true.", "top_logprobs")
    if body.web_search_options:
        log_hosted_tool("web_search")
    if body.functions or body.function_call not in (None, "none", "auto"):
        _functions_as_tools(body)
    _read_other_thinking_fields(body)
    prompts = await prepare_conversation(
        context,
        body,
        body.messages,
        body.reasoning_effort,
        body.tools,
        _tool_choice(body.tool_choice),
        max_tokens=_token_limit(body),
        logprobs=(body.top_logprobs or 0) if body.logprobs else None,
    )
    return await _ChatWriter(context, body, prompts).reply()


def _token_limit(body: ChatRequest) -> int | None:
    """The lower of the two. Go's clients send 0 for the one that they leave unset."""
    limits = [count for count in (body.max_tokens, body.max_completion_tokens) if count is not None]
    return min(filter(None, limits), default=0) if limits else None


def _read_other_thinking_fields(body: ChatRequest) -> None:
    asked: list[tuple[str, Any]] = []
    for given in (body.thinking, body.reasoning):
        if isinstance(given, _Thinking):
            asked.append(("enable_thinking", given.type and given.type != "disabled"))
            asked.append(("reasoning_max_tokens", given.budget_tokens or None))
        elif isinstance(given, _Reasoning):
            asked += ("enable_thinking", given.enabled), ("reasoning_effort", given.effort)
            asked.append(("reasoning_max_tokens", given.max_tokens or None))
            body.include_reasoning &= not given.exclude
        else:
            asked.append(("enable_thinking", given))
    for name, value in asked:
        if getattr(body, name) is None:
            setattr(body, name, value)
        elif value not in (None, getattr(body, name)):
            raise InvalidRequestError(
                f"{name} disagrees with thinking or reasoning. Give only one of them.", name
            )


def _functions_as_tools(body: ChatRequest) -> None:
    if body.tools:
        raise InvalidRequestError("Give tools or functions, and not both.", "functions")
    body.tools = [{"type": "function", "function": each} for each in body.functions or ()]
    body.tool_choice, body.parallel_tool_calls = body.function_call or body.tool_choice, False


def _tool_choice(choice: Any) -> Any:
    """OpenAI's spelling of a choice that is spelled as in Responses, Messages or Mistral's API."""
    match choice:
        case "any" | {"type": "any"}:
            return "required"
        case {"type": "auto" | "none" | "required" as mode}:
            return mode
        case {"name": name}:
            return {"type": "function", "function": {"name": name}}
    return choice


class _ChatWriter(ChoicesWriter):
    def __init__(
        self, context: RequestContext, body: ChatRequest, prompts: Sequence[PreparedPrompt]
    ) -> None:
        kind = "chat.completion.chunk" if body.stream else "chat.completion"
        super().__init__(context, body, prompts, "chatcmpl", kind)
        self._body, self._message_key = body, "delta" if body.stream else "message"
        self._started: set[int] = set()
        self._has_prompt_fields = self.with_ids or body.prompt_logprobs is not None

    def write(self, chunk: Chunk) -> bytes:
        frames = b""
        if self.n > 1 and not self._started:
            # OpenAI's SDK lists choices as they first appear, and doubles their first logprobs.
            openings = (Chunk(0, index, "", [], 0, 0) for index in range(self.n))
            frames = b"".join(map(self._write, openings))
        return frames + self._write(chunk)

    def _write(self, chunk: Chunk) -> bytes:
        frames = super().write(chunk)
        if self._has_prompt_fields:  # sent in the first frame only
            self.envelope.pop("prompt_token_ids", None)
            self.envelope.pop("prompt_logprobs", None)
        return frames

    def choice(self, chunk: Chunk) -> dict[str, Any] | None:
        message: dict[str, Any] = {"content": chunk.text} if chunk.text else {}
        if chunk.index not in self._started:
            message = self._first_message(chunk)
        if chunk.prompt_logprobs is not None:
            self.envelope["prompt_logprobs"] = prompt_logprobs(chunk.prompt_logprobs)
        if chunk.reasoning and self._body.include_reasoning:
            message["reasoning"] = message["reasoning_content"] = chunk.reasoning
        if chunk.tool_calls and self._body.functions:
            arguments = "".join(piece.arguments for piece in chunk.tool_calls)
            first = self._tool_call(chunk.tool_calls[0])["function"]
            message["function_call"] = first | {"arguments": arguments}
        elif chunk.tool_calls:
            message["tool_calls"] = [*map(self._tool_call, chunk.tool_calls)]
        has_logprobs = chunk.logprobs or chunk.prompt_logprobs
        if not (message or chunk.finish_reason or has_logprobs or self.with_ids):
            return None
        choice: dict[str, Any] = {
            "index": chunk.index,
            self._message_key: message,
            "logprobs": None,
            "finish_reason": chunk.finish_reason,
        }
        if chunk.logprobs is not None:
            content = chat_logprobs(chunk.logprobs, self._body.return_tokens_as_token_ids)
            choice["logprobs"] = {"content": content, "refusal": None}
        if chunk.finish_reason == "tool_calls" and self._body.functions:
            choice["finish_reason"] = "function_call"
        if chunk.finish_reason:
            choice["stop_reason"] = chunk.stop_reason
        if self.with_ids:
            choice["token_ids"] = chunk.token_ids
        return choice

    def _first_message(self, chunk: Chunk) -> dict[str, Any]:
        if self.with_ids and not self._started:
            self.envelope["prompt_token_ids"] = self.prompts[0].prompt_token_ids
        self._started.add(chunk.index)
        only_calls = chunk.tool_calls and not chunk.text
        return {"role": "assistant", "content": None if only_calls else chunk.text}

    def _tool_call(self, piece: ToolCallDelta) -> dict[str, Any]:
        call: dict[str, Any] = {"index": piece.index} if self.streamed else {}
        if piece.id is None:
            return call | {"function": {"arguments": piece.arguments}}
        function = {"name": piece.name, "arguments": piece.arguments}
        return call | {"id": piece.id, "type": "function", "function": function}


ROUTES = [route("POST", "/v1/chat/completions", complete_chat, takes_images=True)]
