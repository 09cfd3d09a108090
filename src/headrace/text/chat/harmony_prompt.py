"""Gives gpt-oss's template the fields and values that it expects."""

from typing import Any

from headrace.text.chat.samples import SENTINEL
from headrace.text.chat.template import Messages
from headrace.text.json_data import to_json
from headrace.text.parsers.harmony import ANALYSIS, CHANNEL, END, FINAL, MESSAGE

# The model knows only three efforts, and its template would write any word.
_EFFORTS = {"none": "low", "minimal": "low", "xhigh": "high", "max": "high"}
_PREAMBLE = SENTINEL[::-1]  # opens a reply that `write_preambles` moves to another channel


def fix_variables(variables: dict[str, Any]) -> dict[str, Any]:
    effort = variables.get("reasoning_effort")
    if effort is None and variables.get("enable_thinking") is False:
        effort = "none"
    if not isinstance(effort, str):
        return {name: value for name, value in variables.items() if value is not None}
    return variables | {"reasoning_effort": _EFFORTS.get(effort, effort)}


def fix_messages(messages: Messages) -> Messages:
    """The template drops the text beside a call once an answer follows, so that is set apart."""
    is_answer = [m["role"] == "assistant" and "tool_calls" not in m for m in messages]
    last_answer = max((i for i, yes in enumerate(is_answer) if yes), default=0)
    fixed = []
    for i, message in enumerate(messages):
        if message["role"] == "assistant":
            message = _separated(message)
            if "tool_calls" in message and message["content"].strip() and i < last_answer:
                fixed.append({"role": "assistant", "content": _PREAMBLE + message["content"]})
                message = message | {"content": ""}
            message = _with_thinking(message)
        fixed.append(message)
    return fixed


def write_preambles(prompt: str) -> str:
    """Put the text before a call on the channel where the model writes it."""
    return prompt.replace(FINAL + _PREAMBLE, f"{CHANNEL}commentary{MESSAGE}").replace(_PREAMBLE, "")


def _separated(message: dict[str, Any]) -> dict[str, Any]:
    """Unless reasoning is separated, a reply has it between markers, which the template refuses."""
    answer, *rest = message["content"].split(ANALYSIS)
    if not rest:
        return message
    thoughts, _, answers = zip(*(part.partition(END) for part in rest), strict=True)
    return message | {"content": answer + "".join(answers), "thinking": "\n\n".join(thoughts)}


def _with_thinking(message: dict[str, Any]) -> dict[str, Any]:
    """The template writes the text beside a call as thinking, and refuses to have both."""
    thinking = message.get("thinking") or message.get("reasoning_content")
    if not isinstance(thinking, str) or not thinking:
        return message
    if "tool_calls" in message and message["content"]:
        return message | {"thinking": f"{thinking}\n\n{message['content']}", "content": ""}
    return message | {"thinking": thinking}


def fix_tools(definitions: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """The template fails on a tool with no description, and on some defaults that are not text."""
    fixed = []
    for tool in definitions:
        function = tool["function"] | {"description": tool["function"].get("description") or ""}
        if isinstance(properties := function["parameters"].get("properties"), dict):
            properties = {name: _with_text_default(schema) for name, schema in properties.items()}
            function["parameters"] = function["parameters"] | {"properties": properties}
        fixed.append(tool | {"function": function})
    return fixed


def _with_text_default(schema: Any) -> Any:
    has_choices = isinstance(schema, dict) and (schema.get("enum") or schema.get("oneOf"))
    if has_choices and not isinstance(schema.get("default", ""), str):
        return schema | {"default": to_json(schema["default"])}
    return schema
