"""Renders a conversation, and chooses the parsers for its reply."""

from collections.abc import Mapping, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any

from msgspec.structs import replace

from headrace.api.inputs.options import ChatOptions
from headrace.api.inputs.prepared import ParserConfig
from headrace.contract.errors import InvalidRequestError
from headrace.text.chat import harmony_prompt
from headrace.text.chat.effort import fix_effort, fix_switch, system_stops_thinking
from headrace.text.chat.gemma_prompt import keep_turns_open
from headrace.text.chat.images import (
    close_up,
    image_text,
    move_past,
    result_ending,
    with_images_last,
    write_images,
)
from headrace.text.chat.lost_messages import check_none_lost
from headrace.text.chat.messages import Message, read_messages
from headrace.text.chat.template import Messages, as_parts
from headrace.text.chat.template_fixes import fix_conversation, is_native, without_first_system
from headrace.text.chat.tool_schemas import spell_out_schemas
from headrace.text.chat.tools import read_tools
from headrace.text.parsers.harmony import is_harmony, place_after
from headrace.text.parsers.reasoning import ANALYSIS_CHANNEL, ThinkingFormat, thinking_format
from headrace.text.parsers.tool_formats import HARMONY, HERMES, tool_format
from headrace.text.tokenizer.files import resolve_chat_template
from headrace.text.tokenizer.tokenizer import Tokenizer

if TYPE_CHECKING:
    from headrace.text.parsers.response_template import ResponseTemplate


class ChatRenderer:
    """Renders all the conversations of one call, which share a template and tools."""

    def __init__(
        self,
        tokenizer: Tokenizer,
        reasoning_parser: str | None,
        tool_call_parser: str | None,
        variables: Mapping[str, Any] | None,
        options: ChatOptions,
    ) -> None:
        self.tools = read_tools(
            options.get("tools"),
            options.get("tool_choice"),
            options.get("parallel_tool_calls") is not False,
        )
        source = options.get("chat_template")
        source = None if source is None else resolve_chat_template(source)
        self._tokenizer = tokenizer
        self._template = tokenizer.template(source, with_tools=self.tools is not None)
        is_own = source is None and not is_harmony(self._template.source)
        response = tokenizer.response_template if is_own else None
        self._thinking = find_thinking(reasoning_parser, response, self._template.source)
        format = response.tools() if response and self.tools and not tool_call_parser else None
        format = format or tool_format(tool_call_parser, self._template.source)
        self._tool_format = format or HERMES
        self._native_tools = format is not None and is_native(self._template, format)
        variables = {**tokenizer.special_tokens_map, **(variables or {})}
        self._is_harmony = (
            is_harmony(self._template.source)
            or format is HARMONY
            or self._thinking is ANALYSIS_CHANNEL
        )
        if self._is_harmony:
            variables = harmony_prompt.fix_variables(variables)
        self._variables = fix_effort(fix_switch(variables, self._template), self._template)
        self._moves_system = not self.tools and system_stops_thinking(
            self._variables, self._template
        )
        self._continue_final_message = options.get("continue_final_message", False)
        add_prompt = options.get("add_generation_prompt")
        self._add_generation_prompt = (
            not self._continue_final_message if add_prompt is None else add_prompt
        )
        self._content_format = options.get("chat_template_content_format", "auto")
        if self._content_format not in ("auto", "string", "openai"):
            raise InvalidRequestError(
                "chat_template_content_format must be 'auto', 'string' or 'openai'.",
                "chat_template_content_format",
            )

    def render(
        self, conversation: Sequence[Message], placeholder: str | None = None
    ) -> tuple[str, ParserConfig]:
        """The prompt, as `Tokenizer.encode_quoted` takes it, and how to parse the reply.

        `placeholder` is written before each mark that `take_images` has left.
        """
        messages = read_messages(conversation, self._template)
        last_content = messages[-1]["content"]
        for message in messages:
            if placeholder:
                message["content"] = close_up(message["content"])
            if message["role"] in ("user", "tool"):  # their text must not be able to end a turn
                message["content"] = self._tokenizer.quote(message["content"])
        try:
            text = self._render(messages, placeholder, self._native_tools)
        except InvalidRequestError:
            if not self._native_tools:
                raise
            # Some templates fail on a valid tool or result, such as a tool with no description.
            text = self._render(messages, placeholder, native=False)
        return text, self._parser_config(text, last_content if self._continue_final_message else "")

    def _render(self, messages: Messages, placeholder: str | None, native: bool) -> str:
        definitions = self.tools.definitions if self.tools else []
        if definitions and native and self._template.tool_variable:
            definitions = spell_out_schemas(definitions, self._template)
        if self._is_harmony and native:
            messages = harmony_prompt.fix_messages(messages)
            definitions = harmony_prompt.fix_tools(definitions)
        messages = fix_conversation(
            messages,
            definitions,
            self._template,
            self._tool_format,
            native,
            self._continue_final_message,
        )
        if self._moves_system:
            messages = without_first_system(messages)
        ending = result_ending(self._template) if placeholder else ""
        if ending:
            messages = [*map(with_images_last, messages)]
        write = partial(self._write, definitions if native and self._template.tool_variable else [])
        text = write(self._with_images(messages, placeholder) if placeholder else messages)
        if self._template.renders("user"):  # or else it is not made to write messages as they are
            check_none_lost(messages, text, write)
        if self._is_harmony:
            text = harmony_prompt.write_preambles(text)
        text = keep_turns_open(text, self._template)
        if ending:
            text = move_past(text, image_text(self._template) or "", ending)
        if self.tools and (name := self.tools.callable[0].name).isascii() and name not in text:
            raise InvalidRequestError(
                "The chat template leaves the tools out of this conversation. Change the "
                "messages, or give another chat_template.",
                "tools",
            )
        return text

    def _write(self, tools: list[dict[str, Any]], messages: Messages) -> str:
        if self._content_format == "openai" or (
            self._content_format == "auto" and self._template.needs_parts
        ):
            messages = as_parts(messages)
        return self._template.render(
            messages,
            self._variables,
            tools=tools,
            add_generation_prompt=self._add_generation_prompt,
            continue_final_message=self._continue_final_message,
        )

    def _with_images(self, messages: Messages, placeholder: str) -> Messages:
        written = image_text(self._template) or ""
        if placeholder not in written:
            return write_images(messages, placeholder, as_parts=False)
        return write_images(messages, written, as_parts=self._content_format != "string")

    def _parser_config(self, prompt: str, reply_so_far: str) -> ParserConfig:
        thinking, opened = thinking_after_prompt(self._thinking, prompt, reply_so_far)
        config = ParserConfig(thinking, opened, self._variables.get("enable_thinking") is False)
        if self._is_harmony:
            config = replace(config, chat_place=place_after(prompt))
        if self.tools is None:
            return config
        return replace(
            config,
            tools=self._tool_format,
            tool_schemas={function.name: function.parameters for function in self.tools.callable},
            parallel_tool_calls=self.tools.parallel,
        )


def find_thinking(
    parser: str | None, response: "ResponseTemplate | None", chat_template: str
) -> ThinkingFormat | None:
    follows_response = parser is None and not is_harmony(chat_template)
    declared = response.thinking() if response and follows_response else None
    return declared or thinking_format(parser, chat_template)


def thinking_after_prompt(
    format: ThinkingFormat | None, prompt: str, reply_so_far: str = ""
) -> tuple[ThinkingFormat | None, bool]:
    """The format of thinking that the reply may start with, and whether the prompt opened it."""
    if format is None:
        return None, False
    if format is ANALYSIS_CHANNEL:
        place = place_after(prompt)
        return None if place == "answer" else format, place == "thinking"
    if prompt.rstrip().endswith(format.start) or (
        reply_so_far.rfind(format.start.strip()) > reply_so_far.rfind(format.end)
    ):
        return format, True
    finished = bool(reply_so_far) or prompt.rstrip().endswith(format.end)
    return None if finished else format, False
