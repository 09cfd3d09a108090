"""Driving an `Engine` directly."""

import contextlib
import queue
import time
from dataclasses import dataclass, field

from headrace.contract.settings import parse_settings
from headrace.engine import start_engine


@dataclass
class Answer:
    tokens: list = field(default_factory=list)
    logprobs: list = field(default_factory=list)
    prompt_logprobs: list | None = None
    finish_reason: str | None = None
    error: str | None = None
    cached_tokens: int = field(default=0, compare=False)


class Reader:
    """A sink that joins each request's deltas."""

    def __init__(self):
        self.answers, self.finished, self._deltas = {}, [], queue.SimpleQueue()

    def __call__(self, deltas):
        self._deltas.put(deltas)

    def read(self):
        for delta in self._deltas.get(timeout=120):
            first = Answer(prompt_logprobs=delta.prompt_logprobs, cached_tokens=delta.cached_tokens)
            answer = self.answers.setdefault(delta.id, first)
            assert answer.finish_reason is None
            answer.tokens += delta.token_ids
            answer.logprobs += delta.logprobs or []
            answer.finish_reason, answer.error = delta.finish_reason, delta.error
            if delta.finish_reason:
                self.finished.append(delta.id)

    def wait(self, requests):
        while not {request.id for request in requests} <= set(self.finished):
            self.read()
        return [self.answers[request.id] for request in requests]


def run(engine, *requests):
    reader = Reader()
    engine.submit(requests, reader)
    return reader.wait(requests)


def local_engine(model, **arguments):
    """A context manager. There is no tokenizer unless `skip_tokenizer_init=False`."""
    settings = parse_settings({"model": model, "skip_tokenizer_init": True} | arguments)
    return contextlib.closing(start_engine(settings))


def wait_until(condition, seconds=30):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.005)
