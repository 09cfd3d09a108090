"""Works around the limits of chat templates, so that no message or tool is left out of a prompt."""

from functools import partial
from itertools import groupby, pairwise, takewhile
from typing import Any

from headrace.text.chat import smollm2_prompt
from headrace.text.chat.call_fixes import fix_calls, order_results
from headrace.text.chat.samples import CALL, EMPTY_REPLY
from headrace.text.chat.template import ChatTemplate, Messages, Renders
from headrace.text.chat.tool_prompt import calls_as_text, describe_tools, results_as_text
from headrace.text.json_data import to_json
from headrace.text.parsers.tool_formats import DEEPSEEK_V31, SMOLLM2, ToolFormat

# A temporary role. `_merge_user_turns` joins these messages and adjacent user messages into one.
_AS_USER = "as_user"
_SYSTEM_ROLES = ("system", "developer")
# What the assistant says where a template insists that it says something.
_PLACEHOLDER_REPLY = {"role": "assistant", "content": "OK."}


def fix_conversation(
    messages: Messages,
    definitions: list[dict[str, Any]],
    template: ChatTemplate,
    format: ToolFormat,
    native: bool,
    continued: bool = False,
) -> Messages:
    """Rewrite `messages` into a form that `template` renders in full.

    `native` means that the template itself writes tools or calls in `format`. The tool definitions,
    calls and results that it does not write go into the messages as ordinary text. `continued`
    means that the reply extends the last message.
    """
    renders = partial(template.renders, with_tools=native and bool(definitions))
    if not continued and (native or format is not SMOLLM2):  # SmolLM2's results name their tools
        messages = order_results(messages)
    if not native and format is SMOLLM2:
        messages = smollm2_prompt.results_as_text(messages, _AS_USER, definitions)
    elif not native or _drops_results(messages, renders):
        messages = results_as_text(messages, _AS_USER, may_call=bool(definitions))
    if native and renders("user", CALL):
        messages = fix_calls(messages, renders)
    else:
        messages = [calls_as_text(m, format if definitions else None) for m in messages]
    if definitions and not (native and template.tool_variable):
        messages = _add_tools(messages, definitions, format, native and template.reads_tools)
    if not renders("user"):  # then samples show nothing about this template
        return _merge_user_turns(messages, always=False)
    messages = _place_later_system(_developer_as_system(messages, renders), renders)
    messages = _place_first_system(_open_with_user(messages, renders), renders)
    messages = _merge_user_turns(messages, always=not renders("user", "user"))
    if renders("user", "assistant", "user"):
        messages = _fix_replies(messages, renders, continued)
    return messages


def is_native(template: ChatTemplate, format: ToolFormat) -> bool:
    """For `fix_conversation`. DeepSeek-V3.1's template writes calls and results, but no tools.

    Earlier ones also write calls, but only in a message whose content is null.
    """
    has_format = format is DEEPSEEK_V31 and format.marker in template.source
    return template.reads_tools or (has_format and template.renders("user", CALL, "tool"))


def without_first_system(messages: Messages) -> Messages:
    """Join the system messages that open a conversation to its first user turn."""
    opening = [*takewhile(lambda message: message["role"] == "system", messages)]
    moved = [*map(_system_as_user, opening), *messages[len(opening) :]]
    return _merge_user_turns(moved, always=False)


def _drops_results(messages: Messages, renders: Renders) -> bool:
    """Some templates write a result only as part of the call before it."""
    follow_calls = all(
        "tool_calls" in before or before.get("role") == "tool"
        for before, message in pairwise([{}, *messages])
        if message["role"] == "tool"
    )
    keeps_them = follow_calls and renders("user", CALL, "tool")
    keeps_them = keeps_them or renders("user", "assistant", "tool")
    return renders("user", "assistant", "user") and not keeps_them


def _add_tools(
    messages: Messages, definitions: list[dict[str, Any]], format: ToolFormat, native: bool
) -> Messages:
    """Put the tools in the system message: in its `tools` field if `native`, else in its text."""
    first, *rest = messages
    if first["role"] not in _SYSTEM_ROLES:
        first, rest = {"role": "system", "content": ""}, [*messages]
    if native:
        return [first | {"tools": to_json([tool["function"] for tool in definitions])}, *rest]
    if format is SMOLLM2:
        description = smollm2_prompt.describe_tools(definitions)
        start = len([*takewhile(lambda message: message["role"] in _SYSTEM_ROLES, rest)])
        rest[start:start] = smollm2_prompt.EXAMPLE_TURNS
    else:
        description = describe_tools(definitions, format)
    return [first | {"content": _joined([first["content"], description])}, *rest]


def _developer_as_system(messages: Messages, renders: Renders) -> Messages:
    """A template that has the developer role may still take it only in the first message."""
    roles = [message["role"] for message in messages]
    if "developer" not in roles or (
        renders("developer", "user")
        and ("developer" not in roles[1:] or renders("user", "assistant", "developer", "user"))
    ):
        return messages
    return [m | {"role": "system"} if m["role"] == "developer" else m for m in messages]


def _place_later_system(messages: Messages, renders: Renders) -> Messages:
    """Where only the first message may be a system message, join or convert the others."""
    roles = [message["role"] for message in messages]
    if "system" not in roles[1:] or renders("system", "user", "assistant", "system", "user"):
        return messages
    leading = next((i for i, role in enumerate(roles) if role != "system"), len(roles))
    merged = [messages[0] | {"content": _joined([m["content"] for m in messages[:leading]])}]
    return [*merged[:leading], *map(_system_as_user, messages[leading:])]


def _open_with_user(messages: Messages, renders: Renders) -> Messages:
    """Add an empty user turn, for a template that needs one first or needs one somewhere."""
    opening = [*takewhile(lambda message: not _is_user(message), messages)]
    start = next((i for i, m in enumerate(opening) if m["role"] not in _SYSTEM_ROLES), None)
    if start is None:
        return messages
    # Llama 3 writes any first message as the user's. Only a call, which is lost, reveals that.
    kinds = [CALL, "assistant"] if any(map(_is_reply, opening)) else [CALL]
    rest = ["user"] if len(opening) < len(messages) else []
    if any(renders("user", kind) and not renders(kind, *rest) for kind in kinds):
        return [*messages[:start], {"role": "user", "content": ""}, *messages[start:]]
    return messages


def _place_first_system(messages: Messages, renders: Renders) -> Messages:
    """Move a first system message that the template would refuse or skip into a user turn."""
    first, *rest = messages
    if first["role"] != "system":
        return messages
    if all(message["role"] == "system" for message in rest) and not renders("system"):
        return [*map(_system_as_user, messages)]
    if not renders("system", "user"):
        return [_system_as_user(first), *rest]
    # Some templates put it in the last user turn, and only if that turn ends the conversation.
    users = [i for i, message in enumerate(rest) if _is_user(message)]
    last = users[-1] if users else 0
    if rest and not _is_user(rest[-1]) and not renders("system", "user", "assistant"):
        return [*rest[:last], _system_as_user(first), *rest[last:]]
    return messages


def _system_as_user(message: dict[str, Any]) -> dict[str, Any]:
    return message | {"role": _AS_USER} if message["role"] == "system" else message


def _merge_user_turns(messages: Messages, always: bool) -> Messages:
    """Join adjacent user messages: `always`, or else where one of them had another role."""
    merged: Messages = []
    for are_users, group in groupby(messages, _is_user):
        run = [*group]
        if any(m["role"] == _AS_USER for m in run) or (always and are_users and len(run) > 1):
            run = [{"role": "user", "content": _joined([m["content"] for m in run])}]
        merged += run
    return merged


def _fix_replies(messages: Messages, renders: Renders, continued: bool) -> Messages:
    """Many templates want exactly one reply between user turns, not counting calls and results."""
    join = not renders("user", "assistant", "assistant")
    add = renders("user", CALL, "tool") and not renders("user", CALL, "tool", "user")
    runs = [[*run] for _, run in groupby(messages, _is_user)]
    fixed: Messages = []
    for i, run in enumerate(runs):
        replies = [message for message in run if _is_reply(message)]
        if join and len(replies) > 1:
            whole = replies[-1] | {"content": _joined([reply["content"] for reply in replies])}
            last = max(at for at, message in enumerate(run) if _is_reply(message))
            run = [*(m for m in run[:last] if not _is_reply(m)), whole, *run[last + 1 :]]
        elif add and not replies and run[0]["role"] != "user" and 0 < i < len(runs) - 1:
            run.append(_PLACEHOLDER_REPLY)
        fixed += run
    if not renders("user", EMPTY_REPLY, "user"):
        for i, message in enumerate(fixed[:-1] if continued else fixed):
            if _is_reply(message) and not message["content"]:
                fixed[i] = message | _PLACEHOLDER_REPLY
    return fixed


def _is_user(message: dict[str, Any]) -> bool:
    return message["role"] in ("user", _AS_USER)


def _is_reply(message: dict[str, Any]) -> bool:
    return message["role"] == "assistant" and "tool_calls" not in message


def _joined(texts: list[str]) -> str:
    return "\n\n".join(filter(None, texts))
