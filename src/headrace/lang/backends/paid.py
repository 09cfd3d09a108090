"""What the OpenAI and Anthropic backends share: usage, refusals, stops, and reading chats."""

import json
import os
import threading
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Sequence
from decimal import Decimal
from importlib import import_module
from typing import Any

from msgspec.structs import replace

from headrace.contract.errors import SettingsError
from headrace.lang.backends.base import Backend, Emit, Reply
from headrace.lang.choices import ChoicesDecision, ChoicesSamplingMethod, token_length_normalized
from headrace.lang.errors import ProgramError, UnsupportedError
from headrace.lang.options import GenOptions
from headrace.lang.transcript import Transcript
from headrace.lang.values import unusable
from headrace.lang.waiting import call
from headrace.text.scanner import stop_scanner

Json = dict[str, Any]
Messages = list[dict[str, str]]

_ALWAYS = {"max_tokens", "n", "stop", "stop_regex", "dtype", "skip_special_tokens"}
_JSON_TYPES = {"int": "integer", "float": "number", "str": "string", "bool": "boolean"}
_WRAPPER_TOKENS = 32  # for {"value": ...} and its whitespace


def load_sdk(name: str) -> Any:
    try:
        return import_module(name)
    except ImportError:
        extra = "anthropic" if name == "anthropic" else "openai"
        raise SettingsError(
            f"This backend needs {name}: pip install 'headrace[{extra}]'."
        ) from None


class TokenUsage:
    """Running totals of what the API has reported."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self.reset()

    def add(self, prompt_tokens: int | None, completion_tokens: int | None) -> None:
        with self._lock:
            self.prompt_tokens += prompt_tokens or 0
            self.completion_tokens += completion_tokens or 0

    def reset(self) -> None:
        with self._lock:
            self.prompt_tokens = self.completion_tokens = 0

    def __repr__(self) -> str:
        return f"TokenUsage({self.prompt_tokens} prompt, {self.completion_tokens} completion)"


class Collector:
    """Joins one call's pieces into a `Reply`, applying the stops that the API was not given."""

    def __init__(self, options: GenOptions, own_stops: Sequence[str], emit: Emit | None) -> None:
        self._emit = emit
        self._texts, self._reasoning = [""] * options.n, [""] * options.n
        self._endings: list[str | None] = [None] * options.n
        self._scanners = [stop_scanner(own_stops, options.stop_regex) for _ in self._texts]
        self._usage = {"prompt_tokens": 0, "completion_tokens": 0}

    def add(
        self, index: int, text: str = "", reasoning: str = "", ending: str | None = None
    ) -> None:
        if self._endings[index]:
            return
        if scanner := self._scanners[index]:
            given, text = text, ""
            # A pattern ends at the first piece that completes it, so pieces must not matter.
            for char in given:
                text += scanner.feed(char)
                if scanner.found is not None:
                    ending = "stop"
                    break
            text += scanner.flush() if ending else ""
        self._texts[index] += text
        self._reasoning[index] += reasoning
        self._endings[index] = ending
        if self._emit and text and index == 0:
            self._emit(text, {})

    def count(self, usage: TokenUsage, prompt_tokens: int | None, completion: int | None) -> None:
        usage.add(prompt_tokens, completion)
        self._usage["prompt_tokens"] += prompt_tokens or 0
        self._usage["completion_tokens"] += completion or 0

    def reply(self) -> Reply:
        if not all(self._endings):
            raise ProgramError("The API's answer ended before the reply did. Run it again.")
        meta_info = {"finish_reason": {"type": self._endings[0]}, **self._usage}
        return Reply(self._texts, meta_info, self._reasoning)


class PaidBackend(Backend, ABC):
    speculates = True
    concurrency = 96

    def __init__(self, model_name: str, make_client: Callable[[], Any]) -> None:
        self.model_name, self._make_client = model_name, make_client
        self._clients = {os.getpid(): make_client()}
        self.token_usage = TokenUsage()

    @property
    def client(self) -> Any:
        """The SDK's. A forked child has its own, since it cannot share connections."""
        if (pid := os.getpid()) not in self._clients:
            self._clients[pid] = self._make_client()
        return self._clients[pid]

    def shutdown(self) -> None:
        call(self.client.close())

    def _refuse_all_but(self, honoured: Collection[str], options: GenOptions) -> None:
        if unknown := options.changed().keys() - _ALWAYS - {*honoured}:
            raise UnsupportedError(
                f"The {type(self).__name__} backend cannot honour {min(unknown)} with "
                f"{self.model_name}. Remove it, or run on an LLM or a RuntimeEndpoint.",
                min(unknown),
            )

    # For chat models.

    @abstractmethod
    async def _chat(self, messages: Messages, options: GenOptions, emit: Emit | None) -> Reply: ...

    async def _chat_typed(self, transcript: Transcript, options: GenOptions) -> Reply:
        assert options.dtype is not None
        limit = options.max_tokens and options.max_tokens + _WRAPPER_TOKENS
        shape = {"type": _JSON_TYPES[options.dtype]}
        reply, values = await self._ask_for(transcript, shape, replace(options, max_tokens=limit))
        reply.texts = [_spell(value, options.dtype) for value in values]
        return reply

    async def _chat_select(
        self,
        transcript: Transcript,
        choices: Sequence[str],
        temperature: float,
        method: ChoicesSamplingMethod,
    ) -> ChoicesDecision:
        refuse_method(method)
        by_label = {choice.strip() or choice: choice for choice in reversed(choices)}
        if len(by_label) < len({*choices}):
            by_label = {choice: choice for choice in reversed(choices)}
        labels = [*by_label][::-1]
        limit = max(len(json.dumps(label)) for label in labels) + _WRAPPER_TOKENS
        options = self._select_options(temperature, limit)
        reply, [value] = await self._ask_for(
            transcript, {"type": "string", "enum": labels}, options
        )
        if value not in labels:
            raise unusable(reply.texts[0], "the API did not keep to the choices")
        return ChoicesDecision(by_label[value], reply.meta_info)

    def _select_options(self, temperature: float, limit: int) -> GenOptions:
        return GenOptions(max_tokens=limit, temperature=temperature)

    async def _ask_for(
        self, transcript: Transcript, shape: Json, options: GenOptions
    ) -> tuple[Reply, list[Any]]:
        """One JSON value, by structured output, which takes only objects."""
        messages, begun = conversation(transcript)
        if begun.strip():
            messages.append({"role": "assistant", "content": begun})
            messages.append(
                {"role": "user", "content": "Give only the value that comes next in your message."}
            )
        schema = json.dumps(
            {"type": "object", "properties": {"value": shape}, "required": ["value"]}
        )
        options = replace(options, json_schema=schema, dtype=None, stop=(), stop_regex=())
        reply, values = await self._chat(messages, options, None), []
        for text in reply.texts:
            try:
                values.append(json.loads(text)["value"])
            except (ValueError, KeyError, TypeError) as error:
                raise unusable(text, error) from None
        return reply, values


def conversation(transcript: Transcript) -> tuple[Messages, str]:
    """The messages, and how the reply has begun. Text without any roles is one user message."""
    if not transcript.has_turns:
        return [{"role": "user", "content": transcript.text}], ""
    if transcript.role != "assistant" or transcript.loose.strip():
        raise UnsupportedError(
            "A chat model reads only messages, and writes only its own. Put all text inside "
            "roles, and each gen or select inside assistant(...)."
        )
    return transcript.messages(), transcript.content.lstrip()


def refuse_method(method: ChoicesSamplingMethod) -> None:
    if method is not token_length_normalized:
        raise UnsupportedError(
            "This model reports no log-probabilities for the choices, so choices_method cannot "
            "apply. Remove it.",
            "choices_method",
        )


def closed_schema(schema: Any, require_all: bool) -> Any:
    """A copy whose objects have only the properties that they list, as the APIs demand."""
    if isinstance(schema, list):
        return [closed_schema(part, require_all) for part in schema]
    if not isinstance(schema, dict):
        return schema
    notes = ("default", "title", "description") if "$ref" in schema else ("default",)
    copy = {key: value for key, value in schema.items() if key not in notes}
    for key in copy.keys() & {"items", "prefixItems", "anyOf", "oneOf", "allOf"}:
        copy[key] = closed_schema(copy[key], require_all)
    for key in copy.keys() & {"properties", "$defs", "definitions"}:
        copy[key] = {name: closed_schema(part, require_all) for name, part in copy[key].items()}
    if "properties" in copy:
        copy.setdefault("additionalProperties", False)
        if require_all:
            copy["required"] = [*dict.fromkeys([*copy["properties"], *copy.get("required", ())])]
    return copy


def _spell(value: Any, dtype: str) -> str:
    if dtype == "float" and isinstance(value, float):
        return format(Decimal(repr(value)), "f")
    return json.dumps(value, ensure_ascii=False) if dtype == "str" else str(value)
