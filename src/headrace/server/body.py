"""Receives and decodes JSON bodies, within limits."""

import asyncio
import codecs
import re
from itertools import accumulate
from typing import Any

import msgspec
from starlette.requests import Request

from headrace.contract.errors import InvalidRequestError
from headrace.server.errors import HttpError

MAX_BODY_BYTES = 16 << 20
MAX_DEPTH = 128
MAX_CONTAINERS = 200_000  # arrays and objects, each of which costs far more than its two bytes
MAX_ITEMS = 2_000_000  # in all of those; building them holds the GIL
UPLOAD_TIMEOUT_S = 120

_NOT_STRUCTURE = bytes({*range(256)} - {*b'"[]{},'})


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
