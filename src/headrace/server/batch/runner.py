"""Sends a batch's rows to the server's application, a bounded number at a time."""

import asyncio
from collections import Counter
from collections.abc import AsyncIterable, Callable
from dataclasses import replace
from typing import Any, Literal

import msgspec
from starlette.types import Message

from headrace.contract.errors import EngineError
from headrace.server.app import create_app
from headrace.server.batch.results import ResultFile
from headrace.server.batch.rows import Row
from headrace.server.options import ServerOptions
from headrace.server.registry import ModelRegistry
from headrace.server.routes import pooling
from headrace.server.routes.anthropic import messages
from headrace.server.routes.openai import chat, completions, responses

URLS = [
    route.path
    for module in (chat, completions, responses, messages, pooling)
    for route in module.ROUTES
    if "POST" in (route.methods or ())
]
_MAX_BYTES_IN_FLIGHT = 64 << 20
_NO_STREAMS = "A batch cannot stream. Remove stream from its body."

Outcome = Literal["succeeded", "failed", "skipped"]


class _StreamStarted(BaseException):
    """Not an `Exception`, which the application would answer."""


class BatchRunner:
    def __init__(
        self,
        registry: ModelRegistry,
        options: ServerOptions,
        results: ResultFile,
        on_row: Callable[[Outcome], None],
    ) -> None:
        self.outcomes = Counter[Outcome]()
        self.first_error: str | None = None
        [self._host], self._results, self._on_row = registry.hosts, results, on_row
        adapters = [model.adapter.digest for model in registry if model.adapter]
        results.tie_to([self._host.info.files_digest, *adapters])
        # Rows wait here for their turn, so the server's queue must refuse none.
        options = replace(options, max_queued_requests=2**62, response_store_mib=0)
        self._app = create_app(registry, options)
        self._window = 2 * self._host.info.max_num_seqs  # so that a free slot is filled at once
        self._rows_in_flight = self._bytes_in_flight = 0
        self._row_ended = asyncio.Event()

    async def run(self, rows: AsyncIterable[Row]) -> None:
        """An error that is no row's own fault stops the run, and leaves its rows for the next."""
        try:
            async with asyncio.TaskGroup() as tasks:
                async for row in rows:
                    if self._must_run(row):
                        while self._is_full():
                            self._row_ended.clear()
                            await self._row_ended.wait()
                        self._rows_in_flight += 1
                        self._bytes_in_flight += len(row.body)
                        tasks.create_task(self._run_row(row))
                    await asyncio.sleep(0)
        except ExceptionGroup as errors:
            raise errors.exceptions[0] from None

    def _is_full(self) -> bool:
        sequences = max(self._rows_in_flight, self._host.llm.unfinished())
        is_over = sequences >= self._window or self._bytes_in_flight >= _MAX_BYTES_IN_FLIGHT
        return is_over and self._rows_in_flight > 0

    def _must_run(self, row: Row) -> bool:
        """Settle a row that is bad or already answered."""
        if row.custom_id is not None and (first := self._results.earlier_line(row)):
            problem = f"Line {first} has the same custom_id, {row.custom_id!r}. Make them differ."
            row = Row(row.line, None, problem=problem)
        if row.custom_id is not None and self._results.has(row):
            self._count("skipped")
        elif row.problem:
            self._fail(row, None, "invalid_line", row.problem)
        else:
            return True
        return False

    async def _run_row(self, row: Row) -> None:
        try:
            status, request_id, body = await self._post(row)
        except _StreamStarted:
            self._fail(row, None, "invalid_line", _NO_STREAMS)
            return
        finally:
            self._rows_in_flight -= 1
            self._bytes_in_flight -= len(row.body)
            self._row_ended.set()
        response = {"status_code": status, "request_id": request_id, "body": msgspec.Raw(body)}
        if status == 200:
            self._results.append(row, response, None)
            self._count("succeeded")
            return
        error = msgspec.json.decode(body)["error"]
        if self._host.stats().failure:
            raise EngineError(f"{error['message']} The same command resumes the batch.")
        self._fail(row, response, error.get("code") or error["type"], error["message"])

    async def _post(self, row: Row) -> tuple[int, str, bytes]:
        """The reply's status, id and body."""
        incoming = asyncio.Queue[Message]()
        incoming.put_nowait({"type": "http.request", "body": row.body})
        sent: list[Message] = []

        async def send(message: Message) -> None:
            if b"event-stream" in dict(message.get("headers", ())).get(b"content-type", b""):
                raise _StreamStarted
            sent.append(message)

        scope = {"type": "http", "method": "POST", "path": row.url, "headers": []}
        await self._app(scope, incoming.get, send)
        start, end = sent
        return start["status"], dict(start["headers"])[b"x-request-id"].decode(), end["body"]

    def _fail(self, row: Row, response: dict[str, Any] | None, code: str, message: str) -> None:
        message = f"Line {row.line}: {message}"
        self._results.append(row, response, {"code": code, "message": message, "line": row.line})
        self.first_error = self.first_error or message
        self._count("failed")

    def _count(self, outcome: Outcome) -> None:
        self.outcomes[outcome] += 1
        self._on_row(outcome)
