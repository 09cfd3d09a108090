"""Cuts a reply's bytes into JSON frames: server-sent events, JSON lines, or one document."""

import json
import re

_LINE_END = re.compile(rb"\r\n|\r|\n")  # not U+2028, which JSON strings may hold


class Frames:
    """Feed it bytes as they arrive, split anywhere."""

    __slots__ = ("_after_cr", "_clean", "_data", "_is_error", "_line", "is_stream", "json_lines")

    def __init__(self) -> None:
        self.json_lines = False  # set from the Content-Type, since the bytes do not tell
        self.is_stream: bool | None = None  # unknown until the first byte
        self._clean = False  # between two events
        self._line: list[bytes] = []
        self._data: list[bytes] = []
        self._after_cr = False
        self._is_error = False

    def feed(self, data: bytes) -> list[bytes]:
        if (
            self._clean
            and data.find(b"\n") == len(data) - 2
            and data[-1] == 10
            and data[:6] == b"data: "
            and 13 not in data
        ):
            return [data[6:-2]]  # exactly one event, which is nearly every read
        if self.is_stream is None:
            data = data.removeprefix(b"\xef\xbb\xbf").lstrip()
            if not data:
                return []
            self.is_stream = self.json_lines or data[0] not in b"{[<"
        if not self.is_stream:
            self._line.append(data)
            return []
        after_cr, self._after_cr = self._after_cr, data.endswith(b"\r")
        *lines, rest = _LINE_END.split(data.removeprefix(b"\n") if after_cr else data)
        if lines:
            lines[0] = b"".join([*self._line, lines[0]])
            self._line.clear()
        if rest:
            self._line.append(rest)
        if self.json_lines:
            return [line for line in lines if line.strip()]
        frames = [frame for line in lines if (frame := self._take(line))]
        self._clean = not (self._line or self._data or self._is_error or self._after_cr)
        return frames

    def finish(self) -> list[bytes]:
        """Whatever the end of the reply completes."""
        if self.is_stream:
            return self.feed(b"\r\n\r\n")
        return [b"".join(self._line)] if self._line else []

    def _take(self, line: bytes) -> bytes | None:
        name, _, value = line.partition(b":")
        value = value.removeprefix(b" ")
        if name in (b"data", b"error"):  # llama.cpp has sent errors in a field of that name
            self._data.append(value)
        if name == b"error" or (name == b"event" and value == b"error"):
            self._is_error = True
        if line:
            return None
        frame, is_error = b"\n".join(self._data), self._is_error
        self._data, self._is_error = [], False
        if is_error:
            return b'{"error": %b}' % (frame if frame.startswith(b"{") else _quoted(frame))
        return frame


def _quoted(text: bytes) -> bytes:
    return json.dumps(text.decode(errors="replace") or "an error event").encode()
