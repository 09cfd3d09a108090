"""Reads each API's replies as they arrive: when output came, what it said, and how it ended.

This runs between the reads that are being timed, so it decodes only the fields it needs.
"""

import json
from typing import Annotated, Any

import msgspec
from msgspec import Meta, Struct

from headrace.perf.frames import Frames
from headrace.perf.tokens import plain_text

MAX_REPLY_BYTES = 256 << 20
_ERROR_BYTES = 4096
_Tokens = Annotated[int, Meta(ge=0, le=1 << 40)] | None


class _Details(Struct, gc=False):
    cached_tokens: _Tokens = None


class Usage(Struct, gc=False):
    """Token counts under OpenAI's names, and under those of Responses and Anthropic."""

    prompt_tokens: _Tokens = None
    completion_tokens: _Tokens = None
    prompt_tokens_details: _Details | None = None
    input_tokens: _Tokens = None
    output_tokens: _Tokens = None
    input_tokens_details: _Details | None = None
    cache_read_input_tokens: _Tokens = None
    cache_creation_input_tokens: _Tokens = None


class Reply:
    """One reply. Times are `time.perf_counter()` readings. Subclasses implement `read`."""

    needs_end_marker = True

    def __init__(self, request: bytes, keep_frames: bool = False) -> None:
        self.request = request
        self.status = 0
        self.location = ""
        self.sent = 0.0
        self.times: list[float] = []  # of the frames that held output
        self.ended = 0.0  # the frame that gave a finish reason
        self.closed = 0.0  # the last byte, or the failure
        self.texts: dict[int, list[str]] = {}  # answers, by sequence
        self.unseen: list[str] = []  # reasoning and tool calls
        self.finish_reason: str | None = None
        self.complete = False  # the API's end marker has arrived
        self.prompt_tokens: int | None = None
        self.output_tokens: int | None = None
        self.cached_tokens: int | None = None
        self.cause: str | None = None
        self.error: str | None = None
        self.frames = Frames()
        self.kept: list[bytes] | None = [] if keep_frames else None
        self._size = 0
        self._refusal = b""

    def feed(self, data: bytes, now: float) -> None:
        self._size += len(data)
        if self._size > MAX_REPLY_BYTES:
            self.fail("oversized reply", f"The reply passed {MAX_REPLY_BYTES >> 20} MiB.")
        elif self.status >= 300:
            self._refusal += data[: _ERROR_BYTES - len(self._refusal)]
        else:
            for frame in self.frames.feed(data):
                self._take(frame, now)

    def finish(self, now: float) -> None:
        """The HTTP response has ended in good order."""
        if self.status >= 300:
            text = self._refusal.decode(errors="replace")
            moved = f"Redirected to {self.location.partition('?')[0]}" if self.location else ""
            self.fail(f"HTTP {self.status}", moved or _message(text) or "(no message)")
            return
        for frame in self.frames.finish():
            self._take(frame, now)
        if not (self.times or self.ended or self.complete):
            self.fail("empty reply", "The reply held no output in this API's format.")
        elif self.frames.is_stream and self.needs_end_marker and not self.is_whole():
            self.fail("closed early", "The stream ended before its end marker.")

    def fail(self, cause: str, error: str) -> None:
        if self.cause is None:
            self.cause, self.error = cause, error

    def is_whole(self) -> bool:
        return self.complete

    def read(self, frame: bytes, now: float) -> None:
        raise NotImplementedError

    @classmethod
    def for_counting(cls, request: bytes, frames: list[bytes]) -> list[bytes]:
        """A whole reply's frames, as a plugin should count them."""
        return frames

    def _take(self, frame: bytes, now: float) -> None:
        if frame[0] == 91 and frame.rstrip() == b"[DONE]":
            self.complete, self.ended = True, self.ended or now
            return
        if self.kept is not None:
            self.kept.append(frame)
        try:
            self.read(frame, now)
        except (ValueError, RecursionError) as error:  # msgspec's errors are ValueErrors
            start = frame[:_ERROR_BYTES].decode(errors="replace")
            self.fail("malformed reply", f"{error}, in: {start}")

    def _count(self, usage: Usage) -> None:
        prompt = usage.prompt_tokens if usage.input_tokens is None else usage.input_tokens
        output = usage.completion_tokens if usage.output_tokens is None else usage.output_tokens
        details = usage.prompt_tokens_details or usage.input_tokens_details
        cached = details.cached_tokens if details else usage.cache_read_input_tokens
        if usage.prompt_tokens is not None:
            self.prompt_tokens = usage.prompt_tokens
        elif prompt is not None:  # Anthropic leaves the cache's part out of input_tokens
            from_cache = usage.cache_read_input_tokens or 0, usage.cache_creation_input_tokens or 0
            self.prompt_tokens = prompt + sum(from_cache)
        if output is not None:
            self.output_tokens = output
        if cached is not None:
            self.cached_tokens = cached

    def _say(self, text: str, sequence: int = 0) -> None:
        self.texts.setdefault(sequence, []).append(text)


def _message(error: Any) -> str:
    """The sentence inside an error, however the server wrapped it."""
    if isinstance(error, str) and error.lstrip().startswith("{"):
        try:
            error = json.loads(error)
        except (ValueError, RecursionError):
            return str(error)
    while isinstance(error, dict) and (key := {"error", "message", "detail"} & error.keys()):
        error = error["message" if "message" in key else max(key)]
    return error.strip() if isinstance(error, str) else json.dumps(error)


class _Delta(Struct, gc=False):
    content: str | list[Any] | None = None
    reasoning_content: str | None = None
    reasoning: str | None = None
    refusal: str | None = None
    tool_calls: list[dict[str, Any]] | None = None


class _Choice(Struct, gc=False):
    index: int = 0
    text: str | None = None
    delta: _Delta | None = None
    message: _Delta | None = None
    finish_reason: str | None = None


class _OpenAIFrame(Struct, gc=False):
    choices: list[_Choice] | None = None
    usage: Usage | None = None
    error: Any = None


class OpenAIReply(Reply):
    """Chat completions and completions."""

    _decode = msgspec.json.Decoder(_OpenAIFrame).decode
    _finished = 0

    def read(self, frame: bytes, now: float) -> None:
        parsed = self._decode(frame)
        has_output = False
        for choice in parsed.choices or ():
            delta = choice.delta or choice.message
            text = choice.text if delta is None else delta.content
            if text:
                has_output = True
                pieces = self.texts.setdefault(choice.index, [])
                pieces.append(text if type(text) is str else plain_text(text))
            if delta is not None:
                if aside := delta.reasoning_content or delta.reasoning or delta.refusal:
                    has_output = True
                    self.unseen.append(aside)
                if delta.tool_calls:
                    has_output = True
                    self.unseen += map(_call_text, delta.tool_calls)
            if choice.finish_reason:
                self.texts.setdefault(choice.index, [])
                self.finish_reason, self.ended = choice.finish_reason, now
                self._finished += 1
                if choice.finish_reason in ("abort", "error"):
                    self.fail("error frame", f"The finish reason was {choice.finish_reason}.")
        if has_output:
            self.times.append(now)
        if parsed.usage is not None:
            self._count(parsed.usage)
        if parsed.error:
            self.fail("error frame", _message(parsed.error))

    def is_whole(self) -> bool:
        return self.complete or self._finished >= max(len(self.texts), 1)


def _call_text(call: dict[str, Any]) -> str:
    function = call.get("function")
    parts = (function.get("name"), function.get("arguments")) if isinstance(function, dict) else ()
    return "".join(part for part in parts if isinstance(part, str))


class _Response(Struct, kw_only=True):
    status: str | None = None
    output: list[dict[str, Any]] | None = None
    usage: Usage | None = None
    error: Any = None


class _ResponsesFrame(_Response, kw_only=True):
    type: str = ""
    delta: Any = None
    message: Any = None
    response: _Response | None = None


class ResponsesReply(Reply):
    _decode = msgspec.json.Decoder(_ResponsesFrame).decode

    def read(self, frame: bytes, now: float) -> None:
        event = self._decode(frame)
        if event.delta and isinstance(event.delta, str):
            self.times.append(now)
            if event.type == "response.output_text.delta":
                self._say(event.delta)
            else:
                self.unseen.append(event.delta)
            return
        response = event.response or event
        if response.error or event.type == "error" or response.status in ("failed", "cancelled"):
            self.fail("error frame", _message(response.error or event.message or response.status))
        elif response.status in ("completed", "incomplete") and (event.response or not event.type):
            self.complete, self.ended = True, now
            self.finish_reason = "stop" if response.status == "completed" else "length"
            if response.usage:
                self._count(response.usage)
            if not self.times:
                self._say(plain_text(response.output))


class _Block(Struct, gc=False):
    text: str | None = None
    thinking: str | None = None
    partial_json: str | None = None
    stop_reason: str | None = None


class _Message(Struct, kw_only=True):
    content: list[_Block] | None = None
    stop_reason: str | None = None
    usage: Usage | None = None


class _AnthropicFrame(_Message, kw_only=True):
    type: str = ""
    message: _Message | None = None
    delta: _Block | None = None
    content_block: _Block | None = None
    error: Any = None


class AnthropicReply(Reply):
    _decode = msgspec.json.Decoder(_AnthropicFrame).decode

    def read(self, frame: bytes, now: float) -> None:
        event = self._decode(frame)
        part = event.delta or event.content_block
        has_output = False
        for block in [part] if part else event.content or ():
            if block.text:
                has_output = True
                self._say(block.text)
            if aside := block.thinking or block.partial_json:
                has_output = True
                self.unseen.append(aside)
        if has_output:
            self.times.append(now)
        if reason := (part or event).stop_reason:
            self.finish_reason, self.ended = reason, now
        if usage := (event.message or event).usage:
            self._count(usage)
        if event.type == "message_stop":
            self.complete, self.ended = True, self.ended or now
        if event.error:
            self.fail("error frame", _message(event.error))


class _TritonFrame(Struct, gc=False):
    text_output: str | list[str] | None = None
    sequence_index: int = 0
    usage: Usage | None = None
    error: Any = None


class TritonReply(Reply):
    """Triton has no end marker, and by default starts each sequence by repeating the prompt."""

    needs_end_marker = False
    _decode = msgspec.json.Decoder(_TritonFrame).decode

    def __init__(self, request: bytes, keep_frames: bool = False) -> None:
        super().__init__(request, keep_frames)
        self._arrivals: dict[int, list[float]] = {}

    def read(self, frame: bytes, now: float) -> None:
        parsed = self._decode(frame)
        if parsed.error:
            self.fail("error frame", _message(parsed.error))
        if parsed.usage:
            self._count(parsed.usage)
        if (output := parsed.text_output) is not None:
            self.ended = now
            texts = [output] if isinstance(output, str) else output
            for sequence, text in enumerate(texts, parsed.sequence_index):
                self._say(text, sequence)
                self._arrivals.setdefault(sequence, []).append(now)

    def finish(self, now: float) -> None:
        super().finish(now)
        echo = self._echo()
        for sequence, pieces in self.texts.items():
            left = len(echo) if "".join(pieces).startswith(echo) else 0
            for index, piece in enumerate(pieces):
                pieces[index], left = piece[left:], max(left - len(piece), 0)
            arrivals = zip(self._arrivals[sequence], pieces, strict=True)
            self.times += [time for time, piece in arrivals if piece]
        self.times.sort()

    @classmethod
    def for_counting(cls, request: bytes, frames: list[bytes]) -> list[bytes]:
        """Without the echo, which a plugin that joins the pieces would count as output."""
        reply = cls(request)
        for frame in frames:
            reply.read(frame, 0.0)
        reply.finish(0.0)
        pieces = {sequence: iter(texts) for sequence, texts in reply.texts.items()}
        events = [*map(msgspec.json.decode, frames)]
        for event in events:
            first, output = event.get("sequence_index", 0), event.get("text_output")
            if isinstance(output, str):
                event["text_output"] = next(pieces[first])
            elif output:
                event["text_output"] = [next(pieces[first + i]) for i in range(len(output))]
        return [*map(msgspec.json.encode, events)]

    def _echo(self) -> str:
        body = msgspec.json.decode(self.request)
        nested = body.get("parameters")
        settings = body | nested if isinstance(nested, dict) else body
        return "" if settings.get("exclude_input_in_output") else plain_text(body.get("text_input"))


class OpaqueReply(Reply):
    """An API that only a plugin knows: every frame counts as output."""

    needs_end_marker = False

    def read(self, frame: bytes, now: float) -> None:
        parsed = msgspec.json.decode(frame)
        if isinstance(parsed, dict) and parsed.get("error"):
            self.fail("error frame", _message(parsed["error"]))
        self.times.append(now)
