"""Finds the sentence in a server's error."""

from contextlib import suppress
from typing import Any

import msgspec

ERROR_BYTES = 4096  # of an error's text, the most that is worth keeping


def error_text(error: Any) -> str:
    """`error` is a response's body or a frame's field, however the server wrapped its words."""
    if isinstance(error, bytes):
        error = error.decode(errors="replace")
    with suppress(ValueError, RecursionError):
        if isinstance(error, str) and error.lstrip().startswith("{"):
            error = msgspec.json.decode(error)
        while isinstance(error, dict) and (
            inner := error.get("message") or error.get("error") or error.get("detail")
        ):
            error = inner
        if not isinstance(error, str):
            error = msgspec.json.encode(error).decode()
    return (error[:ERROR_BYTES].strip() if isinstance(error, str) else "") or "(no message)"
