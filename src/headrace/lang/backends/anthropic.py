"""Programs on Anthropic's Messages API, through its SDK."""

import asyncio
import json
from collections.abc import Sequence
from functools import partial
from typing import Any

from headrace.lang.backends.base import Emit, Reply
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
from headrace.lang.options import GenOptions
from headrace.lang.transcript import Transcript

_SAMPLING = ("temperature", "top_p", "top_k")
_ENDINGS = {"end_turn": "stop", "stop_sequence": "stop", "max_tokens": "length"}


class Anthropic(PaidBackend):
    is_chat_model = True

    def __init__(self, model_name: str, **client_kw: Any) -> None:
        """`client_kw` go to the SDK's client: `api_key`, `base_url`, `max_retries` and so on."""
        super().__init__(model_name, partial(load_sdk("anthropic").AsyncAnthropic, **client_kw))

    async def generate(
        self, transcript: Transcript, options: GenOptions, emit: Emit | None
    ) -> Reply:
        if options.dtype:
            return await self._chat_typed(transcript, options)
        messages, begun = conversation(transcript)
        if kept := begun.rstrip():  # the API refuses a prefill that ends in whitespace
            messages.append({"role": "assistant", "content": kept})
        return await self._chat(messages, options, emit, already=begun[len(kept) :])

    async def select(
        self,
        transcript: Transcript,
        choices: Sequence[str],
        temperature: float,
        method: ChoicesSamplingMethod,
    ) -> ChoicesDecision:
        return await self._chat_select(transcript, choices, temperature, method)

    def _select_options(self, temperature: float, limit: int) -> GenOptions:
        # Newer models refuse any temperature, so select's default of 0 is not sent.
        return GenOptions(max_tokens=limit, temperature=temperature or 1.0)

    async def _chat(
        self, messages: Messages, options: GenOptions, emit: Emit | None, already: str = ""
    ) -> Reply:
        """`already` is whitespace that the text has and the prefill lacks."""
        self._refuse_all_but((*_SAMPLING, "json_schema"), options)
        changed = options.changed()
        sent_stops = [stop for stop in options.stop if stop.strip()]  # it refuses blank ones
        request: Json = {
            "model": self.model_name,
            "max_tokens": options.limit,
            "messages": [message for message in messages if message["role"] != "system"],
            "extra_body": {name: changed[name] for name in _SAMPLING if name in changed},
        }
        if system := [message["content"] for message in messages if message["role"] == "system"]:
            request["system"] = "\n\n".join(system)
        if sent_stops:
            request["stop_sequences"] = sent_stops
        if options.json_schema is not None:
            schema = closed_schema(json.loads(options.json_schema), require_all=False)
            request["output_config"] = {"format": {"type": "json_schema", "schema": schema}}
        collector = Collector(options, [s for s in options.stop if not s.strip()], emit)
        calls = [self._read(request, collector, index, already) for index in range(options.n)]
        tasks = [*map(asyncio.ensure_future, calls)]
        try:
            await asyncio.gather(*tasks)
        finally:
            for task in tasks:
                task.cancel()
        return collector.reply()

    async def _read(self, request: Json, collector: Collector, index: int, already: str) -> None:
        """Always as a stream, since the SDK refuses long requests otherwise."""
        usage: dict[str, int] = {}
        try:
            async with await self.client.messages.create(**request, stream=True) as events:
                async for event in events:
                    if event.type == "message_start":
                        usage |= _counts(event.message.usage)
                    elif event.type == "message_delta":
                        usage |= _counts(event.usage)
                        if reason := event.delta.stop_reason:
                            collector.add(index, ending=_ENDINGS.get(reason, reason))
                    elif event.type == "content_block_delta":
                        text = getattr(event.delta, "text", None) or ""
                        while text and already:
                            repeats = text[0] == already[0]
                            text, already = (text[1:], already[1:]) if repeats else (text, "")
                        collector.add(index, text, getattr(event.delta, "thinking", None) or "")
        finally:
            written = usage.pop("output_tokens", 0)
            collector.count(self.token_usage, sum(usage.values()), written)


def _counts(usage: Any) -> dict[str, int]:
    names = ("input", "cache_read_input", "cache_creation_input", "output")
    counts = {f"{name}_tokens": getattr(usage, f"{name}_tokens", None) for name in names}
    return {name: count for name, count in counts.items() if count is not None}
