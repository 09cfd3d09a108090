"""Separates a model's thinking from its answer."""

from typing import Literal, NamedTuple

from headrace.contract.errors import SettingsError
from headrace.text.parsers import harmony
from headrace.text.parsers.answer_tags import AnswerUnwrapper
from headrace.text.parsers.parameter_tags import KEY_START
from headrace.text.parsers.scanner import TrimmingScanner


class ThinkingFormat(NamedTuple):
    """The markers around a model's thinking, and any around the answer that follows it."""

    start: str
    end: str
    answer_start: str = ""
    answer_end: str = ""


_TAGS = ThinkingFormat("<think>", "</think>")
_BRACKETS = ThinkingFormat("[THINK]", "[/THINK]")
_THOUGHT_CHANNEL = ThinkingFormat("<|channel>thought", "<channel|>")
THINKING_FORMATS = (_TAGS, _BRACKETS, _THOUGHT_CHANNEL)
_TAGS_ON_A_NEW_LINE = _TAGS._replace(start="\n<think>")  # GLM-4.5 and 4.6
_TAGS_AND_RESPONSE = _TAGS._replace(answer_start="<response>", answer_end="</response>")  # Granite
# Phi-4-mini-reasoning's template has none of its tags. This is from its system prompt.
_UNMENTIONED_TAGS = "an AI math expert"
ANALYSIS_CHANNEL = ThinkingFormat(harmony.ANALYSIS, harmony.NEXT_MESSAGE)
_BY_NAME = {
    "qwen3": _TAGS,
    "deepseek_r1": _TAGS,
    "glm45": _TAGS,
    "mistral": _BRACKETS,
    "gemma4": _THOUGHT_CHANNEL,
    "openai_gptoss": ANALYSIS_CHANNEL,
    "gpt_oss": ANALYSIS_CHANNEL,
    "none": None,
}


def thinking_format(parser: str | None, template: str) -> ThinkingFormat | None:
    """The format that `parser` names, or else the one that the chat template writes."""
    if parser is None and harmony.is_harmony(template):
        return ANALYSIS_CHANNEL
    if parser in (None, "glm45") and KEY_START in template and r"'\n<think>" in template:
        return _TAGS_ON_A_NEW_LINE
    format = _written_format(template) if parser is None else _named_format(parser)
    return _TAGS_AND_RESPONSE if format is _TAGS and "<response></response>" in template else format


def _written_format(template: str) -> ThinkingFormat | None:
    written = (f for f in THINKING_FORMATS if f.start in template or f.end in template)
    return next(written, _TAGS if _UNMENTIONED_TAGS in template else None)


def _named_format(parser: str) -> ThinkingFormat | None:
    if (name := parser.replace("-", "_")) not in _BY_NAME:
        raise SettingsError(
            f"Unknown reasoning_parser {parser!r}. Use one of {', '.join(_BY_NAME)}, or leave it "
            "out to follow the chat template."
        )
    return _BY_NAME[name]


class ReasoningParser:
    """Splits a streamed reply into reasoning and answer.

    Reasoning counts only at the very start of a reply. With `opened`, the prompt already ended
    with the start marker. Unless `trim_answer`, all that follows the end marker is the answer.
    """

    __slots__ = (
        "_end",
        "_format",
        "_held",
        "_spaces",
        "_start",
        "_state",
        "_trim_answer",
        "_trimming",
        "_unwrapper",
    )

    def __init__(self, format: ThinkingFormat, opened: bool, trim_answer: bool) -> None:
        self._format, self._start = format, format.start.lstrip()
        self._unwrapper: AnswerUnwrapper | None = None
        self._end = TrimmingScanner([format.end])
        self._state: Literal["undecided", "thinking", "answer"]
        self._state = "thinking" if opened else "undecided"
        self._spaces: list[str] = []  # leading whitespace, held back while undecided
        self._held = ""  # the text after it, which may be the start marker
        self._trim_answer = trim_answer
        self._trimming = opened  # line breaks straight after a marker are markup

    @property
    def thinking(self) -> bool:
        return self._state == "thinking"

    def feed(self, text: str) -> tuple[str, str]:
        """The reasoning and the answer that `text` adds."""
        if self._state == "undecided":
            text = self._decide(text)
        reasoning = ""
        if self._state == "thinking":
            reasoning, text = self._end.feed(self._trim(text)), ""
            if self._end.found:
                self._state, self._trimming, text = "answer", self._trim_answer, self._end.rest
                if self._trim_answer and (tag := self._format.answer_start):
                    self._unwrapper = AnswerUnwrapper(tag, self._format.answer_end)
        text = self._trim(text)
        return reasoning, self._unwrapper.feed(text) if self._unwrapper else text

    def flush(self) -> tuple[str, str]:
        if self.thinking:
            return self._end.flush(), ""
        return "", self._unwrapper.flush() if self._unwrapper else self._release()

    def _decide(self, text: str) -> str:
        words = text if self._held else text.lstrip()
        self._spaces.append(text.removesuffix(words))
        self._held += words
        if self._held.startswith(self._start):
            self._state, self._trimming = "thinking", True
            return self._release().lstrip()[len(self._start) :]
        if self._start.startswith(self._held):
            return ""
        self._state = "answer"
        return self._release()

    def _release(self) -> str:
        text, self._spaces, self._held = "".join(self._spaces) + self._held, [], ""
        return text

    def _trim(self, text: str) -> str:
        if self._trimming:
            text = text.lstrip("\n")
            self._trimming = not text
        return text
