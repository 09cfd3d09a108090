"""The keyword arguments of `generate` and `chat`."""

import os
from collections.abc import Mapping, Sequence
from typing import Any, Literal, TypedDict

from headrace.contract.adapters import LoRARequest
from headrace.contract.errors import InvalidRequestError
from headrace.contract.params import SamplingParams
from headrace.media.access import Trust
from headrace.text.chat.tools import ToolChoice

Params = SamplingParams | Sequence[SamplingParams | None] | None


class Options(TypedDict, total=False):
    priority: int | Sequence[int] | None  # lower goes first
    lora_request: LoRARequest | Sequence[LoRARequest | None] | None
    cache_salt: str | None  # chosen by the caller
    tenant: str  # chosen by a server, for each of its tenants
    add_special_tokens: bool | None  # None: yes for text; no for chat, whose template has them
    separate_reasoning: bool | None  # None: yes for chat; for text, if `reasoning_parser` is set
    mm_processor_kwargs: Mapping[str, Any] | None  # changes to the image processor's settings
    trust_media_urls: Trust  # "public" in `LLM`, and otherwise False


class ChatOptions(Options, total=False):
    chat_template: str | None
    chat_template_content_format: Literal["auto", "string", "openai"]
    add_generation_prompt: bool | None  # None: unless the final message is continued
    continue_final_message: bool
    tools: Sequence[Mapping[str, Any]] | None
    tool_choice: ToolChoice | None
    parallel_tool_calls: bool


_BOOLEAN = (bool | None, "True or False")
_TYPES: dict[str, tuple[Any, str]] = {
    "use_tqdm": _BOOLEAN,
    "use_activation": _BOOLEAN,
    "add_special_tokens": _BOOLEAN,
    "separate_reasoning": _BOOLEAN,
    "add_generation_prompt": _BOOLEAN,
    "continue_final_message": _BOOLEAN,
    "parallel_tool_calls": _BOOLEAN,
    "chat_template": (str | os.PathLike | None, "Jinja text, or the path of a file of it"),
    "chat_template_kwargs": (Mapping | None, "a dict"),
    "mm_processor_kwargs": (Mapping | None, "a dict"),
    "trust_media_urls": (bool | str | None, 'True, False or "public"'),
    "tokenization_kwargs": (Mapping | None, "a dict"),
    **dict.fromkeys(("prompt_name", "instruction"), (str | None, "text")),
}
_ADVICE = {
    "stream": "Call stream or stream_chat.",
    "enable_thinking": "Put it in chat_template_kwargs.",
    "request_id": "Requests need none: cancel the call, or close the stream, to abort one.",
    **dict.fromkeys(("dimensions", "use_activation"), "Put it in PoolingParams."),
    **dict.fromkeys(SamplingParams.__struct_fields__, "Put it in SamplingParams."),
}


def scope_of(tenant: str, salt: Any) -> str:
    """The `Prompt.cache_scope` for this `tenant` and `cache_salt`."""
    if not isinstance(salt := salt or "", str) or len(salt) > 1024:
        raise InvalidRequestError(
            "cache_salt must be a string of at most 1024 characters.", "cache_salt"
        )
    return ascii((tenant, salt)) if tenant or salt else ""  # no salt can imitate another's scope


def is_scope_of(tenant: str | None, scope: str) -> bool:
    """Whether `scope_of` gives `scope` for this tenant, with some salt. None stands for all."""
    return tenant is None or (scope or ascii(("", ""))).startswith(f"({tenant!a}, ")


def check_options(options: Mapping[str, Any], known: frozenset[str]) -> None:
    for name, value in options.items():
        if name not in known:
            advice = _ADVICE.get(name) or f"The keywords are {', '.join(sorted(known))}."
            raise TypeError(f"Unknown argument {name!r}. {advice}")
        check_type(name, value)


def check_type(name: str, value: Any) -> None:
    is_misspelled = name == "trust_media_urls" and isinstance(value, str) and value != "public"
    if name in _TYPES and (is_misspelled or not isinstance(value, _TYPES[name][0])):
        wanted = _TYPES[name][1]
        raise InvalidRequestError(f"{name} has the value {value!r:.80}; it must be {wanted}.", name)
