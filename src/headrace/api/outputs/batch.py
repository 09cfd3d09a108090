"""The prompts of one call while they run, and the collection of their chunks into results."""

import time
from collections.abc import Iterable, Sequence

from msgspec.structs import replace

from headrace.api.inputs.prepared import PreparedPrompt
from headrace.api.outputs.choice import ChoiceProcessor
from headrace.api.outputs.logprobs import Logprobs
from headrace.api.outputs.results import (
    Chunk,
    CompletionOutput,
    FunctionCall,
    Outputs,
    RequestMetrics,
    RequestOutput,
    ToolCall,
    Usage,
    check_batch,
)
from headrace.api.outputs.validation import Validation, Verdict
from headrace.contract.engine import Delta, Engine, Sink
from headrace.contract.errors import InvalidRequestError
from headrace.text.parsers.call_reader import ToolCallDelta
from headrace.text.parsers.scanner import SearchBudgets


class Batch:
    def __init__(self, engine: Engine, prompts: Sequence[PreparedPrompt]) -> None:
        self.prompts = prompts
        budgets: SearchBudgets = {}
        self.choices = [
            [ChoiceProcessor(prepared, i, r, budgets) for r in prepared.requests]
            for i, prepared in enumerate(prompts)
        ]
        self.unfinished = {choice.request.id: choice for row in self.choices for choice in row}
        self.abandoned = False  # its stream was dropped without being closed
        self.fail_together = len(prompts) == 1  # one failed choice fails the whole batch
        self.aborted = 0  # choices that were dropped unfinished
        self._engine = engine
        self._validation: Validation | None = None
        self.arrival_time = time.time()

    @property
    def tenant(self) -> str:
        return self.prompts[0].requests[0].prompt.tenant

    def submit(self, sink: Sink) -> None:
        if any(prepared.value_schemas for prepared in self.prompts):
            self._validation = Validation(sink)
        try:
            if self.unfinished:
                call, choices = next(iter(self.unfinished)), self.unfinished.values()
                self._engine.submit([replace(c.request, call=call) for c in choices], sink)
        except Exception:
            self.unfinished = {}  # none was queued, so there is nothing to abort
            raise

    def advance(self, delta: Delta) -> Chunk | None:
        """Returns None for a late delta, and for a last one while its reply is being validated."""
        if (chunk := self.parse(delta)) is not None:
            self.record(delta, chunk)
        return chunk

    def parse(self, delta: Delta) -> Chunk | None:
        """The costly half of `advance`, which may run on another thread and ahead of `record`."""
        choice, validation = self.unfinished.get(delta.id), self._validation
        if choice and validation and isinstance(delta, Verdict):
            return validation.release(delta)
        if choice is None or choice.finished_time:
            return None
        chunk = choice.advance(delta)
        if validation and validation.hold(delta.id, choice.prepared, chunk):
            self._stop_generating(delta)
            return None
        return chunk

    def record(self, delta: Delta, chunk: Chunk) -> None:
        if chunk.finish_reason:
            self.unfinished.pop(delta.id, None)
            self._stop_generating(delta)
            if not self.unfinished:
                self._end_validation()

    def _stop_generating(self, last: Delta) -> None:
        if not last.finish_reason:
            self._engine.abort([last.id])

    def _end_validation(self) -> None:
        validation, self._validation = self._validation, None
        if validation:
            validation.close()

    def abort(self) -> None:
        dropped, self.unfinished = self.unfinished, {}
        self._end_validation()
        if dropped:
            self.aborted += len(dropped)
            self._engine.abort(list(dropped))

    def usage(self, prompt_index: int) -> Usage:
        choices = self.choices[prompt_index]
        return Usage(
            len(self.prompts[prompt_index].prompt_token_ids),
            sum(choice.output_tokens for choice in choices),
            min(choice.cached_tokens for choice in choices),
            sum(choice.reasoning_tokens for choice in choices),
        )

    def metrics(self, prompt_index: int) -> RequestMetrics:
        choices = self.choices[prompt_index]
        return RequestMetrics(
            self.arrival_time,
            min(choice.first_token_time for choice in choices),
            max(choice.finished_time for choice in choices),
            min(choice.queued_s for choice in choices),
        )


class OutputCollector:
    """Builds complete results from a stream's chunks, so that the two cannot differ."""

    def __init__(self, batch: Batch) -> None:
        self._batch = batch
        self._pending: dict[tuple[int, int], _ChunkJoiner] = {}  # by prompt and choice
        self._merged: dict[tuple[int, int], Chunk] = {}  # the finished choices
        self._errors: dict[int, Exception] = {}

    def add(self, chunks: Iterable[Chunk]) -> None:
        """Raises if the engine has failed. One invalid prompt leaves the others running."""
        for chunk in chunks:
            key = chunk.prompt_index, chunk.index
            if key not in self._pending:
                self._pending[key] = _ChunkJoiner(chunk)
            self._pending[key].add(chunk)
            if chunk.error is not None:
                if self._batch.fail_together or not isinstance(chunk.error, InvalidRequestError):
                    raise chunk.error
                self._errors[chunk.prompt_index] = chunk.error
            if chunk.finish_reason:
                params = self._batch.prompts[chunk.prompt_index].params
                self._merged[key] = self._pending.pop(key).join(chunk, params.logprobs is not None)

    def merged_chunks(self) -> list[Chunk]:
        """One chunk for each choice, in order of prompt and then choice."""
        return [self._merged[key] for key in sorted(self._merged)]

    def results(self) -> list[RequestOutput]:
        return check_batch([self._result(*each) for each in enumerate(self._batch.prompts)])

    def _result(self, index: int, prepared: PreparedPrompt) -> RequestOutput:
        chunks = [self._merged[index, choice] for choice in range(len(prepared.requests))]
        error = self._errors.get(index)
        return RequestOutput(
            prepared.id,
            prepared.prompt,
            prepared.prompt_token_ids,
            Outputs(map(_completion_output, chunks)),
            self._batch.usage(index),
            self._batch.metrics(index),
            prompt_logprobs=chunks[0].prompt_logprobs,
            error_msg=str(error) if error else None,
        )


class _ChunkJoiner:
    """Keeps the content of one choice's chunks, and not the chunks themselves.

    Each chunk has a list, and a list for every token of a large batch makes the garbage collector
    stop the engine for a tenth of a second at a time.
    """

    def __init__(self, first: Chunk) -> None:
        self._prompt_logprobs = first.prompt_logprobs
        self._text: list[str] = []
        self._reasoning: list[str] = []
        self._token_ids: list[int] = []
        self._logprobs: list[Logprobs] = []
        self._calls: list[ToolCallDelta] = []

    def add(self, chunk: Chunk) -> None:
        self._token_ids += chunk.token_ids
        if chunk.text:
            self._text.append(chunk.text)
        if chunk.reasoning:
            self._reasoning.append(chunk.reasoning)
        if chunk.logprobs:
            self._logprobs += chunk.logprobs
        for delta in chunk.tool_calls or ():
            if delta.id is not None:
                self._calls.append(delta)
            else:
                call = self._calls[delta.index]
                self._calls[delta.index] = replace(call, arguments=call.arguments + delta.arguments)

    def join(self, last: Chunk, with_logprobs: bool) -> Chunk:
        """The whole choice, as if it had streamed in a single step."""
        return replace(
            last,
            text="".join(self._text),
            token_ids=self._token_ids,
            reasoning="".join(self._reasoning),
            tool_calls=self._calls or None,
            logprobs=self._logprobs if with_logprobs else None,
            prompt_logprobs=self._prompt_logprobs,
        )


def _completion_output(merged: Chunk) -> CompletionOutput:
    output = CompletionOutput(
        merged.index,
        merged.text,
        merged.token_ids,
        merged.finish_reason,
        merged.stop_reason,
        merged.reasoning or None,
        logprobs=merged.logprobs,
    )
    for call in merged.tool_calls or ():
        assert call.id is not None and call.name is not None
        output.tool_calls.append(ToolCall(call.id, FunctionCall(call.name, call.arguments)))
    if merged.logprobs is not None:
        output.cumulative_logprob = sum((p.chosen.logprob for p in merged.logprobs), 0.0)
    return output
