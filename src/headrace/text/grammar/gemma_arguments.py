"""The grammar for tool arguments in Gemma 4's spelling (`parsers/gemma_arguments.py`).

A part of a schema that has no rule here, such as a string with a pattern, is written as plain JSON,
which llguidance enforces and the parser reads too.
"""

import json
from collections.abc import Iterator, Mapping
from typing import Any

from headrace.text.grammar.lark import literal
from headrace.text.grammar.parameter_tags import json_value
from headrace.text.parsers.gemma_arguments import BARE_KEY, QUOTE, render_key
from headrace.text.parsers.parameter_tags import enum_values, keywords, resolve_ref

_UNQUOTED = r'/(?s:.*)/ & ~/(?s:.*)<\|"\|>(?s:.*)/'
_TYPES = ("string", "number", "boolean", "null", "array", "object")
_OTHER_ARRAY_KEYWORDS = {"prefixItems", "contains", "unevaluatedItems"}
_STRING_KEYWORDS = {"minLength", "maxLength"}
_OBJECT_KEYWORDS = {"properties", "required", "additionalProperties"}


def argument_rules(name: str, schema: dict[str, Any], tokens: Mapping[str, int]) -> Iterator[str]:
    """Lark rules, one of them called `name`, for a value of a `Schema.for_grammar`."""
    return _Rules(name, schema, tokens).write()


class _Rules:
    def __init__(self, name: str, root: dict[str, Any], tokens: Mapping[str, int]) -> None:
        self._name, self._root, self._tokens = name, root, tokens
        self._names: dict[str, str] = {}  # of the rules, by the text of their schemas
        self._pending: list[tuple[str, dict[str, Any]]] = []
        self._helpers: list[str] = []
        self._helper_count = 0

    def write(self) -> Iterator[str]:
        yield f"{self._name}: {self._value(self._root)}"
        while self._pending:
            name, schema = self._pending.pop()
            yield f"{name}: {self._forms(schema)}"
            yield from self._helpers
            self._helpers.clear()

    def _value(self, schema: Any) -> str:
        """The name of a schema's rule. Equal schemas share one, which also ends any recursion."""
        schema = schema if isinstance(schema, dict) else {}
        if (text := json.dumps(schema)) not in self._names:
            self._names[text] = f"{self._name}_{len(self._names)}"
            self._pending.append((self._names[text], schema))
        return self._names[text]

    def _define(self, body: str, is_lexeme: bool = False) -> str:
        self._helper_count += 1
        name = f"{self._name}_h{self._helper_count}"
        self._helpers.append(f"{name.upper() if is_lexeme else name}: {body}")
        return name.upper() if is_lexeme else name

    def _forms(self, schema: dict[str, Any]) -> str:
        used, listed = keywords(schema) - {"type"}, enum_values(schema)
        is_bare = schema.keys().isdisjoint(("items", "minItems", "maxItems", "minimum", "maximum"))
        if is_bare and used == {"$ref"} and schema.get("type") in (None, "object"):
            return self._value(resolve_ref({"$ref": schema["$ref"]}, self._root))
        if is_bare and keywords(schema) == {"anyOf"}:
            return " | ".join(self._value(part) for part in schema["anyOf"] if part is not False)
        if listed and used <= {"enum", "const"} and all(map(_is_text_or_null, listed)):
            texts = " | ".join(json.dumps(value) for value in listed if value)
            forms = [self._string(f"({texts})")] if texts else []
            forms += [literal(2 * QUOTE, self._tokens)] * ("" in listed)
            allows_null = "null" in str(schema.get("type", "null"))
            return " | ".join(forms + ['"null"'] * (None in listed and allows_null))
        if used - _STRING_KEYWORDS - _OBJECT_KEYWORDS:
            return self._json(schema)
        given = schema.get("type", _TYPES)
        types = [given] if isinstance(given, str) else given
        return " | ".join(self._typed(kind, schema) for kind in types)

    def _typed(self, kind: str, schema: dict[str, Any]) -> str:
        if kind == "string":
            length = f"{schema.get('minLength', 0)},{schema.get('maxLength', '')}"
            return self._string(_UNQUOTED + f" & /(?s:.{{{length}}})/" * (length != "0,"))
        if kind == "object":
            return self._object(schema)
        items, least, most = schema.get("items"), schema.get("minItems", 0), schema.get("maxItems")
        if kind != "array" or items is False or most == 0 or _OTHER_ARRAY_KEYWORDS & schema.keys():
            return self._json(schema | {"type": kind})
        item = self._value(items)
        more = f'("," {item}){{{max(least - 1, 0)},{"" if most is None else most - 1}}}'
        return f'"[" ({item} {more * (most != 1)}){"" if least else "?"} "]"'

    def _string(self, text: str) -> str:
        if QUOTE in self._tokens:
            quote = literal(QUOTE, self._tokens)
            return f"{quote} {self._define(text, is_lexeme=True)} {quote}"
        # One lexeme, since the lexer is greedy and never backtracks.
        return self._define(f"{json.dumps(QUOTE)} ({text}) {json.dumps(QUOTE)}", is_lexeme=True)

    def _object(self, schema: dict[str, Any]) -> str:
        """Keys come in alphabetical order, as Gemma's template has taught the model."""
        required, others = schema.get("required", ()), schema.get("additionalProperties", True)
        declared = dict.fromkeys(required, others) | schema.get("properties", {})
        first = rest = '""'  # the members from some key on: with no comma before them, and with one
        if others is not False:
            taken = "".join(f" & ~{json.dumps(key)}" for key in declared)
            key = self._define(f'(/{BARE_KEY}/{taken}) ":"', is_lexeme=True)
            member = f"{key} {self._value(others)}"
            first, rest = f'({member} ("," {member})*)?', f'("," {member})*'
        for key in sorted(declared, key=str.lower, reverse=True):
            if declared[key] is not False:
                member = f"{json.dumps(render_key(key) + ':')} {self._value(declared[key])}"
                optional = key not in required
                first = self._define(f"{member} {rest}" + f" | {first}" * optional)
                rest = self._define(f'("," {member}){"?" * optional} {rest}')
        return f'"{{" {first} "}}"'

    def _json(self, schema: dict[str, Any]) -> str:
        return self._define(json_value(schema, self._root))


def _is_text_or_null(value: Any) -> bool:
    return value is None or (isinstance(value, str) and QUOTE not in value)
