import asyncio
import gc
import logging
import pickle
import re
import signal
import subprocess
import sys
import threading
import time
import weakref
from concurrent.futures import ThreadPoolExecutor
from itertools import count
from types import SimpleNamespace

import pytest

import headrace
from headrace import LLM, AsyncLLM, BatchError, EngineError, InvalidRequestError, SamplingParams

ENDLESS = SamplingParams(ignore_eos=True)
HELLO = [{"role": "user", "content": "Hello"}]


def echo(request):
    return request.token_ids


def wait_until(condition):
    deadline = time.monotonic() + 10
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.002)


def test_importing_is_light_and_leaves_logging_alone():
    code = (
        "import logging, sys, threading; logging.basicConfig(); before = logging.root.handlers[:]\n"
        "import headrace; assert not {'msgspec', 'numpy', 'tokenizers'} & set(sys.modules)\n"
        "from headrace import *; assert not {'numba', 'torch', 'jinja2'} & set(sys.modules)\n"
        f"assert logging.root.handlers == before and logging.root.level == {logging.WARNING}\n"
        "assert threading.active_count() == 1"
    )
    subprocess.run([sys.executable, "-c", code], check=True)
    assert all(
        issubclass(getattr(headrace, n), headrace.HeadraceError)
        for n in dir(headrace)
        if "Error" in n
    )


def test_the_progress_bar_shows_live_speeds_and_can_be_turned_off(scripted, capsys):
    llm = scripted("x" * 30, step_s=0.01)
    [shown] = llm.generate("Hi")
    assert re.search(
        r"Processed prompts.* 0/1 .*input [1-9].*output [1-9]", capsys.readouterr().err
    )
    llm.engine.step_s = 0
    assert llm.generate("Hi", use_tqdm=False)[0].outputs == shown.outputs
    assert capsys.readouterr().err == ""


def test_threads_share_an_engine_and_get_their_own_results(scripted):
    llm = scripted(echo)
    batches = [[f"{thread}:{i}" for i in range(125)] for thread in range(8)]
    with ThreadPoolExecutor(8) as pool:
        results = list(pool.map(lambda batch: llm.generate(batch, use_tqdm=False), batches))
    assert [[result.outputs.text for result in batch] for batch in results] == batches


@pytest.mark.parametrize("end", [lambda llm: llm.close(), lambda llm: llm.engine.fail("Broken.")])
def test_waiting_calls_raise_when_the_engine_ends(scripted, end):
    llm = scripted("x", step_s=0.01)
    with ThreadPoolExecutor(1) as pool:
        waiting = pool.submit(llm.generate, ["a", "b"], ENDLESS, False)
        wait_until(lambda: llm.stats().running)
        end(llm)
        assert isinstance(waiting.exception(10), EngineError)
    with pytest.raises(EngineError):
        llm.generate("a")


async def read_all(stream):
    return [chunk async for chunk in stream]


@pytest.mark.parametrize("cause", [ValueError, RuntimeError])
@pytest.mark.parametrize(
    ("kind", "call"),
    [
        (LLM, lambda llm: llm.generate("a", use_tqdm=False)),
        (LLM, lambda llm: list(llm.stream("a"))),
        (AsyncLLM, lambda llm: asyncio.run(llm.generate("a"))),
        (AsyncLLM, lambda llm: asyncio.run(read_all(llm.stream("a")))),
    ],
)
def test_a_failed_reply_leaves_nothing_in_memory(scripted, cause, kind, call):
    def fail(request):
        raise cause("Broken.")

    llm = scripted(fail, kind=kind)
    with pytest.raises(headrace.HeadraceError, match="Broken"):
        call(llm)
    llm.close()
    frontend = weakref.ref(llm.frontend)
    del llm
    gc.collect()
    assert frontend() is None


def test_ctrl_c_aborts_the_batch(scripted):
    llm = scripted("x", step_s=0.01)
    main = threading.main_thread().ident
    threading.Timer(0.1, signal.pthread_kill, (main, signal.SIGINT)).start()
    with pytest.raises(KeyboardInterrupt):
        llm.generate(["a", "b"], ENDLESS, use_tqdm=False)
    assert len(llm.engine.aborted) == 2


def test_leaving_a_stream_aborts_it(scripted):
    llm = scripted("x", step_s=0.01)
    for _ in llm.stream("a", ENDLESS):
        break
    wait_until(lambda: len(llm.engine.aborted) == 1)
    with llm.stream("a", ENDLESS) as stream:
        next(stream)
    assert (len(llm.engine.aborted), list(stream)) == (2, [])


def test_one_prompts_failure_loses_no_other_result(scripted):
    def script(request):
        if len(request.token_ids) == 3:
            raise ValueError("The grammar is too complex.")
        return "fine"

    llm = scripted(script)
    with pytest.raises(BatchError, match="Prompt 1: The grammar") as caught:
        llm.generate(["a", "bad", "c"])
    assert [(r.outputs.text, r.error_code) for r in caught.value.results] == [
        ("fine", 200),
        ("", 400),
        ("fine", 200),
    ]
    with pytest.raises(InvalidRequestError, match="too complex"):
        list(llm.stream("bad"))


def test_a_stop_pattern_that_gives_up_fails_only_its_prompt(scripted, monkeypatch):
    monkeypatch.setattr("headrace.text.parsers.stop_patterns._BUDGET_S", -1)
    llm = scripted("fine", step_s=0.002)
    async_llm = AsyncLLM.from_frontend(llm.frontend)
    call = ["a", "b", "c"], [None, SamplingParams(stop_regex="z", ignore_eos=True), None]
    for generate in (llm.generate, lambda *call: asyncio.run(async_llm.generate(*call))):
        with pytest.raises(BatchError, match="Prompt 1: stop_regex") as caught:
            generate(*call)
        assert [result.outputs.text for result in caught.value.results] == ["fine", "f", "fine"]
    assert len(llm.engine.aborted) == 2


def test_results_are_whole_or_refused(scripted):
    llm = scripted("abcdef", step_s=0.002)
    async_llm = AsyncLLM.from_frontend(llm.frontend)
    begun, closing = llm.stream("a"), llm.stream("a", ENDLESS)
    first = next(begun).text
    with pytest.raises(EngineError, match="incomplete"):
        begun.results()
    assert first + "".join(chunk.text for chunk in begun) == "abcdef"
    with pytest.raises(EngineError, match="incomplete"):
        closing.results(lambda chunks: closing.close())

    async def main():
        with async_llm.submit(await async_llm.prepare("a")) as stream:
            reads = asyncio.gather(anext(stream), anext(stream), return_exceptions=True)
            chunk, second = await asyncio.wait_for(reads, 5)
            assert chunk.text == "a" and "one task" in str(second)
            with pytest.raises(EngineError, match="incomplete"):
                await stream.results()

    asyncio.run(main())


def test_async_calls_match_blocking_ones_on_any_loop(scripted):
    llm = scripted(echo)
    async_llm, params = AsyncLLM.from_frontend(llm.frontend), SamplingParams(n=2, logprobs=1)
    prompts = ["short", "long " * 420]

    async def main():
        results = await asyncio.gather(*(async_llm.generate(p, params) for p in prompts))
        text = "".join([chunk.text async for chunk in async_llm.stream("streamed")])
        return [result.outputs for [result] in results], text

    expected = [result.outputs for result in llm.generate(prompts, params)]
    assert asyncio.run(main()) == asyncio.run(main()) == (expected, "streamed")


def test_a_loop_has_one_sink_and_large_input_is_prepared_off_it(scripted, monkeypatch):
    llm = scripted("x", kind=AsyncLLM)
    sinks, threads = [], []
    turns, submit = llm.frontend.turn_cache, llm.engine.submit
    monkeypatch.setattr(llm.engine, "submit", lambda r, sink: (sinks.append(sink), submit(r, sink)))
    monkeypatch.setattr(
        turns, "encode", lambda *_, **__: threads.append(threading.get_ident()) or [5]
    )

    async def main():
        await llm.chat(HELLO)
        await llm.chat([{"role": "user", "content": "long " * 1000}])

    asyncio.run(main())
    assert sinks[0] is sinks[1]
    assert [thread == threading.get_ident() for thread in threads] == [True, False]


def test_cancelling_or_leaving_an_async_call_aborts_it(scripted):
    llm = scripted("x", step_s=0.01, kind=AsyncLLM)

    async def main():
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(llm.generate("a", ENDLESS), 0.05)
        assert len(llm.engine.aborted) == 1
        async for _ in llm.stream_chat(HELLO, ENDLESS):
            break
        llm.submit(await llm.prepare("dropped", ENDLESS))
        await asyncio.to_thread(wait_until, lambda: len(llm.engine.aborted) == 3)

    asyncio.run(main())


def test_work_is_dropped_when_its_loop_closes(scripted):
    llm = scripted("x", step_s=0.01, kind=AsyncLLM)

    async def main():
        return llm.submit(await llm.prepare("a", ENDLESS))

    with asyncio.run(main()):
        wait_until(lambda: llm.engine.aborted)


def test_a_slow_reader_gets_chunks_in_bulk_and_then_the_error(scripted):
    llm = scripted("x", step_s=0.002, kind=AsyncLLM)

    async def main():
        stream = llm.submit(await llm.prepare("a", ENDLESS))
        while stream.usage.completion_tokens < 3:
            await asyncio.sleep(0.002)
        llm.close()
        await asyncio.sleep(0.002)
        assert len(await stream.read_ready()) == stream.usage.completion_tokens
        with pytest.raises(EngineError, match="closed"):
            await stream.read_ready()

    asyncio.run(main())


def test_results_and_errors_can_go_to_another_process_but_an_engine_cannot(scripted):
    llm = scripted("é")
    results = llm.generate("Hi", SamplingParams(logprobs=2, prompt_logprobs=1), use_tqdm=False)
    copy = pickle.loads(pickle.dumps(BatchError("Failed.", results)))
    assert (str(copy), copy.results) == ("Failed.", results)
    assert copy.results[0].outputs.logprobs[0].top == results[0].outputs.logprobs[0].top
    with pytest.raises(TypeError, match="Create it there"):
        pickle.dumps(llm)


@pytest.mark.parametrize(
    ("keywords", "said"),
    [
        ({"use_tqdm": {"enable_thinking": False}}, "use_tqdm .* True or False"),
        ({"add_generation_prompt": "false"}, "add_generation_prompt .* True or False"),
        ({"add_special_tokens": "no"}, "add_special_tokens .* True or False"),
        ({"chat_template_kwargs": ["a"]}, "chat_template_kwargs .* a dict"),
        ({"chat_template": 5}, "chat_template .* Jinja"),
        ({"enable_thinking": False}, "in chat_template_kwargs"),
        ({"stream": True}, "stream_chat"),
    ],
)
def test_a_wrong_keyword_is_named_and_queues_nothing(scripted, keywords, said):
    llm = scripted()
    with pytest.raises((InvalidRequestError, TypeError), match=said):
        llm.chat(HELLO, **keywords)
    assert not llm.engine.requests


def test_a_stream_does_not_wait_for_ever_after_a_fork(scripted, monkeypatch):
    with scripted("x", step_s=0.01).stream("a", ENDLESS) as stream:
        monkeypatch.setattr("os.getpid", lambda: 0)
        with pytest.raises(EngineError, match="fork"):
            next(stream)


def test_a_call_compiles_its_stops_once_and_its_choices_share_their_time(scripted, monkeypatch):
    escaped = []
    monkeypatch.setattr("regex.escape", lambda text: escaped.append(text) or text)
    clock = SimpleNamespace(thread_time=count(step=0.01).__next__)
    monkeypatch.setattr("headrace.text.parsers.stop_patterns.time", clock)
    llm, params = scripted("fine"), SamplingParams(stop="once", stop_regex="z")
    assert llm.generate("a", params)[0].outputs.text == "fine"
    params.n = 64
    with pytest.raises(InvalidRequestError, match="too long"):
        llm.generate("a", params)
    assert escaped == ["once"]
