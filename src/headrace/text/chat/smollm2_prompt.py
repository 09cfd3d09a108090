"""The tool prompt for SmolLM2, whose chat template has no tools.

It was trained to write a list of calls, but never on their results. Given only instructions, it
calls a tool at every turn. So the conversation opens with examples, which show it when to answer.
Measure any change with `python -m benchmarks.agents --tasks tuning`.
"""

from collections import deque
from itertools import groupby
from typing import Any

from headrace.text.chat.next_step import NextStep, Result
from headrace.text.chat.template import Messages
from headrace.text.chat.tool_prompt import calls_as_text
from headrace.text.json_data import to_json
from headrace.text.parsers.tool_formats import SMOLLM2, render_calls

_EXAMPLE_CALL = {"name": "tool_name", "arguments": {"parameter": "value"}}
_UNKNOWN_CALL: dict[str, Any] = {"name": "the call", "arguments": {}}
_RULES = (
    "Answer from your own knowledge when you can. When you need a tool, reply with a list of one "
    f"or more calls:\n{render_calls([_EXAMPLE_CALL], SMOLLM2)}\n"
    "Never guess an argument: first call the tool that provides it. Once you have the results, "
    "answer in plain text."
)
# Keywords that the signature shows in its own way, or that tell the model nothing.
_NOT_WRITTEN = ("title", "description", "$schema")


def describe_tools(definitions: list[dict[str, Any]]) -> str:
    """The text for the system message."""
    listing = "\n".join(_signature(tool["function"]) for tool in definitions)
    return f"You have these tools:\n{listing}\n\n{_RULES}"


def _signature(function: dict[str, Any]) -> str:
    """`- name(a: string, b?: integer): description`, then a line for each described parameter."""
    schema = function["parameters"]
    properties, required = schema.get("properties") or {}, schema.get("required") or []
    description = f": {function['description']}" if function.get("description") else ""
    if not (isinstance(properties, dict) and isinstance(required, list)):
        return f"- {function['name']}({to_json(schema)}){description}"
    parameters = (
        f"{key}{'?' * (key not in required)}: {_type(v)}" for key, v in properties.items()
    )
    lines = [f"- {function['name']}({', '.join(parameters)}){description}"]
    for key, value in properties.items():
        if isinstance(value, dict) and value.get("description"):
            lines.append(f"  {key}: {value['description']}")
    shown = ("type", "properties", "required", *_NOT_WRITTEN)
    if rest := {key: value for key, value in schema.items() if value and key not in shown}:
        lines.append(f"  {to_json(rest)}")
    return "\n".join(lines)


def _type(schema: Any) -> str:
    """The type's name, or the JSON Schema where that says more."""
    if isinstance(schema, dict):
        schema = {key: value for key, value in schema.items() if key not in _NOT_WRITTEN}
        if schema.keys() == {"type"} and isinstance(schema["type"], str):
            return schema["type"]
    return to_json(schema)


def results_as_text(messages: Messages, role: str, definitions: list[dict[str, Any]]) -> Messages:
    """Each run of results becomes one message of `role`, which may say what to do next."""
    if all(message["role"] != "tool" for message in messages):
        return messages
    converted: Messages = []
    calls: list[dict[str, Any]] = []
    next_step = NextStep(definitions)
    for are_results, group in groupby(messages, lambda message: message["role"] == "tool"):
        run = [*group]
        if not are_results:
            converted += run
            calls = [call for message in run for call in message.get("tool_calls", ())]
            if questions := [message["content"] for message in run if message["role"] == "user"]:
                next_step.start(questions[-1])
            continue
        results = _with_calls(run, calls)
        lines = [f"Result of {result.tool}: {result.text}" for result in results]
        if instruction := next_step.after(results):
            lines.append(instruction)
        converted.append({"role": role, "content": "\n".join(lines)})
    return converted


def _with_calls(messages: Messages, calls: list[dict[str, Any]]) -> list[Result]:
    """Each result with the call that gave it, found by the call's id or else by order."""
    by_id: dict[str, deque[dict[str, Any]]] = {}
    for call in calls:
        by_id.setdefault(str(call.get("id")), deque()).append(call["function"])
    results = []
    for i, message in enumerate(messages):
        matching = by_id.get(str(message.get("tool_call_id")))
        in_order = calls[i]["function"] if i < len(calls) else _UNKNOWN_CALL
        function = matching.popleft() if matching else in_order
        results.append(Result(function["name"], function["arguments"], message["content"]))
    return results


def _says(role: str, text: str) -> dict[str, Any]:
    return {"role": role, "content": text}


def _calls(name: str, *arguments: dict[str, Any]) -> dict[str, Any]:
    calls = [{"function": {"name": name, "arguments": values}} for values in arguments]
    return _says("assistant", "") | {"tool_calls": calls}


_EXAMPLE_TOOLS = [
    {"function": {"name": "get_driver", "parameters": {"properties": {"car": {}}}}},
    {"function": {"name": "get_age", "parameters": {"properties": {"driver": {}}}}},
]
_EXAMPLES = [
    _says("user", "Who drives cars 2 and 5?"),
    _calls("get_driver", {"car": 2}, {"car": 5}),
    _says("tool", '{"driver": "Ida"}'),
    _says("tool", '{"driver": "Lee"}'),
    _says("assistant", "Ida drives car 2, and Lee drives car 5."),
    _says("user", "Who painted the Mona Lisa?"),
    _says("assistant", "Leonardo da Vinci painted it."),
    _says("user", "How old is the driver of car 7?"),
    _calls("get_age", {"driver": "car 7"}),
    _says("tool", '{"error": "unknown driver"}'),
    _calls("get_driver", {"car": 7}),
    _says("tool", '{"driver": "Ben"}'),
    _calls("get_age", {"driver": "Ben"}),
    _says("tool", '{"age": 52}'),
    _says("assistant", "The driver of car 7 is Ben, who is 52."),
    _says("user", "What is 6 times 4?"),
    _says("assistant", "6 times 4 is 24."),
]
EXAMPLE_TURNS = [
    calls_as_text(message, SMOLLM2)
    for message in results_as_text(_EXAMPLES, "user", _EXAMPLE_TOOLS)
]
