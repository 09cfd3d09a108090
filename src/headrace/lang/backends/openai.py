"""Programs on OpenAI, Azure or any server with their API, through the SDK."""

import json
import re
from collections.abc import Sequence
from functools import partial
from typing import Any

from headrace.lang.backends.base import Emit, Reply
from headrace.lang.backends.completions import Completions, Encoding
from headrace.lang.backends.paid import (
    Collector,
    Json,
    Messages,
    PaidBackend,
    closed_schema,
    conversation,
    load_sdk,
)
from headrace.lang.choices import ChoicesDecision, ChoicesSamplingMethod
from headrace.lang.errors import UnsupportedError
from headrace.lang.layout import Layout
from headrace.lang.options import GenOptions
from headrace.lang.transcript import Transcript

_COMPLETION_MODEL = re.compile(r"(ft:)?(gpt-3\.?5-turbo-instruct|davinci-002|babbage-002)")
_REASONING_MODEL = re.compile(r"(ft:|openai/)?(o\d|gpt-[5-9](?!.*chat))")
_SAMPLING = ("temperature", "top_p", "frequency_penalty", "presence_penalty")
_MOST_STOPS = 4
_REASONING_TOKENS = 8192  # thinking counts toward the limit, so the usual default leaves no answer


class OpenAI(PaidBackend):
    def __init__(
        self,
        model_name: str,
        is_chat_model: bool | None = None,
        chat_template: str | None = None,
        is_azure: bool = False,
        *,
        is_reasoning_model: bool | None = None,
        tokenizer: Encoding | None = None,
        **client_kw: Any,
    ) -> None:
        """`client_kw` go to the SDK's client. What is left None is judged by the model's name."""
        self._sdk = load_sdk("openai")
        kind = self._sdk.AsyncAzureOpenAI if is_azure else self._sdk.AsyncOpenAI
        super().__init__(model_name, partial(kind, **client_kw))
        if is_chat_model is None:
            is_chat_model = not _COMPLETION_MODEL.match(model_name)
        if is_reasoning_model is None:
            is_reasoning_model = is_chat_model and bool(_REASONING_MODEL.match(model_name))
        self.is_chat_model, self.is_reasoning_model = is_chat_model, is_reasoning_model
        self.layout = Layout(chat_template)
        self._completions = Completions(self._complete, model_name, tokenizer)

    async def generate(
        self, transcript: Transcript, options: GenOptions, emit: Emit | None
    ) -> Reply:
        if not self.is_chat_model:
            if options.dtype:
                self._refuse_all_but((*_SAMPLING, "seed"), options)
                return await self._completions.typed(transcript.prompt(), options)
            return (await self._continue(transcript, options, emit))[0]
        if options.dtype:
            return await self._chat_typed(transcript, options)
        messages, begun = conversation(transcript)
        if begun or not transcript.has_turns:
            raise UnsupportedError(
                "On a chat model, gen must open an assistant turn: s += assistant(gen(...)). To "
                "mix text and gens in one turn, use @function(num_api_spec_tokens=...)."
            )
        return await self._chat(messages, options, emit)

    async def select(
        self,
        transcript: Transcript,
        choices: Sequence[str],
        temperature: float,
        method: ChoicesSamplingMethod,
    ) -> ChoicesDecision:
        if self.is_chat_model:
            return await self._chat_select(transcript, choices, temperature, method)
        return await self._completions.select(transcript.prompt(), choices, temperature, method)

    async def look_ahead(self, transcript: Transcript, options: GenOptions) -> Reply:
        reply, [choice] = await self._continue(transcript, options, None, {"logprobs": 0})
        if offsets := (choice.get("logprobs") or {}).get("text_offset"):
            reply.token_starts = [offset - offsets[0] for offset in offsets]
        elif not reply.texts[0]:
            reply.token_starts = []
        return reply

    def _select_options(self, temperature: float, limit: int) -> GenOptions:
        if self.is_reasoning_model:
            return GenOptions(temperature=temperature or 1.0)
        return super()._select_options(temperature, limit)

    async def _chat(self, messages: Messages, options: GenOptions, emit: Emit | None) -> Reply:
        body: Json = {"messages": messages}
        if options.json_schema is not None:
            schema = closed_schema(json.loads(options.json_schema), require_all=True)
            shape = {"name": "reply", "schema": schema, "strict": True}
            body["response_format"] = {"type": "json_schema", "json_schema": shape}
        return (await self._call("/chat/completions", body, options, options.stop, emit))[0]

    async def _continue(
        self, transcript: Transcript, options: GenOptions, emit: Emit | None, extra: Any = None
    ) -> tuple[Reply, list[Json]]:
        stops = (*options.stop, *(self.layout.stops if transcript.role else ()))
        body = {"prompt": transcript.prompt(), **(extra or {})}
        return await self._call("/completions", body, options, stops, emit)

    async def _complete(self, body: Json, options: GenOptions) -> tuple[Reply, list[Json]]:
        return await self._call("/completions", body, options, options.stop, None)

    async def _call(
        self, path: str, body: Json, options: GenOptions, stops: Sequence[str], emit: Emit | None
    ) -> tuple[Reply, list[Json]]:
        """The reply and, unless streamed, the API's choices in order."""
        sent = 0 if self.is_reasoning_model else _MOST_STOPS
        body = self._settings(options) | ({"stop": stops[:sent]} if stops[:sent] else {}) | body
        collector = Collector(options, stops[sent:], emit)
        # Plain dicts, as the SDK's typed layer costs milliseconds a call and knows no extensions.
        if emit is None:
            answer = await self.client.post(path, body=body, cast_to=object)
            choices = sorted(answer["choices"], key=lambda choice: choice.get("index", 0))
            for index, choice in enumerate(choices[: options.n]):
                _add(collector, index, choice, choice.get("finish_reason") or "stop")
            self._count(collector, answer.get("usage"))
            return collector.reply(), choices
        body |= {"stream": True, "stream_options": {"include_usage": True}}
        usage = None
        frames = await self.client.post(
            path, body=body, cast_to=object, stream=True, stream_cls=self._sdk.AsyncStream[object]
        )
        try:
            async with frames:
                async for frame in frames:
                    usage = frame.get("usage") or usage
                    for choice in frame.get("choices") or ():
                        _add(collector, choice.get("index", 0), choice, choice.get("finish_reason"))
        finally:
            self._count(collector, usage)
        return collector.reply(), []

    def _settings(self, options: GenOptions) -> Json:
        sampling = () if self.is_reasoning_model else _SAMPLING
        shapes = ("json_schema",) if self.is_chat_model else ()
        self._refuse_all_but((*sampling, *shapes, "seed"), options)
        changed = options.changed()
        settings = {name: changed[name] for name in (*sampling, "n", "seed") if name in changed}
        if self.is_reasoning_model:
            limit = _REASONING_TOKENS if options.max_tokens is None else options.max_tokens
            return {"model": self.model_name, "max_completion_tokens": limit, **settings}
        neutral = {"temperature": 1.0, "top_p": 1.0}  # a compatible server has its own defaults
        return {"model": self.model_name, "max_tokens": options.limit, **neutral, **settings}

    def _count(self, collector: Collector, usage: Json | None) -> None:
        if usage:
            collector.count(
                self.token_usage, usage.get("prompt_tokens"), usage.get("completion_tokens")
            )


def _add(collector: Collector, index: int, choice: Json, ending: str | None) -> None:
    message = choice.get("message") or choice.get("delta") or {}
    text = choice.get("text") or message.get("content") or message.get("refusal") or ""
    reasoning = message.get("reasoning_content") or message.get("reasoning") or ""
    collector.add(index, text, reasoning, ending)
