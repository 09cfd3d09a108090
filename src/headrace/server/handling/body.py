"""Receives and decodes JSON bodies, within limits."""

import asyncio
import codecs
import contextlib
import re
from collections.abc import Iterator
from itertools import accumulate
from typing import Any

import msgspec
from starlette.requests import Request

from headrace.contract.errors import InvalidRequestError
from headrace.server.errors import HttpError
from headrace.server.handling.inline_images import inline_image_chars

MAX_BODY_BYTES = 16 << 20
MAX_IMAGE_BODY_BYTES = 128 << 20  # on routes that take images, which alone may pass the first
MAX_DEPTH = 128
# Decoding holds the GIL, and so pauses every stream. These keep that short.
MAX_CONTAINERS = 200_000  # arrays and objects
MAX_STRINGS = 400_000  # keys included; enough to bias every token of the largest vocabularies
MAX_ITEMS = 2_000_000
MAX_LONE_SURROGATES = 100_000
UPLOAD_TIMEOUT_S = 120

_SLICE_BYTES = 1 << 14  # scanned at a time, so that other threads can take the GIL
_NOT_STRUCTURE = bytes({*range(256)} - {*b'"[]{},'})
_HIGH, _LOW = rb"[dD][89abAB][0-9a-fA-F]{2}", rb"[dD][c-fC-F][0-9a-fA-F]{2}"
_LONE_SURROGATE = re.compile(rb"\\u(?:%b(?!\\u%b)|(?<!\\u%b\\u)%b)" % (_HIGH, _LOW, _HIGH, _LOW))
_decode = msgspec.json.Decoder(dict[str, Any]).decode


async def receive_body(request: Request, limit: int) -> bytes:
    _check_size(int(request.headers.get("content-length", 0)), limit)
    parts, size = [], 0
    try:
        async with asyncio.timeout(UPLOAD_TIMEOUT_S):
            async for part in request.stream():
                _check_size(size := size + len(part), limit)
                parts.append(part)
    except TimeoutError:
        raise HttpError(
            408, f"The body did not arrive within {UPLOAD_TIMEOUT_S} s. Send it again."
        ) from None
    return b"".join(parts)


def _check_size(size: int, limit: int, what: str = "The body") -> None:
    if size > limit:
        raise HttpError(413, f"{what} is over {limit >> 20} MiB. Send less at a time.")


def decode_body(data: bytes) -> dict[str, Any]:
    body = decode_object(data)
    if len(data) > MAX_BODY_BYTES:
        _check_size(len(data) - inline_image_chars(body), MAX_BODY_BYTES, "The body, images aside,")
    return body


def decode_object(data: bytes, what: str = "The body") -> dict[str, Any]:
    _check_structure(data, what)
    data = data.removeprefix(codecs.BOM_UTF8)
    with contextlib.suppress(ValueError, msgspec.DecodeError):
        return _decode(data)
    try:
        return _decode(_without_lone_surrogates(data))
    except (ValueError, msgspec.DecodeError) as error:
        raise InvalidRequestError(f"{what} must be a JSON object, in UTF-8: {error}.") from None


def _without_lone_surrogates(data: bytes) -> bytes:
    """JavaScript cuts strings inside emoji. The half that is left becomes U+FFFD."""
    # Escaped backslashes are set aside, so that each one left starts an escape. JSON has no NUL.
    masked = data.replace(b"\\\\", b"\0\0")
    mended = _LONE_SURROGATE.sub(rb"\\ufffd", masked, MAX_LONE_SURROGATES)
    return data if b"\0" in data else mended.replace(b"\0\0", b"\\\\")


def _check_structure(data: bytes, what: str) -> None:
    """Check size and depth by counting punctuation outside strings, before decoding."""
    if len(data) < min(MAX_STRINGS, MAX_ITEMS) and sum(map(data.count, b"[{")) <= MAX_DEPTH:
        return
    brackets, quotes, commas = bytearray(), 0, 0
    for piece in _unescaped_slices(data):
        if quotes % 2 and b'"' not in piece:  # all of it is in a long string, such as an image
            continue
        parts = piece.translate(None, _NOT_STRUCTURE).split(b'"')
        marks = b"".join(parts[quotes % 2 :: 2])
        brackets += marks.replace(b",", b"")
        quotes += len(parts) - 1
        commas += marks.count(b",")
        if len(brackets) > 2 * MAX_CONTAINERS or quotes > 2 * MAX_STRINGS or commas >= MAX_ITEMS:
            raise HttpError(
                413,
                f"{what} has over {MAX_CONTAINERS} arrays and objects, {MAX_STRINGS} strings or "
                f"{MAX_ITEMS} items. Send less at a time.",
            )
    if max(accumulate(1 if mark in b"[{" else -1 for mark in brackets), default=0) > MAX_DEPTH:
        raise InvalidRequestError(f"{what} is nested over {MAX_DEPTH} deep. Flatten it.")


def _unescaped_slices(data: bytes) -> Iterator[bytes]:
    """The data, without its escaped backslashes and quotes."""
    open_escape = b""
    for start in range(0, len(data), _SLICE_BYTES):
        piece = open_escape + data[start : start + _SLICE_BYTES]
        if b"\\" in piece:  # a far quicker search than the two below
            piece = piece.replace(b"\\\\", b"").replace(b'\\"', b"")
        open_escape = b"\\" * piece.endswith(b"\\")
        yield piece
