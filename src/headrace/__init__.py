"""Fast, repeatable LLM inference. Names load on first use, so importing costs nothing."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from headrace.contract.errors import (
        ContextLengthError,
        EngineError,
        HeadraceError,
        InvalidRequestError,
        ModelError,
        SettingsError,
    )

_EXPORTS = {
    "headrace.contract.errors": (
        "ContextLengthError",
        "EngineError",
        "HeadraceError",
        "InvalidRequestError",
        "ModelError",
        "SettingsError",
    ),
}
__all__ = [
    "ContextLengthError",
    "EngineError",
    "HeadraceError",
    "InvalidRequestError",
    "ModelError",
    "SettingsError",
]


def __getattr__(name: str) -> Any:
    for module, names in _EXPORTS.items():
        if name in names:
            return getattr(import_module(module), name)
    raise AttributeError(f"module 'headrace' has no attribute {name!r}")
