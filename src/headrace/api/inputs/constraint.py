"""Turns structured output and tool choice into a grammar, and the schemas left to validate."""

import json
from collections.abc import Mapping
from typing import Any, NamedTuple

from headrace.api.inputs.prepared import ValueSchemas
from headrace.contract.params import StructuredOutputsParams
from headrace.text.chat.tools import Toolset
from headrace.text.parsers.tool_formats import HERMES, ToolFormat


class Constraint(NamedTuple):
    grammar: str | None
    value_schemas: ValueSchemas | None
    # For arguments in tags: the schemas that the grammar writes by, so the parser must read by.
    tool_schemas: dict[str, dict[str, Any] | None]


NO_CONSTRAINT = Constraint(None, None, {})


def read_constraint(
    outputs: StructuredOutputsParams | None,
    tools: Toolset | None,
    format: ToolFormat | None,
    added_tokens: Mapping[str, int],
    has_stops: bool,
    at_header: bool,
) -> Constraint:
    """`has_stops` says that a stop string or token may end the reply before its grammar does."""
    from headrace.text.grammar.arguments import argument_schemas, is_enforced
    from headrace.text.grammar.build import build_grammar  # imports llguidance
    from headrace.text.grammar.schema import read_schema

    format = format or HERMES
    grammar = build_grammar(outputs, tools, format, added_tokens, at_header)
    if grammar is None:
        return NO_CONSTRAINT
    answer, arguments, tool_schemas = None, {}, {}
    if outputs and outputs.schema is not None and outputs.strict:
        schema = read_schema(outputs.schema, "structured_outputs")
        answer = schema.for_validator if schema.needs_validation or has_stops else None
    if tools and (functions := {f.name: f for f in tools.callable if is_enforced(f, tools)}):
        for name, schema in argument_schemas(tools).items():
            if name not in functions:
                continue
            if format.tagged:
                tool_schemas[name] = json.loads(schema.for_grammar)
            is_promised = functions[name].strict is not False
            by_parameter = format.tagged or format.pythonic
            if is_promised and (schema.needs_validation or has_stops or by_parameter):
                arguments[name] = schema.for_validator
    needs_call = bool(tools and tools.required and has_stops)
    value_schemas = ValueSchemas(answer, arguments, needs_call) if answer or arguments else None
    return Constraint(grammar, value_schemas, tool_schemas)
