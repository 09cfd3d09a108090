"""Keeps each sequence's grammar mask in step with its tokens, without ever running a grammar.

A sequence is not `mask_ready` while a grammar thread computes its mask. It then sits out the steps,
and its latest delta is held back, since the grammar may yet end the reply or fail.
"""

from collections import deque
from collections.abc import Callable
from functools import partial

from headrace.contract.engine import Delta
from headrace.contract.errors import InvalidRequestError
from headrace.engine.grammars import Grammars
from headrace.engine.sequence import Sequence
from headrace.system.fair_workers import FairWorkers


class Masking:
    def __init__(self, grammars: Grammars, on_late: Callable[[], None]) -> None:
        self._grammars, self._workers = grammars, FairWorkers("headrace-grammar", on_late)
        self._done: deque[tuple[Sequence, BaseException | None]] = deque()

    def begin(self, sequence: Sequence) -> None:
        """Have its grammar compiled, unless that has been asked for already."""
        constraints = sequence.constraints
        if constraints.matcher and not sequence.grammar_requested:
            sequence.grammar_requested = True
            output = constraints.take_unmatched()
            self._submit(sequence, partial(constraints.matcher.begin, self._grammars, output))

    def hold(self, sequence: Sequence, delta: Delta) -> bool:
        """Whether the delta must wait, because the grammar has yet to see its tokens."""
        matcher, tokens = sequence.constraints.matcher, sequence.constraints.take_unmatched()
        sequence.mask_ready = not (matcher and tokens) or delta.finish_reason in ("stop", "error")
        if matcher and not sequence.mask_ready:
            sequence.held = delta
            self._submit(sequence, partial(matcher.advance, tokens, bool(delta.finish_reason)))
        return not sequence.mask_ready

    def collect(self) -> list[tuple[Sequence, Delta]]:
        """Make ready the sequences whose jobs are done. Returns their deltas and failures."""
        self._workers.wait()
        results = []
        while self._done:
            sequence, error = self._done.popleft()
            delta, sequence.held, sequence.mask_ready = sequence.held, None, True
            if error and (delta or not sequence.finished):
                delta = sequence.fail(error, delta)
            elif delta and sequence.constraints.matcher and sequence.constraints.matcher.stopped:
                delta.finish_reason = "stop"
            if delta:
                results.append((sequence, delta))
        return results

    def cut_drafts(self, drafts: dict[Sequence, list[int]]) -> dict[Sequence, list[int]]:
        """Keep as much of each draft as its grammar allows, and has found masks for in time."""
        tried = {}
        for sequence, draft in drafts.items():
            if (matcher := sequence.constraints.answer_matcher) is not None:
                masks = tried[sequence] = sequence.constraints.draft_masks = []
                self._submit(sequence, partial(matcher.try_draft, draft, masks), is_draft=True)
        if not tried:
            return drafts
        self._workers.wait()
        cut = {s: draft[: len(tried.get(s, draft))] for s, draft in drafts.items()}
        return {sequence: draft for sequence, draft in cut.items() if draft}

    def close(self) -> None:
        self._workers.close()

    def _submit(self, sequence: Sequence, work: Callable[[], None], is_draft: bool = False) -> None:
        def job() -> None:
            failure: BaseException | None = None
            try:
                if sequence.held or not sequence.finished:
                    work()
            except Exception as error:
                failure = error.with_traceback(None)
            except BaseException as panic:  # of llguidance
                failure = InvalidRequestError(f"The grammar failed: {panic}")
            if not is_draft:  # a draft that fails is only cut short
                self._done.append((sequence, failure))

        request, matcher = sequence.request, sequence.constraints.matcher
        assert matcher
        self._workers.submit(request.prompt.tenant, request.call, job, matcher.mask_s)
