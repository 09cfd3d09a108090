"""Asks for thinking in a chat template's own terms: its switch, and the efforts that it accepts."""

from typing import Any, Literal, get_args

from headrace.text.chat.samples import sample_messages
from headrace.text.chat.template import ChatTemplate

Effort = Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"]

_EFFORTS = get_args(Effort)
_VARIABLE = "reasoning_effort"


def fix_switch(variables: dict[str, Any], template: ChatTemplate) -> dict[str, Any]:
    """DeepSeek-V3.1 and Granite 3.3 have `thinking` where others have `enable_thinking`."""
    asked = variables.get("enable_thinking")
    if asked is None or template.variables & {"thinking", "enable_thinking"} != {"thinking"}:
        return variables
    return {"thinking": asked} | variables if _switches(variables, template, "user") else variables


def system_stops_thinking(variables: dict[str, Any], template: ChatTemplate) -> bool:
    """Granite 3.3 asks for thinking in its own system prompt, which any other replaces."""
    return (
        bool(variables.get("thinking"))
        and _switches(variables, template, "user")
        and template.renders("system", "user")
        and not _switches(variables, template, "system", "user")
    )


def _switches(variables: dict[str, Any], template: ChatTemplate, *roles: str) -> bool:
    sample = sample_messages(roles)
    on, off = (template.render_or_empty(sample, variables | {"thinking": t}) for t in (True, False))
    return on != off


def fix_effort(variables: dict[str, Any], template: ChatTemplate) -> dict[str, Any]:
    """`variables`, with the nearest effort that the template accepts. A tie goes to the higher."""
    asked = variables.get(_VARIABLE)
    if asked not in _EFFORTS or _VARIABLE not in template.variables:
        return variables
    level = _EFFORTS.index(asked)
    nearest = sorted(range(len(_EFFORTS)), key=lambda other: (abs(other - level), -other))
    candidates = (variables | {_VARIABLE: _EFFORTS[other]} for other in nearest)
    question = sample_messages(["user"])
    return next((c for c in candidates if template.render_or_empty(question, c)), variables)
