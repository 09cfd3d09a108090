"""Where programs run. Each backend's module loads on first use."""

from typing import TYPE_CHECKING, Any, TypeAlias

from headrace.contract.errors import InvalidRequestError
from headrace.lang.backends.base import Backend

if TYPE_CHECKING:
    from headrace.api.base import BaseLLM

BackendLike: TypeAlias = "Backend | BaseLLM | None"  # None is the default backend

_default: Backend | None = None


def set_default_backend(backend: BackendLike) -> None:
    global _default
    _default = None if backend is None else resolve_backend(backend)


def flush_cache(backend: BackendLike = None) -> None:
    resolve_backend(backend).flush_cache()


def get_server_info(backend: BackendLike = None) -> dict[str, Any] | None:
    return resolve_backend(backend).get_server_info()


def resolve_backend(given: object) -> Backend:
    backend = _default if given is None else given
    if isinstance(backend, Backend):
        return backend
    from headrace.api.base import BaseLLM

    if isinstance(backend, BaseLLM):
        from headrace.lang.backends.local import Runtime

        return Runtime(backend)
    raise InvalidRequestError(
        f"The backend is {backend!r:.80}. Pass an LLM, RuntimeEndpoint, OpenAI or Anthropic as "
        "backend=, or to set_default_backend.",
        "backend",
    )
