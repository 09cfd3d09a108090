"""Every error that headrace raises on purpose. Messages name the cause and the remedy."""


class HeadraceError(Exception):
    """The root of headrace's errors."""


class SettingsError(HeadraceError, ValueError):
    """An engine argument or command-line option is unknown or has a value we cannot honour."""


class ModelError(HeadraceError):
    """A checkpoint is missing, damaged, unsupported or too big for this machine."""


class InvalidRequestError(HeadraceError, ValueError):
    """A prompt or sampling value is wrong. `param` names the field, when one is to blame."""

    def __init__(self, message: str, param: str | None = None) -> None:
        super().__init__(message)
        self.param = param


class ContextLengthError(InvalidRequestError):
    """A prompt leaves no room in the context."""


class EngineError(HeadraceError, RuntimeError):
    """The engine is closed, dead, stuck or unreachable. The request itself may be fine."""
