"""The formats in which models write tool calls. A new one is added here."""

from typing import Any, NamedTuple

from headrace.contract.errors import SettingsError
from headrace.text.json_data import to_json
from headrace.text.parsers import gemma_arguments, harmony, python_calls
from headrace.text.parsers.parameter_tags import (
    KEY_END,
    KEY_START,
    PARAMETER_TAGS,
    VALUE_END,
    VALUE_START,
    ArgumentTags,
)


class ToolFormat(NamedTuple):
    """How calls are written: `before`, calls with `between` them, then `after`."""

    marker: str  # tells the parser that calls follow
    before: str
    call: str  # the text before a call's arguments, with NAME for the function's name
    call_end: str
    between: str  # empty if a reply has only one call
    after: str
    tokens: tuple[str, ...]  # markup that may be added tokens
    bare: bool = False  # a reply may open with a call and no marker
    tags: ArgumentTags | None = None  # if arguments are tags, not JSON
    inner_marker: str = ""  # the end of `before`, which also starts a call that lacks `marker`
    delimited: bool = False  # the name stands between fixed texts, and not in JSON or a tag
    pythonic: bool = False  # arguments are Python's keyword arguments, not JSON
    bare_keys: bool = False  # arguments are spelled as in `gemma_arguments.py`, not as JSON

    @property
    def tagged(self) -> bool:
        return self.tags is not None

    @property
    def closing(self) -> str:
        """The tag that ends calls, if there is one."""
        return self.after.lstrip("]\n")


HERMES = ToolFormat(
    marker="<tool_call>",
    before="<tool_call>\n",
    call='{"name": "NAME", "arguments": ',
    call_end="}",
    between="\n</tool_call>\n<tool_call>\n",
    after="\n</tool_call>",
    tokens=("<tool_call>", "</tool_call>"),
)
LLAMA3 = ToolFormat(
    marker="<|python_tag|>",
    before="",
    call='{"name": "NAME", "parameters": ',
    call_end="}",
    between="; ",
    after="",
    tokens=("<|python_tag|>",),
    bare=True,
)
MISTRAL = ToolFormat(
    marker="[TOOL_CALLS]",
    before="[TOOL_CALLS] [",
    call='{"name": "NAME", "arguments": ',
    call_end="}",
    between=", ",
    after="]",
    tokens=("[TOOL_CALLS]", "[CALL_ID]", "[ARGS]"),
)
MISTRAL_ARGS = MISTRAL._replace(
    before="[TOOL_CALLS]", call="NAME[ARGS]", call_end="", between="[TOOL_CALLS]", after=""
)
FUNCTION_TAGS = HERMES._replace(
    before=HERMES.before + "<function=",
    call="NAME>\n",
    call_end="</function>",
    between=HERMES.between + "<function=",
    tags=PARAMETER_TAGS,
    inner_marker="<function=",
)
PHI4 = HERMES._replace(
    marker="<|tool_call|>",
    before="<|tool_call|>[",
    between=", ",
    after="]<|/tool_call|>",
    tokens=("<|tool_call|>", "<|/tool_call|>"),
)
SMOLLM2 = HERMES._replace(before="<tool_call>[", between=", ", after="]</tool_call>")
GLM = ToolFormat(  # from GLM-4.7 on
    marker="<tool_call>",
    before="<tool_call>",
    call="NAME",
    call_end="",
    between="</tool_call><tool_call>",
    after="</tool_call>",
    tokens=(*HERMES.tokens, KEY_START, KEY_END, VALUE_START, VALUE_END),
    tags=ArgumentTags(KEY_START, KEY_END + VALUE_START, VALUE_END),
)
GLM_LINES = GLM._replace(  # GLM-4.5 and 4.6 put each tag on a line of its own
    call="NAME\n",
    between="</tool_call>\n<tool_call>",
    tags=ArgumentTags(KEY_START, f"{KEY_END}\n{VALUE_START}", f"{VALUE_END}\n"),
)
HARMONY = ToolFormat(
    marker=harmony.CALL,
    before=harmony.CALL,
    call=f"NAME {harmony.CONSTRAIN}json{harmony.MESSAGE}",
    call_end="",
    between="",
    after="",
    tokens=harmony.TOKENS,
)
GRANITE = PHI4._replace(after="]", tokens=("<|tool_call|>",))
_CALLS, _CALL, _SEPARATOR, _CALL_END, _CALLS_END = _DEEPSEEK_TOKENS = tuple(
    f"<\uff5ctool {name}\uff5c>".replace(" ", "\u2581")
    for name in ("calls begin", "call begin", "sep", "call end", "calls end")
)
DEEPSEEK_V31 = ToolFormat(
    marker=_CALLS,
    before=_CALLS + _CALL,
    call=f"NAME{_SEPARATOR}",
    call_end=_CALL_END,
    between=_CALL,
    after=_CALLS_END,
    tokens=_DEEPSEEK_TOKENS,
    delimited=True,
)
DEEPSEEK_V3 = DEEPSEEK_V31._replace(
    call=f"function{_SEPARATOR}NAME\n```json\n", call_end=f"\n```{_CALL_END}", between=f"\n{_CALL}"
)
LFM2 = ToolFormat(
    marker="<|tool_call_start|>",
    before="<|tool_call_start|>[",
    call="NAME(",
    call_end=")",
    between=", ",
    after="]<|tool_call_end|>",
    tokens=("<|tool_call_start|>", "<|tool_call_end|>"),
    delimited=True,
    pythonic=True,
)
GEMMA4 = ToolFormat(
    marker="<|tool_call>",
    before="<|tool_call>call:",
    call="NAME",
    call_end="",
    between="<tool_call|><|tool_call>call:",
    after="<tool_call|>",
    tokens=("<|tool_call>", "<tool_call|>", gemma_arguments.QUOTE),
    delimited=True,
    bare_keys=True,
)
TOOL_FORMATS = (
    *(HERMES, FUNCTION_TAGS, LLAMA3, MISTRAL, MISTRAL_ARGS, PHI4, SMOLLM2, GLM, GLM_LINES),
    *(GRANITE, DEEPSEEK_V3, DEEPSEEK_V31, LFM2, GEMMA4),
)
_BY_NAME = {
    "hermes": HERMES,
    "qwen": HERMES,
    "qwen3_xml": FUNCTION_TAGS,
    "qwen3_coder": FUNCTION_TAGS,
    "llama3_json": LLAMA3,
    "mistral": MISTRAL,
    "phi4_mini": PHI4,
    "smollm2": SMOLLM2,
    "granite": GRANITE,
    "deepseek_v3": DEEPSEEK_V3,
    "deepseek_v31": DEEPSEEK_V31,
    "lfm2": LFM2,
    "gemma4": GEMMA4,
    "glm45": GLM_LINES,
    "glm47": GLM,
    "openai": HARMONY,
    "gpt_oss": HARMONY,
}


def tool_format(parser: str | None, template: str) -> ToolFormat | None:
    """The format that `parser` names, or else the one that the chat template writes."""
    name = None if parser is None else parser.replace("-", "_")
    if name is not None and name not in _BY_NAME:
        raise SettingsError(
            f"Unknown tool_call_parser {parser!r}. Use one of {', '.join(_BY_NAME)}, or leave it "
            "out to follow the chat template."
        )
    if name == "mistral" or (name is None and MISTRAL.marker in template):
        return MISTRAL_ARGS if "[ARGS]" in template else MISTRAL
    if name is not None:
        return _BY_NAME[name]
    if harmony.is_harmony(template):
        return HARMONY
    if GEMMA4.marker in template:
        return GEMMA4
    if KEY_START in template:
        return GLM if KEY_END + VALUE_START in template else GLM_LINES
    if HERMES.marker in template:
        return FUNCTION_TAGS if "<function=" in template else HERMES
    if _CALLS in template:
        return DEEPSEEK_V3 if "```json" in template else DEEPSEEK_V31
    if LFM2.marker in template or "List of tools: " in template:
        return LFM2
    if GRANITE.marker in template and "<|start_of_role|>" in template:
        return GRANITE
    if "<|/tool|>" in template:
        return PHI4
    if "named SmolLM" in template and "<think>" not in template:  # SmolLM3 has the same name
        return SMOLLM2
    return LLAMA3 if "<|start_header_id|>" in template and '"parameters"' in template else None


def render_calls(functions: list[dict[str, Any]], format: ToolFormat) -> str:
    """Write calls as a model would in `format`."""
    calls = (
        format.call.replace("NAME", f["name"]) + _render_arguments(f["arguments"], format)
        for f in functions
    )
    return format.before + format.between.join(c + format.call_end for c in calls) + format.after


def _render_arguments(arguments: Any, format: ToolFormat) -> str:
    if format.pythonic:
        return python_calls.render_arguments(arguments)
    if format.bare_keys:
        return gemma_arguments.render_arguments(arguments)
    if not format.tags or not isinstance(arguments, dict):
        return to_json(arguments)
    values = {k: v if isinstance(v, str) else to_json(v) for k, v in arguments.items()}
    before_key, before_value, after_value = format.tags
    return "".join(f"{before_key}{k}{before_value}{v}{after_value}" for k, v in values.items())
