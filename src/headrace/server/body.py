"""Reads JSON bodies, within limits, into typed fields."""

import asyncio
import codecs
import logging
import re
from collections.abc import Mapping
from functools import cache
from itertools import accumulate
from typing import Any, ClassVar, NamedTuple, TypeVar

import msgspec
from starlette.requests import Request

from headrace.contract.errors import InvalidRequestError
from headrace.server.errors import HttpError

logger = logging.getLogger(__name__)

MAX_BODY_BYTES = 16 << 20
MAX_DEPTH = 128
MAX_CONTAINERS = 200_000  # arrays and objects, each of which costs far more than its two bytes
MAX_ITEMS = 2_000_000  # in all of those; building them holds the GIL
UPLOAD_TIMEOUT_S = 120

_MAX_LOGGED_NAMES = 1000
_logged_names: set[str] = set()
_NOT_STRUCTURE = bytes({*range(256)} - {*b'"[]{},'})


class Refused(NamedTuple):
    """A field that clients know and we cannot honour, unless its value asks for nothing."""

    remedy: str
    harmless: tuple[Any, ...] = (False, "", [], {})


class Fields(msgspec.Struct, kw_only=True):
    """A request body. A null field counts as left out, unless `keeps_null` names it."""

    refused: ClassVar[Mapping[str, Refused]] = {}
    hints: ClassVar[frozenset[str]] = frozenset()  # known, and with no bearing on the reply
    keeps_null: ClassVar[frozenset[str]] = frozenset()


T = TypeVar("T")
F = TypeVar("F", bound=Fields)


async def receive_body(request: Request) -> bytes:
    _check_size(int(request.headers.get("content-length", 0)))
    parts, size = [], 0
    try:
        async with asyncio.timeout(UPLOAD_TIMEOUT_S):
            async for part in request.stream():
                _check_size(size := size + len(part))
                parts.append(part)
    except TimeoutError:
        raise HttpError(
            408, f"The body did not arrive within {UPLOAD_TIMEOUT_S} s. Send it again."
        ) from None
    return b"".join(parts)


def _check_size(size: int) -> None:
    if size > MAX_BODY_BYTES:
        raise HttpError(413, f"The body is over {MAX_BODY_BYTES >> 20} MiB. Send less at a time.")


def decode_object(data: bytes, what: str = "The body") -> dict[str, Any]:
    _check_structure(data, what)
    try:
        return msgspec.json.decode(data.removeprefix(codecs.BOM_UTF8), type=dict[str, Any])
    except (ValueError, msgspec.DecodeError) as error:
        raise InvalidRequestError(f"{what} must be a JSON object, in UTF-8: {error}.") from None


def _check_structure(data: bytes, what: str) -> None:
    """Looks at the punctuation outside strings, before any object is built for it."""
    if data.count(b"[") + data.count(b"{") <= MAX_DEPTH and data.count(b",") < MAX_ITEMS:
        return
    marks = data.replace(b"\\\\", b"").replace(b'\\"', b"").translate(None, _NOT_STRUCTURE)
    marks = re.sub(rb'"[^"]*"?', b"", marks.replace(b'""', b""), count=MAX_ITEMS)
    brackets = marks.replace(b",", b"")
    if len(brackets) > 2 * MAX_CONTAINERS or len(marks) - len(brackets) >= MAX_ITEMS:
        raise HttpError(
            413,
            f"{what} has over {MAX_CONTAINERS} arrays and objects, or over {MAX_ITEMS} items in "
            "them. Send less at a time.",
        )
    if max(accumulate(1 if mark in b"[{" else -1 for mark in brackets), default=0) > MAX_DEPTH:
        raise InvalidRequestError(f"{what} is nested over {MAX_DEPTH} deep. Flatten it.")


def read_fields(given: Mapping[str, Any], kind: type[F]) -> F:
    known, values = _names(kind), {}
    for name, value in given.items():
        if refused := kind.refused.get(name):
            if value is not None and value not in refused.harmless:
                raise InvalidRequestError(f"{name} is not supported. {refused.remedy}", name)
        elif name in known:
            if value is not None or name in kind.keeps_null:
                values[name] = value
        elif name not in kind.hints:
            _log_unknown(name[:64])
    return convert(values, kind)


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
def _names(kind: type[Fields]) -> frozenset[str]:
    return frozenset(kind.__struct_encode_fields__)


def _log_unknown(name: str) -> None:
    if name not in _logged_names and len(_logged_names) < _MAX_LOGGED_NAMES:
        _logged_names.add(name)
        logger.warning("Ignoring the unknown request field %a, now and from now on.", name)
