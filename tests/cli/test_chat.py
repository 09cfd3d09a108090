import subprocess
import sys

import pytest
from typer.testing import CliRunner

from headrace import SettingsError
from headrace.api.frontend import Frontend
from headrace.cli import app
from headrace.contract.settings import EngineSettings
from tests.support import templates
from tests.support.scripted import ScriptedEngine


@pytest.fixture
def engine(monkeypatch):
    engine = ScriptedEngine("<think>Hm.</think>Nile.", templates.hermes())

    def start(settings):
        engine.settings = settings
        return Frontend(engine, settings)

    monkeypatch.setattr(Frontend, "start", start)
    yield engine
    engine.close()


def run(*arguments, stdin=None):
    return CliRunner().invoke(app, ["chat", "some/model", *arguments], stdin)


def prompts(engine):
    return [engine.tokenizer.decode(request.token_ids) for request in engine.requests]


def test_one_answer_goes_to_stdout_and_thinking_to_stderr(engine):
    result = run("-", "--temperature", "0", stdin="\ufeffA\r\nriver?".encode())
    assert (result.exit_code, result.stdout, result.stderr) == (0, "Nile.\n", "Hm.\n")
    assert prompts(engine) == ["user\nA\nriver?\nassistant\n"]
    assert engine.requests[0].sampling.temperature == 0
    assert engine.settings == EngineSettings(model="some/model")


def test_a_cut_answer_says_so(engine):
    assert "cut short" in run("A river?", "--max-tokens", "7").stderr


def test_a_conversation_remembers_until_cleared(engine):
    assert run("--system", "S", stdin="A\n\nB\n/clear\nC\n").stdout == "Nile.\n" * 3
    assert prompts(engine)[1:] == [
        "system\nS\nuser\nA\nassistant\nNile.\nuser\nB\nassistant\n",
        "system\nS\nuser\nC\nassistant\n",
    ]


@pytest.mark.parametrize(
    ("flags", "settings"),
    [
        (
            "--max-model-len 64 --no-enable-prefix-caching",
            {"max_model_len": 64, "enable_prefix_caching": False},
        ),
        ("--tensor-parallel-size 1 --dtype half", {"dtype": "half"}),
        ("--kv-cache-memory 4096", {"kv_cache_memory": 4096}),
        ("--kv-cache-memory 2GiB --revision 123", {"kv_cache_memory": "2GiB", "revision": "123"}),
        ('--override-generation-config {"top_k":3}', {"override_generation_config": {"top_k": 3}}),
    ],
)
def test_flags_become_engine_settings(engine, flags, settings):
    assert run("Hi", *flags.split()).exit_code == 0
    assert engine.settings == EngineSettings(model="some/model", **settings)


def test_bad_json_names_its_flag(engine):
    error = run("Hi", "--override-generation-config", "top_k=3").exception
    assert isinstance(error, SettingsError) and "--override-generation-config" in str(error)


def headrace(*arguments):
    command = [sys.executable, "-X", "importtime", "-m", "headrace", *arguments]
    return subprocess.run(command, capture_output=True, text=True)


def test_help_imports_nothing_heavy():
    result = headrace("chat", "--help")
    imported = {line.split("|")[-1].strip() for line in result.stderr.splitlines()}
    assert "typer" in imported and "--max-num-seqs" in result.stdout
    assert not imported & {"numpy", "numba", "torch", "tokenizers", "aiohttp", "huggingface_hub"}


def test_an_error_is_one_line_and_a_failing_status():
    result = headrace("chat", "some/model", "Hi", "--max-num-seqs", "0")
    [line] = [line for line in result.stderr.splitlines() if not line.startswith("import time")]
    assert result.returncode == 1 and line.startswith("headrace: ") and "max_num_seqs" in line
