"""Runs a large batch of images in waves, so that only one wave's pixels are in memory."""

from collections.abc import Callable, Iterator

from msgspec.structs import replace

from headrace.api.inputs.prepared import PreparedPrompt
from headrace.contract.errors import InvalidRequestError

WAVE_BYTES = 1 << 30


def set_aside(prepared: PreparedPrompt, again: Callable[[], PreparedPrompt]) -> PreparedPrompt:
    """Drop the pixels of a prompt that has passed its checks, until its wave comes."""
    if not prepared.pixel_bytes:
        return prepared
    return replace(prepared, requests=[], reload=again)


def waves(
    prompts: list[PreparedPrompt], on_failure: Callable[[PreparedPrompt, Exception], None]
) -> Iterator[list[PreparedPrompt]]:
    """Empties `prompts`. A batch of which nothing was set aside is one wave.

    A prompt whose images can no longer be read goes to `on_failure`, and into no wave.
    """
    wave: list[PreparedPrompt] = []
    size = 0
    prompts.reverse()
    while prompts:
        prompt = prompts.pop()
        if prompt.reload:
            if size >= WAVE_BYTES:
                yield wave
                wave.clear()
                size = 0
            try:
                prompt = replace(prompt.reload(), id=prompt.id)
            except InvalidRequestError as error:
                on_failure(prompt, error)
                continue
        wave.append(prompt)
        size += prompt.pixel_bytes
    yield wave
