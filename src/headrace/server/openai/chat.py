"""`POST /v1/chat/completions`."""

from collections.abc import Mapping, Sequence
from typing import Any, ClassVar

from starlette.responses import Response

from headrace.api.job import Job
from headrace.api.results import Chunk
from headrace.contract.errors import InvalidRequestError
from headrace.server.body import Refused
from headrace.server.call import Call, route
from headrace.server.openai.fields import SamplingFields
from headrace.server.openai.logprobs import chat_logprobs, prompt_logprobs
from headrace.server.openai.writer import ChoicesWriter
from headrace.server.thinking import Effort, effort_tokens, effort_variables
from headrace.text.tool_parser import ToolCallDelta

REFUSED_TEMPLATE = {"chat_template": Refused("Start the server with --chat-template instead.")}
REFUSED_SERVICES = {
    **SamplingFields.refused,
    **REFUSED_TEMPLATE,
    "store": Refused("This server keeps nothing. Set it to false."),
    "moderation": Refused("This server does not moderate. Remove it."),
}


class ConversationFields(SamplingFields, kw_only=True):
    """What chat completions and Responses share."""

    tools: list[dict[str, Any]] | None = None
    tool_choice: Any = None
    parallel_tool_calls: bool = True
    top_logprobs: int | None = None
    chat_template_kwargs: dict[str, Any] = {}  # noqa: RUF012
    enable_thinking: bool | None = None
    add_generation_prompt: bool | None = None
    continue_final_message: bool = False
    include_reasoning: bool = True

    async def prepare(
        self,
        call: Call,
        messages: list[dict[str, Any]],
        effort: Effort | None,
        tools: list[dict[str, Any]] | None,
        tool_choice: Any,
        **sampling: Any,
    ) -> list[Job]:
        self.begin(call)
        call.check_logprobs("top_logprobs", self.top_logprobs)
        if not messages:
            raise InvalidRequestError("There are no messages. Give at least one.", "messages")
        if self.reasoning_max_tokens is None and self.thinking_token_budget is None:
            self.reasoning_max_tokens = effort_tokens(effort)
        variables = effort_variables(effort)
        if self.enable_thinking is not None:
            variables["enable_thinking"] = self.enable_thinking
        return await call.llm.prepare_chat(
            messages,
            await self.sampling_params(call, **sampling),
            variables | self.chat_template_kwargs,
            tools=tools,
            tool_choice=tool_choice,
            parallel_tool_calls=self.parallel_tool_calls,
            add_generation_prompt=self.add_generation_prompt,
            continue_final_message=self.continue_final_message,
            **self.options(call),
        )


class _Body(ConversationFields, kw_only=True):
    refused: ClassVar[Mapping[str, Refused]] = {
        **REFUSED_SERVICES,
        "functions": Refused("Use tools, which replaced it."),
        "function_call": Refused("Use tool_choice, which replaced it.", ("none",)),
        "audio": Refused("Only text is generated. Remove it."),
        "modalities": Refused("Only text is generated. Remove it.", ([], ["text"])),
        "web_search_options": Refused("Give the model a search function in tools.", ()),
        "verbosity": Refused("Ask for the length in the prompt.", ("medium",)),
        "documents": Refused("Pass them in chat_template_kwargs, if the template reads them."),
        "echo": Refused("Only /v1/completions echoes."),
    }

    messages: list[dict[str, Any]]
    max_tokens: int | None = None
    max_completion_tokens: int | None = None
    logprobs: bool = False
    reasoning_effort: Effort | None = None


async def complete_chat(call: Call) -> Response:
    body = await call.fields(_Body)
    if body.top_logprobs and not body.logprobs:
        raise InvalidRequestError("top_logprobs needs logprobs. Set it to true.", "top_logprobs")
    ceilings = [
        count for count in (body.max_tokens, body.max_completion_tokens) if count is not None
    ]
    jobs = await body.prepare(
        call,
        body.messages,
        body.reasoning_effort,
        body.tools,
        body.tool_choice,
        max_tokens=min(ceilings, default=None),
        logprobs=(body.top_logprobs or 0) if body.logprobs else None,
    )
    return await _Writer(call, body, jobs).reply()


class _Writer(ChoicesWriter):
    def __init__(self, call: Call, body: _Body, jobs: Sequence[Job]) -> None:
        kind = "chat.completion.chunk" if body.stream else "chat.completion"
        super().__init__(call, body, jobs, "chatcmpl", kind)
        self._body, self._part = body, "delta" if body.stream else "message"
        self._begun: set[int] = set()
        self._about_prompt = self.with_ids or body.prompt_logprobs is not None

    def write(self, chunk: Chunk) -> bytes:
        frames = super().write(chunk)
        if self._about_prompt:  # said once, not in every frame
            self.envelope.pop("prompt_token_ids", None)
            self.envelope.pop("prompt_logprobs", None)
        return frames

    def choice(self, chunk: Chunk) -> dict[str, Any] | None:
        message: dict[str, Any] = {"content": chunk.text} if chunk.text else {}
        if chunk.index not in self._begun:
            message = self._begin(chunk)
        if chunk.reasoning and self._body.include_reasoning:
            message["reasoning"] = message["reasoning_content"] = chunk.reasoning
        if chunk.tool_calls:
            message["tool_calls"] = [*map(self._tool_call, chunk.tool_calls)]
        if not (message or chunk.finish_reason or chunk.logprobs or self.with_ids):
            return None
        choice: dict[str, Any] = {
            "index": chunk.index,
            self._part: message,
            "logprobs": None,
            "finish_reason": chunk.finish_reason,
        }
        if chunk.logprobs is not None:
            content = chat_logprobs(chunk.logprobs, self._body.return_tokens_as_token_ids)
            choice["logprobs"] = {"content": content, "refusal": None}
        if chunk.finish_reason:
            choice["stop_reason"] = chunk.stop_reason
        if self.with_ids:
            choice["token_ids"] = chunk.token_ids
        return choice

    def _begin(self, chunk: Chunk) -> dict[str, Any]:
        if self.with_ids and not self._begun:
            self.envelope["prompt_token_ids"] = self.jobs[0].prompt_token_ids
        if chunk.prompt_logprobs is not None:
            self.envelope["prompt_logprobs"] = prompt_logprobs(chunk.prompt_logprobs)
        self._begun.add(chunk.index)
        only_calls = chunk.tool_calls and not chunk.text
        return {"role": "assistant", "content": None if only_calls else chunk.text}

    def _tool_call(self, piece: ToolCallDelta) -> dict[str, Any]:
        call: dict[str, Any] = {"index": piece.index} if self.streamed else {}
        if piece.id is None:
            return call | {"function": {"arguments": piece.arguments}}
        function = {"name": piece.name, "arguments": piece.arguments}
        return call | {"id": piece.id, "type": "function", "function": function}


ROUTES = [route("POST", "/v1/chat/completions", complete_chat)]
