"""One step: run the scheduler's plan on the backend, and turn what is drawn into deltas."""

import time

from headrace.backends.backend import NO_TOKEN, Backend, Draw, Drawn, Span
from headrace.contract.engine import Delta
from headrace.contract.errors import InvalidRequestError
from headrace.engine.scheduler import Chunk, Scheduler
from headrace.engine.sequence import Sequence

_NOTHING_TO_DRAW = (
    "No token can come next: the request's grammar, allowed_token_ids and bad_words together "
    "rule out all of them, or the model's output is not finite. Loosen the constraints."
)


def refusal(sequence: Sequence, reason: object) -> Delta:
    return Delta(sequence.request.id, [], finish_reason="error", error=str(reason), invalid=True)


class Stepper:
    def __init__(self, backend: Backend, scheduler: Scheduler) -> None:
        self.backend, self.scheduler = backend, scheduler
        self.steps = self.computed_tokens = self.generated_tokens = 0

    def step(self) -> list[tuple[Sequence, Delta]]:
        chunks = self.scheduler.plan()
        assert chunks, "every request fits the cache on its own"
        started = time.perf_counter()
        spans = [_span(chunk) for chunk in chunks]
        self.backend.forward(spans)
        draws: list[Draw] = []
        failures: dict[Sequence, Delta] = {}
        for (sequence, _, scored), span in zip(chunks, spans, strict=True):
            rules, tokens = sequence.rules, sequence.tokens
            draws += [rules.score(tokens, position + 1) for position in scored]
            if len(span.outputs) > len(scored):
                try:
                    draws.append(rules.draw(tokens, span.stop))
                except InvalidRequestError as error:
                    failures[sequence] = refusal(sequence, error)
                    draws.append(Draw(sequence.request, tokens, span.stop))
        drawn = self.backend.sample(draws)
        self._measure(spans, time.perf_counter() - started)

        results, row = [], 0
        for (sequence, stop, scored), span in zip(chunks, spans, strict=True):
            sequence.computed = stop
            if scored:
                sequence.prompt_logprobs += [drawn.logprobs[row + i] for i in range(len(scored))]
            rows, row = range(row + len(scored), row + len(span.outputs)), row + len(span.outputs)
            if not sequence.pending:
                delta = failures.get(sequence) or self._extend(sequence, drawn, rows)
                if not sequence.reported:
                    _introduce(sequence, delta)
                if delta.finish_reason:
                    self.scheduler.remove(sequence)
                results.append((sequence, delta))
        return results

    def _extend(self, sequence: Sequence, drawn: Drawn, rows: range) -> Delta:
        delta = Delta(sequence.request.id, [], finish_reason=None if rows else "length")
        if sequence.request.logprobs is not None:
            delta.logprobs = []
        for row in rows:
            token = drawn.tokens[row]
            if token == NO_TOKEN:
                return refusal(sequence, _NOTHING_TO_DRAW)
            sequence.tokens.append(token)
            try:
                delta.finish_reason = sequence.rules.accept(sequence.tokens, len(sequence.tokens))
            except InvalidRequestError as error:
                return refusal(sequence, error)
            delta.token_ids.append(token)
            if delta.logprobs is not None:
                delta.logprobs.append(drawn.logprobs[row])
            self.generated_tokens += 1
        return delta

    def _measure(self, spans: list[Span], seconds: float) -> None:
        tokens = sum(span.stop - span.start for span in spans)
        self.steps += 1
        self.computed_tokens += tokens
        if (pace := self.scheduler.pace) and tokens > len(spans):
            cost = sum(pace.cost(span.start, span.stop, len(span.outputs)) for span in spans)
            pace.observe(cost, tokens, seconds)


def _span(chunk: Chunk) -> Span:
    sequence, stop, scored = chunk
    outputs = list(scored)
    if stop == len(sequence.tokens) < sequence.rules.end:
        outputs.append(stop - 1)
    return Span(sequence.tokens, sequence.computed, stop, sequence.pages, outputs)


def _introduce(sequence: Sequence, delta: Delta) -> None:
    sequence.reported = True
    delta.cached_tokens, delta.queued_s = sequence.cached_tokens, sequence.queued_s or 0.0
    if sequence.request.prompt_logprobs is not None:
        delta.prompt_logprobs = sequence.prompt_logprobs
