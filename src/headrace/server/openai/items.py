"""Turns the Responses API's input items and tools into chat's messages and tools."""

from typing import Any

from msgspec import Struct

from headrace.contract.errors import InvalidRequestError

_FUNCTION_KEYS = ("name", "description", "parameters", "strict")


class Item(Struct):
    type: str = "message"
    role: str | None = None
    content: str | list[dict[str, Any]] | None = None
    call_id: str | None = None
    name: str | None = None
    arguments: str | None = None
    output: str | list[dict[str, Any]] | None = None


def chat_messages(instructions: str | None, input: str | list[Item]) -> list[dict[str, Any]]:
    messages: list[dict[str, Any]] = []
    if instructions:
        messages.append({"role": "system", "content": instructions})
    for item in [Item(role="user", content=input)] if isinstance(input, str) else input:
        if item.type == "function_call":
            function = {"name": item.name, "arguments": item.arguments}
            call = {"id": item.call_id, "type": "function", "function": function}
            _reply(messages).setdefault("tool_calls", []).append(call)
        elif item.type == "function_call_output":
            messages.append({"role": "tool", "tool_call_id": item.call_id, "content": item.output})
        elif item.type == "reasoning":
            parts = item.content if isinstance(item.content, list) else []
            thinking = "".join(str(part.get("text", "")) for part in parts)
            messages.append({"role": "assistant", "reasoning_content": thinking or None})
        elif item.type != "message":
            raise InvalidRequestError(
                f"input has an item of type {item.type!r:.40}. Send only message, reasoning, "
                "function_call and function_call_output items, in full.",
                "input",
            )
        elif item.role == "assistant" and messages and "content" not in messages[-1]:
            messages[-1]["content"] = item.content  # the turn that its reasoning or calls began
        else:
            messages.append({"role": item.role, "content": item.content})
    return messages


def _reply(messages: list[dict[str, Any]]) -> dict[str, Any]:
    if not messages or messages[-1]["role"] != "assistant":
        messages.append({"role": "assistant"})
    return messages[-1]


def chat_tool(tool: dict[str, Any], param: str) -> dict[str, Any]:
    """A tool, or the choice of one."""
    if tool.get("type") != "function":
        raise InvalidRequestError(
            f"{param} has the type {tool.get('type')!r:.40}, but only function is supported. "
            "Describe it as a function, and run it yourself.",
            param,
        )
    function = {key: tool[key] for key in _FUNCTION_KEYS if tool.get(key) is not None}
    return {"type": "function", "function": function}
