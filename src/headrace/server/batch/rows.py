"""Reads a batch's input, one line at a time."""

import asyncio
import codecs
import io
import re
from collections.abc import AsyncIterator, Collection, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import msgspec

from headrace.contract.errors import HeadraceError, InvalidRequestError, SettingsError
from headrace.server.handling.body import MAX_IMAGE_BODY_BYTES, decode_object
from headrace.system.threads import start_unwaited

MAX_LINE_BYTES = MAX_IMAGE_BODY_BYTES  # each route then applies its own limit
MAX_CUSTOM_ID_CHARS = 1024
_SKIP_BYTES = 1 << 20  # read at a time, of a line that is too long
_READ_AHEAD_BYTES = 1 << 20  # of a pipe
_ROW_BYTES = 2048  # at most, beside its body
_BLANK = re.compile(r"(?:\xef\xbb\xbf|\s)*+")  # each of several joined files may have a BOM

CustomId = str | int


class Row(NamedTuple):
    line: int
    custom_id: CustomId | None
    url: str = ""
    body: bytes = b""
    problem: str | None = None  # why it cannot run


class InputFile:
    def __init__(self, path: Path, urls: Collection[str]) -> None:
        """A file that is wrong as a whole is refused here, before the model loads."""
        self.path, self._urls = path, urls
        try:
            self._stream = path.open("rb")
            start = self._stream.peek(64)[:64]
        except OSError as error:
            raise self._unreadable(error) from None
        # Only to split at any line ending. Latin-1 keeps each byte as it is, in one byte of memory.
        self._text = io.TextIOWrapper(self._stream, "latin-1")
        if remedy := _why_not_json_lines(start):
            self.close()
            raise SettingsError(f"{path} {remedy}")

    def count_rows(self) -> int | None:
        """None for a pipe, which can be read only once."""
        if not self._text.seekable():
            return None
        count = sum(1 for _ in self._lines())
        self._text.seek(0)
        return count

    async def __aiter__(self) -> AsyncIterator[Row]:
        """A pipe is read on a thread, so that results are saved while its writer pauses."""
        rows = (self._parse(number, line) for number, line in self._lines())
        if self._text.seekable():
            for row in rows:
                yield row
            return
        async for row in _read_on_threads(rows):
            yield row

    def close(self) -> None:
        self._stream.raw.close()  # closing the buffer would wait for a read of an idle pipe

    def _lines(self) -> Iterator[tuple[int, str]]:
        """Those that are not blank, with their numbers. One that is too long is cut."""
        number = 0
        try:
            while line := self._text.readline(MAX_LINE_BYTES + 1):
                number, piece = number + 1, line
                while len(line) > MAX_LINE_BYTES and piece and not piece.endswith("\n"):
                    piece = self._text.readline(_SKIP_BYTES)
                if len(line) > MAX_LINE_BYTES or not _BLANK.fullmatch(line):
                    yield number, line
        except OSError as error:
            raise self._unreadable(error) from None

    def _parse(self, number: int, line: str) -> Row:
        custom_id = None
        try:
            if len(line) - line.endswith("\n") > MAX_LINE_BYTES:
                raise InvalidRequestError(f"It is over {MAX_LINE_BYTES >> 20} MiB. Shorten it.")
            fields = decode_object(line.encode("latin-1"), "It")
            custom_id = _custom_id(fields.get("custom_id"))
            return Row(number, custom_id, *self._request(fields))
        except HeadraceError as error:
            return Row(number, custom_id, problem=str(error))

    def _request(self, fields: dict[str, Any]) -> tuple[str, bytes]:
        url, body = fields.get("url"), fields.get("body")
        if str(fields.get("method") or "POST").upper() != "POST":
            raise InvalidRequestError('Its method must be "POST".')
        if not isinstance(url, str) or url not in self._urls:
            raise InvalidRequestError(f"Its url must be one of {', '.join(self._urls)}.")
        if not isinstance(body, dict):
            raise InvalidRequestError("Its body must be the request, as a JSON object.")
        return url, msgspec.json.encode(body)

    def _unreadable(self, error: OSError) -> SettingsError:
        return SettingsError(f"Cannot read {self.path}: {error.strerror}. Check the input's path.")


async def _read_on_threads(rows: Iterator[Row]) -> AsyncIterator[Row]:
    """Each thread passes rows on as they come, and ends when it has read its share."""
    loop, ready = asyncio.get_running_loop(), asyncio.Queue[Row | None]()

    def read_share() -> bool:
        size = 0
        for row in rows:
            loop.call_soon_threadsafe(ready.put_nowait, row)
            if (size := size + _ROW_BYTES + len(row.body)) >= _READ_AHEAD_BYTES:
                return True
        return False

    has_more = True
    while has_more:
        reading = asyncio.wrap_future(start_unwaited("headrace-input", read_share))
        reading.add_done_callback(lambda _: ready.put_nowait(None))
        try:
            while row := await ready.get():
                yield row
            has_more = reading.result()
        finally:
            reading.cancel()


def _custom_id(given: Any) -> CustomId:
    if type(given) not in (str, int) or not 0 < len(str(given)) <= MAX_CUSTOM_ID_CHARS:
        raise InvalidRequestError(
            f"It needs a custom_id: a number, or a string of 1 to {MAX_CUSTOM_ID_CHARS} characters."
        )
    return given if isinstance(given, str) else int(given)


def _why_not_json_lines(start: bytes) -> str | None:
    if start.startswith(b"\x1f\x8b"):
        return "is compressed. Unpack it with gunzip."
    if b"\0" in start:
        return "is not UTF-8 text; it may be UTF-16. Save it as UTF-8."
    first, *rest = start.removeprefix(codecs.BOM_UTF8).strip().splitlines() or [b""]
    if (first.strip() in (b"[", b"{") and rest) or first.startswith(b"[{"):
        return "is JSON, not JSON Lines. Put each request on a line of its own, as `jq -c` does."
    return None
