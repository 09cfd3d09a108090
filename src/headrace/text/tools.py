"""Tool definitions, the formats that models call them in, and prompts for models without one."""

import re
from collections.abc import Mapping, Sequence
from itertools import groupby
from typing import Annotated, Any, Literal, NamedTuple

import msgspec
from msgspec import Meta, Struct

from headrace.contract.errors import InvalidRequestError, SettingsError
from headrace.text.messages import plain_data
from headrace.text.template import to_json

MAX_TOOLS = 1024

ToolChoice = Literal["none", "auto", "required"] | Mapping[str, Any]


class ToolFormat(NamedTuple):
    """How calls are written: `before`, calls with `between` them, then `after`."""

    marker: str  # announces calls
    before: str
    call: str  # the text before a call's arguments, with NAME for the function's name
    call_end: str
    between: str
    after: str
    tokens: tuple[str, ...]  # markup that may be single tokens
    bare: bool = False  # a reply may open with a call and no marker


HERMES = ToolFormat(
    marker="<tool_call>",
    before="<tool_call>\n",
    call='{"name": "NAME", "arguments": ',
    call_end="}",
    between="\n</tool_call>\n<tool_call>\n",
    after="\n</tool_call>",
    tokens=("<tool_call>", "</tool_call>"),
)
LLAMA3 = ToolFormat(
    marker="<|python_tag|>",
    before="",
    call='{"name": "NAME", "parameters": ',
    call_end="}",
    between="; ",
    after="",
    tokens=("<|python_tag|>",),
    bare=True,
)
MISTRAL = ToolFormat(
    marker="[TOOL_CALLS]",
    before="[TOOL_CALLS] [",
    call='{"name": "NAME", "arguments": ',
    call_end="}",
    between=", ",
    after="]",
    tokens=("[TOOL_CALLS]", "[CALL_ID]", "[ARGS]"),
)
MISTRAL_ARGS = MISTRAL._replace(
    before="[TOOL_CALLS]", call="NAME[ARGS]", call_end="", between="[TOOL_CALLS]", after=""
)
_BY_NAME = {"hermes": HERMES, "qwen": HERMES, "llama3_json": LLAMA3, "mistral": MISTRAL}


def tool_format(parser: str | None, template: str) -> ToolFormat | None:
    """The format that the template teaches. None if it shows no tools in a format we can read."""
    if parser is not None and parser not in _BY_NAME:
        raise SettingsError(
            f"Unknown tool_call_parser {parser!r}. Use one of {', '.join(_BY_NAME)}, or leave it "
            "out to follow the chat template."
        )
    if not re.search(r"\btools\b", template):
        return None
    if parser == "mistral" or (parser is None and MISTRAL.marker in template):
        return MISTRAL_ARGS if "[ARGS]" in template else MISTRAL
    if parser is not None:
        return _BY_NAME[parser]
    if HERMES.marker in template and not re.search("<function=|<arg_key>", template):
        return HERMES
    return LLAMA3 if "<|start_header_id|>" in template and '"parameters"' in template else None


class Function(Struct, frozen=True):
    name: Annotated[str, Meta(pattern=r"\A[\w.:/-]{1,128}\Z")]
    description: str | None = None
    parameters: dict[str, Any] | None = None
    strict: bool | None = None


class _Tool(Struct):
    function: Function
    type: Literal["function"] = "function"


class Toolset(Struct, frozen=True):
    definitions: list[dict[str, Any]]  # as the user wrote them, for the template
    callable: list[Function]
    required: bool
    parallel: bool


def read_tools(
    tools: Sequence[Mapping[str, Any]] | None, choice: ToolChoice | None, parallel: bool
) -> Toolset | None:
    """None when no tool may be called."""
    definitions = plain_data(tools or [], "tools")
    try:
        listed = msgspec.convert(definitions, Annotated[list[_Tool], Meta(max_length=MAX_TOOLS)])
    except msgspec.ValidationError as error:
        raise InvalidRequestError(
            f'tools must be like [{{"type": "function", "function": {{"name": ...}}}}]: {error}.',
            "tools",
        ) from None
    functions = {tool.function.name: tool.function for tool in listed}
    if len(functions) < len(listed):
        raise InvalidRequestError("Two tools have the same name. Rename one.", "tools")
    if choice is None or choice in ("auto", "none"):
        offered = functions and choice != "none"
        return Toolset(definitions, [*functions.values()], False, parallel) if offered else None
    if not functions:
        raise InvalidRequestError("tool_choice asks for a call, but gives no tools.", "tool_choice")
    if choice == "required":
        return Toolset(definitions, [*functions.values()], True, parallel)
    try:
        return Toolset(
            definitions, [functions[msgspec.convert(choice, _Tool).function.name]], True, False
        )
    except (msgspec.ValidationError, KeyError):
        raise InvalidRequestError(
            f"tool_choice is {choice!r:.200}. Use 'none', 'auto', 'required', or "
            '{"type": "function", "function": {"name": ...}} with a name from tools.',
            "tool_choice",
        ) from None


def spell_out_tools(
    messages: list[dict[str, Any]], definitions: list[dict[str, Any]]
) -> list[dict[str, Any]]:
    """Tools, calls and results as ordinary text, for a template that would leave them out."""
    spelled: list[dict[str, Any]] = []
    for are_results, run in groupby(messages, lambda message: message["role"] == "tool"):
        if are_results:
            results = (f"<tool_response>\n{m['content']}\n</tool_response>" for m in run)
            spelled.append({"role": "user", "content": "\n".join(results)})
        else:
            spelled += map(_spell_out_calls, run)
    if not definitions:
        return spelled
    listing = "\n".join(map(to_json, definitions))
    example = _spell_call("the function's name", {"parameter": "value"})
    guide = f"You can call these functions:\n<tools>\n{listing}\n</tools>\nTo call one, write:\n"
    first, *rest = spelled
    if first["role"] in ("system", "developer"):
        return [first | {"content": f"{first['content']}\n\n{guide}{example}"}, *rest]
    return [{"role": "system", "content": guide + example}, *spelled]


def _spell_out_calls(message: dict[str, Any]) -> dict[str, Any]:
    functions = (call["function"] for call in message.get("tool_calls", ()))
    parts = [message["content"], *(_spell_call(f["name"], f["arguments"]) for f in functions)]
    kept = {key: value for key, value in message.items() if key != "tool_calls"}
    return kept | {"content": "\n".join(filter(None, parts))}


def _spell_call(name: str, arguments: Any) -> str:
    return HERMES.before + to_json({"name": name, "arguments": arguments}) + HERMES.after
