"""Removes the tags in which some models wrap the answer that follows their thinking."""

from typing import Literal

from headrace.text.parsers.scanner import TrimmingScanner


class AnswerUnwrapper:
    """The tags count only at the very start and the very end of a streamed answer."""

    __slots__ = ("_end", "_held", "_start", "_state")

    def __init__(self, start: str, end: str) -> None:
        self._start, self._end = start, TrimmingScanner([end])
        self._state: Literal["undecided", "bare", "opening", "inside", "closed"] = "undecided"
        self._held = ""  # what may be the start tag, or an end tag that nothing has followed

    def feed(self, text: str) -> str:
        if self._state == "undecided":
            text = self._decide(text)
        if self._state in ("undecided", "bare"):
            return text
        if self._state == "opening":
            text = text.lstrip("\n")
            self._state = "inside" if text else "opening"
        parts = []
        while text:
            if self._state == "closed":
                if text.isspace():
                    self._held += text
                    break
                parts.append(self._release())
                self._state = "inside"
            parts.append(self._end.feed(text))
            if self._end.found is None:
                break
            self._state, text = "closed", self._end.rest
            self._held = self._end.flush() + self._end.found
        return "".join(parts)

    def flush(self) -> str:
        return "" if self._state == "closed" else self._release() + self._end.flush()

    def _decide(self, text: str) -> str:
        words = self._held = (self._held + text).lstrip()
        if words.startswith(self._start):
            self._state, self._held = "opening", ""
            return words[len(self._start) :]
        if self._start.startswith(words):
            return ""
        self._state = "bare"
        return self._release()

    def _release(self) -> str:
        held, self._held = self._held, ""
        return held
