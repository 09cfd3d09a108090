"""Requests find their model by name, and hold it until they end."""

import contextlib

import pytest

from headrace.contract.settings import EngineSettings
from headrace.server.hosting import HostedEngine
from tests.server.support import BODIES, HI
from tests.support import templates
from tests.support.engines import wait_until
from tests.support.scripted import ScriptedEngine


@pytest.fixture
def second():
    with contextlib.closing(ScriptedEngine("two", templates.hermes())) as engine:
        yield HostedEngine(engine, EngineSettings(model="scripted", served_model_name="second"))


@pytest.fixture
def server(serve, second):
    return serve(ScriptedEngine("one", templates.hermes()), other_models=[second])


def test_a_request_runs_on_the_model_that_it_names_or_else_on_the_first(server):
    for name, expected in [("second", ("second", "two")), (None, ("scripted", "one"))]:
        reply = server.ok("/v1/chat/completions", messages=HI, model=name)
        assert (reply["model"], reply["choices"][0]["message"]["content"]) == expected
    assert [card["id"] for card in server.ok("/v1/models")["data"]] == ["scripted", "second"]


def test_generate_runs_on_the_model_that_it_names(server):
    assert server.ok("/generate", text="Hi", model="second")["text"] == "two"
    assert server.ok("/generate", text="Hi")["text"] == "one"
    assert server.ask("/generate", {"text": "Hi", "model": "third"}).status == 404


@pytest.mark.parametrize("path", [path for path in BODIES if path.startswith("/v1")])
def test_a_model_is_released_after_a_reply_and_after_an_error(server, second, path):
    for temperature, status in [(1, 200), (-1, 400)]:
        body = BODIES[path] | {"model": "second", "temperature": temperature}
        assert server.ask(path, body).status == status
        wait_until(lambda: second.active_requests == 0)
    assert len(second.engine.requests) == 1


def test_a_model_is_held_while_a_reply_streams_and_released_on_disconnect(server, second):
    second.engine.step_s = 0.01
    body = BODIES["/v1/completions"] | {"model": "second", "stream": True, "ignore_eos": True}
    connection = server.send("/v1/completions", body)
    with contextlib.closing(connection), connection.getresponse() as response:
        assert response.readline().startswith(b"data: ")
        assert second.active_requests == 1
    wait_until(lambda: second.active_requests == 0)
