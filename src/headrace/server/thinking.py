"""What the protocols' levels of effort mean to a model that may or may not think."""

from typing import Any, Literal

Effort = Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"]

_MOST_TOKENS = {"none": 0, "minimal": 256, "low": 1024, "medium": 4096}


def effort_variables(effort: Effort | None) -> dict[str, Any]:
    """For the chat template."""
    return {"reasoning_effort": effort, "enable_thinking": effort != "none"} if effort else {}


def effort_tokens(effort: Effort | None) -> int | None:
    """The most thinking allowed: most templates know no levels, so this tells them apart."""
    return _MOST_TOKENS.get(effort or "")
