"""Runs the batch of `LLM.generate` or `LLM.chat` to its end, in waves if it has many images."""

import time
from collections.abc import Callable

from headrace.api.inputs.prepared import PreparedPrompt
from headrace.api.inputs.waves import waves
from headrace.api.outputs.results import (
    BatchError,
    CompletionOutput,
    Outputs,
    RequestMetrics,
    RequestOutput,
    Usage,
    check_batch,
)
from headrace.api.outputs.stream import Stream


def run_offline(
    prompts: list[PreparedPrompt], submit: Callable[[list[PreparedPrompt]], Stream], use_tqdm: bool
) -> list[RequestOutput]:
    """Empties `prompts`. One that fails leaves the others running, whichever wave they are in."""
    ids = [prepared.id for prepared in prompts]
    results: dict[str, RequestOutput] = {}

    def on_failure(prepared: PreparedPrompt, error: Exception) -> None:
        results[prepared.id] = _never_run(prepared, error)

    for wave in waves(prompts, on_failure):
        with submit(wave) as stream:
            stream.batch.fail_together = len(ids) == 1
            try:
                finished = _wait(stream, use_tqdm and bool(wave))
            except BatchError as error:
                finished = error.results
        results.update((result.request_id, result) for result in finished)
        del stream  # which holds the wave's pixels
    return check_batch([results[id] for id in ids])


def _wait(stream: Stream, show_progress: bool) -> list[RequestOutput]:
    if not show_progress:
        return stream.results()
    from headrace.api.outputs.progress import progress_bar  # imports tqdm while the engine works

    with progress_bar(stream.batch) as on_chunks:
        return stream.results(on_chunks)


def _never_run(prepared: PreparedPrompt, error: Exception) -> RequestOutput:
    now = time.time()
    return RequestOutput(
        prepared.id,
        prepared.prompt,
        prepared.prompt_token_ids,
        Outputs(CompletionOutput(index, "", [], "error") for index in range(prepared.params.n)),
        Usage(),
        RequestMetrics(now, now, now, 0.0),
        error_msg=str(error),
    )
