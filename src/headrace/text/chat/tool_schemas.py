"""Shows the model those parts of a tool's schema that its chat template would leave out.

Gemma 4 and gpt-oss get a summary of each parameter, with no place for `$ref` or `anyOf`, which is
how pydantic writes nested models and optional fields. Such a schema joins the description, as JSON.
"""

from collections.abc import Iterator
from functools import lru_cache
from typing import Any

from headrace.text.chat.samples import SENTINEL, sample_messages, sample_tool
from headrace.text.chat.template import BLANK_TOKENS, ChatTemplate
from headrace.text.json_data import to_json

_NUMBER = int(SENTINEL[:12], 16)
_WORD = f"key_{_NUMBER}_{SENTINEL}"
_OBJECT = {"type": "object", "properties": {_WORD: {"type": "string"}}}
# A parameter for each keyword that a summary may lack. Each holds `_NUMBER`.
_SAMPLES: dict[str, dict[str, Any]] = {
    "$ref": {"$ref": f"#/$defs/{_WORD}"},
    "const": {"type": "string", "const": _WORD},
    "enum": {"type": "integer", "enum": [_NUMBER]},
    "items": {"type": "array", "items": _OBJECT},
    "prefixItems": {"type": "array", "prefixItems": [_OBJECT]},
    "additionalProperties": {"type": "object", "additionalProperties": _OBJECT},
    **{keyword: {keyword: [_OBJECT]} for keyword in ("anyOf", "oneOf", "allOf")},
}
_DEFINITIONS = ("$defs", "definitions")


def spell_out_schemas(
    definitions: list[dict[str, Any]], template: ChatTemplate
) -> list[dict[str, Any]]:
    if not (lost := _lost_keywords(template)):
        return definitions
    return [tool | {"function": _spelled_out(tool["function"], lost)} for tool in definitions]


@lru_cache(maxsize=16)
def _lost_keywords(template: ChatTemplate) -> frozenset[str]:
    def is_lost(schema: dict[str, Any]) -> bool:
        tool = sample_tool()
        tool["function"]["parameters"]["properties"] = {"a": {"description": "?"} | schema}
        text = template.render_or_empty(sample_messages(["user"]), BLANK_TOKENS, tools=[tool])
        return tool["function"]["name"] in text and str(_NUMBER) not in text

    return frozenset(keyword for keyword, schema in _SAMPLES.items() if is_lost(schema))


def _spelled_out(function: dict[str, Any], lost: frozenset[str]) -> dict[str, Any]:
    parameters = function["parameters"]
    properties = parameters.get("properties")
    rest = {k: v for k, v in parameters.items() if k not in ("properties", *_DEFINITIONS)}
    unseen = {keyword: rest[keyword] for keyword in rest if keyword in lost and rest[keyword]}
    if "$ref" in lost:
        unseen |= {key: parameters[key] for key in _DEFINITIONS if parameters.get(key)}
    if isinstance(properties, dict):
        properties = {name: _parameter(p, parameters, lost) for name, p in properties.items()}
        function = function | {"parameters": parameters | {"properties": properties}}
    return _with_note(function, unseen) if unseen else function


def _parameter(schema: Any, parameters: dict[str, Any], lost: frozenset[str]) -> Any:
    if not isinstance(schema, dict):
        return schema
    match schema.get("anyOf"):
        case [dict() as only, {"type": "null"}] | [{"type": "null"}, dict() as only]:
            rest = {key: value for key, value in schema.items() if key != "anyOf"}
            schema = only | rest | {"nullable": True} if "anyOf" in lost else schema
    if lost.isdisjoint(_keywords(schema)):
        return schema
    unseen = {key: value for key, value in schema.items() if key not in ("description", "title")}
    return _referred_type(schema, parameters) | _with_note(schema, unseen)


def _keywords(schema: dict[str, Any]) -> Iterator[str]:
    """Those of `_SAMPLES` that the schema uses, at any depth, as their samples do."""
    pending: list[Any] = [schema]
    while pending:
        if not isinstance(part := pending.pop(), dict):
            continue
        items, properties = part.get("items"), part.get("properties")
        counts = {
            "enum": part.get("type") != "string",
            "items": isinstance(items, dict) and "properties" in items,
            "additionalProperties": isinstance(part.get("additionalProperties"), dict),
        }
        yield from (key for key in _SAMPLES if key in part and counts.get(key, True))
        pending += [items, *(properties.values() if isinstance(properties, dict) else ())]


def _referred_type(schema: dict[str, Any], parameters: dict[str, Any]) -> dict[str, Any]:
    """A summary needs a type. In an object with no `properties`, Gemma's takes `$ref` for one."""
    match str(schema.get("$ref")).split("/"):
        case ["#", group, name] if isinstance(parameters.get(group), dict):
            target = parameters[group].get(name)
            if isinstance(target, dict) and isinstance(target.get("type"), str):
                is_object = target["type"] == "object"
                return {"type": target["type"]} | ({"properties": {}} if is_object else {})
    return {}


def _with_note(described: dict[str, Any], schema: dict[str, Any]) -> dict[str, Any]:
    text = f"{described.get('description') or ''} JSON Schema: {to_json(schema)}"
    return described | {"description": text.lstrip()}
