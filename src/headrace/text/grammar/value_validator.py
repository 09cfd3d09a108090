"""Validates JSON values against schemas with jsonschema-rs, in child processes that run this file.

The library holds the GIL, and a schema can make it backtrack for minutes or overflow its stack. A
child that passes its time limit dies alone. One child stays, and others start while it is busy.
"""

import contextlib
import json
import os
import queue
import resource
import signal
import subprocess
import sys
import threading
from functools import lru_cache
from typing import Any

LARK_KEYWORD = "x-lark"  # in a schema, a Lark grammar that a string must follow

_CPU_S = 2
_MEMORY_BYTES = 1 << 30
_MAX_CHILDREN = 8
_PATIENCE_S = 0.1  # with a busy child, before starting another
# A grammar's copies share a lexer. Each byte may add a state, and at 250,000 it fails for good.
_BYTES_PER_LEXER = 20_000
_TOO_COMPLEX = (
    f"validating it takes over {_CPU_S} s or {_MEMORY_BYTES >> 30} GiB. Simplify the schema's "
    "patterns and references"
)

_Child = subprocess.Popen[bytes]


def find_violation(schema: str, value: str | None) -> str:
    """How the JSON text `value` breaks `schema`; empty if it does not. This blocks.

    With no value, it says what is wrong with the schema itself.
    """
    return _pool.ask(json.dumps([schema, value]).encode() + b"\n")


class _Pool:
    def __init__(self) -> None:
        self._idle: queue.SimpleQueue[_Child] = queue.SimpleQueue()
        self._lock = threading.Lock()
        self._children = 0

    def ask(self, question: bytes) -> str:
        child, answer = self._take(), b""
        assert child.stdin and child.stdout
        try:
            with contextlib.suppress(BrokenPipeError):
                child.stdin.write(question)
                child.stdin.flush()
                answer = child.stdout.readline()
        finally:
            if answer and self._idle.empty():
                self._idle.put(child)
            else:
                self._end(child)
        if answer:
            return str(json.loads(answer))
        if child.returncode < 0:
            return _TOO_COMPLEX
        raise RuntimeError(f"The JSON schema validator exited with status {child.returncode}.")

    def _take(self) -> _Child:
        while True:
            try:
                child = self._idle.get(timeout=_PATIENCE_S if self._children else 0)
            except queue.Empty:
                with self._lock:
                    if self._children < _MAX_CHILDREN:
                        child = _start_child()
                        self._children += 1
                        return child
            else:
                if child.poll() is None:
                    return child
                self._end(child)

    def _end(self, child: _Child) -> None:
        child.kill()
        child.communicate()  # closes its pipes, and waits
        with self._lock:
            self._children -= 1


def _start_child() -> _Child:
    return subprocess.Popen(
        [sys.executable, "-P", __file__],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        start_new_session=True,  # or Ctrl-C would kill it, which reads as "too complex"
    )


def _replace_pool() -> None:
    """A forked process must not talk to its parent's children."""
    global _pool
    _pool = _Pool()


_pool = _Pool()
os.register_at_fork(after_in_child=_replace_pool)


class _LarkKeyword:
    def __init__(self, parent: Any, grammar: str, path: Any) -> None:
        self._grammar = grammar
        self._compile()

    def _compile(self) -> None:
        from llguidance import LLMatcher, LLTokenizer

        self._start, self._bytes = LLMatcher(LLTokenizer("byte"), self._grammar, log_level=0), 0
        if self._start.is_error():
            raise ValueError(self._start.get_error())

    def validate(self, value: Any) -> None:
        if not isinstance(value, str):
            return
        if self._bytes > _BYTES_PER_LEXER:
            self._compile()
        matcher, data = self._start.deep_copy(), value.encode()
        self._bytes += len(data)
        count = matcher.try_consume_tokens([*data])
        if count < len(data):
            rest = data[count:].decode(errors="ignore")
            raise ValueError(f"the grammar does not allow {rest!r:.80} after {count} bytes")
        if not matcher.is_accepting():
            raise ValueError("the text ends before the grammar does")


@lru_cache(maxsize=64)
def _validator(schema: str) -> Any:
    import jsonschema_rs  # only a child needs it

    return jsonschema_rs.Draft202012Validator(
        json.loads(schema),
        validate_formats=True,
        pattern_options=jsonschema_rs.FancyRegexOptions(syntax="engine"),
        keywords={LARK_KEYWORD: _LarkKeyword},
        offline=True,
    )


def _violation(schema: str, value: str | None) -> str:
    try:
        validator = _validator(schema)
        if value is not None:
            validator.validate(json.loads(value))
    except json.JSONDecodeError as error:
        return f"it is not whole JSON ({error.msg}). A stop string may have cut it short"
    except (ValueError, RecursionError) as error:
        message = str(getattr(error, "message", error))
        message = message if len(message) <= 300 else f"{message[:150]} ... {message[-150:]}"
        if value is None or not hasattr(error, "kind"):
            return message
        place = "".join(f"[{step!r}]" for step in getattr(error, "instance_path", ()))
        keyword = (getattr(error, "schema_path", None) or ["false"])[-1]
        return f"{keyword} fails at ${place:.200}: {message}"
    return ""


def _main() -> None:
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    with contextlib.suppress(ValueError):  # the limit may be lower already, or not supported
        resource.setrlimit(resource.RLIMIT_DATA, (_MEMORY_BYTES, _MEMORY_BYTES))
    for question in sys.stdin.buffer:
        signal.setitimer(signal.ITIMER_PROF, _CPU_S)  # by default, its signal ends the process
        print(json.dumps(_violation(*json.loads(question))), flush=True)


if __name__ == "__main__":
    _main()
