"""What a request to the Responses API may hold."""

from collections.abc import Mapping
from typing import ClassVar

from msgspec import field

from headrace.server.fields import Fields, Refused
from headrace.server.openai.conversation import REFUSED_SERVICES, ConversationFields
from headrace.server.openai.items import Item
from headrace.server.openai.sampling import HINTS, ResponseFormat
from headrace.server.thinking import Effort

_STATELESS = Refused("This server keeps nothing. Send the whole conversation in input.")
_CHAT_ONLY = Refused("Use /v1/chat/completions.")


class _Text(Fields):
    refused: ClassVar[Mapping[str, Refused]] = {"verbosity": REFUSED_SERVICES["verbosity"]}

    format: ResponseFormat | None = None


class _Reasoning(Fields):
    refused: ClassVar[Mapping[str, Refused]] = {
        **dict.fromkeys(
            ("summary", "generate_summary"),
            Refused("The reasoning comes whole. Set it to auto.", ("auto",)),
        ),
        "context": Refused("The chat template decides which reasoning is kept.", ("auto",)),
        "mode": Refused("Set effort instead.", ("standard",)),
        "experimental": Refused("Remove it."),
    }

    effort: Effort | None = None


class _CacheOptions(Fields):
    hints = frozenset({"mode", "ttl", "comparison_response_id"})

    prewarm: bool = False


class ResponseFields(ConversationFields, kw_only=True):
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
    # `max_tool_calls` counts only the tools that OpenAI runs itself.
    hints = HINTS | {"max_tool_calls", "access_programs", "client_metadata"}

    input: str | list[Item]
    instructions: str | None = None
    max_output_tokens: int | None = None
    text: _Text = field(default_factory=_Text)
    reasoning: _Reasoning = field(default_factory=_Reasoning)
    prompt_cache_options: _CacheOptions = field(default_factory=_CacheOptions)
    include: list[str] = []  # noqa: RUF012
    metadata: dict[str, str] = {}  # noqa: RUF012
