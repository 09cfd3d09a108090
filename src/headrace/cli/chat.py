"""`headrace chat`: one streamed answer, or a conversation."""

import io
import sys
from typing import TYPE_CHECKING, Annotated, Any

import typer

from headrace.cli.engine_flags import with_engine_flags
from headrace.contract.errors import InvalidRequestError
from headrace.contract.settings import EngineSettings

if TYPE_CHECKING:
    from headrace import LLM, SamplingParams

_HINT = "Type a message. /clear starts again, Ctrl-C stops an answer and Ctrl-D leaves."


@with_engine_flags
def chat(
    settings: EngineSettings,
    prompt: Annotated[
        str | None,
        typer.Argument(help="Answer this and exit; - reads it from standard input."),
    ] = None,
    system: Annotated[str | None, typer.Option(help="The system prompt.")] = None,
    max_tokens: Annotated[
        int | None, typer.Option(help="The most tokens in an answer. Default: what fits.")
    ] = None,
    temperature: Annotated[
        float | None, typer.Option(help="0 always takes the likeliest token. Default: the model's.")
    ] = None,
    top_p: Annotated[
        float | None, typer.Option(help="The probability mass to keep. Default: the model's.")
    ] = None,
) -> None:
    """Stream an answer to PROMPT, or hold a conversation when there is none."""
    from headrace import LLM, SamplingParams

    params = SamplingParams(max_tokens=max_tokens, temperature=temperature, top_p=top_p)
    opening = [{"role": "system", "content": system}] if system is not None else []
    if prompt in (None, "-") and isinstance(sys.stdin, io.TextIOWrapper) and not sys.stdin.isatty():
        sys.stdin.reconfigure(encoding="utf-8-sig", errors="surrogateescape", newline=None)
    if prompt == "-":
        prompt = sys.stdin.read()
    with LLM.from_settings(settings) as llm:
        if prompt is None:
            _converse(llm, opening, params)
        else:
            _answer(llm, [*opening, {"role": "user", "content": prompt}], params)


def _converse(llm: "LLM", opening: list[dict[str, Any]], params: "SamplingParams") -> None:
    interactive = sys.stdin.isatty()
    if interactive:
        import readline  # noqa: F401  (gives input() editing and history)

        _note(_HINT)
    messages = opening
    while True:
        try:
            line = input("> " if interactive else "").strip()
        except EOFError:
            return
        if line == "/clear":
            messages = opening
        elif line:
            asked = [*messages, {"role": "user", "content": line}]
            try:
                messages = [*asked, {"role": "assistant", "content": _answer(llm, asked, params)}]
            except (KeyboardInterrupt, InvalidRequestError) as error:
                if not interactive:
                    raise
                _note(f"{str(error) or 'Stopped.'} That turn is forgotten; /clear starts again.")


def _answer(llm: "LLM", messages: list[dict[str, Any]], params: "SamplingParams") -> str:
    """Print the answer as it comes, with thinking on standard error, and return it."""
    pieces, thinking = [], False
    with llm.stream_chat(messages, params) as stream:
        for chunk in stream:
            if chunk.reasoning:
                typer.secho(chunk.reasoning, nl=False, err=True, dim=True)
                thinking = True
            if thinking and (chunk.text or chunk.finish_reason):
                typer.echo(err=True)
                thinking = False
            print(chunk.text, end="\n" if chunk.finish_reason else "", flush=True)
            pieces.append(chunk.text)
            if chunk.finish_reason == "length":
                _note("The answer was cut short by --max-tokens or the context's length.")
    return "".join(pieces)


def _note(text: str) -> None:
    typer.secho(text, err=True, dim=True)
