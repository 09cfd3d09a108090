"""Maps exceptions to HTTP statuses, and to each protocol's error body."""

import logging
import traceback
from typing import Any

from starlette.exceptions import HTTPException

from headrace.contract.errors import (
    ContextLengthError,
    EngineError,
    HeadraceError,
    InvalidRequestError,
)

logger = logging.getLogger(__name__)

_TYPES = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    408: "timeout_error",
    413: "request_too_large",
    429: "rate_limit_error",
    500: "api_error",
    503: "overloaded_error",
}
_HEADERS = {
    401: {"www-authenticate": "Bearer"},
    429: {"retry-after": "1"},
    503: {"retry-after": "1"},
}


class HttpError(HeadraceError):
    def __init__(
        self, status: int, message: str, param: str | None = None, code: str | None = None
    ) -> None:
        super().__init__(message)
        self.status, self.param, self.code = status, param, code
        self.headers = _HEADERS.get(status, {})

    def body(self, path: str) -> dict[str, Any]:
        """The error's JSON, in the format of the protocol that serves `path`."""
        if path.startswith("/v2") and path != "/v2/rerank":  # Triton's routes, but not Cohere's
            return {"error": str(self)}
        error = {"type": _TYPES.get(self.status, "invalid_request_error"), "message": str(self)}
        if path.startswith("/v1/messages"):
            return {"type": "error", "error": error}
        return {"error": error | {"param": self.param, "code": self.code}}


def as_http_error(error: Exception) -> HttpError:
    match error:
        case HttpError():
            return error
        case ContextLengthError():
            return HttpError(400, str(error), error.param, "context_length_exceeded")
        case InvalidRequestError():
            return HttpError(400, str(error), error.param)
        case EngineError():
            return HttpError(503, str(error))
        case HTTPException():
            advice = (
                "Check the method and the path: the base URL ends in /v1 for OpenAI's clients, and "
                "not for Anthropic's."
            )
            http_error = HttpError(error.status_code, f"{error.detail}. {advice}")
            http_error.headers = dict(error.headers or {})
            return http_error
    # An exception's own text may quote the prompt, so only its type and traceback are logged.
    trace = "".join(traceback.format_tb(error.__traceback__))
    logger.error("A request raised %s at:\n%s", type(error).__name__, trace)
    return HttpError(500, "The server has a fault, which its log locates. Please report it.")
