"""A body's fields: each is typed, refused, a known label, or logged as unknown."""

import logging
import re
from collections.abc import Mapping
from functools import cache
from typing import Any, ClassVar, NamedTuple, TypeVar, get_args

import msgspec

from headrace.contract.errors import InvalidRequestError

logger = logging.getLogger(__name__)

_MAX_LOGGED_NAMES = 1000
_logged_names: set[str] = set()


class Refused(NamedTuple):
    """A field that clients know and we cannot honour, unless its value asks for nothing."""

    remedy: str
    harmless: tuple[Any, ...] = (False, "", [], {})


class Fields(msgspec.Struct, kw_only=True):
    """A body, or an object of settings in one. Null counts as left out, unless in `keeps_null`."""

    refused: ClassVar[Mapping[str, Refused]] = {}
    hints: ClassVar[frozenset[str]] = frozenset()  # known, and with no bearing on the reply
    keeps_null: ClassVar[frozenset[str]] = frozenset()


T = TypeVar("T")
F = TypeVar("F", bound=Fields)


def read_fields(given: Mapping[str, Any], kind: type[F]) -> F:
    return convert(_sift(given, kind, ""), kind)


def _sift(given: Mapping[str, Any], kind: type[Fields], path: str) -> dict[str, Any]:
    known, values = _inner_kinds(kind), {}
    for name, value in given.items():
        if refused := kind.refused.get(name):
            if value is not None and value not in refused.harmless:
                param = path + name
                raise InvalidRequestError(f"{param} is not supported. {refused.remedy}", param)
        elif name not in known:
            if name not in kind.hints:
                _log_unknown(path + name[:64])
        elif (inner := known[name]) and isinstance(value, dict):
            values[name] = _sift(value, inner, f"{path}{name}.")
        elif value is not None or name in kind.keeps_null:
            values[name] = value
    return values


def convert(value: Any, kind: type[T], param: str | None = None) -> T:
    """`value`, which is the field `param` or else a whole body, as a `kind`."""
    try:
        return msgspec.convert(value, kind)
    except msgspec.ValidationError as error:
        message = str(error).replace("`$.", f"`{param}." if param else "`")
        message = message.replace("`$[", f"`{param or ''}[")
        named = re.search(r" - at `(\w+)[^`]*`$", message) or re.search(r"field `(\w+)", message)
        param = param or (named[1] if named else None)
        raise InvalidRequestError(
            f"Correct {param or 'the body'}: {message:.400}.", param
        ) from None


@cache
def _inner_kinds(kind: type[Fields]) -> dict[str, type[Fields] | None]:
    """Every field's name, with its type if that has fields of its own."""

    def inner(hint: Any) -> type[Fields] | None:
        options = (each for each in (hint, *get_args(hint)) if isinstance(each, type))
        return next((each for each in options if issubclass(each, Fields)), None)

    return {field.name: inner(field.type) for field in msgspec.structs.fields(kind)}


def _log_unknown(name: str) -> None:
    if name not in _logged_names and len(_logged_names) < _MAX_LOGGED_NAMES:
        _logged_names.add(name)
        logger.warning("Ignoring the unknown request field %a, now and from now on.", name)
