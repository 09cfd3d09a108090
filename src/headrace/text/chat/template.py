"""Chat templates: sandboxed Jinja, in the dialect that Hugging Face checkpoints are written in."""

import re
from collections.abc import Callable, Mapping
from datetime import datetime
from functools import cache, cached_property, lru_cache
from typing import TYPE_CHECKING, Any, NoReturn

from headrace.contract.errors import InvalidRequestError
from headrace.text.chat.samples import (
    SENTINEL,
    TEXT_AND_CALL,
    expected_texts,
    sample_messages,
    sample_tool,
)
from headrace.text.json_data import to_json

if TYPE_CHECKING:
    from jinja2 import Environment

Messages = list[dict[str, Any]]
Renders = Callable[..., bool]  # `ChatTemplate.renders`, with `with_tools` already chosen

_RESERVED_VARIABLES = ("messages", "tools", "add_generation_prompt", "continue_final_message")
BLANK_TOKENS: dict[str, Any] = {"bos_token": "", "eos_token": ""}


class ChatTemplate:
    """A compiled template. What it supports is found by rendering sample conversations."""

    def __init__(self, source: str) -> None:
        from jinja2 import TemplateSyntaxError

        from headrace.text.chat.early_exits import add_early_exits

        self.source = source
        self._probed: dict[tuple[tuple[str, ...], bool, bool], bool] = {}
        self.quoted_words = frozenset(re.findall(r"""(?<=['"])\w+(?=['"])""", source))
        try:
            self._compiled = _environment().from_string(
                add_early_exits(_environment().parse(source))
            )
        except TemplateSyntaxError as error:
            raise InvalidRequestError(
                f"Line {error.lineno} of the chat template is not valid Jinja: {error.message} "
                "Repair it, or give another chat_template.",
                "chat_template",
            ) from None
        except (SyntaxError, RecursionError) as error:  # from the Python that Jinja generates
            raise InvalidRequestError(
                f"The chat template cannot be compiled: {error}. Repair it, or give another "
                "chat_template.",
                "chat_template",
            ) from None

    @cached_property
    def variables(self) -> frozenset[str]:
        """The names of the variables that the template reads."""
        from jinja2.nodes import Name

        names = _environment().parse(self.source).find_all(Name)
        return frozenset(name.name for name in names if name.ctx == "load")

    @cached_property
    def tool_variable(self) -> str | None:
        """The variable that the template reads tool definitions from, if any."""
        return next((name for name in ("tools", "xml_tools") if name in self.variables), None)

    @property
    def reads_tools(self) -> bool:
        """Whether the template reads tool definitions, from a variable or from a message."""
        return self.tool_variable is not None or "tools" in self.quoted_words

    @cached_property
    def needs_parts(self) -> bool:
        """Whether the template takes content only as a list of parts, not as a string."""
        return not self._renders(("user",), False, False) and self._renders(("user",), False, True)

    @cached_property
    def _no_tools(self) -> list[Any] | None:
        """Templates made for tool use alone loop over the tools, even when there are none."""
        question = sample_messages(["user"])
        return [] if self._fails(question, None) and not self._fails(question, []) else None

    @cached_property
    def _needs_thinking(self) -> bool:
        """Whether the template refuses a reply that has no thinking, not even an empty one."""
        sample, tools = sample_messages(["user", "assistant", "user"]), self._no_tools
        return self._fails(sample, tools) and not self._fails(_with_thinking(sample), tools)

    def _fails(self, messages: Messages, tools: list[Any] | None) -> bool:
        try:
            self._run(BLANK_TOKENS | {"messages": messages, "tools": tools})
        except Exception:
            return True
        return False

    def _run(self, variables: Mapping[str, Any]) -> str:
        return self._compiled.render({"documents": None, **variables})

    def renders(self, *kinds: str, with_tools: bool = False) -> bool:
        """Whether all of a sample conversation reaches the prompt. `samples` names the kinds."""
        with_tools = with_tools and self.tool_variable is not None
        return self._renders(kinds, with_tools, self.needs_parts)

    def _renders(self, kinds: tuple[str, ...], with_tools: bool, parts: bool) -> bool:
        key = kinds, with_tools, parts
        if key not in self._probed:
            sample, tools = sample_messages(kinds), [sample_tool()] if with_tools else []
            text = self.render_or_empty(
                as_parts(sample) if parts else sample,
                BLANK_TOKENS,
                tools=tools,
                add_generation_prompt=False,
            )
            expected = [*expected_texts(sample), *(tool["function"]["name"] for tool in tools)]
            self._probed[key] = all(part in text for part in expected)
            if TEXT_AND_CALL in kinds:  # Gemma 4 writes the text after the call's result
                places = [text.find(message["content"]) for message in sample]
                self._probed[key] &= places == sorted(places)
        return self._probed[key]

    def render_or_empty(
        self, messages: Messages, variables: Mapping[str, Any], **options: Any
    ) -> str:
        try:
            return self.render(messages, variables, **options)
        except InvalidRequestError:
            return ""

    def render(
        self,
        messages: Messages,
        variables: Mapping[str, Any],
        *,
        tools: list[dict[str, Any]] | None = None,
        add_generation_prompt: bool = True,
        continue_final_message: bool = False,
    ) -> str:
        if add_generation_prompt and continue_final_message:
            raise InvalidRequestError(
                "add_generation_prompt starts a new message and continue_final_message extends "
                "the last one. Set only one of them.",
                "continue_final_message",
            )
        for name in _RESERVED_VARIABLES:
            if name in variables:
                raise InvalidRequestError(
                    f"chat_template_kwargs cannot set {name!r}. Pass it as an argument of its own.",
                    "chat_template_kwargs",
                )
        if continue_final_message:
            messages = [*messages[:-1], _with_sentinel(messages[-1])]
        own: dict[str, Any] = {
            "messages": _with_thinking(messages) if self._needs_thinking else messages,
            "tools": self._no_tools,
            "add_generation_prompt": add_generation_prompt,
        }
        if tools:
            own[self.tool_variable or "tools"] = tools
        try:
            text = self._run({**variables, **own})
        except Exception as error:  # a template is a program, and can fail like any other
            raise _refusal(error) from None
        text = _without_surrogates(text)
        return _cut_at_sentinel(text) if continue_final_message else text


@lru_cache(maxsize=16)
def compile_template(source: str) -> ChatTemplate:
    return ChatTemplate(source)


def as_parts(messages: Messages) -> Messages:
    """The messages, with each content string wrapped in a list of one text part."""
    return [
        m | {"content": [{"type": "text", "text": m["content"]}]}
        if isinstance(m["content"], str)
        else m
        for m in messages
    ]


def _with_thinking(messages: Messages) -> Messages:
    return [{"reasoning_content": ""} | m if m["role"] == "assistant" else m for m in messages]


def _refusal(error: Exception) -> InvalidRequestError:
    if missing := re.fullmatch(r"'(\w+)' is undefined", str(error)):
        return InvalidRequestError(
            f"The chat template needs a variable named {missing[1]}. Give it in "
            "chat_template_kwargs, or give another chat_template.",
            "chat_template_kwargs",
        )
    return InvalidRequestError(
        f"The chat template refused these messages: {str(error).rstrip('.')}. Change them, give "
        "another chat_template, or send a plain prompt.",
        "messages",
    )


def _without_surrogates(text: str) -> str:
    """Half of a surrogate pair, which JavaScript leaves when it cuts a string, becomes U+FFFD."""
    return text.encode("utf-16-le", "surrogatepass").decode("utf-16-le", "replace")


def _with_sentinel(message: dict[str, Any]) -> dict[str, Any]:
    content = message["content"]
    mark = SENTINEL if isinstance(content, str) else [{"type": "text", "text": SENTINEL}]
    return message | {"content": content + mark}


def _cut_at_sentinel(text: str) -> str:
    kept, mark, _ = text.rpartition(SENTINEL)
    if not mark:
        raise InvalidRequestError(
            "The chat template leaves out the last message, so it cannot be continued.",
            "continue_final_message",
        )
    return kept


@cache
def _environment() -> "Environment":
    # Importing jinja2 takes 50 ms, which plain prompts need not pay.
    from jinja2 import TemplateError, nodes
    from jinja2.ext import Extension
    from jinja2.parser import Parser
    from jinja2.sandbox import ImmutableSandboxedEnvironment

    class Generation(Extension):
        """`{% generation %}` marks the assistant's text for training. Render it as is."""

        tags = {"generation"}  # noqa: RUF012

        def parse(self, parser: Parser) -> list[nodes.Node]:
            next(parser.stream)
            return parser.parse_statements(("name:endgeneration",), drop_needle=True)

    def raise_exception(message: str) -> NoReturn:
        raise TemplateError(message)

    environment = ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols", Generation]
    )
    environment.filters["tojson"] = to_json
    environment.globals["raise_exception"] = raise_exception
    environment.globals["strftime_now"] = lambda pattern: datetime.now().strftime(pattern)
    return environment
