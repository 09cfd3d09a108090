"""A batch's output file, which is also the record of what is done.

Each result is appended in one write, so a kill leaves at most one torn line. A later run keeps the
successes, and tries everything else again.
"""

import codecs
import contextlib
import fcntl
import hashlib
import os
import shutil
import sqlite3
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any, BinaryIO

import msgspec
from msgspec import Struct

from headrace.contract.errors import HeadraceError, SettingsError
from headrace.contract.settings import EngineSettings
from headrace.server.batch.rows import CustomId, Row

_ID_PREFIX = "batch_req_"
_LINE_START = f'{{"id":"{_ID_PREFIX}'.encode()
_PEEK_BYTES = 1 << 16
# The settings that choose the model, its prompt or its sampling. The rest may change between runs,
# so that a batch can resume with other limits or on other hardware.
_MODEL_SETTINGS = (
    *("model", "revision", "load_format", "runner", "lora_modules", "mmproj"),
    *("quantization", "dtype", "kv_cache_dtype"),
    *("tokenizer", "skip_tokenizer_init", "chat_template", "mm_processor_kwargs"),
    *("generation_config", "override_generation_config", "seed"),
    *("reasoning_parser", "tool_call_parser"),
)


class _Saved(Struct):
    id: str
    custom_id: CustomId | None
    response: msgspec.Raw
    error: dict[str, Any] | None


_decode = msgspec.json.Decoder(_Saved).decode


class ResultFile:
    def __init__(self, path: Path, settings: EngineSettings) -> None:
        """Lock the file, read what it holds, and drop failures and a torn last line from it."""
        self.path = path
        chosen = [getattr(settings, name) for name in _MODEL_SETTINGS]
        self._model = msgspec.json.encode(chosen, order="sorted")
        with contextlib.ExitStack() as stack, self._explained():
            # An unnamed database is a temporary file, so memory does not grow with the batch.
            self._ids = stack.enter_context(contextlib.closing(sqlite3.connect("")))
            self._ids.execute("CREATE TABLE saved (custom_id PRIMARY KEY, id) WITHOUT ROWID")
            self._ids.execute("CREATE TABLE seen (custom_id PRIMARY KEY, line) WITHOUT ROWID")
            self._file = stack.enter_context(self._open_locked(path))
            if path.is_file():
                self._resume(stack)
            self._resources = stack.pop_all()

    def tie_to(self, digests: list[str]) -> None:
        """Once the model has loaded: those of its files and its adapters, which may be replaced."""
        self._model += msgspec.json.encode(digests)

    def earlier_line(self, row: Row) -> int | None:
        """Note the row's `custom_id`, and return the line that had it first, if another did."""
        with self._explained():
            key = repr(row.custom_id)
            found = self._ids.execute("SELECT line FROM seen WHERE custom_id = ?", [key]).fetchone()
            if not found:
                self._ids.execute("INSERT INTO seen VALUES (?, ?)", [key, row.line])
        return int(found[0]) if found else None

    def has(self, row: Row) -> bool:
        """Whether an earlier run answered it. An answer to another request must not pass for it."""
        with self._explained():
            query = "SELECT id FROM saved WHERE custom_id = ?"
            found = self._ids.execute(query, [repr(row.custom_id)]).fetchone()
        if found and found[0] != self._result_id(row):
            raise SettingsError(
                f"{self.path} has a result for the custom_id {row.custom_id!r} of line {row.line}, "
                "from another request or model, or with other flags or files. Repeat the earlier "
                "command, delete that result, or choose another output file."
            )
        return bool(found)

    def append(
        self, row: Row, response: dict[str, Any] | None, error: dict[str, Any] | None
    ) -> None:
        result = {"id": self._result_id(row), "custom_id": row.custom_id}
        line = msgspec.json.encode(result | {"response": response, "error": error})
        with self._explained():
            self._write(line + b"\n")

    def close(self) -> None:
        self._resources.close()

    def _result_id(self, row: Row) -> str:
        """A digest of the request, by which a later run knows that the result is still its own."""
        about = self._model, row.custom_id, row.url, row.problem and row.line
        digest = hashlib.blake2b(repr(about).encode() + row.body, digest_size=16)
        return _ID_PREFIX + digest.hexdigest()

    def _write(self, data: bytes) -> None:
        while data:
            data = data[self._file.write(data) :]

    def _open_locked(self, path: Path) -> BinaryIO:
        with contextlib.ExitStack() as undo:
            file = undo.enter_context(path.open("ab", buffering=0))
            if path.is_file():
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
                if not os.path.samestat(os.fstat(file.fileno()), path.stat()):
                    raise BlockingIOError  # another run has just replaced it
            undo.pop_all()
        return file

    def _resume(self, stack: contextlib.ExitStack) -> None:
        kept_bytes, is_whole = 0, True
        for line, saved in self._successes():
            kept_bytes, is_whole = kept_bytes + len(line), line.endswith(b"\n")
            values = [repr(saved.custom_id), saved.id]
            self._ids.execute("INSERT OR REPLACE INTO saved VALUES (?, ?)", values)
        if is_whole and kept_bytes == self.path.stat().st_size:
            return
        # A copy takes the file's place in one step, so a kill meanwhile loses nothing.
        real = self.path.resolve()
        copy = real.with_name(f".{real.name}.resuming")
        copy.unlink(missing_ok=True)
        self._file = stack.enter_context(self._open_locked(copy))
        stack.callback(copy.unlink, missing_ok=True)
        shutil.copymode(real, copy)
        for line, _ in self._successes():
            self._write(line.rstrip(b"\0\n") + b"\n")
        os.fsync(self._file.fileno())
        copy.replace(real)

    def _successes(self) -> Iterator[tuple[bytes, _Saved]]:
        """Each with its line. Anything that no run could have written is refused."""
        with self.path.open("rb") as lines:
            for number, line in enumerate(iter(partial(_read_line, lines), b""), 1):
                text = _stripped(line)
                try:
                    saved = _decode(text)
                except ValueError:
                    is_ours = _LINE_START.startswith(text[: len(_LINE_START)])
                    if text and (line.endswith(b"\n") or not is_ours):
                        raise SettingsError(
                            f"Line {number} of {self.path} is not a batch result, so the file is "
                            "left as it is. Choose another output file, or remove that line."
                        ) from None
                    continue
                if not saved.error or not saved.id.startswith(_ID_PREFIX):
                    yield line, saved

    @contextlib.contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except BlockingIOError:
            raise SettingsError(
                f"Another run is writing {self.path}. Wait for it, or choose another output file."
            ) from None
        except OSError as error:
            raise HeadraceError(
                f"Cannot write {self.path}: {error.strerror}. Mend that, and run the same command."
            ) from None
        except sqlite3.Error as error:
            raise HeadraceError(
                f"Cannot keep the list of custom_ids: {error}. Make room in the temporary folder, "
                "or set TMPDIR, and run the same command."
            ) from None


def _read_line(file: BinaryIO) -> bytes:
    """Only its start, if it cannot be a result: a file of something else may be one huge line."""
    start = file.readline(_PEEK_BYTES)
    goes_on = not start.endswith(b"\n") and _stripped(start).startswith(b"{")
    return start + file.readline() if goes_on else start


def _stripped(line: bytes) -> bytes:
    return line.removeprefix(codecs.BOM_UTF8).strip(b"\0 \t\r\n")
