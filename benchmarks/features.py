"""Each feature's time, over what its arithmetic and memory traffic explain.

    python -m benchmarks.features [--via python|completions|connect ...] [CASE ...]

Prompts are random token ids, and speculation is off.
"""

import argparse
import contextlib
import json
import random
import time
from dataclasses import dataclass, field
from http.client import HTTPConnection
from urllib.parse import urlsplit

from benchmarks import limits, servers, workloads
from headrace import LLM, SamplingParams, StructuredOutputsParams
from headrace.backends.host import usable_cores

LARGE_SCHEMA = {
    "type": "object",
    "properties": {f"field_{i}": {"type": "integer" if i % 2 else "boolean"} for i in range(300)},
    "required": [f"field_{i}" for i in range(300)],
}
PENALTIES = {"repetition_penalty": 1.2, "frequency_penalty": 0.3, "presence_penalty": 0.3}


@dataclass(frozen=True)
class Case:
    prompts: int = 8
    prompt_tokens: int = 100
    output_tokens: int = 64
    values: dict = field(default_factory=dict)
    model: str = workloads.MODEL
    threads: int | None = None


CASES = {
    "plain": Case(),
    "one stream": Case(prompts=1),
    "128 streams": Case(prompts=128, prompt_tokens=20, output_tokens=24),
    "logprobs=20": Case(values={"logprobs": 20}),
    "echo scoring": Case(8, 250, 1, {"prompt_logprobs": 1}),
    "n=16": Case(1, 512, 64, {"n": 16, "temperature": 1}),
    "penalties, top_p, top_k": Case(
        values=PENALTIES | {"temperature": 1, "top_p": 0.9, "top_k": 99}
    ),
    "64 stop strings": Case(values={"stop": [f"never {i} seen" for i in range(64)]}),
    "300-field schema": Case(values={"structured_outputs": {"json": LARGE_SCHEMA}}),
    "8,000-token prompt": Case(1, 8000, 16),
    "gpt2": Case(model="openai-community/gpt2"),
    "one thread": Case(threads=1),
}


def explained_s(case, bandwidth, peak):
    peak *= (case.threads or usable_cores()) / usable_cores()
    model, n = limits.Costs.of(case.model, bandwidth, peak), case.values.get("n", 1)
    prefill_s = model.prompt_s(0, case.prompt_tokens, scored="prompt_logprobs" in case.values)
    streams, context = case.prompts * n, case.prompt_tokens + case.output_tokens / 2
    step_s = model.step_s(streams, context, repeated=(streams - case.prompts) * case.prompt_tokens)
    return case.prompts * prefill_s + (case.output_tokens - 1) * step_s


@contextlib.contextmanager
def python(case):
    def call(prompts, values):
        if constraint := values.get("structured_outputs"):
            values = values | {"structured_outputs": StructuredOutputsParams(**constraint)}
        results = llm.generate(prompts, SamplingParams(**values), use_tqdm=False)
        return sum(len(choice.token_ids) for result in results for choice in result.outputs)

    with LLM(case.model, speculation=False, threads=case.threads) as llm:
        yield call


def _poster(url, case):
    def call(prompts, values):
        if "prompt_logprobs" in values:
            values = values | {"prompt_logprobs": None, "echo": True, "logprobs": 1}
        body = json.dumps({"model": case.model, "prompt": prompts} | values)
        with contextlib.closing(HTTPConnection(urlsplit(url).netloc, timeout=120)) as connection:
            connection.request(
                "POST", "/v1/completions", body, {"Content-Type": "application/json"}
            )
            reply = json.load(connection.getresponse())
        assert "usage" in reply, reply
        return reply["usage"]["completion_tokens"]

    return call


def _serve(case, *flags):
    flags += ("--threads", case.threads) if case.threads else ()
    return servers.running(
        [servers.HEADRACE, "serve", case.model, "--port", "{port}", "--no-speculation", *flags]
    )


@contextlib.contextmanager
def completions(case):
    with _serve(case) as url:
        yield _poster(url, case)


@contextlib.contextmanager
def connect(case):
    port = servers.unused_port()
    addresses = [
        word for role in ("prefill", "decode") for word in (f"--{role}-addr", f"127.0.0.1:{port}")
    ]
    router = [servers.HEADRACE, "connect", "--port", "{port}", *addresses]
    with _serve(case, "--zmq-server-port", port), servers.running(router) as url:
        yield _poster(url, case)


def measured_s(call, case):
    values = {"temperature": 0, "ignore_eos": True} | case.values
    call([[100] * 40], values | {"max_tokens": 2})
    prompts = [random.choices(range(300, 40000), k=case.prompt_tokens) for _ in range(case.prompts)]
    started = time.perf_counter()
    tokens = call(prompts, values | {"max_tokens": case.output_tokens})
    assert tokens == case.prompts * values.get("n", 1) * case.output_tokens
    return time.perf_counter() - started


def main():
    interfaces = {way.__name__: way for way in (python, completions, connect)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", default=CASES)
    parser.add_argument("--via", nargs="+", choices=interfaces, default=interfaces)
    args = parser.parse_args()
    peak = limits.product_ops_per_s()
    print("| Case | " + " | ".join(args.via) + " |")
    for name in args.cases:
        cells = []
        for way in args.via:
            with interfaces[way](CASES[name]) as call:
                took = measured_s(call, CASES[name])
            # On a shared host the bandwidth changes from minute to minute.
            floor = explained_s(CASES[name], limits.read_bytes_per_s(CASES[name].threads), peak)
            cells.append(f"{took:.2f} s, {took / floor:.2f}x")
        print(f"| {name} | " + " | ".join(cells) + " |", flush=True)


if __name__ == "__main__":
    main()
