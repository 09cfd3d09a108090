import contextlib

import pytest

from tests.server.support import in_thread
from tests.support import templates
from tests.support.scripted import ScriptedEngine


@pytest.fixture(scope="session")
def _shared_server():
    with in_thread(ScriptedEngine("", templates.hermes(), cached_tokens=1)) as client:
        yield client


@pytest.fixture
def server(_shared_server):
    """A client whose `engine` is scripted, with a template that has tools and thinking."""
    engine = _shared_server.engine
    engine.script, engine.tokens_per_step, engine.step_s = "Hello there.", 1, 0.0
    engine.requests.clear()
    engine.aborted.clear()
    _shared_server.prompt = lambda: engine.tokenizer.decode(engine.requests[-1].token_ids, False)
    return _shared_server


@pytest.fixture
def serve():
    """Starts a server of the test's own: `serve(engine, **options)`."""
    with contextlib.ExitStack() as stack:
        yield lambda *arguments, **options: stack.enter_context(in_thread(*arguments, **options))
