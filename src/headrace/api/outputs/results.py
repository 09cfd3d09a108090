"""What callers get back: chunks while a reply streams, and whole results."""

from collections.abc import Iterable
from typing import Any, Literal

from msgspec import Struct, to_builtins

from headrace.api.outputs.logprobs import Logprobs
from headrace.contract.errors import InvalidRequestError
from headrace.text.parsers.call_reader import ToolCallDelta

FinishReason = Literal["stop", "length", "tool_calls", "error"]


class Chunk(Struct):  # not gc=False: once raised, `error` leads back here through its traceback
    """What one step added to one choice. It may hold several tokens, or tokens and no text."""

    prompt_index: int  # the prompt's place in its batch
    index: int  # which of the prompt's `n` choices
    text: str
    token_ids: list[int]
    output_tokens: int  # so far
    cached_tokens: int  # prompt tokens that the prefix cache served
    reasoning: str = ""
    reasoning_tokens: int = 0  # how many of `output_tokens`
    tool_calls: list[ToolCallDelta] | None = None
    logprobs: list[Logprobs] | None = None  # one for each of `token_ids`
    # On the first chunk of choice 0: one for each prompt token, None where it was not scored.
    prompt_logprobs: list[Logprobs | None] | None = None
    finish_reason: FinishReason | None = None  # set on a choice's last chunk
    stop_reason: str | int | None = None  # the stop string or stop token id that was met
    error: Exception | None = None  # streams raise it, so only callbacks see it


def is_large(chunk: Chunk) -> bool:
    """Whether serializing it would stall an event loop."""
    return chunk.prompt_logprobs is not None and len(chunk.prompt_logprobs) > 256


class Usage(Struct, frozen=True):
    prompt_tokens: int = 0  # each prompt once, however many choices it has
    completion_tokens: int = 0
    cached_tokens: int = 0
    reasoning_tokens: int = 0

    @property
    def total_tokens(self) -> int:
        return self.prompt_tokens + self.completion_tokens

    @classmethod
    def total(cls, parts: Iterable["Usage"]) -> "Usage":
        rows = [
            (u.prompt_tokens, u.completion_tokens, u.cached_tokens, u.reasoning_tokens)
            for u in parts
        ]
        return cls(*map(sum, zip(*rows, strict=True)))


class FunctionCall(Struct):
    name: str
    arguments: str  # JSON


class ToolCall(Struct):
    id: str
    function: FunctionCall
    type: Literal["function"] = "function"


class CompletionOutput(Struct):
    index: int
    text: str
    token_ids: list[int]  # through the token that ended the reply
    finish_reason: FinishReason | None
    stop_reason: str | int | None = None
    reasoning_content: str | None = None
    tool_calls: list[ToolCall] = []
    cumulative_logprob: float | None = None
    logprobs: list[Logprobs] | None = None
    send_idx: int = 0  # FastDeploy's count of the pieces sent before this one

    def finished(self) -> bool:
        return self.finish_reason is not None

    @property
    def message(self) -> dict[str, Any]:
        """This reply as an assistant message, to append to a conversation."""
        message = {"role": "assistant", "content": self.text}
        extras = {"reasoning_content": self.reasoning_content, "tool_calls": self.tool_calls}
        return message | {key: to_builtins(value) for key, value in extras.items() if value}


class Outputs(list[CompletionOutput]):
    """A prompt's choices. `outputs.text` means `outputs[0].text`, as FastDeploy spells it."""

    @property
    def index(self) -> int:  # type: ignore[override]
        return self[0].index

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or not self:
            raise AttributeError(name)
        return getattr(self[0], name)


class RequestMetrics(Struct, frozen=True):
    """Timestamps are seconds since the epoch, as `time.time` gives them."""

    arrival_time: float
    first_token_time: float
    finished_time: float
    time_in_queue: float

    @property
    def inference_start_time(self) -> float:
        return self.arrival_time + self.time_in_queue

    @property
    def model_execute_time(self) -> float:
        """Seconds from the first step that worked on the request to the last."""
        return self.finished_time - self.inference_start_time

    model_forward_time = model_execute_time


class RequestOutput(Struct):
    request_id: str
    prompt: str | None  # for a chat, as the template rendered it; None if ids were given
    prompt_token_ids: list[int]
    outputs: Outputs
    usage: Usage
    metrics: RequestMetrics
    prompt_logprobs: list[Logprobs | None] | None = None
    finished: bool = True
    error_msg: str | None = None  # only among the results of a `BatchError`

    @property
    def num_cached_tokens(self) -> int:
        return self.usage.cached_tokens

    @property
    def error_code(self) -> int:
        return 200 if self.error_msg is None else 400


class BatchError(InvalidRequestError):
    """The engine gave up on a prompt after the batch had started. `results` has all the work."""

    def __init__(self, message: str, results: list[RequestOutput]) -> None:
        super().__init__(message)
        self.results = results

    def __reduce__(self) -> tuple[Any, ...]:
        """A process pool hangs on an error that it cannot rebuild."""
        return BatchError, (str(self), self.results)


def check_batch(results: list[RequestOutput]) -> list[RequestOutput]:
    """Return the results, or raise them as a `BatchError` if any prompt has failed."""
    if failed := [index for index, result in enumerate(results) if result.error_msg is not None]:
        raise BatchError(
            f"{len(failed)} of {len(results)} prompts failed; this error's `results` "
            f"has the rest. Prompt {failed[0]}: {results[failed[0]].error_msg}",
            results,
        )
    return results
