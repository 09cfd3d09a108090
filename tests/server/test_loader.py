"""Models take turns in one memory budget, and no order of events cuts a request off."""

import asyncio
import gc
import random
import threading
import weakref
from types import SimpleNamespace

import pytest
from msgspec.structs import replace

from headrace.contract.errors import EngineError, ModelError
from headrace.contract.settings import EngineSettings
from headrace.server.errors import HttpError
from headrace.server.hosting import OnDemandEngine
from headrace.server.loader import EngineLoader
from headrace.server.registry import ModelRegistry
from tests.server.support import HI, Reply, registry_in_thread
from tests.support.engines import wait_until
from tests.support.scripted import ScriptedEngine, byte_tokenizer

TOKENIZER = byte_tokenizer()
CHAT = "/v1/chat/completions"


class Machine:
    """Scripted models of given sizes. Loading one beyond the memory is an error."""

    def __init__(self, memory, max_queued=8, **sizes):
        self.memory, self.sizes, self.events, self.running = memory, sizes, [], {}
        self.may_load, self.broken, self.gave_up = threading.Event(), set(), {}
        self.changes = {}  # to what the next engines say of themselves
        self.may_load.set()
        probe = ScriptedEngine("", TOKENIZER, max_num_seqs=2)
        probe.close()
        hosts = [self._host(name, probe.info) for name in sizes]
        self.registry = ModelRegistry(hosts, EngineLoader(hosts, memory, max_queued))
        self.acquire, self.release = self.registry.acquire, self.registry.release

    def _host(self, name, info):
        def start(gave_up):
            if name in self.broken:
                raise ModelError("Its files are gone.")
            self.running[name] = engine = ScriptedEngine(name, TOKENIZER)
            engine.info = replace(engine.info, **self.changes)
            assert sum(self.sizes[each] for each in list(self.running)) <= self.memory
            self.events.append(f"+{name}")
            self.gave_up[name], close = gave_up, engine.close
            engine.close = lambda: (close(), self.events.append(f"-{name}"), self.running.pop(name))
            assert self.may_load.wait(30)
            return engine

        settings = EngineSettings(model=name, served_model_name=name)
        return OnDemandEngine(start, settings, info, self.sizes[name])

    async def use(self, *names):
        for name in names:
            self.release(await self.acquire(name))

    def ask(self, name):
        return asyncio.ensure_future(self.acquire(name))


@pytest.fixture(autouse=True, scope="module")
def _quick_collections():
    """As in a server. Each load collects garbage, and the tests' process holds a great deal."""
    gc.freeze()
    yield
    gc.unfreeze()


@pytest.fixture
def run():
    def run(scenario, memory, **sizes):
        machine = Machine(memory, **sizes)
        try:
            asyncio.run(asyncio.wait_for(scenario(machine), 30))
            return list(machine.events)
        finally:
            machine.registry.close()

    return run


async def settle():
    await asyncio.sleep(0.02)


def test_the_least_recently_used_model_goes(run):
    events = run(lambda m: m.use("a", "b", "a", "c"), 2, a=1, b=1, c=1)
    assert events == ["+a", "+b", "-b", "+c"]


def test_memory_is_counted_and_freed_before_a_model_that_does_not_fit_loads(run):
    events = run(lambda m: m.use("a", "b", "c", "large"), 10, a=3, b=3, c=3, large=7)
    assert (sorted(events[3:5]), events[5:]) == (["-a", "-b"], ["+large"])


def test_a_small_model_stays_if_its_going_would_not_help(run):
    events = run(lambda m: m.use("small", "a", "b"), 10, small=1, a=8, b=8)
    assert events == ["+small", "+a", "-a", "+b"]


def test_an_idle_model_goes_before_an_older_one_that_is_busy(run):
    async def scenario(machine):
        await machine.acquire("a")
        await machine.use("b", "c")

    assert run(scenario, 2, a=1, b=1, c=1) == ["+a", "+b", "-b", "+c"]


def test_a_model_wanted_just_as_another_has_loaded_waits_for_its_request(run):
    async def scenario(machine):
        machine.may_load.clear()
        first, second = machine.ask("a"), machine.ask("b")
        await settle()
        machine.may_load.set()
        model = await first
        await settle()
        assert machine.events == ["+a"] and not second.done()
        machine.release(model)
        await second

    assert run(scenario, 1, a=1, b=1) == ["+a", "-a", "+b"]


def test_two_models_wanted_together_for_one_place_both_run(run):
    async def scenario(machine):
        await machine.use("a")
        await asyncio.gather(machine.use("b"), machine.use("c"), machine.use("b"))

    assert run(scenario, 1, a=1, b=1, c=1) == ["+a", "-a", "+b", "-b", "+c"]


def test_steady_traffic_to_one_model_does_not_starve_another(run):
    async def scenario(machine):
        held = await machine.acquire("a")
        other, again = machine.ask("b"), machine.ask("a")
        await settle()
        assert not again.done()
        machine.release(held)
        machine.release(await other)
        await again

    assert run(scenario, 1, a=1, b=1) == ["+a", "-a", "+b", "-b", "+a"]


def test_a_request_that_gives_up_evicts_nothing_and_holds_up_nobody(run):
    async def scenario(machine):
        await machine.use("idle")
        held = await machine.acquire("a")
        other, again = machine.ask("b"), machine.ask("a")
        await settle()
        other.cancel()
        machine.release(await again)
        machine.release(held)
        await settle()

    assert run(scenario, 2, idle=1, a=1, b=2) == ["+idle", "+a"]


def test_a_failed_load_fails_only_its_requests_and_is_tried_again(run):
    async def scenario(machine):
        machine.broken.add("a")
        bad, good = machine.ask("a"), machine.ask("b")
        with pytest.raises(EngineError, match=r"a could not be loaded\. Its files are gone"):
            await bad
        machine.release(await good)
        machine.registry.check_health()
        machine.broken.clear()
        await machine.use("a")

    assert run(scenario, 1, a=1, b=1) == ["+b", "-b", "+a"]


@pytest.mark.parametrize("changed", ["files_digest", "fingerprint"])
def test_a_model_whose_files_have_changed_is_not_loaded_again(run, changed):
    async def scenario(machine):
        await machine.use("a", "b")
        machine.changes = {changed: "another"}
        with pytest.raises(EngineError, match=r"files have changed.* restart the server"):
            await machine.use("a")
        machine.changes = {}
        await machine.use("a")

    assert run(scenario, 1, a=1, b=1) == ["+a", "-a", "+b", "-b", "+a", "-a", "+a"]


def test_an_engine_that_fails_for_good_is_replaced_at_the_next_request(run):
    async def scenario(machine):
        await machine.use("a")
        machine.running["a"].fail("It died.")
        machine.gave_up["a"].set_result("It died.")
        await settle()
        await machine.use("a")

    assert run(scenario, 2, a=1, b=1) == ["+a", "-a", "+a"]


def test_waiting_requests_are_bounded_and_fail_at_shutdown(run):
    async def scenario(machine):
        await machine.acquire("a")
        waiting = [machine.ask("b") for _ in range(10)]
        with pytest.raises(HttpError, match="queue is full"):
            await machine.ask("b")
        machine.registry.stop()
        errors = await asyncio.gather(*waiting, return_exceptions=True)
        assert all("shutting down" in str(error) for error in errors)

    run(scenario, 1, a=1, b=1)


def test_in_random_traffic_every_request_runs_on_an_engine_that_stays(run):
    rng, served = random.Random(0), SimpleNamespace(count=0)

    async def request(machine, name, seconds):
        model = await machine.acquire(name)
        try:
            engine = machine.running[name]
            await asyncio.sleep(seconds)
            assert machine.running[name] is engine and not engine.stats().failure
        finally:
            machine.release(model)

    async def client(machine):
        for _ in range(15):
            task = asyncio.ensure_future(request(machine, rng.choice("abcd"), rng.random() / 500))
            if gives_up := rng.random() < 0.3:
                asyncio.get_running_loop().call_later(rng.random() / 300, task.cancel)
            await asyncio.wait([task])
            assert (gives_up and task.cancelled()) or task.result() is None
            served.count += not task.cancelled()

    async def scenario(machine):
        await asyncio.gather(*(client(machine) for _ in range(6)))
        assert [host.active_requests for host in machine.registry.hosts] == [0] * 4

    events = run(scenario, 6, a=1, b=2, c=4, d=5)
    assert served.count > 50 and len(events) > 20


@pytest.fixture
def server():
    machine = Machine(1, a=1, b=1)
    with registry_in_thread(machine.registry) as client:
        client.machine = machine
        yield client


def test_a_request_that_has_waited_for_a_load_is_not_then_refused():
    machine, go_on = Machine(1, a=1), threading.Event()
    machine.may_load.clear()
    with registry_in_thread(machine.registry, max_queued_requests=1) as server:
        sent = [server.send(CHAT, {"messages": HI, "n": 300}) for _ in range(2)]
        wait_until(lambda: server.metric("vllm:num_requests_waiting", model_name="a") == 2)
        wait_until(lambda: "a" in machine.running)
        machine.running["a"].script = lambda r: ("warm-up" in r.id or go_on.wait(30)) and "a"
        machine.may_load.set()
        wait_until(lambda: len(machine.running["a"].requests) > 600, 5)  # with its warm-up
        go_on.set()
        assert [connection.getresponse().status for connection in sent] == [200, 200]


def test_a_stream_finishes_although_another_model_is_wanted(server):
    server.ok(CHAT, messages=HI, model="a")
    go_on, engine = threading.Event(), server.machine.running["a"]
    engine.script = lambda _: go_on.wait(30) and "a whole reply"
    stream = server.send(CHAT, {"messages": HI, "model": "a", "stream": True})
    wait_until(lambda: engine.stats().running)
    other = server.send(CHAT, {"messages": HI, "model": "b"})
    wait_until(lambda: server.metric("vllm:num_requests_waiting", model_name="b") == 1)
    go_on.set()
    deltas = [event["choices"][0]["delta"] for event in Reply(stream.getresponse()).events]
    assert "".join(delta.get("content", "") for delta in deltas) == "a whole reply"
    assert Reply(other.getresponse()).json["choices"][0]["message"]["content"] == "b"
    assert server.machine.events == ["+a", "-a", "+b"]


def test_a_client_that_stops_reading_delays_no_eviction_and_loses_nothing(server):
    server.ok(CHAT, messages=HI, model="a")
    # Every event repeats the id and has its logprobs, so that no socket's buffers hold them all.
    body = {"messages": HI, "model": "a", "stream": True, "ignore_eos": True, "max_tokens": 2000}
    body |= {"n": 5, "logprobs": True, "top_logprobs": 20, "request_id": "x" * 256}
    unread = server.send(CHAT, body).getresponse()
    wait_until(lambda: not server.machine.registry.hosts[0].active_requests, 10)
    assert server.ok(CHAT, messages=HI, model="b")["choices"][0]["message"]["content"] == "b"
    assert server.machine.events == ["+a", "-a", "+b"]
    reply = unread.read()
    assert reply.count(b'"content":"a"') == 10_000 and reply.endswith(b"[DONE]\n\n")


def test_a_request_for_the_wrong_kind_of_model_evicts_nothing(server):
    server.ok(CHAT, messages=HI, model="a")
    reply = server.ask("/v1/embeddings", {"model": "b", "input": "Hi"})
    assert reply.status == 400 and b"cannot embed" in reply.data
    assert server.machine.events == ["+a"]


def test_listing_health_and_metrics_load_nothing_and_keep_nothing(server):
    def look():
        paths = "/health /health_generate /metrics /v1/models/b /v2/models/b/ready /server_info"
        assert {server.ask(path).status for path in [*paths.split(), "/get_model_info"]} == {200}
        return [card["status"] for card in server.ok("/v1/models")["data"]]

    assert (look(), server.machine.events) == (["unloaded", "unloaded"], [])
    server.ok(CHAT, messages=HI)
    first = server.machine.registry.hosts[0]
    wait_until(lambda: not first.active_requests)
    used = first.last_used
    assert (look(), first.last_used) == (["loaded", "unloaded"], used)


def test_metrics_have_each_header_once_and_outlast_an_eviction(server):
    server.ok(CHAT, messages=HI, model="a")
    generated = server.metric("vllm:generation_tokens_total", model_name="a")
    server.ok(CHAT, messages=HI, model="b")
    assert server.metric("vllm:generation_tokens_total", model_name="a") == generated > 0
    assert [server.metric("headrace:loaded", model_name=name) for name in "ab"] == [0, 1]
    keys = [line.rpartition(" ")[0] for line in server.ask("/metrics").data.decode().splitlines()]
    assert len(keys) == len(set(keys))


def test_health_fails_only_when_no_model_can_serve(server):
    server.machine.broken |= {"a", "b"}
    assert server.ask(CHAT, {"messages": HI, "model": "a"}).status == 503
    statuses = [server.ask(path).status for path in ("/health", "/v2/models/a/ready")]
    assert statuses == [200, 503]
    server.ask(CHAT, {"messages": HI, "model": "b"})
    assert server.ask("/health").status == 503


def test_an_unloaded_engine_does_not_wait_for_the_garbage_collector(run):
    async def scenario(machine):
        await machine.use("a")
        first = weakref.ref(machine.running["a"])
        await machine.use("b", "a")
        assert first() is None

    gc.disable()
    try:
        run(scenario, 1, a=1, b=1)
    finally:
        gc.enable()
