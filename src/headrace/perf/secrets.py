"""Keeps keys and passwords out of everything that is printed or saved."""

import json
import re
from collections.abc import Iterable, Mapping
from functools import partial

_PUBLIC = {"content-type", "accept", "host", "connection", "anthropic-version"}
_CREDENTIAL = re.compile("auth|code|cookie|credential|key|pass|pwd|secret|sig|token", re.IGNORECASE)
_JSON_STRING = re.compile(r'"(?:[^"\\]++|\\.)*+"')
_WORD_START = r"(?:(?<!\w)|(?<=\\[nrt]))"  # raw JSON spells a line break with a letter
_SHORT = 8  # a value with fewer characters turns up in other text by chance
_write = partial(json.dumps, ensure_ascii=False)


class Secrets:
    def __init__(self, named: Iterable[tuple[str, str]]) -> None:
        """`named` are the headers, query parameters and login, each a name and a value.

        A short value is a secret only if its name says so, unlike the 2 of `api-version=2`, and
        is masked only as a whole word.
        """
        self._named = list(named)
        values = set()
        for name, whole in self._named:
            value = whole.rpartition(" ")[2] if name.endswith("authorization") else whole
            if value and name not in _PUBLIC and (len(value) >= _SHORT or _CREDENTIAL.search(name)):
                values |= {value, value.removeprefix("Bearer ")}
        self._in_json = {_write(value)[1:-1] for value in values}
        patterns = (
            re.escape(value) if len(value) >= _SHORT else rf"{_WORD_START}{re.escape(value)}(?!\w)"
            for value in sorted(values | self._in_json, key=len, reverse=True)
        )
        self._pattern = re.compile("|".join(patterns) or "(?!)")

    def hide(self, text: str, headers: Mapping[str, str] | None = None) -> str:
        """`headers` are one request's own, from a trace."""
        if headers:
            return Secrets([*self._named, *headers.items()]).hide(text)
        return self._pattern.sub("***", text)

    def hide_in_json(self, text: str) -> str:
        """Only within strings, so that it stays JSON when a secret reads like a number."""
        if not any(secret in text for secret in self._in_json):
            return text
        return _JSON_STRING.sub(lambda found: _write(self.hide(json.loads(found[0]))), text)
