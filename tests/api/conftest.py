import pytest

from headrace import LLM
from tests.support.scripted import ScriptedEngine


@pytest.fixture
def scripted():
    """Makes an `LLM` over a scripted engine, which is its `engine` attribute."""
    made = []

    def make(*arguments, settings=None, kind=LLM, **options):
        made.append(engine := ScriptedEngine(*arguments, **options))
        llm = kind.from_engine(engine, settings)
        llm.engine = engine
        return llm

    yield make
    for engine in made:
        engine.close()
