"""The interfaces. Each takes a deployment, a case and its bodies, and returns the seconds that they
took, or None if it lacks a feature. Requests are encoded before the clock starts.
"""

import asyncio
import base64
import json
import tempfile
import threading
import time
import uuid
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from functools import partial
from http.client import HTTPConnection
from pathlib import Path

import headrace.lang as sgl
from benchmarks.harness.over_http import run_perf
from benchmarks.interfaces import translate
from benchmarks.interfaces.cases import CHAT, CLASSIFY, EMBED, RERANK
from benchmarks.interfaces.deployment import MAX_NUM_SEQS, converse, post, write_lines
from headrace import AsyncLLM, LoRARequest, SamplingParams
from headrace.api.prepare import prepare_chat


def _timed(work, *arguments):
    started = time.perf_counter()
    work(*arguments)
    return time.perf_counter() - started


def _rounds(case, requests):
    """The requests that are sent together."""
    return [[request] for request in requests] if case.is_conversation else [requests]


def _clients(case, requests):
    return 1 if case.is_conversation else min(len(requests), MAX_NUM_SEQS)


def _is_plain_chat(case, bodies):
    return case.path == CHAT and "tools" not in bodies[0]


def _call(llm, deployment, case, bodies):
    """A method of `LLM` or `AsyncLLM`, with the arguments that answer all the bodies."""
    if case.path == RERANK:
        return partial(llm.score, bodies[0]["query"], bodies[0]["documents"])
    if case.path != CHAT:
        texts = [text for body in bodies for text in body["input"]]
        return partial(llm.embed if case.path == EMBED else llm.classify, texts)
    paths = [deployment.adapters.get(body.get("model")) for body in bodies]
    return partial(
        llm.chat,
        [body["messages"] for body in bodies],
        SamplingParams(**translate.sampling(bodies[0])),
        lora_request=[path and LoRARequest(lora_path=path) for path in paths] if paths[0] else None,
        **{name: bodies[0][name] for name in ("tools", "tool_choice") if name in bodies[0]},
    )


def blocking(deployment, case, bodies):
    calls = [_call(deployment.llm, deployment, case, each) for each in _rounds(case, bodies)]
    return sum(_timed(partial(call, use_tqdm=False)) for call in calls)


def asynchronous(deployment, case, bodies):
    """A call for each request."""
    llm = AsyncLLM.from_frontend(deployment.llm.frontend)
    calls = [_call(llm, deployment, case, [body]) for body in bodies]

    async def run():
        for together in _rounds(case, calls):
            await asyncio.gather(*(call() for call in together))

    with asyncio.Runner() as runner:
        return _timed(runner.run, run())


def programs(deployment, case, bodies, is_remote=False):
    if not _is_plain_chat(case, bodies) or deployment.adapters:
        return None

    @sgl.function
    def program(s, questions):
        for text, images in questions:
            with s.user():
                for image in images:
                    s += sgl.image(image)
                s += text
            reply = sgl.gen("reply", **translate.sampling(bodies[0]))
            thinks = "reasoning_parser" in deployment.arguments
            s += sgl.assistant(sgl.separate_reasoning(reply) if thinks else reply)

    def run(items, backend):
        for state in program.run_batch(items, backend=backend):
            state.sync()

    questions = [translate.parts(body["messages"][-1]) for body in bodies]
    items = [(questions,)] if case.is_conversation else [([each],) for each in questions]
    return _timed(run, items, deployment.endpoint if is_remote else deployment.llm)


def _send(server, case, requests):
    """Each client has a thread and a connection, and sends its requests in turn."""

    def client(own):
        with closing(HTTPConnection("127.0.0.1", server.port)) as connection:
            connection.connect()
            all_connected.wait()
            started = time.perf_counter()
            for path, data in own:
                post(connection, path, data)
            return started, time.perf_counter()

    encoded = [(path, json.dumps(body).encode()) for path, body in requests]
    all_connected = threading.Barrier(clients := _clients(case, requests), timeout=10)
    with ThreadPoolExecutor(clients) as pool:
        starts, ends = zip(
            *pool.map(client, (encoded[i::clients] for i in range(clients))), strict=True
        )
    return max(ends) - min(starts)


def openai(deployment, case, bodies, stream=False, server="server"):
    if stream and case.path != CHAT:
        return None
    requests = [(case.path, body | {"stream": True} if stream else body) for body in bodies]
    return _send(getattr(deployment, server), case, requests)


def chat_protocol(protocol, deployment, case, bodies, stream=False):
    if case.path != CHAT:
        return None
    requests = [translate.streamed(*r) if stream else r for r in map(protocol, bodies)]
    return _send(deployment.server, case, requests)


def text_protocol(protocol, deployment, case, bodies, stream=False):
    if not _is_plain_chat(case, bodies) or case.is_conversation:
        return None
    if translate.images(bodies[0]) and protocol is not translate.sglang:
        return None

    def with_prompt(body):
        [prepared] = prepare_chat(deployment.llm.frontend, body["messages"])
        return protocol(body, prepared.prompt)

    return chat_protocol(with_prompt, deployment, case, bodies, stream)


def stored(deployment, case, bodies):
    """Responses, each of which sends only what is new."""
    if not case.is_conversation:
        return None
    requests = [translate.responses(body) for body in bodies]

    def run(connection):
        previous = None
        for path, body in requests:
            new = [item for item in body["input"][-2:] if item.get("role") != "assistant"]
            data = json.dumps(body | {"input": new, "previous_response_id": previous})
            previous = json.loads(post(connection, path, data))["id"]

    with closing(HTTPConnection("127.0.0.1", deployment.server.port)) as connection:
        return _timed(run, connection)


def run_batch(deployment, case, bodies):
    process = deployment.batch
    rows = [{"custom_id": uuid.uuid4().hex, "url": case.path, "body": body} for body in bodies]

    def run(lines, writer):
        writer.submit(write_lines, process, lines)
        for _ in lines:
            assert (result := process.stdout.readline()).endswith(b'"error":null}\n'), result

    with ThreadPoolExecutor(1) as writer:
        return sum(_timed(run, lines, writer) for lines in _rounds(case, [*map(json.dumps, rows)]))


def terminal(deployment, case, bodies):
    """`headrace chat`, which answers one message at a time."""
    if not _is_plain_chat(case, bodies) or case.unit in ("prompts", "adapters"):
        return None
    process, lines = deployment.chat(bodies[0]["max_tokens"]), []
    with tempfile.TemporaryDirectory() as folder:
        for text, images in (translate.parts(body["messages"][-1]) for body in bodies):
            for url in images:
                (path := Path(folder, str(len(lines)))).write_bytes(
                    base64.b64decode(url.split(",")[1])
                )
                lines.append(f"/image {path}")
            lines.append(text)
        return _timed(converse, process, lines, len(bodies))


def perf(deployment, case, bodies):
    """The duration that `headrace perf` reports. It streams where it can."""
    if case.path == CLASSIFY:
        return None
    api = {CHAT: "openai", EMBED: "openai_embedding", RERANK: "openai_rerank"}[case.path]
    url = f"http://127.0.0.1:{deployment.server.port}{case.path}"
    parallel = _clients(case, bodies)
    folder = deployment.folder / uuid.uuid4().hex
    metrics = run_perf(url, bodies, parallel, folder, api=api, model=deployment.arguments["model"])[
        "metrics"
    ]
    assert metrics["Failed Requests"] == 0, metrics
    return metrics["Test Duration (s)"]


_PROTOCOLS = {
    "openai": openai,
    "responses": partial(chat_protocol, translate.responses),
    "messages": partial(chat_protocol, translate.messages),
    "completions": partial(text_protocol, translate.completions),
    "triton": partial(text_protocol, translate.triton),
    "sglang": partial(text_protocol, translate.sglang),
}
INTERFACES = {
    "LLM": blocking,
    "AsyncLLM": asynchronous,
    "programs": programs,
    "remote-programs": partial(programs, is_remote=True),
    **_PROTOCOLS,
    **{f"{name}-stream": partial(send, stream=True) for name, send in _PROTOCOLS.items()},
    "stored": stored,
    "router": partial(openai, server="router"),
    "several": partial(openai, server="several"),
    "run-batch": run_batch,
    "terminal": terminal,
    "perf": perf,
}
