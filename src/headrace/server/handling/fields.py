"""Parses a JSON object into a typed struct, under the rules in `compatibility`."""

import logging
import re
from collections.abc import Mapping
from functools import cache
from typing import Any, ClassVar, TypeVar, get_args

import msgspec

from headrace.contract.errors import InvalidRequestError
from headrace.contract.params import SamplingParams
from headrace.server.handling.compatibility import EMPTY_IS_A_VALUE, UNSET_VALUES, FieldRules
from headrace.server.handling.other_samplers import without_other_samplers

logger = logging.getLogger(__name__)

_MAX_LOGGED = 1000
_logged: set[str] = set()


class Fields(msgspec.Struct, kw_only=True):
    """A request body, or an object within one.

    An optional field is unset if it is null (unless `nullable`), empty, or in `UNSET_VALUES`.
    """

    rules: ClassVar[FieldRules] = FieldRules()
    nullable: ClassVar[frozenset[str]] = frozenset()

    def sampling_values(self) -> dict[str, Any]:
        """The set fields that `SamplingParams` also has, by the same name or by a synonym."""
        values = ((ours, getattr(self, theirs)) for theirs, ours in _sampling_names(type(self)))
        return {name: value for name, value in values if value is not None}


T = TypeVar("T")
F = TypeVar("F", bound=Fields)


def parse_fields(given: Mapping[str, Any], kind: type[F]) -> F:
    return convert(_apply_rules(given, kind, ""), kind)


def _apply_rules(given: Mapping[str, Any], kind: type[Fields], path: str) -> dict[str, Any]:
    known, rules = _nested_structs(kind), kind.rules
    values: dict[str, Any] = {}
    if rules.samples:
        given = without_other_samplers(given)
    for spelling, value in given.items():
        name = spelling if spelling in known else rules.synonyms.get(spelling, spelling)
        if refused := rules.refused.get(name):
            if value is not None and value not in refused.harmless:
                param = path + name
                raise InvalidRequestError(f"{param} is not supported. {refused.remedy}", param)
        elif name not in known:
            if name not in rules.ignored:
                _log_once(f"Ignoring the unknown request field {path + name[:64]!a}")
        elif not _is_unset(kind, name, value):
            if (inner := known[name]) and isinstance(value, dict):
                value = _apply_rules(value, inner, f"{path}{name}.")
            if values.setdefault(name, value) != value:
                raise InvalidRequestError(
                    f"{path}{name} is given under two names, with different values. Remove one.",
                    path + name,
                )
    return values


def _is_unset(kind: type[Fields], name: str, value: Any) -> bool:
    if value is None:
        return name not in kind.nullable
    if name in _required(kind) or (name in EMPTY_IS_A_VALUE and value == EMPTY_IS_A_VALUE[name]):
        return False
    if isinstance(value, dict) and _nested_structs(kind)[name]:
        return all(item is None for item in value.values())
    return value in ("", [], {}) or value in UNSET_VALUES.get(name, ())


def convert(value: Any, kind: type[T], param: str | None = None) -> T:
    """Convert the field `param`, or a whole body, to `kind`. An error names the field."""
    try:
        return msgspec.convert(value, kind, strict=False)  # so 40.0 and "40" are both 40
    except msgspec.ValidationError as error:
        message = str(error).replace("`$.", f"`{param}." if param else "`")
        message = message.replace("`$[", f"`{param or ''}[")
        named = re.search(r" - at `(\w+)[^`]*`$", message) or re.search(r"field `(\w+)", message)
        param = param or (named[1] if named else None)
        raise InvalidRequestError(
            f"Correct {param or 'the body'}: {message:.400}.", param
        ) from None


@cache
def _nested_structs(kind: type[Fields]) -> dict[str, type[Fields] | None]:
    """Every field's name, with its type if that has fields of its own."""

    def inner(hint: Any) -> type[Fields] | None:
        options = (each for each in (hint, *get_args(hint)) if isinstance(each, type))
        return next((each for each in options if issubclass(each, Fields)), None)

    return {field.name: inner(field.type) for field in msgspec.structs.fields(kind)}


@cache
def _required(kind: type[Fields]) -> frozenset[str]:
    return frozenset(field.name for field in msgspec.structs.fields(kind) if field.required)


@cache
def _sampling_names(kind: type[Fields]) -> list[tuple[str, str]]:
    pairs = ((name, kind.rules.synonyms.get(name, name)) for name in kind.__struct_fields__)
    return [(theirs, ours) for theirs, ours in pairs if ours in SamplingParams.__struct_fields__]


def log_hosted_tool(type: str) -> None:
    _log_once(f"Leaving out tools of the type {type[:64]!a}, which this server cannot offer")


def _log_once(message: str) -> None:
    if message not in _logged and len(_logged) < _MAX_LOGGED:
        _logged.add(message)
        logger.warning("%s, now and from now on.", message)
